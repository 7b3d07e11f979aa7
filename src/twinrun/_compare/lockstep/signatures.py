"""What the operators of a module's two segments say about its mathematics, before any float64."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge import limits
from twinrun._side import Key, Signature, Stored
from twinrun._trace.trace import Source

_SAMPLE = 1024
_FEW_VALUES = 3  # as -1, 0 and 1


@dataclass(frozen=True)
class Likeness:
    """How the candidate's segment stands to the reference's."""

    is_same: bool = False  # the same operators and constants, on the same inputs
    form: Hashable = None  # one test in float64 serves all pairs of segments that have it


def has_segments(trial: Trial) -> bool:
    """Whether both runs come in pieces that are short, and tell all that there is to know."""
    is_local = trial.scope == Scope() and trial.follower.steered and not trial.stage.tokens
    has_both = bool(trial.recording.run.segments and trial.run.segments)
    return is_local and has_both and not trial.stage.candidate.side.traits.exact


def likeness(trial: Trial, tensors: Sequence[Tensor]) -> Likeness | None:
    """Compare the segments that made one module's tensors. None if they may leave something out."""
    runs, forced = (trial.recording.run, trial.run), trial.follower.forced
    assert runs[0].segments and runs[1].segments
    keys = [key for tensor in tensors for key in tensor.comparison.source.keys]
    reference = runs[0].segments.signature(keys, trial.fed)
    candidate = runs[1].segments.signature([tensor.comparison.key for tensor in tensors], forced)
    if not (reference and candidate):
        return None
    inputs = _inputs(trial, reference, trial.fed), _inputs(trial, candidate, forced)
    digests = [[stored.digest if stored else None for stored in side] for side in inputs]
    is_same = reference.operators == candidate.operators and digests[0] == digests[1]
    if is_same and reference.kernels == candidate.kernels and _lacks_a_cause(trial, tensors):
        return None
    # A narrow type has tests of its own, and a float64 model is owed a finer line.
    if trial.precision != limits.FLOAT32 or not trial.is_wide(tensors[0].owner):
        return Likeness()
    if is_same or not (reference.is_multilinear and candidate.is_multilinear):
        return Likeness(is_same)
    # Such a pair has no threshold or eps that another layer's values could bring into play. But a
    # bias of zeros or a mask may hide a term, and so may what only one side is given.
    shared, numbers = {*digests[0]} & {*digests[1]}, dict[object, int]()
    wiring = tuple(
        numbers.setdefault(digest, len(numbers))
        if digest in shared and _is_generic(stored)
        else digest
        for side in zip(inputs, digests, strict=True)
        for stored, digest in zip(*side, strict=True)
    )
    return Likeness(form=(reference.operators, candidate.operators, wiring))


def _inputs(trial: Trial, signature: Signature, fed: Mapping[Key, Source]) -> list[Stored | None]:
    trace = trial.recording.trace
    return [
        fed[given].read(trace) if isinstance(given, Key) else given for given in signature.inputs
    ]


def _lacks_a_cause(trial: Trial, tensors: Sequence[Tensor]) -> bool:
    """Equal kernels give equal bits, unless some code out of sight has had a part."""
    sides = trial.stage.reference.side, trial.stage.candidate.side
    differs = not all(tensor.comparison.identical for tensor in tensors)
    return differs and not any(side.variants for side in sides)


def _is_generic(stored: Stored | None) -> bool:
    """Whether its values are indices, or so varied that no term can vanish or repeat by them."""
    if stored is None or stored.dtype.kind in "iu":
        return bool(stored)
    corner, shape = stored.load(), stored.shape
    for axis, length in enumerate(shape):  # `take` leaves the rest of a tensor on its GPU
        rows = _SAMPLE // max(math.prod(shape[axis + 1 :]), 1)
        corner = corner.take(range(min(length, max(rows, 1))), axis)
    return len(np.unique(corner.astype(float))) > _FEW_VALUES
