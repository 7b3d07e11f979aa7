"""The variants that save and load, as they are written. Each framework names its formats."""

from typing import ClassVar

from twinrun._backends.settings import Settings
from twinrun._spec import Spec

_LATEST_STOP = 100_000


class Saving(Settings):
    options = ("format",)
    hooked = False
    formats: ClassVar[tuple[str, ...]]

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        named = spec.options.get("format")
        self.format = named and self.choice(named, self.formats)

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
