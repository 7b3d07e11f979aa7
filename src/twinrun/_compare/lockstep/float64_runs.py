"""A trial's two sides in float64, and its reference in a narrower type, fed as the trial was."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from twinrun._compare.lockstep.follower import Comparison
from twinrun._compare.lockstep.hooks import Feeder
from twinrun._compare.lockstep.runner import Recording, Runner
from twinrun._compare.lockstep.stage import plan_for
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge import limits
from twinrun._judge.distance import Distance, distance, is_float
from twinrun._report import Phase
from twinrun._side import (
    BESIDE,
    Array,
    Entry,
    Failure,
    Key,
    OperatorStats,
    Plan,
    Role,
    Shape,
    Site,
    Stored,
)
from twinrun._trace import heap
from twinrun._trace.store import Store
from twinrun._trace.trace import Arranged, Source, Trace

_WORTH_DROPPING = 1 << 18


def as_if_rounded(share: float, attempt: int, number: int, values: Array) -> Array:
    """Move values as rounding does. Attempt 0 moves all one way, as rounding a sum does."""
    noise = np.random.default_rng([attempt, number]).standard_normal(values.shape) if attempt else 1
    is_exact = (values == np.round(values)) & (np.abs(values) * share < limits.MEAN_ROUNDING)
    return np.where(is_exact, values, values * (1 + share * noise))


def run_in_float64(
    trial: Trial,
    wanted: Collection[Key],
    move: Callable[[int, Array], Array] | None = None,
    round_to: str | None = None,
    only: Collection[str] | None = None,
) -> Recording:
    """Run a trial's reference up to its update, fed the tensors of its real run.

    Args:
        trial: The trial.
        wanted: The tensors to keep.
        move: Changes each weight and each float tensor that is fed. It gets a number for each.
        round_to: A type to which each operator's result is rounded.
        only: Limits `move` to these weights and buffers.
    """
    runner = trial.stage.reference

    def moved(number: int, parts: Sequence[Array]) -> Array:
        assert move
        return move(number, parts[0].astype(np.float64)) if is_float(parts[0].dtype) else parts[0]

    moves_fed = move and only is None
    fed = {
        k: Source((k,), partial(moved, n) if moves_fed else None) for n, k in enumerate(trial.fed)
    }
    arrays: dict[Entry, Stored] = {}
    for number, (name, info) in enumerate(
        trial.structure.tensors.items() if move else (), len(fed)
    ):
        if info.is_weight if only is None else name in only:
            arrays[Entry(name)] = Arranged(
                [runner.state.arrays[Entry(name)]], partial(moved, number)
            )
    hook = Feeder(trial.recording.trace, fed, wanted, Store())
    plan = replace(
        plan_for(trial.scope), update=False, upcast=trial.types_to_upcast, round_to=round_to
    )
    segments = trial.recording.run.segments if trial.by_segments else None
    if segments and all(segments.evaluate([key], fed, arrays, plan, hook) for key in wanted):
        return Recording(hook.trace, trial.recording.run)
    state = replace(runner.state, arrays={**runner.state.arrays, **arrays})
    return Recording(hook.trace, runner.side.run(trial.stage.step, state, runner.batch, plan, hook))


@dataclass(frozen=True, eq=False)
class Alike:
    """The candidate's tensor in float64, so near the reference's that only the gap was kept."""

    digest: bytes
    shape: Shape
    dtype: np.dtype[Any]
    exact: Stored
    gap: Distance

    def load(self) -> Array:
        return self.exact.load()


class _Twins(Feeder):
    def __init__(self, trial: Trial, exact: Mapping[Key, Stored | None], store: Store) -> None:
        follower, stage = trial.follower, trial.stage
        recalls = follower.trace.recomputes
        super().__init__(trial.recording.trace, follower.forced, exact, store, stage.draws, recalls)
        # A function's results are also judged element by element.
        self._exact = {} if stage.reference.side.traits.function else exact

    def _keep(self, key: Key, array: Array) -> Stored:
        exact = self._exact.get(key) if array.nbytes >= _WORTH_DROPPING else None
        if exact and exact.shape == array.shape and exact.dtype == array.dtype == np.float64:
            gap = distance(array, exact.load())
            if not gap.misplaced and gap.error.times(gap.size * limits.FLOAT64_NOISE) <= 1:
                name = exact.digest + b"'" * bool(gap.error.peak)
                return Alike(name, array.shape, array.dtype, exact, gap)
        return super()._keep(key, array)


class Float64Runs:
    """A trial's runs in float64. Each is made when it is first needed, and keeps only `tensors`."""

    def __init__(self, trial: Trial, tensors: Sequence[Tensor], store: Store | None = None) -> None:
        self._trial, self._comparisons = trial, [tensor.comparison for tensor in tensors]
        self.failure: Failure | None = None
        self._store = store or Store()
        update = any(t.phase is Phase.UPDATE for t in tensors) and not trial.scope.untouched
        self._plan = replace(plan_for(trial.scope), update=update, upcast=trial.types_to_upcast)

    def _run(self, runner: Runner, plan: Plan, hook: Feeder) -> Recording:
        stage = self._trial.stage
        if stage.store.has_spilled:
            heap.trim()
        return Recording(
            hook.trace, runner.side.run(stage.step, runner.state, runner.batch, plan, hook)
        )

    def _run_reference(self, plan: Plan) -> Recording:
        trial = self._trial
        wanted = {key for comparison in self._comparisons for key in comparison.source.keys}
        stage, trace = trial.stage, trial.recording.trace
        # What a teacher makes is a given constant to a script that has computed it beforehand.
        calls = () if stage.repacked or not stage.taped else trace.callers.items()
        lone = {call for call, by in calls if not by and call.path.startswith(BESIDE)}
        made = (Site(Role.OUTPUT, *call) for call in lone - trial.follower.shared)
        given = (Key(site, slot) for site in made for slot in trace.sites.get(site, ()))
        shared = trial.fed | {key: Source((key,)) for key in given}

        def run(keys: Collection[Key], store: Store) -> Recording:
            hook = Feeder(trace, shared, keys, store, recalls=trace.recomputes)
            return self._run(stage.reference, plan, hook)

        found = None
        if stage.remembered and not plan.round_to:
            # The next candidate may differ in other tensors.
            every = {Key(site, slot) for site, slots in trace.sites.items() for slot in slots}
            way = stage.step, plan, frozenset(shared)
            found = stage.remembered.run(stage.reference, way, partial(run, every))
        found = found or run(wanted, self._store)
        self.failure = self.failure or found.run.failure
        return found

    @cached_property
    def _exact(self) -> Recording:
        self._trial.stage.progress("the reference in float64")
        return self._run_reference(self._plan)

    @cached_property
    def _twin(self) -> Recording:
        trial, wanted = (
            self._trial,
            {comparison.key: self.reference(comparison) for comparison in self._comparisons},
        )
        trial.stage.progress("the candidate in float64")
        hook = _Twins(trial, wanted, self._store)
        plan = replace(self._plan, bridged=trial.scope.bridged)
        twin = self._run(trial.stage.candidate, plan, hook)
        self.failure = self.failure or twin.run.failure
        return twin

    @cached_property
    def _modelled(self) -> Recording:
        precision = self._trial.run.precision
        self._trial.stage.progress(f"the reference rounded to {precision}")
        return self._run_reference(replace(self._plan, upcast=frozenset(), round_to=precision))

    @cached_property
    def stats(self) -> tuple[dict[str | None, OperatorStats], dict[str | None, OperatorStats]]:
        owners = self._trial.owners
        return owners.reference_stats(self._exact.run.stats), owners.candidate_stats(
            self._twin.run.stats
        )

    def _read(self, comparison: Comparison, recording: Recording) -> Stored | None:
        # Routing that depends on the values can come out in another shape.
        for key in comparison.source.keys:
            wide, real = recording.trace.get(key), self._trial.recording.trace.get(key)
            if not (wide and real and wide.shape == real.shape):
                return None
        return comparison.source.read(recording.trace)

    def reference(self, comparison: Comparison) -> Stored | None:
        return self._read(comparison, self._exact)

    def candidate(self, comparison: Comparison) -> Stored | None:
        twin, real = self._twin.trace.get(comparison.key), comparison.reference
        return twin if twin and real and twin.shape == real.shape else None

    def modelled(self, comparison: Comparison, narrowed: bool) -> Stored | None:
        """A foreign reference may work in float64, and then tells nothing of rounding itself."""
        needed = narrowed or self._trial.stage.reference.side.traits.foreign
        return self._read(comparison, self._modelled) if needed else None


class Float64Segments(Float64Runs):
    """Runs in float64 only the segments that made the tensors of one module.

    A constant gets no allowance for its rounding here, since the whole step may make it exactly.
    """

    def _run(self, runner: Runner, plan: Plan, hook: Feeder) -> Recording:
        trial = self._trial
        run = trial.run if runner is trial.stage.candidate else trial.recording.run
        if run.segments and run.segments.evaluate(hook.wanted, hook.sources, {}, plan, hook):
            return Recording(hook.trace, run)
        return Recording(Trace(), replace(run, failure=Failure(Phase.FORWARD, None, "")))

    def _run_reference(self, plan: Plan) -> Recording:
        trial = self._trial
        wanted = {key for comparison in self._comparisons for key in comparison.source.keys}
        hook = Feeder(trial.recording.trace, trial.fed, wanted, self._store, recalls=False)
        found = self._run(trial.stage.reference, plan, hook)
        self.failure = self.failure or found.run.failure
        return found

    @cached_property
    def stats(self) -> tuple[dict[str | None, OperatorStats], dict[str | None, OperatorStats]]:
        return defaultdict(OperatorStats), defaultdict(OperatorStats)
