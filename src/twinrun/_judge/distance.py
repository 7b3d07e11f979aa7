"""How far apart two arrays are, in blocks, so that no whole float64 copy is made."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from twinrun._dtypes import finfo
from twinrun._judge import limits
from twinrun._judge.spreading import BLOCK, loops_for, spread
from twinrun._on_device import OnDevice
from twinrun._side import Array

_UNDERFLOWS = 1e-140  # below this, squares begin to lose digits
# The edge of float32's range, where masks live. The same in a float64 run of the same function.
_EDGE = float(np.finfo(np.float32).max) / 4


@dataclass(frozen=True)
class Norms:
    """Root mean square and largest magnitude."""

    rms: float = 0.0
    peak: float = 0.0

    def __mul__(self, factor: float) -> "Norms":
        return Norms(self.rms * factor, self.peak * factor)

    def at_least(self, other: "Norms") -> "Norms":
        return Norms(max(self.rms, other.rms), max(self.peak, other.peak))

    def at_most(self, other: "Norms") -> "Norms":
        return Norms(min(self.rms, other.rms), min(self.peak, other.peak))

    def times(self, other: "Norms") -> float:
        """How many times `other` this is, by whichever norm says more."""
        return max(ratio(self.rms, other.rms), ratio(self.peak, other.peak))


@dataclass(frozen=True)
class Distance:
    error: Norms
    size: Norms  # of the second array
    misplaced: int  # places where only one holds NaN, an infinity or a mask at the type's edge

    @property
    def relative(self) -> float:
        return ratio(self.error.rms, self.size.rms)


def ratio(top: float, bottom: float) -> float:
    if top == 0:
        return 0.0
    return top / bottom if bottom else math.inf


@cache
def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


@cache
def unit(dtype: np.dtype[Any]) -> float:
    return float(finfo(dtype).eps) / 2


@cache
def tiniest(dtype: np.dtype[Any]) -> float:
    """The error of underflow. Kernels may flush subnormal numbers, except float16's."""
    info = finfo(dtype)
    return float(info.smallest_subnormal if dtype == np.float16 else info.smallest_normal)


def blocks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, BLOCK):
        yield tuple(part[start : start + BLOCK].astype(np.float64) for part in flat)


def size(array: Array) -> Norms:
    return distance(array, array).size


def distance(candidate: Array, reference: Array, measured: Sequence[Array] = ()) -> Distance:
    """The error of `candidate`, with NaN, infinities and masks kept out of the norms.

    `measured` is what the compiled loop gave for each piece, if it has run already.
    """
    sums = _Sums(candidate.dtype, reference)
    if not measured and isinstance(candidate, OnDevice):
        there = candidate.norms(reference, BLOCK)
        measured = () if there is None else [there]
    if not measured and (fused := loops_for(reference.size)):
        measured = spread(lambda *both: fused.norms(*both, BLOCK), candidate, reference)
    if measured:
        found = np.concatenate(measured)
        squares, peaks = found[:, :2], found[:, 2:]
        plain = ((peaks < limits.MASK_VALUE) & ((peaks > _UNDERFLOWS) | (peaks == 0))).all(1)
        sums.add_plain(squares[plain].sum(0), peaks[plain].max(0, initial=0))
        starts = np.flatnonzero(~plain) * BLOCK
        parts = ([a.reshape(-1)[at : at + BLOCK] for a in (candidate, reference)] for at in starts)
        rest = (both for part in parts for both in blocks(*part))
    else:
        rest = (both for both in blocks(candidate, reference))
    with np.errstate(all="ignore"):
        for both in rest:
            sums.add(*both)
    return sums.distance()


class _Sums:
    """Sums of squares are kept relative to the peak so far, or huge and tiny ones would not fit."""

    def __init__(self, own_type: np.dtype[Any], reference: Array) -> None:
        self._own_type, self._reference = own_type, reference
        self._squares, self._peaks, self._misplaced = [0.0, 0.0], [0.0, 0.0], 0

    def add_plain(self, squares: Array, peaks: Array) -> None:
        self._peaks = peaks.tolist()
        self._squares = [
            ratio(a, b * b) for a, b in zip(squares.tolist(), self._peaks, strict=True)
        ]

    def add(self, candidate: Array, reference: Array) -> None:
        error = candidate - reference
        local = _peak(error), _peak(reference)
        if not (local[0] < limits.MASK_VALUE and local[1] < limits.MASK_VALUE):
            error, reference = self._without_special(candidate, reference, error)
            local = _peak(error), _peak(reference)
        for which, values in enumerate((error, reference)):
            if local[which] > self._peaks[which]:
                self._squares[which] *= (self._peaks[which] / local[which]) ** 2
                self._peaks[which] = local[which]
            if local[which]:
                values /= self._peaks[which]
                self._squares[which] += float(np.einsum("i,i->", values, values))

    def _without_special(self, mine: Array, reference: Array, error: Array) -> tuple[Array, Array]:
        kinds, candidate = _kind(reference, self._reference.dtype), _kind(mine, self._own_type)
        apart = (candidate != kinds) & ~(np.abs(error) <= np.abs(reference) / 2)
        apart |= (candidate != kinds) & ~np.isfinite(error)
        self._misplaced += int(np.count_nonzero(apart))
        plain = (kinds == 0) & ~apart
        error, reference = np.where(plain, error, 0), np.where(plain, reference, 0)
        if reference.min() < -limits.MASK_VALUE and self._typical:
            weight = np.where(reference < -limits.MASK_VALUE, self._typical / -reference, 1)
            error, reference = error * weight, reference * weight
        return error, reference

    @cached_property
    def _typical(self) -> float:
        return _size_beside_mask(self._reference)

    def distance(self) -> Distance:
        count = max(self._reference.size, 1)
        error, size = (
            Norms(peak * math.sqrt(squares / count), peak)
            for squares, peak in zip(self._squares, self._peaks, strict=True)
        )
        return Distance(error, size, self._misplaced)


def _peak(values: Array) -> float:
    return float(np.maximum(values.max(), -values.min()))


def _kind(values: Array, dtype: np.dtype[Any]) -> Array:
    """0 for a plain number, 1 for NaN, 2 for +inf, and 3 for -inf or a mask at the type's edge."""
    edge = 6e4 if dtype == np.float16 else _EDGE
    return np.select([np.isnan(values), values == np.inf, values <= -edge], [1, 2, 3], 0)


def _size_beside_mask(array: Array) -> float:
    """The largest of the other values, if the very negative ones are a mask. Otherwise 0."""
    rest, nearest = 0.0, math.inf
    for (values,) in blocks(array):
        values = values[np.isfinite(values)]
        far = values < -limits.MASK_VALUE
        rest = max(rest, float(np.abs(values[~far]).max(initial=0)))
        nearest = min(nearest, float(-values[far].max(initial=-math.inf)))
    return rest if rest * limits.MASK_GAP < nearest else 0.0


def is_near(candidate: Array, reference: Array, units: float) -> bool:
    """Whether two arrays agree to so many rounding units of the coarser type."""
    if candidate.shape != reference.shape or is_float(candidate.dtype) != is_float(reference.dtype):
        return False
    if not is_float(reference.dtype):
        return bool(np.array_equal(candidate, reference))
    coarse = max(candidate.dtype, reference.dtype, key=unit)
    # Many units of a 16-bit type are no longer near: such types get two.
    share = min(units * unit(coarse), max(2 * unit(coarse), units * limits.FLOAT32))
    found = distance(candidate, reference)
    allowed = (found.size * share).at_least(Norms(tiniest(coarse), tiniest(coarse)))
    return not found.misplaced and found.error.times(allowed) <= 1
