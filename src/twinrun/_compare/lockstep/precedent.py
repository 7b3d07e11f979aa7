"""A short way through rule 2, for a large model: what float64 has cleared is not upcast again.

A ruling carries over to a later step only if both sides compute the same functions as they did
then, and every tensor's error is about what it was. Anything else is examined in full.
"""

import math
from dataclasses import dataclass, replace

from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.state import distance_between
from twinrun._judge import limits
from twinrun._judge.distance import Distance, is_float
from twinrun._judge.ruling import Outcome, Ruling
from twinrun._judge.standing import judge_by_precedent
from twinrun._report import Phase
from twinrun._side import Key, Stored, Transcript

_CLEARED = (Outcome.ROUNDING, Outcome.LONG_SUM)


@dataclass(frozen=True)
class _Functions:
    """What decides which functions the two sides compute."""

    transcripts: tuple[Transcript, Transcript]
    unshared: frozenset[bytes]  # tensors that one side holds, and the other is not given
    uniform: frozenset[str]  # such as a mask of ones or a gate of zeros, which hide formulas


def _functions_of(trial: Trial) -> _Functions | None:
    reference, candidate, stage = trial.recording.run.transcript, trial.run.transcript, trial.stage
    # Another threshold on one side would show only at a step whose values reach it.
    if not (reference and candidate) or reference.piecewise != candidate.piecewise:
        return None
    if trial.scope != Scope() or not _is_float32(trial):
        return None
    uniform = (name for name, stored in stage.reference.given() if _is_uniform(stored))
    return _Functions((reference, candidate), _unshared(stage), frozenset(uniform))


def _is_float32(trial: Trial) -> bool:
    """A narrower type's rounding can hide a formula, and a float64 model is owed a finer line."""
    types = {kind for side in trial.stats for stats in side.values() for kind in stats.types}
    return trial.precision == limits.FLOAT32 and types <= {"float32", "float64"}


def _unshared(stage: Stage) -> frozenset[bytes]:
    links = stage.pairing.tensors
    reference, candidate = (
        {stored.digest for name, stored in runner.given() if name not in paired}
        for runner, paired in (
            (stage.reference, {name for link in links.values() for name in link.names}),
            (stage.candidate, links.keys()),
        )
    )
    return frozenset(reference ^ candidate)


def _is_uniform(stored: Stored) -> bool:
    if not math.prod(stored.shape):
        return False
    flat = stored.load().reshape(-1)
    if flat.size == 1:
        return bool(flat[0] == 0)
    return bool(flat[0] == flat[-1] and (flat == flat[0]).all())


def _distance(tensor: Tensor) -> Distance | None:
    return distance_between(tensor.comparison.reference, tensor.comparison.candidate)


class Precedents:
    """The rulings that float64 has given in one comparison's earlier steps."""

    def __init__(self) -> None:
        self._functions: _Functions | None = None
        self._rulings: dict[Key, tuple[Distance, Ruling]] = {}
        self.hooks_are_harmless = (
            False  # hooks changed nothing in the last step that was examined in full
        )

    def learn(self, trial: Trial, judged: list[Tensor], hooks_are_harmless: bool) -> None:
        """From a step that was examined in full."""
        if not judged or (functions := _functions_of(trial)) is None:
            return
        if functions != self._functions:
            self._functions, self._rulings = functions, {}
        self.hooks_are_harmless = hooks_are_harmless
        wrong = {tensor.group for tensor in judged if tensor.ruling.outcome not in _CLEARED}
        for tensor in judged:
            self._rulings.pop(tensor.key, None)
            if tensor.group not in wrong and all(tensor.wide) and (found := _distance(tensor)):
                self._rulings[tensor.key] = found, tensor.ruling

    def carry_over(self, trial: Trial) -> list[Tensor] | None:
        """What `Trial.judge` would give, if precedents settle all of it."""
        if not (self._rulings and (suspects := trial.suspects())):
            return None
        if _functions_of(trial) != self._functions:
            return None
        judged = []
        for tensor in suspects:
            if (ruling := self._rule(tensor)) is None:
                return None
            judged.append(replace(tensor, ruling=ruling))
        return judged

    def _rule(self, tensor: Tensor) -> Ruling | None:
        reference = tensor.comparison.reference
        # An update takes other numbers at each step: its rate, its bias correction.
        if tensor.phase is Phase.UPDATE:
            return None
        if tensor.comparison.identical and not (reference and is_float(reference.dtype)):
            return tensor.ruling
        now = _distance(tensor) if tensor.key in self._rulings else None
        return judge_by_precedent(now, *self._rulings[tensor.key]) if now else None
