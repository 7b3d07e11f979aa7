"""The ruling on a tensor that an engine made, beside the reference's from the same inputs."""

from dataclasses import replace

import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import distance, ratio
from twinrun._judge.ruling import Context, Outcome, Ruling, Sample, judge, judge_by_units
from twinrun._side import Array

_LEAST_WIDTH = 16  # a shorter row's norm is mostly chance


def by_token(like: Array, *arrays: Array) -> list[Array]:
    """Scale down the rows that are larger than usual in `like`, as a first token's are."""
    if like.ndim < 2 or like.shape[-1] < _LEAST_WIDTH:
        return [like, *arrays]
    with np.errstate(all="ignore"):
        finite = np.where(np.abs(like) < np.finfo(np.float32).max / 4, like, 0)
        sizes = np.linalg.norm(finite.astype(np.float64), axis=-1, keepdims=True)
        # Powers of two change no digit.
        powers = np.log2(sizes / (np.median(sizes) or np.inf)).round().clip(0, None)
    if not powers.any():
        return [like, *arrays]
    factors = (0.5**powers).astype(np.float32)
    return [array * factors for array in (like, *arrays)]


def judge_wide(own: Array, candidate: Array, exact: Array | None, terms: int) -> Ruling | None:
    """Rule on a tensor of a float32 engine. None if that takes `exact`, its float64 run."""
    context = Context(terms=terms, floors=limits.OPAQUE_FLOORS)
    if exact is None:
        own, candidate = by_token(own, candidate)
        return judge_by_units(Sample(own, candidate), context)
    own, candidate, exact = by_token(own, candidate, exact)
    return judge(Sample(own, candidate, exact, candidate_upcasts=False), context)


def judge_narrow(exact: Array, candidate: Array, modelled: Array, unit: float) -> Ruling:
    """Rule on a tensor of a 16-bit engine, beside the least that such an engine must lose."""
    exact, candidate, modelled = by_token(exact, candidate, modelled)
    real, least = distance(candidate, exact), distance(modelled, exact).error
    floor = least.at_least(real.size * (unit * limits.MEAN_ROUNDING))
    floors, peak = ratio(real.error.rms, floor.rms), ratio(real.error.peak, floor.peak)
    line = ratio(limits.ENGINE_FLOORS * floor.rms, real.size.rms)
    ruling = Ruling(Outcome.ROUNDING, real.relative, floors, None, line, line, limits.ENGINE_FLOORS)
    if real.misplaced or floors > limits.ENGINE_FLOORS or peak > limits.KERNEL_FLOORS:
        floors = max(floors, peak * (peak > limits.KERNEL_FLOORS))
        return replace(
            ruling, outcome=Outcome.KERNEL, floors=floors, misplaced=bool(real.misplaced)
        )
    is_blunt = real.relative > limits.LARGEST_EXCUSE
    return replace(ruling, outcome=Outcome.UNDECIDED) if is_blunt else ruling


def is_within_operators_rounding(least: Ruling, by_operator: Ruling) -> bool:
    """Whether rounding between operators explains a tensor, as a softmax magnifies that of keys."""
    is_bounded = (least.floors or 0) <= limits.ENGINE_FLOORS**2 and not least.misplaced
    return is_bounded and (by_operator.floors or 0) <= limits.OPERATOR_FLOORS


def is_in_few_tokens(exact: Array, candidate: Array, ruling: Ruling) -> bool:
    """Whether nearly all tokens are within the line, as where rounding has rerouted a few."""
    if exact.ndim < 2 or ruling.misplaced or not ruling.kernel_line:
        return False
    wide = exact.astype(np.float64)
    errors = np.linalg.norm(candidate.astype(np.float64) - wide, axis=-1)
    return bool(np.mean(errors <= ruling.kernel_line * np.linalg.norm(wide, axis=-1)) > limits.BULK)
