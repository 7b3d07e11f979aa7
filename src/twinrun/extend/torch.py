"""What another package needs to add a variant for PyTorch cases."""

from twinrun._backends.torch.job import Job
from twinrun._backends.torch.variants.base import Variant

__all__ = ["Job", "Variant"]
