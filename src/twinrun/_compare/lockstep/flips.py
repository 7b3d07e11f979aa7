"""Gradients in a network so large that rounding flips some ReLU in every run.

Nudging the weights then only trades one flip for another. Such an error differs from nudge to
nudge, and the reference's own gradient moves as far when its forward pass is shaken by rounding.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._report import Phase
from twinrun._side import Array, Key


def _error(tensor: Tensor) -> Array | None:
    reference, candidate = tensor.comparison.reference, tensor.comparison.candidate
    if not (
        reference and candidate and reference.shape == candidate.shape and is_float(reference.dtype)
    ):
        return None
    with np.errstate(all="ignore"):
        return np.subtract(candidate.load(), reference.load(), dtype=np.float64)


def is_steady(first: Tensor, again: Tensor) -> bool:
    """Whether a nudged run has much the same error, as a bug's would be."""
    before, after = _error(first), _error(again)
    if before is None or after is None or before.shape != after.shape:
        return True
    found = distance(after, before)
    return bool(found.misplaced) or found.relative <= limits.FLIP_SHRINKS_TO


def everyday_flips(trial: Trial, tries: Mapping[Key, Sequence[Tensor]]) -> set[Key]:
    """Find the errors that come from a flipped ReLU or top-k in every run.

    `tries` holds each suspect in the real run, and then in each nudged one.
    """
    least = {}
    for key, (first, *nudged) in tries.items():
        if first.phase is Phase.BACKWARD and not all(is_steady(first, t) for t in nudged):
            least[key] = min(_relative(tensor) for tensor in (first, *nudged))
    terms = max((stats.forward_terms for stats in trial.recording.run.stats.values()), default=1)
    floors = max(limits.OPAQUE_FLOORS, limits.long_sum_floors(terms))
    share = max(min(floors * limits.FLOAT32, limits.NUDGE), trial.precision)
    flips: set[Key] = set()
    for attempt in range(limits.NUDGES):
        if not least.keys() - flips:
            break
        shaken = trial.stage.nudged(attempt, trial.precision, share=share).record(trial.scope)
        for key in least.keys() - flips:
            comparison = tries[key][0].comparison
            moved, reference = comparison.source.read(shaken.trace), comparison.reference
            if not (moved and reference and moved.shape == reference.shape):
                continue
            if least[key] <= distance(moved.load(), reference.load()).relative:
                flips.add(key)
    return flips


def _relative(tensor: Tensor) -> float:
    reference, candidate = tensor.comparison.reference, tensor.comparison.candidate
    if not (reference and candidate and reference.shape == candidate.shape):
        return np.inf
    found = distance(candidate.load(), reference.load())
    return np.inf if found.misplaced else found.relative
