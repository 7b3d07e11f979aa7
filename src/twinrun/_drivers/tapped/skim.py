"""A step that follows one with equal bits, at the cost of one run of each side.

Both run untouched, and only digests are kept: of what enters and leaves each module, and of the
loss, the weights' gradients and the update. If any differs, the step is examined in full.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinrun._drivers.tapped.examine import Result
from twinrun._drivers.tapped.follower import Scope
from twinrun._drivers.tapped.stage import Stage
from twinrun._drivers.tapped.trial import Trial
from twinrun._side import Array, Shape, Stored
from twinrun._trace.store import Store, digest

_SKIM = Scope(passive=True)
_SMALL = 4096


class _NotKept(Exception):
    """Only a difference makes anyone ask for values."""


@dataclass(frozen=True, eq=False)
class _Digest:
    digest: bytes
    shape: Shape
    dtype: np.dtype[Any]

    def load(self) -> Array:
        raise _NotKept


class _DigestStore(Store):
    def keep(self, array: Array, known_digest: bytes | None = None) -> Stored:
        if array.nbytes <= _SMALL:
            return super().keep(array, known_digest)
        return _Digest(known_digest or digest(array), array.shape, array.dtype)


def may_be_skimmed_after(result: Result) -> bool:
    trial = result.trial
    sides = trial.stage.reference.side, trial.stage.candidate.side
    is_plain = trial.scope == Scope() and trial.follower.calls.in_step
    agreed = not (result.bits_differ or result.judged or result.faults or result.failure)
    return is_plain and agreed and all(side.traits.skims for side in sides)


def skim(stage: Stage, skipped: int) -> Result | None:
    """None unless every bit is equal. `skipped` tensors had no twin in the last full step."""
    stage, keep = replace(stage, store=_DigestStore(), draws={}), Store()
    try:
        recording = stage.record(_SKIM, keep)
        if recording.run.failure or recording.trace.not_finite:
            return None
        trial = Trial(stage, _SKIM, recording, keep)
    except _NotKept:
        return None
    follower = trial.follower
    if trial.run.failure or trial.has_suspects or not follower.calls.in_step:
        return None
    # What only one side shows was never compared.
    if follower.misfits or follower.skipped > skipped:
        return None
    return Result(trial)
