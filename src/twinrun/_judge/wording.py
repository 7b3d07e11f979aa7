"""A ruling in words."""

import math

from twinrun._judge.distance import distance, is_float
from twinrun._judge.ruling import Outcome, Ruling
from twinrun._report import count
from twinrun._side import Array


def how_far(what: str, candidate: Array, reference: Array, ruling: Ruling) -> str:
    if candidate.shape != reference.shape:
        return (
            f"{what} has shape {list(candidate.shape)}, and the reference's {list(reference.shape)}"
        )
    if is_float(candidate.dtype) != is_float(reference.dtype):
        return f"{what} is {candidate.dtype.name}, and the reference's {reference.dtype.name}"
    if not is_float(reference.dtype) and (wrong := int((candidate != reference).sum())):
        return f"{what} differs in {wrong:,} of {count(candidate.size, 'element')}"
    found = distance(candidate, reference)
    if found.misplaced:
        return f"{what} differs in where it is finite"
    if not found.error.peak:
        if ruling.formula_error:
            share = f"{ruling.formula_error:.1e} of its size"
            return f"{what} has the same bits, but in float64 is off by {share}"
        return f"{what} is made under other settings, though no bit differs yet"
    error = found.relative if ruling.error is None else ruling.error
    if not math.isfinite(error):
        return f"{what} is as large as {found.error.peak:.1e}, and the reference's is zero"
    text = f"{what} is off by {error:.1e} of its size"
    if ruling.outcome is Outcome.FORMULA and 0 < (ruling.floors or 0) <= (ruling.allowed or 0):
        return f"{text}, so little that rounding could hide it"
    if ruling.floors and 1.5 <= ruling.floors < 1e15:
        times = f"{ruling.floors:,.0f}" if ruling.floors < 1e6 else f"{ruling.floors:.0e}"
        times = f"{ruling.floors:.1f}" if ruling.floors < 10 else times
        text += f": {times} noise floors"
        text += f", where rounding gives up to {ruling.allowed:,.0f}" if ruling.allowed else ""
    return text


def why_not_rounding(ruling: Ruling) -> list[str]:
    """What the runs in float64 showed, or that there were none."""
    if ruling.factor:
        return [
            "it leans one way, as rounding does not: as if the reference's {} were {:.4g} times as "
            "large".format(*ruling.factor)
        ]
    if ruling.outcome is Outcome.KERNEL and ruling.formula_error is None:
        return ["without float64, another formula cannot be told from an inaccurate kernel"]
    if ruling.outcome is Outcome.FORMULA and ruling.error != 0 and not ruling.shaken:
        return ["the difference stays in float64, so the mathematics differs"]
    if ruling.outcome is Outcome.KERNEL:
        return [
            "in float64 the two agree, so the formula is right, and a kernel is wrong or loses "
            "too much accuracy"
        ]
    return []
