"""Both sides at the start of one step, ready to run it as often as they are asked."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from twinrun._drivers import state
from twinrun._drivers.pairing import Pairing
from twinrun._drivers.tapped.calls import Calls, MakeCalls
from twinrun._drivers.tapped.follower import Follower, Scope
from twinrun._drivers.tapped.taps import Recorder
from twinrun._judge import limits
from twinrun._side import (
    Draw,
    Plan,
    Run,
    Side,
    Snapshot,
)
from twinrun._trace.store import Store
from twinrun._trace.trace import Trace


@dataclass(frozen=True)
class Runner:
    """A side, ready to run one step as often as it is asked."""

    side: Side
    state: Snapshot
    batch: Snapshot


@dataclass(frozen=True)
class Recording:
    trace: Trace
    run: Run


@dataclass(frozen=True)
class Stage:
    """Both sides at the start of one step, in the same state."""

    step: int
    reference: Runner
    candidate: Runner
    pairing: Pairing
    progress: Callable[[str], None]
    store: Store = field(default_factory=Store)
    draws: dict[int, Draw] = field(default_factory=dict)
    taped: bool = False  # the sides are scripts, and what runs again is their tapes
    recorded: Recording | None = None  # the reference's own run, if it cannot be made again
    calls: MakeCalls = Calls

    @property
    def widens(self) -> bool:
        return self.reference.side.traits.widens and self.candidate.side.traits.widens

    def record(self, scope: Scope, keep: Store | None = None) -> Recording:
        if self.recorded:
            return self.recorded
        self.progress("the reference")
        tap, runner = Recorder(self.store, scope.passive), self.reference
        plan = replace(plan_for(scope), keep=keep.keep if keep else None)
        return Recording(
            tap.trace, runner.side.run(self.step, runner.state, runner.batch, plan, tap)
        )

    def follower(self, scope: Scope, recording: Recording) -> Follower:
        layout = self.reference.side.layout
        return Follower(
            recording.trace,
            layout,
            self.pairing,
            scope,
            self.store,
            self.draws,
            self.taped,
            self.calls,
        )

    def nudged(
        self, attempt: int, grain: float, weights: bool = True, share: float = limits.NUDGE
    ) -> "Stage":
        reference, candidate = self.reference, self.candidate
        layout = reference.side.layout
        names = {n: info for n, info in layout.tensors.items() if weights and info.is_weight}
        moved = state.nudged(reference.state, names, attempt, grain, share)
        inputs = {entry.name: None for entry in reference.batch.arrays}
        batch = state.nudged(reference.batch, inputs, attempt, grain, share)
        aligned = state.align_state(moved, candidate.state, self.pairing, layout)
        return replace(
            self,
            reference=Runner(reference.side, moved, batch),
            candidate=Runner(candidate.side, aligned, state.align_batch(batch, candidate.batch)),
            store=Store(),
            recorded=None,
        )


def plan_for(scope: Scope) -> Plan:
    return Plan(
        depth=scope.depth,
        update=not scope.untouched,
        backward=scope.backward,
        inputs_after=scope.inputs_after,
        passive=scope.passive,
    )
