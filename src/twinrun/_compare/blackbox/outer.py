"""One step of an opaque candidate, judged at its outer tensors: floor, nudges, then float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from twinrun._compare.lockstep.faults import is_ignored
from twinrun._compare.lockstep.flips import everyday_flips, is_steady
from twinrun._compare.lockstep.float64_runs import Float64Runs
from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.judging import rule_on_absence
from twinrun._compare.lockstep.runner import Recording
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._graph import Float64
from twinrun._judge import limits
from twinrun._judge.outer import Reading, judge_rough_float64, read, read_update, went_away
from twinrun._judge.ruling import CLEARED, Context, Outcome, Ruling, Sample, judge
from twinrun._report import Phase
from twinrun._side import Key
from twinrun._trace.store import Store
from twinrun._trace.trace import loaded

OUTER = Scope(depth=0, inputs_after=True)


class Outer:
    def __init__(self, stage: Stage, recording: Recording, keep: Store | None = None) -> None:
        self.trial = Trial(stage, OUTER, recording, keep)
        self.differing = [t for t in self.trial.tensors if not t.comparison.identical]

    @cached_property
    def wide(self) -> Float64Runs:
        return Float64Runs(self.trial, self.differing)

    def sample(self, tensor: Tensor, both_wide: bool = False) -> Sample:
        reference, candidate = tensor.comparison.reference, tensor.comparison.candidate
        assert reference and candidate
        exact = self.wide.reference(tensor.comparison)
        twin = self.wide.candidate(tensor.comparison) if both_wide else None
        adds_tf32 = self.trial.uses_tf32 and self.trial.narrowed
        modelled = self.wide.modelled(tensor.comparison, True) if adds_tf32 else None
        wide = loaded(exact), loaded(twin), loaded(modelled)
        return Sample(reference.load(), candidate.load(), *wide)

    def context(self, tensor: Tensor) -> Context:
        stats = self.trial.recording.run.stats.values()
        terms = [module_stats.forward_terms for module_stats in stats]
        terms += [
            module_stats.backward_terms for module_stats in stats if tensor.phase is Phase.BACKWARD
        ]
        return Context(
            precision=self.trial.precision,
            narrowed=self.trial.narrowed,
            terms=max(terms, default=1),
            scale=lambda: self.trial.scale(tensor.phase, tensor.owner),
        )

    def read(self, tensor: Tensor) -> Reading:
        comparison = tensor.comparison
        if comparison.reference is None or comparison.candidate is None:
            ruling = rule_on_absence(comparison)
            return Reading(ruling, plain=ruling.outcome is Outcome.ROUNDING)
        sample, context = self.sample(tensor), self.context(tensor)
        if tensor.phase is not Phase.UPDATE:
            return read(sample, context, is_output=tensor.phase is Phase.FORWARD)
        return read_update(sample, self.trial.before_update(comparison), context)


@dataclass(frozen=True)
class Means:
    """What a candidate allows of the two tests that follow the floor."""

    float64: Float64
    has_own_weights: bool  # so only the inputs can be nudged
    only_in_doubt: bool = False  # float64 is run only for what the real run does not clear
    upcasted_all: Callable[[], bool] = lambda: True  # every operator, in its latest float64 run


def settle(outer: Outer, means: Means, ignore: tuple[str, ...]) -> list[Tensor]:
    """Every tensor whose bits differ, with its ruling."""
    tensors = {t.comparison.key: t for t in outer.differing}
    readings = {key: outer.read(tensor) for key, tensor in tensors.items()}
    rulings = {key: reading.ruling for key, reading in readings.items()}
    doubtful = {k for k, t in tensors.items() if not (readings[k].plain or is_ignored(t, ignore))}
    doubtful = _nudge(outer, means, {key: readings[key] for key in doubtful}, rulings)

    def is_guilty(key: Key) -> bool:
        return rulings[key].outcome in (Outcome.KERNEL, Outcome.PLAIN)

    for key in filter(is_guilty, doubtful):
        rulings[key] = replace(rulings[key], outcome=Outcome.PLAIN)
    convicted = any(map(is_guilty, doubtful))
    # In a 16-bit type most bugs are under two floors, and only float64 can show them.
    always = means.float64 is Float64.EXACT or _is_coarse(outer)
    always &= not means.only_in_doubt
    for key, tensor in () if convicted else tensors.items():
        both = tensor.comparison.reference and tensor.comparison.candidate
        if both and tensor.phase is not Phase.UPDATE and (always or doubtful):
            rulings[key] = _in_float64(outer, means, tensor, rulings[key], key in doubtful)
    return [replace(tensor, ruling=rulings[key]) for key, tensor in tensors.items()]


def _is_coarse(outer: Outer) -> bool:
    """TF32 does not count, since such a step is examined again without it."""
    return outer.trial.precision > limits.FLOAT32 and not outer.trial.uses_tf32


def _nudge(
    outer: Outer, means: Means, doubtful: dict[Key, Reading], rulings: dict[Key, Ruling]
) -> set[Key]:
    """Clear what goes away when the weights move, and give the rest their mildest outcome."""
    trial = outer.trial
    tries = {t.comparison.key: [t] for t in outer.differing if t.comparison.key in doubtful}
    for attempt in range(limits.NUDGES):
        if not tries:
            break
        stage = trial.stage.nudged(attempt, trial.precision, weights=not means.has_own_weights)
        again = Outer(stage, stage.record(OUTER))
        if again.trial.run.failure or again.trial.recording.run.failure:
            break
        for tensor in (t for t in again.trial.tensors if t.comparison.key in tries):
            key = tensor.comparison.key
            tries[key].append(tensor)
            now = None if tensor.comparison.identical else again.read(tensor)
            if now is None or went_away(doubtful[key], now):
                rulings[key] = replace(rulings[key], outcome=Outcome.ROUNDING)
                del tries[key]
            elif now.ruling.outcome in CLEARED:
                # The very same error is not excused by a floor that a flip has swollen.
                swollen = (now.ruling.floors or 0) < limits.UNSTEADY_SHARE * (
                    rulings[key].floors or 0
                )
                if not (swollen and is_steady(tries[key][0], tensor)):
                    rulings[key] = replace(rulings[key], outcome=now.ruling.outcome)
    guilty = {key: found for key, found in tries.items() if rulings[key].outcome is Outcome.KERNEL}
    for key in everyday_flips(trial, guilty):
        rulings[key] = replace(rulings[key], outcome=Outcome.ROUNDING)
    return set(tries)


def _in_float64(
    outer: Outer, means: Means, tensor: Tensor, ruling: Ruling, doubtful: bool
) -> Ruling:
    sample, context = outer.sample(tensor, both_wide=True), outer.context(tensor)
    if sample.wide_reference is None or sample.wide_candidate is None:
        outer.trial.wide_failure = outer.wide.failure
        unexplained = doubtful and (ruling.floors or math.inf) > limits.UNHOOKED_FLOORS
        return (
            replace(ruling, outcome=Outcome.UNDECIDED)
            if unexplained or _is_coarse(outer)
            else ruling
        )
    if means.float64 is not Float64.EXACT:
        rough = judge_rough_float64(ruling, sample, context, means.float64 is Float64.ROUNDED)
        if means.upcasted_all():
            return rough
        # Operators that kept their type may be as far off as in the real run. Only a 16-bit
        # candidate's line is wide enough for that.
        if rough.outcome is Outcome.FORMULA and context.precision > limits.FLOAT32:
            return replace(ruling, outcome=Outcome.PLAIN)
        return ruling
    reference, candidate = (
        set().union(*(stats.constants for stats in side.values())) for side in outer.wide.stats
    )
    strict = judge(sample, replace(context, rounded_constants=reference != candidate))
    if strict.outcome is Outcome.FORMULA:
        return strict
    if any(stats.not_upcasted for side in outer.wide.stats for stats in side.values()):
        return ruling
    return replace(ruling, formula_error=strict.formula_error, formula_line=strict.formula_line)
