"""The ruling on the outer tensors of a candidate that cannot be hooked, where errors compound."""

import math
from dataclasses import dataclass, replace

from twinrun._judge import limits
from twinrun._judge.distance import Norms, distance, is_float, ratio, unit
from twinrun._judge.ruling import CLEARED, Context, Outcome, Ruling, Sample, judge, noise_floor
from twinrun._judge.update import judge_update
from twinrun._side import Array


@dataclass(frozen=True)
class Reading:
    """One tensor in one real run."""

    ruling: Ruling  # by the floor alone, with room for long sums
    plain: bool  # small both in floors and beside the tensor, so no swollen floor is hiding it


def read(sample: Sample, context: Context, is_output: bool = False) -> Reading:
    if sample.wide_reference is None:
        return Reading(judge(sample, context), plain=False)
    context = replace(context, floors=limits.OPAQUE_FLOORS)
    ruling = judge(sample.without_float64(), context)
    if (floors := ruling.floors) is None:
        return Reading(ruling, plain=ruling.outcome is Outcome.ROUNDING)
    real = distance(sample.candidate, sample.reference)
    is_wide = is_output and context.precision <= limits.FLOAT32 and ruling.outcome in CLEARED
    if is_wide and real.error.rms > limits.MEANT_ROUNDING * context.scale().rms:
        ruling = replace(ruling, outcome=Outcome.KERNEL, floors=None)
    if ruling.outcome is not Outcome.ROUNDING:
        return Reading(ruling, plain=False)
    share = limits.PLAUSIBLE_UNITS * max(context.precision, unit(sample.reference.dtype))
    small = real.relative <= share or real.error.rms <= share * context.scale().rms
    noise = floors > limits.OPAQUE_FLOORS  # and cleared, as pure cancellation
    return Reading(ruling, plain=small and (noise or floors <= limits.KERNEL_FLOORS))


def read_update(sample: Sample, before: Array | None, context: Context) -> Reading:
    """Judge a compiled optimizer's update, which has no float64."""
    ruling = judge_update(sample.without_float64(), before, context)
    has_floor = sample.wide_reference is not None
    is_small = (ruling.error or math.inf) <= limits.COMPILED_UPDATE_UNITS * limits.FLOAT32
    if is_small or (has_floor and ruling.outcome is Outcome.UNDECIDED):
        ruling = replace(ruling, outcome=Outcome.ROUNDING)
    return Reading(ruling, plain=ruling.outcome is Outcome.ROUNDING)


def went_away(before: Reading, after: Reading) -> bool:
    """Whether nudged weights removed an error, and did not merely swell its floor."""
    errors = before.ruling.error, after.ruling.error
    if errors[0] is None or errors[1] is None:
        return after.plain
    return after.plain and errors[1] <= errors[0] * limits.FLIP_SHRINKS_TO


def judge_rough_float64(ruling: Ruling, sample: Sample, context: Context, rounded: bool) -> Ruling:
    """A float64 run in which some float32 may survive. It can convict, and cannot acquit."""
    exact, twin = sample.wide_reference, sample.wide_candidate
    assert exact is not None and twin is not None
    if not is_float(exact.dtype):
        same = rounded or bool((exact == twin).all())
        return ruling if same else replace(ruling, outcome=Outcome.FORMULA)
    gap, floor = distance(twin, exact), noise_floor(sample, context)
    if not rounded:
        floor = floor * min(1.0, limits.FLOAT32 / context.precision)
        scale = gap.size.at_least(context.scale())
        floor = floor.at_most(scale * (limits.PLAUSIBLE_UNITS * limits.FLOAT32))
    line = floor.at_least(gap.size * limits.FLOAT32) * limits.OPAQUE_FORMULA_FLOORS
    ruling = replace(ruling, formula_line=ratio(line.rms, gap.size.rms))
    if gap.misplaced or gap.error.times(line) > 1:
        return replace(ruling, outcome=Outcome.FORMULA, formula_error=gap.relative)
    return ruling


def still_shows(candidate: Array, reference: Array, error: Norms, noise: Norms) -> bool:
    """Whether a run of part of the candidate has a fair share of the whole candidate's `error`."""
    if candidate.shape != reference.shape:
        return True
    if not is_float(reference.dtype):
        return bool((candidate != reference).any())
    found = distance(candidate, reference)
    line = (error * limits.PART_SHARE).at_least(noise).at_most(error * limits.FLIP_SHRINKS_TO)
    return bool(found.misplaced) or found.error.times(line if error.peak else noise) > 1
