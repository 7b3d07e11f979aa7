"""Rounding or a bug? The ruling on one tensor that both sides computed from the same inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import (
    Distance,
    Norms,
    blocks,
    distance,
    is_float,
    ratio,
    tiniest,
    unit,
)
from twinrun._side import Array


class Outcome(Enum):
    ROUNDING = auto()
    LONG_SUM = auto()  # rounding, with accuracy lost
    UNDECIDED = auto()  # the deciding test was not possible
    KERNEL = auto()  # the same in float64, and too far apart in the real run
    FORMULA = auto()  # different in float64 too
    PLAIN = auto()  # different in a way that needs no floor: shape, presence, an exact bit


CLEARED = (Outcome.ROUNDING, Outcome.LONG_SUM)
GUILTY = (Outcome.KERNEL, Outcome.FORMULA, Outcome.PLAIN)


@dataclass(frozen=True)
class Sample:
    """One tensor from each run that could be made.

    A float64 run that is missing leaves a difference undecided, unless the candidate has none by
    its nature. It is then judged by the reference's floor alone, and no formula is tested.
    """

    reference: Array
    candidate: Array
    wide_reference: Array | None = None
    wide_candidate: Array | None = None
    modelled: Array | None = None  # the reference, rounded as a narrower candidate would be
    gap: Distance | None = None  # between the two in float64, if it has been measured
    candidate_upcasts: bool = True  # False: it has no float64, as a compiled or fused kernel

    def without_float64(self) -> "Sample":
        """The sample of a candidate that has no float64."""
        return replace(self, wide_candidate=None, gap=None, candidate_upcasts=False)


@dataclass(frozen=True)
class Context:
    """What the judge needs to know of the code that made a tensor."""

    precision: float = limits.FLOAT32  # the rounding unit of the coarser run
    narrowed: bool = False  # the candidate is meant to run in a narrower type
    terms: int = 1
    floors: float = limits.KERNEL_FLOORS
    rounded_constants: bool = False
    constants_share: float = 1  # of the floor that they cost, if their type is wider than the run's
    weights_floor: Norms | None = None  # how far rounding the module's weights alone moves it
    partly_upcasted: bool = False
    update_units: float = 0  # what one side's rounded settings cost, in units of the change
    terms_size: Callable[[], Norms] = Norms  # of what a statistic is taken over
    swept: bool = False  # the elements may be separate trials of one function
    scale: Callable[[], Norms] = Norms  # of the module's other tensors; costly, and seldom needed


@dataclass(frozen=True)
class Ruling:
    outcome: Outcome
    error: float | None = None  # as a share of the tensor's size
    floors: float | None = None
    formula_error: float | None = None  # the same share in float64, if both sides ran so
    formula_line: float | None = None  # the shares from which each test would have convicted
    kernel_line: float | None = None
    allowed: float | None = None  # the floors that the real run was allowed
    misplaced: bool = False  # by NaN or infinity, which are kept out of the error
    shaken: bool = False  # there was no float64 run, and the floor comes from shaking
    by_operators: bool = False  # there was no float64 run: the operators show the mathematics
    factor: tuple[str, float] | None = None  # on one of the reference's weights, which explains it


def judge(sample: Sample, context: Context) -> Ruling:
    reference, candidate = sample.reference, sample.candidate
    if candidate.shape != reference.shape:
        return Ruling(Outcome.PLAIN)
    if not is_float(reference.dtype):
        return _judge_integers(sample, context)
    real = distance(candidate, reference)
    if sample.wide_reference is None:
        return _judge_without_floor(real, context)

    grain = _grain(sample, context)
    floor = noise_floor(sample, context)
    allowed = _allowed_floors(grain, floor, real.size, context)
    ruling = Ruling(Outcome.ROUNDING, real.relative, real.error.times(floor), allowed=allowed)
    ruling = replace(ruling, misplaced=bool(real.misplaced))

    if not sample.candidate_upcasts:
        return _judge_real_run(ruling, _beside_model(real, sample), floor, grain, context)
    gap = None
    if sample.wide_candidate is not None:
        gap = sample.gap or distance(sample.wide_candidate, sample.wide_reference)
        ruling = _judge_formula(ruling, gap, floor, real.size, context)
        if ruling.outcome is Outcome.FORMULA:
            return ruling
        if context.swept and real.size.peak > limits.WIDE_RANGE and _hides_an_error(sample, grain):
            return replace(ruling, outcome=Outcome.FORMULA, floors=None)
    real = _beside_model(real, sample)
    outcome, allowed = judge_kernel(real, floor, gap, grain, context)
    if outcome is not Outcome.KERNEL and (gap is None or ruling.outcome is Outcome.UNDECIDED):
        outcome = Outcome.UNDECIDED
    line = ratio(allowed * floor.rms, real.size.rms)
    return replace(ruling, outcome=outcome, kernel_line=line)


def judge_by_units(sample: Sample, context: Context) -> Ruling | None:
    """Clear a tensor whose error is small even beside the least floor, of one rounding unit.

    The two sides must be known to compute the same function. None if it takes a measured floor.
    """
    reference, candidate = sample.reference, sample.candidate
    if candidate.shape != reference.shape or not is_float(reference.dtype):
        return None
    real, grain, tiny = (
        distance(candidate, reference),
        _grain(sample, context),
        tiniest(reference.dtype),
    )
    floor = (real.size * grain).at_least(Norms(tiny, tiny))
    outcome, allowed = judge_kernel(real, floor, None, grain, context)
    if outcome not in CLEARED:
        return None
    line, floors = ratio(allowed * floor.rms, real.size.rms), real.error.times(floor)
    return Ruling(
        outcome, real.relative, floors, kernel_line=line, allowed=allowed, by_operators=True
    )


def _beside_model(real: Distance, sample: Sample) -> Distance:
    """Ties that a narrow type makes, as in pooling, go the same way in the modelled run."""
    if sample.modelled is None or real.misplaced:
        return real
    found = distance(sample.candidate, sample.modelled)
    is_nearer = not found.misplaced and found.error.rms < real.error.rms
    return replace(real, error=found.error) if is_nearer else real


def _judge_real_run(
    ruling: Ruling, real: Distance, floor: Norms, grain: float, context: Context
) -> Ruling:
    """Rule on a candidate without float64, in which a formula shows no sooner than a kernel."""
    if grain == limits.FLOAT64:
        # Nothing finer measures a float64 reference's floor, so it is given float32's.
        floor = floor.at_least(real.size * limits.FLOAT32)
    outcome, allowed = judge_kernel(real, floor, None, grain, context)
    if outcome is Outcome.KERNEL and _is_cancellation(real, Norms(), grain, context):
        outcome = Outcome.ROUNDING
    line = ratio(allowed * floor.rms, real.size.rms)
    return replace(ruling, outcome=outcome, formula_line=line, kernel_line=line)


def noise_floor(sample: Sample, context: Context) -> Norms:
    """The reference's distance from its float64 run, and at least one rounding unit."""
    reference = sample.reference
    exact = reference if sample.wide_reference is None else sample.wide_reference
    error = distance(reference if sample.modelled is None else sample.modelled, exact)
    tiny = max(tiniest(a.dtype) for a in (reference, sample.candidate) if is_float(a.dtype))
    return error.error.at_least(error.size * _grain(sample, context)).at_least(Norms(tiny, tiny))


def _grain(sample: Sample, context: Context) -> float:
    """The rounding unit of the reference's type, or of the narrower one that was asked for."""
    stored_unit = unit(sample.reference.dtype)
    if context.narrowed:
        return max(stored_unit, context.precision)
    # A Python float or a float64 tensor in a float32 model was still computed from float32.
    return max(stored_unit, min(context.precision, limits.FLOAT32))


def _judge_formula(
    ruling: Ruling, gap: Distance, floor: Norms, size: Norms, context: Context
) -> Ruling:
    # Float64 runs agree as closely for a bfloat16 model as for any other, so the line is drawn
    # at the floor that float32 would have.
    in_float32 = floor * min(1.0, limits.FLOAT32 / context.precision)
    in_float32 = in_float32.at_least(size * limits.FLOAT32)

    def line(scale: Norms) -> Norms:
        plausible = in_float32.at_most(scale * (limits.PLAUSIBLE_UNITS * limits.FLOAT32))
        return (plausible * limits.FORMULA_FLOORS).at_least(scale * limits.FLOAT64_NOISE)

    drawn = line(size)
    if gap.error.times(drawn) > 1:
        drawn = line(size.at_least(context.scale()))
    if context.rounded_constants:
        plausible = floor.at_most(size * (limits.PLAUSIBLE_UNITS * limits.FLOAT32))
        plausible = plausible.at_least(context.weights_floor or size * context.precision)
        drawn = drawn.at_least(plausible * limits.CONSTANT_FLOORS * context.constants_share)
    ruling = replace(ruling, formula_error=gap.relative, formula_line=ratio(drawn.rms, size.rms))
    if not gap.misplaced and gap.error.times(drawn) <= 1:
        return ruling
    if context.partly_upcasted and gap.error.times(floor) <= limits.KERNEL_FLOORS:
        return replace(ruling, outcome=Outcome.UNDECIDED)
    return replace(ruling, outcome=Outcome.FORMULA)


def _hides_an_error(sample: Sample, grain: float) -> bool:
    """Whether some element is well beyond its own floor, and as far off in float64."""
    assert sample.wide_reference is not None and sample.wide_candidate is not None
    arrays = sample.reference, sample.candidate, sample.wide_reference, sample.wide_candidate
    with np.errstate(all="ignore"):
        for reference, candidate, exact, twin in blocks(*arrays):
            floor = np.maximum(np.abs(reference - exact), grain * np.abs(exact))
            line = np.maximum(limits.KERNEL_FLOORS * floor, limits.FORMULA_FLOORS * limits.FLOAT32)
            gap = twin - exact
            stays = np.abs(candidate - reference - gap) < limits.FLIP_SHRINKS_TO * np.abs(gap)
            if (stays & (np.abs(gap) > line) & (exact > -limits.MASK_VALUE)).any():
                return True
    return False


def _allowed_floors(grain: float, floor: Norms, size: Norms, context: Context) -> float:
    # A float32 tensor has the floor of a narrower type if TF32 or autocast has made it.
    grain = max(grain, min(context.precision, ratio(floor.rms, size.rms) / limits.KERNEL_FLOORS))
    # All further room is for sums. Kernels for 16-bit types add in float32, and earn none of it.
    room = max(context.floors, limits.long_sum_floors(context.terms))
    return max(limits.KERNEL_FLOORS, room * min(1.0, limits.FLOAT32 / grain))


def judge_kernel(
    real: Distance, floor: Norms, gap: Distance | None, grain: float, context: Context
) -> tuple[Outcome, float]:
    """The outcome in the real run, and the number of floors that it was allowed."""
    allowed, floors = _allowed_floors(grain, floor, real.size, context), real.error.times(floor)
    if real.misplaced:
        return Outcome.KERNEL, allowed
    if grain == limits.FLOAT64 and gap is not None:
        return Outcome.ROUNDING, allowed  # the real run is the float64 run, which has been judged
    if floors > allowed:
        cancels = gap is not None and _is_cancellation(real, gap.error, grain, context)
        # A mean near zero is rounded as its terms are, unless its kernel adds in float64.
        cancels = cancels or real.error.rms <= limits.FLOAT32 * context.terms_size().rms
        return Outcome.ROUNDING if cancels else Outcome.KERNEL, allowed
    if real.relative > limits.LARGEST_EXCUSE:
        scale = real.size.at_least(context.scale())
        if real.error.rms > limits.LARGEST_EXCUSE * scale.rms:
            return Outcome.UNDECIDED, allowed
    return Outcome.LONG_SUM if floors > context.floors else Outcome.ROUNDING, allowed


def _is_cancellation(real: Distance, gap: Norms, grain: float, context: Context) -> bool:
    """Whether a tensor is zero but for rounding, which the reference happens to escape."""
    scale = context.scale()
    noise = scale * (grain * limits.KERNEL_FLOORS)
    expected = gap * (limits.CANCELLATION_SPREAD * grain / limits.FLOAT64)
    if context.narrowed and not real.size.peak:
        # The kernel for a 16-bit type is other code, which float64 says nothing of.
        expected = expected.at_least(scale * limits.ACCURATE_SHARE)
    return (
        not real.misplaced
        and real.size.times(noise) <= 1
        and real.error.times(noise) <= 1
        and real.error.times(expected) <= 1
    )


def _judge_without_floor(real: Distance, context: Context) -> Ruling:
    gross = min(limits.GROSS_UNITS * context.precision, limits.GROSS_SHARE)
    scale = real.size.at_least(context.scale())
    guilty = real.misplaced or real.error.times(scale) > gross
    return Ruling(Outcome.PLAIN if guilty else Outcome.UNDECIDED, real.relative)


def _judge_integers(sample: Sample, context: Context) -> Ruling:
    share = float(np.mean(sample.candidate != sample.reference)) if sample.reference.size else 0.0
    exact, twin = sample.wide_reference, sample.wide_candidate
    if exact is None or (twin is None and sample.candidate_upcasts):
        return Ruling(Outcome.PLAIN if share else Outcome.ROUNDING)
    if twin is not None and not np.array_equal(twin, exact):
        return Ruling(Outcome.FORMULA)
    flips = min(limits.FLIP_UNITS * context.precision, limits.FLIP_SHARE)
    if sample.modelled is not None:
        flips = max(flips, 2 * float(np.mean(sample.modelled != sample.reference)))
    outcome = Outcome.ROUNDING if share <= flips else Outcome.KERNEL
    return Ruling(outcome, formula_error=None if twin is None else 0.0)
