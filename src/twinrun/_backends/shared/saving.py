"""The variants that save and load, as they are written. Each framework names its formats."""

from typing import ClassVar

from twinrun._backends.settings import Settings
from twinrun._case import Case
from twinrun._errors import UsageError
from twinrun._opening import Checkpoint
from twinrun._spec import Spec

_LATEST_STOP = 100_000


def is_own(case: Case, name: str, checkpoint: Checkpoint, usual: str) -> bool:
    """Whether the case's own code saves and loads. `usual` is the framework's format."""
    by_case = checkpoint.format == "own" or (not checkpoint.format and bool(case.save or case.load))
    if by_case and not (case.save and case.load):
        raise UsageError(
            f"{name} needs both save(folder, model, optimizers) and load(folder, model, "
            f"optimizers). Define them, or choose format={usual}."
        )
    return by_case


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
