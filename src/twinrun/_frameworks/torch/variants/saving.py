"""Variants that save and load. They run in processes of their own, so these are only settings."""

from twinrun._frameworks.torch.variants.base import Variant
from twinrun._spec import Spec

FORMATS = ("torch", "safetensors", "dcp", "own")
_LATEST_STOP = 100_000


class Saving(Variant):
    options = ("format",)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        named = spec.options.get("format")
        self.format = named and self.choice(named, FORMATS)

    def span(self, steps: int) -> tuple[int, int]:
        """The step before which it saves, and the step before which it ends."""
        raise NotImplementedError


class Reload(Saving):
    usage = "reload"
    summary = "saved, and loaded into a model built from another seed; also at another batch size"

    def span(self, steps: int) -> tuple[int, int]:
        stop = max(steps - 1, 1)
        return stop, stop + 2


class Resume(Saving):
    usage = "resume:STEP"
    summary = "stopped before STEP, saved, and continued in a fresh process"
    sweep = "resume:1"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._stop = self.number(spec.argument, 1, _LATEST_STOP)

    def span(self, steps: int) -> tuple[int, int]:
        return self._stop, steps if steps > self._stop else self._stop + 2
