"""The examination of a step that a script has taken, where only tapes can be run again."""

from dataclasses import replace
from functools import cached_property

from twinrun._compare.lockstep.examine import Examination
from twinrun._compare.lockstep.faults import Fault, Place
from twinrun._compare.lockstep.flips import is_steady
from twinrun._compare.lockstep.follower import UNTOUCHED_FORWARD, Scope
from twinrun._compare.lockstep.judging import judge_trial
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge.ruling import GUILTY, Outcome
from twinrun._report import Phase

_SEEN_IN_REAL_RUN = (Outcome.KERNEL, Outcome.PLAIN, Outcome.UNDECIDED)


class TapedExamination(Examination):
    def __init__(self, first: Trial, ignore: tuple[str, ...], known: set[Place]) -> None:
        super().__init__(first.stage, ignore, known)
        self._first = first

    def _lockstep(self) -> Trial:
        trial = self._first
        if self._has_other_passes(trial):
            again = self._try(replace(trial.scope, steered=False))
            return trial if again.run.failure else again
        return self._past_the_outputs(trial)

    def _bridge(self, trial: Trial, keep: object = None) -> Trial:
        return trial  # that was done as the script ran

    @cached_property
    def _is_faithful(self) -> bool:
        """Say whether the tape shows the script's differences. Only then can it clear them."""
        result = self._result
        again = self._try(result.trial.scope)
        tensors = {t.comparison.key: t for t in again.tensors}
        return not again.run.failure and all(
            t.comparison.key in tensors and is_steady(t, tensors[t.comparison.key])
            for t in result.judged
            if t.ruling.outcome in _SEEN_IN_REAL_RUN and t.phase is not Phase.UPDATE
        )

    def _without_flips(self, trial: Trial, tensors: list[Tensor], floors: float) -> list[Tensor]:
        suspects = [t for t in tensors if t.phase is not Phase.UPDATE]
        if not any(t.ruling.outcome in (Outcome.KERNEL, Outcome.UNDECIDED) for t in suspects):
            return tensors
        kept = super()._without_flips(trial, suspects, floors) if self._is_faithful else suspects
        return [t for t in tensors if t.phase is Phase.UPDATE or t in kept]

    def _retry(self, scope: Scope, floors: float) -> list[Fault] | None:
        if not self._is_faithful:
            return None
        trial = self._try(scope)
        return (
            None if trial.run.failure else self._settle(trial, judge_trial(trial, floors), floors)
        )

    def _confirm_untouched(self, faults: list[Fault]) -> list[Fault]:
        """A script's hooks share its memory, so they hide no change that is made in place."""
        if self._stage.tokens:
            return super()._confirm_untouched(faults)
        if any(t.phase is Phase.DATA and t.ruling.outcome in GUILTY for t in self._result.judged):
            # The targets were not replaced along with the inputs.
            steered, free = self._result.trial.follower.steered, self._try(UNTOUCHED_FORWARD)
            self._result.untouched = None if free.run.failure else free  # for the script's own loss
            return [f for f in faults if f.phase not in _AFTER_TARGETS or (steered and f.owner)]
        return self._trace_to_outputs(faults)

    def _drop_unsteady(self, faults: list[Fault]) -> list[Fault]:
        return faults  # the recorded script cannot be asked to repeat


_AFTER_TARGETS = (Phase.LOSS, Phase.BACKWARD)
