"""The ruling on one tensor where there is no float64, and the floor comes from shaking."""

from collections.abc import Sequence
from statistics import median_low

import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import Norms, distance, is_float, ratio, tiniest, unit
from twinrun._judge.ruling import Context, Outcome, Ruling, Sample, judge, judge_kernel
from twinrun._side import Array

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def shake(values: Array, attempt: int) -> Array:
    """Give each value, or the next one up or down, as other rounding might have left it.

    The choice goes by the value, so that ties stay ties. Whole numbers were never rounded.
    """
    if not is_float(values.dtype):
        return values
    bits = np.array(values, order="C").view(f"u{values.dtype.itemsize}")
    with np.errstate(all="ignore"):
        mixed = (bits + np.uint64(attempt + 1)) * _MIXER
        mixed = ((mixed ^ (mixed >> np.uint64(31))) * _MIXER) >> np.uint64(33)
        moved = np.asarray(bits + (mixed % np.uint64(3)) - np.uint64(1)).astype(bits.dtype)
        stays = (values == np.round(values)) | ~np.isfinite(values)
    return np.where(stays, values, moved.view(values.dtype))


def judge_shaken(sample: Sample, shaken: Sequence[Array], context: Context) -> Ruling:
    """Rule on a tensor by a floor from the reference's shaken runs.

    `shaken` holds the tensor from each of the reference's shaken runs.
    """
    reference, candidate = sample.reference, sample.candidate
    if candidate.shape != reference.shape:
        return Ruling(Outcome.PLAIN)
    if not is_float(reference.dtype):
        # An index that rounding has flipped comes out right once the weights are nudged.
        same = np.array_equal(candidate, reference)
        return Ruling(Outcome.ROUNDING if same else Outcome.KERNEL, shaken=True)
    if not shaken:
        return judge(sample, context)
    real, grain = distance(candidate, reference), max(unit(reference.dtype), context.precision)
    moves = [distance(array, reference).error for array in shaken]
    moved = Norms(median_low(m.rms for m in moves), median_low(m.peak for m in moves))
    tiny = tiniest(reference.dtype)
    floor = moved.at_least(real.size * grain).at_least(Norms(tiny, tiny))
    outcome, allowed = judge_kernel(real, floor, None, grain, context)
    plausible = limits.PLAUSIBLE_UNITS * grain  # no floor excuses more than this does
    if outcome is not Outcome.KERNEL and real.error.times(real.size * plausible) > 1:
        scale = real.size.at_least(context.scale())
        if real.error.times(scale * plausible) > 1:
            outcome = Outcome.UNDECIDED
    line = ratio(allowed * floor.rms, real.size.rms)
    floors = real.error.times(floor)
    return Ruling(outcome, real.relative, floors, kernel_line=line, allowed=allowed, shaken=True)
