"""One side at the start of a step, and what a run of it leaves."""

from dataclasses import dataclass

from twinrun._side import Run, Side, Snapshot, Stored
from twinrun._trace.trace import Trace


@dataclass(frozen=True)
class Runner:
    """A side, ready to run one step as often as it is asked."""

    side: Side
    state: Snapshot
    batch: Snapshot

    def given(self) -> list[tuple[str, Stored]]:
        """The state and the batch by name, without the optimizers' slots and leftover gradients."""
        arrays = (*self.state.arrays.items(), *self.batch.arrays.items())
        return [(entry.name, stored) for entry, stored in arrays if not entry.slot]


@dataclass(frozen=True)
class Recording:
    trace: Trace
    run: Run
