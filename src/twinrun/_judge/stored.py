"""The ruling on two stored tensors. With no run to repeat, only their types' rounding is known."""

from functools import partial
from typing import Any

import numpy as np

from twinrun._dtypes import finfo, name_of
from twinrun._judge import limits
from twinrun._judge.distance import Distance, blocks, distance, is_float, unit
from twinrun._judge.spreading import BLOCK, in_threads, loops_for, spread
from twinrun._side import Array

_GLANCE = 256
_ROWS = 2  # blocks at a time, which stay in the cache
# These have so few values that the next one is another weight, or another scale.
_COARSE = ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e8m0fnu")
# NumPy works on float32 without a cast, and so many times as quickly.
_UNCAST_SPEED = 16
_UNDERFLOWS = 1e-15  # below this, squares begin to lose digits in float32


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
    return share, max(float(finfo(a.dtype).smallest_subnormal) for a in (candidate, reference))


def how_far_beyond(candidate: Array, reference: Array) -> tuple[int, Distance | None]:
    """Count the elements beyond rounding. If some floats are, also give the distance."""
    if name_of(candidate.dtype) in _COARSE or name_of(reference.dtype) in _COARSE:
        wrong = _beyond_a_cast(candidate, reference)
        return wrong, distance(candidate, reference) if wrong and is_float(
            reference.dtype
        ) else None
    if not (is_float(candidate.dtype) and is_float(reference.dtype)) or candidate.size <= BLOCK:
        wrong, measured = beyond_rounding(candidate, reference), ()
    else:
        wrong, measured = _count_and_measure(candidate, reference)
    is_apart = wrong and is_float(reference.dtype)
    return wrong, distance(candidate, reference, measured) if is_apart else None


def _count_and_measure(candidate: Array, reference: Array) -> tuple[int, Any]:
    """Count the wrong elements. If the start is wrong, take the distance in the same pass."""
    measures = bool(beyond_rounding(candidate.flat[:_GLANCE], reference.flat[:_GLANCE]))
    is_uncast = candidate.dtype == reference.dtype == np.float32
    if is_uncast and not loops_for(candidate.size // _UNCAST_SPEED):
        pieces = in_threads(partial(_in_float32, measures), candidate, reference)
    elif measures and (fused := loops_for(_GLANCE)):
        terms = *_allowed(candidate, reference), BLOCK
        pieces = spread(lambda *both: fused.count_and_norms(*both, *terms), candidate, reference)
    else:
        return beyond_rounding(candidate, reference), ()
    counts, measured = zip(*pieces, strict=True)
    return sum(counts), measured if measures else ()


def _in_float32(measures: bool, candidate: Array, reference: Array) -> tuple[int, Array]:
    """What the compiled loops give. A stretch with extreme values is left to float64."""
    wrong, found = 0, np.full((-(-reference.size // BLOCK), 4), np.nan)
    share, least = _allowed(candidate, reference)
    with np.errstate(all="ignore"):
        for row in range(0, len(found), _ROWS):
            a, b = (array[row * BLOCK :][: _ROWS * BLOCK] for array in (candidate, reference))
            error, size = a - b, np.abs(b)
            peaks = np.abs(error, out=error).max(), size.max()
            if not all(_UNDERFLOWS < peak < limits.MASK_VALUE or not peak for peak in peaks):
                wrong += _in_float64(a, b, share, least)
                continue
            if measures:
                found[row : row + _ROWS] = 0
                found[row] = np.einsum("i,i", error, error), np.einsum("i,i", b, b), *peaks
            # The share is a power of two, so this is exact.
            if (apart := np.multiply(error, np.float32(1 / share), out=error) > size).any():
                wrong += int(np.count_nonzero(apart & (error > least / share)))
    return wrong, found


def _beyond_a_cast(candidate: Array, reference: Array) -> int:
    """Count the elements that differ in one coarse type, or by a place or more across two."""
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
    return _in_float64(candidate, reference, share, least)


def _in_float64(candidate: Array, reference: Array, share: float, least: float) -> int:
    wrong = 0
    with np.errstate(all="ignore"):
        for a, b in blocks(candidate, reference):
            near = np.isfinite(b) & (np.abs(a - b) <= np.maximum(share * np.abs(b), least))
            wrong += int(np.count_nonzero(~(near | (a == b) | (np.isnan(a) & np.isnan(b)))))
    return wrong
