"""A trial's two sides in float64, and its reference in a narrower type, fed as the trial was."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from twinrun._drivers.tapped.follower import Comparison
from twinrun._drivers.tapped.stage import Recording, Runner, plan_for
from twinrun._drivers.tapped.taps import Feeder
from twinrun._report import Phase
from twinrun._side import Failure, Plan, Stored, Work
from twinrun._trace.store import Store
from twinrun._trace.trace import Source

if TYPE_CHECKING:
    from twinrun._drivers.tapped.trial import Tensor, Trial


def types_to_widen(trial: "Trial") -> frozenset[str]:
    work = trial.recording.run.work
    types = {trial.run.precision, trial.recording.run.precision}
    # In a model that is float64 throughout, a cast to float32 is part of the function.
    if types.union(*(work[path].types for path in work if path is not None)) != {"float64"}:
        types = types.union(["float32"], *(own.types for own in work.values()))
    return frozenset(types)


class Widening:
    """Each run is made when it is first needed, and keeps only `tensors`."""

    def __init__(self, trial: "Trial", tensors: Sequence["Tensor"]) -> None:
        self._trial, self._comparisons = trial, [tensor.comparison for tensor in tensors]
        self.failure: Failure | None = None
        self._store = Store()
        update = any(t.phase is Phase.UPDATE for t in tensors) and not trial.scope.untouched
        self._plan = replace(plan_for(trial.scope), update=update, widen=types_to_widen(trial))

    def _run(self, runner: Runner, plan: Plan, tap: Feeder) -> Recording:
        run = runner.side.run(self._trial.stage.step, runner.state, runner.batch, plan, tap)
        self.failure = self.failure or run.failure
        return Recording(tap.trace, run)

    def _run_reference(self, plan: Plan) -> Recording:
        trial = self._trial
        shared = {key: Source((key,)) for s in trial.follower.forced.values() for key in s.keys}
        wanted = {key for comparison in self._comparisons for key in comparison.source.keys}
        tap = Feeder(trial.recording.trace, shared, wanted, self._store)
        return self._run(trial.stage.reference, plan, tap)

    @cached_property
    def _exact(self) -> Recording:
        self._trial.stage.progress("the reference in float64")
        return self._run_reference(self._plan)

    @cached_property
    def _twin(self) -> Recording:
        trial, wanted = self._trial, {comparison.key for comparison in self._comparisons}
        trial.stage.progress("the candidate in float64")
        forced, draws = trial.follower.forced, trial.stage.draws
        tap = Feeder(trial.recording.trace, forced, wanted, self._store, draws)
        return self._run(
            trial.stage.candidate, replace(self._plan, bridged=trial.scope.bridged), tap
        )

    @cached_property
    def _modelled(self) -> Recording:
        precision = self._trial.run.precision
        self._trial.stage.progress(f"the reference rounded to {precision}")
        return self._run_reference(replace(self._plan, widen=frozenset(), round_to=precision))

    @cached_property
    def work(self) -> tuple[dict[str | None, Work], dict[str | None, Work]]:
        owners = self._trial.owners
        return owners.reference_work(self._exact.run.work), owners.candidate_work(
            self._twin.run.work
        )

    def _read(self, comparison: Comparison, recording: Recording) -> Stored | None:
        # Routing that depends on the values can come out in another shape.
        for key in comparison.source.keys:
            own, theirs = recording.trace.get(key), self._trial.recording.trace.get(key)
            if not (own and theirs and own.shape == theirs.shape):
                return None
        return comparison.source.read(recording.trace)

    def reference(self, comparison: Comparison) -> Stored | None:
        return self._read(comparison, self._exact)

    def candidate(self, comparison: Comparison) -> Stored | None:
        twin, real = self._twin.trace.get(comparison.key), comparison.reference
        return twin if twin and real and twin.shape == real.shape else None

    def modelled(self, comparison: Comparison) -> Stored | None:
        """A foreign reference may work in float64, and then tells nothing of rounding itself."""
        trial = self._trial
        needed = trial.narrowed or trial.stage.reference.side.traits.foreign
        return self._read(comparison, self._modelled) if needed else None
