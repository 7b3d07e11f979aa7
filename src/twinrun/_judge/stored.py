"""The ruling on two stored tensors. With no run to repeat, only their types' rounding is known."""

import ml_dtypes
import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import Distance, blocks, distance, is_float, unit
from twinrun._judge.spreading import BLOCK, in_threads, loops_for, spread
from twinrun._side import Array

_GLANCE = 256
# These have so few values that the next one is another weight, or another scale.
_COARSE = frozenset(
    np.dtype(getattr(ml_dtypes, name))
    for name in ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e8m0fnu")
)


def same_bits(candidate: Array, reference: Array) -> bool:
    if candidate.dtype != reference.dtype or candidate.shape != reference.shape:
        return False
    word = np.uint8 if candidate.nbytes % 8 else np.uint64
    a, b = (
        np.ascontiguousarray(array).reshape(-1).view(np.uint8).view(word)
        for array in (candidate, reference)
    )
    if (a[:_GLANCE] != b[:_GLANCE]).any():
        return False
    return a.size <= _GLANCE or all(in_threads(_are_equal, a, b))


def _are_equal(a: Array, b: Array) -> bool:
    pieces = (slice(at, at + 4 * BLOCK) for at in range(0, a.size, 4 * BLOCK))
    return all((a[piece] == b[piece]).all() for piece in pieces)


def _allowed(candidate: Array, reference: Array) -> tuple[float, float]:
    """The error that storing explains: as a share of an element, and at least."""
    share = limits.STORED_UNITS * unit(max(candidate.dtype, reference.dtype, key=unit))
    return share, max(
        float(ml_dtypes.finfo(a.dtype).smallest_subnormal) for a in (candidate, reference)
    )


def how_far_beyond(candidate: Array, reference: Array) -> tuple[int, Distance | None]:
    """Count the elements beyond rounding. If some floats are, also give the distance."""
    if candidate.dtype in _COARSE or reference.dtype in _COARSE:
        wrong = _beyond_a_cast(candidate, reference)
        return wrong, distance(candidate, reference) if wrong and is_float(
            reference.dtype
        ) else None
    floats = is_float(candidate.dtype) and is_float(reference.dtype)
    fused = loops_for(_GLANCE) if floats and candidate.size > BLOCK else None
    # Where the start is wrong the distance will be needed, and one pass gives both.
    if fused and beyond_rounding(candidate.flat[:_GLANCE], reference.flat[:_GLANCE]):
        terms = *_allowed(candidate, reference), BLOCK
        pieces = spread(lambda *both: fused.count_and_norms(*both, *terms), candidate, reference)
        counts, measured = zip(*pieces, strict=True)
        return sum(counts), distance(candidate, reference, measured)
    wrong = beyond_rounding(candidate, reference)
    return wrong, distance(candidate, reference) if wrong and is_float(reference.dtype) else None


def _beyond_a_cast(candidate: Array, reference: Array) -> int:
    """In one coarse type elements must be equal. Across two types, less than a place apart."""
    is_cast = (
        candidate.dtype != reference.dtype
        and is_float(candidate.dtype)
        and is_float(reference.dtype)
    )
    share, least = _allowed(candidate, reference) if is_cast else (0.0, 0.0)
    wrong = 0
    with np.errstate(all="ignore"):
        for a, b in blocks(candidate, reference):
            near = np.abs(a - b) < np.maximum(share * np.minimum(np.abs(a), np.abs(b)), least)
            wrong += int(np.count_nonzero(~(near | (a == b) | (np.isnan(a) & np.isnan(b)))))
    return wrong


def beyond_rounding(candidate: Array, reference: Array) -> int:
    """How many elements differ by more than storing them in the narrower type explains."""
    if not (is_float(candidate.dtype) and is_float(reference.dtype)):
        return int(np.count_nonzero(candidate != reference))
    share, least = _allowed(candidate, reference)
    if fused := loops_for(candidate.size):
        terms = share, least, BLOCK
        return int(
            sum(spread(lambda *both: fused.count_apart(*both, *terms), candidate, reference))
        )
    wrong = 0
    with np.errstate(all="ignore"):
        for a, b in blocks(candidate, reference):
            near = np.isfinite(b) & (np.abs(a - b) <= np.maximum(share * np.abs(b), least))
            wrong += int(np.count_nonzero(~(near | (a == b) | (np.isnan(a) & np.isnan(b)))))
    return wrong
