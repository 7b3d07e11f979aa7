"""What the candidates of one check have in common: the reference, and its runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from twinrun._compare.lockstep.remembered import Remembered
from twinrun._trace.spill import recycling

if TYPE_CHECKING:
    from twinrun._backends.torch.sides import Kept

# Of each run, the names of its tensors stay in memory.
_MOST_STEPS = 20


@dataclass
class Shared:
    reference: "Kept | None" = None  # opened by the first candidate that needs it
    runs: Remembered | None = field(default_factory=Remembered)  # None once it has been given up

    def give_up(self) -> None:
        self.reference = self.runs = None


@contextmanager
def sharing(candidates: int, steps: int) -> Iterator[Shared | None]:
    with recycling():
        yield Shared() if candidates > 1 and steps <= _MOST_STEPS else None
