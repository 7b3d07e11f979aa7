"""The ruling on an optimizer's update, which is judged in each element's own rounding units."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import Norms, blocks, distance, is_float, ratio, tiniest, unit
from twinrun._judge.ruling import Context, Outcome, Ruling, Sample, judge
from twinrun._judge.spreading import loops_for, spread
from twinrun._side import Array


def judge_update(sample: Sample, before: Array | None, context: Context) -> Ruling:
    """Rule on one tensor of an optimizer's update.

    `before` is the tensor before the update, if it existed. Errors are shares of the change.
    """
    reference, candidate, exact = sample.reference, sample.candidate, sample.wide_reference
    floats = is_float(reference.dtype) and is_float(candidate.dtype)
    if exact is None or not floats or candidate.shape != reference.shape:
        return judge(sample, context)
    if before is None or before.shape != reference.shape:
        before = np.zeros_like(reference)
    change = distance(exact, before).error
    real = distance(candidate, reference)
    units = _worst_units(sample, exact, before, change.rms, context)
    error = ratio(real.error.rms, change.rms or real.size.rms)
    ruling = Ruling(Outcome.ROUNDING, error, units, allowed=limits.UPDATE_UNITS)
    ruling = replace(ruling, misplaced=bool(real.misplaced))

    if sample.wide_candidate is not None:
        gap = sample.gap or distance(sample.wide_candidate, exact)
        line = real.size.at_least(change) * (limits.FORMULA_FLOORS * limits.FLOAT32)
        if context.rounded_constants:
            line = line.at_least(change * (limits.KERNEL_FLOORS * context.precision))
        line = line.at_least(change * (context.update_units * limits.FLOAT32))
        ruling = replace(
            ruling,
            formula_error=ratio(gap.error.rms, change.rms or real.size.rms),
            formula_line=ratio(line.rms, real.size.rms),
            kernel_line=limits.UPDATE_UNITS * context.precision,
        )
        if gap.misplaced or gap.error.times(line.at_least(Norms(1e-300, 1e-300))) > 1:
            return replace(ruling, outcome=Outcome.FORMULA)
        if reference.dtype == candidate.dtype == np.float64:
            return ruling
    if real.misplaced or units > limits.UPDATE_UNITS:
        return replace(ruling, outcome=Outcome.KERNEL)
    return (
        ruling if sample.wide_candidate is not None else replace(ruling, outcome=Outcome.UNDECIDED)
    )


def share_of_change(candidate: Array, reference: Array, before: Array | None) -> float | None:
    """Give an update's error as a share of what the reference's has changed."""
    if before is None or not (is_float(reference.dtype) and before.shape == candidate.shape):
        return None
    error, change = distance(candidate, reference).error.rms, distance(reference, before).error.rms
    return error / change if error and change else None


def judge_update_alone(sample: Sample, before: Array | None, context: Context) -> Ruling:
    """Judge an update without float64: the reference's own result stands for the exact one."""
    if not is_float(sample.reference.dtype):
        return judge(sample, context)
    ruling = judge_update(replace(sample, wide_reference=sample.reference), before, context)
    outcome = Outcome.ROUNDING if ruling.outcome is Outcome.UNDECIDED else ruling.outcome
    line = limits.UPDATE_UNITS * context.precision
    return replace(ruling, outcome=outcome, kernel_line=line, shaken=True)


def _worst_units(
    sample: Sample, exact: Array, before: Array, change: float, context: Context
) -> float:
    types = [sample.reference.dtype, *([sample.candidate.dtype] if context.narrowed else [])]
    grain, tiny = max(map(unit, types)), max(map(tiniest, types))
    yardstick = sample.reference if sample.modelled is None else sample.modelled

    per_change = grain * context.update_units / limits.UPDATE_UNITS
    # Terms that cancel inside the update are about as large as its typical change.
    least = (grain + per_change) * change + tiny
    # What the reference itself loses beyond that: ill-conditioned elements, or an optimizer that
    # is not elementwise.
    excess = _worst((yardstick, exact, before, exact), (grain, per_change, least), as_excess=True)
    arrays = sample.candidate, sample.reference, before, exact
    return _worst(arrays, (grain, per_change, least + excess), as_excess=False)


def _worst(arrays: tuple[Array, ...], terms: tuple[float, float, float], as_excess: bool) -> float:
    """The largest finite error beyond two units of an element, or else counted in such units."""
    if fused := loops_for(2 * arrays[0].size):
        return float(
            max(spread(lambda *pieces: fused.worst_in_units(*pieces, terms, as_excess), *arrays))
        )
    (grain, per_change, least), worst = terms, 0.0
    with np.errstate(all="ignore"):
        for candidate, reference, old, new in blocks(*arrays):
            size, error = np.maximum(np.abs(old), np.abs(new)), np.abs(candidate - reference)
            one = grain * size + per_change * np.abs(new - old) + least
            found = error - 2 * one if as_excess else error / one
            worst = max(worst, float(found[np.isfinite(found)].max(initial=0)))
    return worst


def cost_of_rounding(settings: Mapping[str, object]) -> float:
    """Count the units that float32 settings cost an update, as a decay of 0.999 does."""
    values = [
        v for value in settings.values() for v in (value if isinstance(value, tuple) else [value])
    ]
    decays = [value for value in values if isinstance(value, float) and 0 < value < 1]
    return max([limits.KERNEL_FLOORS, *(1 / (1 - decay) for decay in decays)])


def changed_settings(
    reference: Mapping[str, object], candidate: Mapping[str, object]
) -> tuple[str, ...]:
    """The settings that both have and that differ, as `eps 1e-05 -> 1e-06`."""
    return tuple(
        f"{name} {_show(value)} -> {_show(candidate[name])}"
        for name, value in reference.items()
        if name in candidate and not _same(value, candidate[name])
    )


def _same(a: object, b: object) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=limits.SETTING_TOLERANCE) or (a != a and b != b)
    return a == b


def _show(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) else repr(value)
