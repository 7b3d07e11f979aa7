"""Where two arrays differ, in little room: shades by place, a histogram and the worst elements."""

import math
from itertools import pairwise

import numpy as np

from twinrun._detail import CloseUp, Element
from twinrun._judge.distance import blocks, is_float
from twinrun._side import Array

_WORST = 8
_BARS = 24
_AXES = 6
_GRID = 16, 40
_PROFILE = 40

# An error's code is the top 16 bits of its float64, which sort as the errors do.
_OCTAVE = 16
_BIAS = 1023
_NOT_FINITE = 2047 * _OCTAVE


def close_up(candidate: Array, reference: Array, exact: Array | None = None) -> CloseUp | None:
    """Show where two arrays differ.

    None if they have no elements to set side by side, or are equal.
    """
    if candidate.shape != reference.shape or not all(map(_is_numbers, (candidate, reference))):
        return None
    codes, counts, worst = _scan(candidate, reference)
    if not worst:
        return None
    codes = codes.reshape(reference.shape)
    peak = int(np.flatnonzero(counts[:-1]).max(initial=0)) * _OCTAVE + _OCTAVE - 1
    peak = int(codes.max()) if not counts[-1] else peak
    long = [axis for axis in range(codes.ndim) if codes.shape[axis] > 1][-_AXES:]
    profiles = {axis: _largest(codes, {axis: _PROFILE}) for axis in long}
    # The plane is that of the two axes along which the errors are most uneven.
    uneven = sorted(long, key=lambda axis: (np.ptp(profiles[axis]) // _OCTAVE, codes.shape[axis]))
    plane = sorted(uneven[-2:]) if long[1:] else []
    grid = _largest(codes, dict(zip(plane, _GRID, strict=True))) if plane else ()
    exact = exact if exact is not None and exact.shape == reference.shape else None
    return CloseUp(
        shape=reference.shape,
        types=(reference.dtype.name, candidate.dtype.name),
        differing=int(counts.sum()),
        not_finite=int(counts[-1]),
        profiles=tuple((axis, _shades(profile, peak)) for axis, profile in profiles.items()),
        plane=tuple(plane),
        grid=tuple(_shades(line, peak) for line in grid),
        histogram=_histogram(counts[:-1]),
        elements=tuple(_element(at, error, candidate, reference, exact) for at, error in worst),
    )


def _is_numbers(array: Array) -> bool:
    return array.dtype.kind in "biu" or is_float(array.dtype)


def _scan(candidate: Array, reference: Array) -> tuple[Array, Array, list[tuple[int, float]]]:
    """Give each element's code, the count of errors by octave, and the worst places."""
    codes, counts = np.empty(reference.size, np.uint16), np.zeros(2048, np.int64)
    worst: list[tuple[int, float]] = []
    start = 0
    with np.errstate(all="ignore"):
        for cand, ref in blocks(candidate, reference):
            error = np.abs(cand - ref)
            if (odd := np.isnan(error)).any():
                alike = (cand == ref) | (np.isnan(cand) & np.isnan(ref))
                error[odd] = np.where(alike[odd], 0, np.inf)
            code = np.maximum(error.view(np.uint64) >> np.uint64(48), error > 0).astype(np.uint16)
            codes[start : start + code.size] = code
            counts += np.bincount(code[code > 0] // _OCTAVE, minlength=counts.size)
            (over,) = np.nonzero(error > (worst[-1][1] if len(worst) == _WORST else 0))
            over = over[np.argsort(-error[over], kind="stable")[:_WORST]]
            worst += [(start + int(at), float(error[at])) for at in over]
            worst = sorted(worst, key=lambda item: -item[1])[:_WORST]
            start += code.size
    return codes, counts, worst


def _largest(codes: Array, bins: dict[int, int]) -> Array:
    """The largest code in each of so many stretches of these axes."""
    found = codes.max(axis=tuple(axis for axis in range(codes.ndim) if axis not in bins))
    for number, most in enumerate(bins.values()):
        length = found.shape[number]
        starts = np.arange(min(most, length)) * length // min(most, length)
        found = np.maximum.reduceat(found, starts, axis=number)
    return np.asarray(found)


def _shades(codes: Array, peak: int) -> str:
    """Shade errors by digits, of which each stands for half the next."""
    return "".join(
        "!" if code >= _NOT_FINITE else str(max(0, 9 - (peak - code) // _OCTAVE)) if code else "."
        for code in codes.tolist()
    )


def _histogram(counts: Array) -> tuple[tuple[int, int, int], ...]:
    (used,) = np.nonzero(counts)
    if not used.size:
        return ()
    low, high = int(used[0]), int(used[-1]) + 1
    width = math.ceil((high - low) / _BARS)
    edges = range(low, high + width, width)
    return tuple((a - _BIAS, b - _BIAS, int(counts[a:b].sum())) for a, b in pairwise(edges))


def _element(
    at: int, error: float, candidate: Array, reference: Array, exact: Array | None
) -> Element:
    place = tuple(map(int, np.unravel_index(at, reference.shape)))
    wide = None if exact is None or not is_float(exact.dtype) else f"{float(exact[place]):.12g}"
    size = float(f"{error:.3g}")
    return Element(
        place, str(reference[place]), str(candidate[place]), size if size < math.inf else None, wide
    )
