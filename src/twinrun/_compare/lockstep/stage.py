"""Both sides at the start of one step, ready to run it as often as they are asked."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from twinrun._compare import state
from twinrun._compare.lockstep.calls import Calls, MakeCalls
from twinrun._compare.lockstep.follower import Follower, Scope
from twinrun._compare.lockstep.hooks import Recorder
from twinrun._compare.lockstep.remembered import Remembered
from twinrun._compare.lockstep.repacked import Unmatched
from twinrun._compare.lockstep.runner import Recording, Runner
from twinrun._compare.pairing import Pairing
from twinrun._compare.tokens.alignment import Tokens
from twinrun._judge import limits
from twinrun._side import Draw, OperatorStats, Plan
from twinrun._trace.store import Digests, Store


@dataclass(frozen=True)
class Stage:
    """Both sides at the start of one step, in the same state."""

    step: int
    reference: Runner
    candidate: Runner
    pairing: Pairing
    progress: Callable[[str], None]
    store: Store = field(default_factory=Store)
    after: Store = field(default_factory=Store)  # for the state that the step leaves
    draws: dict[int, Draw] = field(default_factory=dict)
    taped: bool = False  # the sides are scripts, and what runs again is their tapes
    recorded: Recording | None = None  # the reference's own run, if it cannot be made again
    calls: MakeCalls = Calls
    remembered: Remembered | None = None
    repacked: bool = False  # each side keeps its own batch
    tokens: Tokens | None = None  # the sides are shown token by token
    proven: set[Hashable] = field(default_factory=set)  # what earlier steps need not show again
    # Of the reference's main run. An untouched run is not watched, and tells of no work.
    stats: dict[str | None, OperatorStats] = field(default_factory=dict)

    @property
    def upcasts(self) -> bool:
        return self.reference.side.traits.upcasts and self.candidate.side.traits.upcasts

    def plan(self, scope: Scope, keep: Store | None) -> Plan:
        """Plan a run in the side's own type. With `keep`, it is the step's main one."""
        return replace(plan_for(scope), keep=keep.keep if keep else None)

    def record(self, scope: Scope, keep: Store | None = None) -> Recording:
        if self.recorded:
            return self.recorded
        self.progress("the reference")
        runner, way = self.reference, (self.step, plan_for(scope), scope == Scope(), bool(keep))

        def remember(store: Store) -> Recording:
            return self._record(scope, store, keep and store)

        if not (found := self.remembered and self.remembered.run(runner, way, remember)):
            found = self._record(scope, self.store, keep)
        elif keep and found.run.after:
            keep.adopt(found.run.after.arrays.values())
        if keep:
            self.stats.update(found.run.stats)
        return found

    def _record(self, scope: Scope, store: Store, keep: Store | None) -> Recording:
        # The first step's outer tensors are kept whole, since it is the likeliest to differ.
        inner = Digests() if scope.passive else None
        hook = Recorder(inner if inner and self.step else store, inner, keep)
        runner, plan = self.reference, self.plan(scope, keep)
        return Recording(
            hook.trace, runner.side.run(self.step, runner.state, runner.batch, plan, hook)
        )

    def follower(self, scope: Scope, recording: Recording) -> Follower:
        structure = self.reference.side.structure
        return Follower(
            recording.trace,
            structure,
            self.pairing,
            scope,
            self.store,
            self.draws,
            self.taped,
            self.calls,
        )

    def unmatched(self) -> "Stage":
        """Give a stage in which no calls are matched, for two batches in other layouts."""
        return replace(self, calls=Unmatched, repacked=True, draws={})

    def nudged(
        self, attempt: int, grain: float, weights: bool = True, share: float = limits.NUDGE
    ) -> "Stage":
        reference, candidate = self.reference, self.candidate
        structure = reference.side.structure
        names = {n: info for n, info in structure.tensors.items() if weights and info.is_weight}
        moved = state.nudged(reference.state, names, attempt, grain, share)
        inputs = {entry.name: None for entry in reference.batch.arrays}
        batch = state.nudged(
            reference.batch, {} if self.repacked else inputs, attempt, grain, share
        )
        candidate_batch = (
            candidate.batch if self.repacked else state.align_batch(batch, candidate.batch)
        )
        aligned = state.align_state(moved, candidate.state, self.pairing, structure)
        return replace(
            self,
            reference=Runner(reference.side, moved, batch),
            candidate=Runner(candidate.side, aligned, candidate_batch),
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
