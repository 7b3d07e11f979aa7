"""Variants that save and load. They run in processes of their own, so these are only settings."""

from twinrun._backends.shared import saving
from twinrun._backends.torch.variants.base import Variant

_FORMATS = ("torch", "safetensors", "dcp", "own")


class Reload(saving.Reload, Variant):
    formats = _FORMATS


class Resume(saving.Resume, Variant):
    formats = _FORMATS
