"""Loops that read each element once, compiled by Numba to vector instructions.

Each takes flat arrays of float32 or float64, or the bits of float16 as uint16 or of bfloat16 as
int16. An element is upcast to float64 in a register, so no copy is made.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.extending import intrinsic

from twinrun._side import Array

_FLOAT, _DOUBLE, _BITS = ir.FloatType(), ir.DoubleType(), ir.IntType(64)
_INFINITY = {
    numba.float64: 0x7FF << 52,
    numba.float32: 0xFF << 23,
    numba.int16: 0xFF << 7,
    numba.uint16: 0x1F << 10,
}
_LINE, _STRETCH, _AHEAD = 64, 512, 4096  # in bytes
_Sums = tuple[float, float, float, float]


def _compiled(function: Callable[..., Any]) -> Any:
    # Sums may be taken in any order. NaN and infinity keep their meaning.
    options = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder can hold the cache
        return numba.njit(**options)(function)


@intrinsic  # type: ignore[untyped-decorator]
def _wide(typing: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (element,) = args
        if value == numba.uint16 and _converts_halves():
            element = builder.fpext(builder.bitcast(element, ir.HalfType()), _FLOAT)
        elif value in (numba.int16, numba.uint16):
            element = builder.zext(element, ir.IntType(32))
            element = (
                _from_half(builder, element)
                if value == numba.uint16
                else builder.shl(element, element.type(16))
            )
            element = builder.bitcast(element, _FLOAT)
        return element if value == numba.float64 else builder.fpext(element, _DOUBLE)

    return numba.float64(value), build


def _converts_halves() -> bool:
    if numba.config.CPU_NAME or numba.config.CPU_FEATURES is not None:
        return False  # the code is for another processor
    return bool(binding.get_host_cpu_features().get("f16c") and numba.config.ENABLE_AVX)


def _from_half(builder: Any, bits: Any) -> Any:
    """Widen a float16 by integers, with no subnormal on the way, which may be flushed."""
    number = bits.type
    size = builder.and_(bits, number(0x7FFF))
    is_special = builder.icmp_unsigned(">=", size, number(0x7C00))
    bias = builder.select(is_special, number(224 << 23), number(112 << 23))
    normal = builder.add(builder.shl(size, number(13)), bias)
    small = builder.bitcast(builder.fmul(builder.sitofp(size, _FLOAT), _FLOAT(2.0**-24)), number)
    magnitude = builder.select(builder.icmp_unsigned("<", size, number(0x400)), small, normal)
    return builder.or_(magnitude, builder.shl(builder.xor(bits, size), number(16)))


@intrinsic  # type: ignore[untyped-decorator]
def _rank(typing: Any, value: Any) -> Any:
    """An integer that sorts as the magnitude does, with NaN on top. Their maximum vectorizes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.and_(builder.bitcast(args[0], _BITS), _BITS((1 << 63) - 1))

    return numba.int64(numba.float64), build


@intrinsic  # type: ignore[untyped-decorator]
def _magnitude(typing: Any, rank: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], _DOUBLE)

    return numba.float64(numba.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def _minus(typing: Any, first: Any, second: Any) -> Any:
    """A difference must not be regrouped with the sums around it."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fsub(*args, flags=["nsz"])

    return numba.float64(numba.float64, numba.float64), build


@intrinsic  # type: ignore[untyped-decorator]
def _larger(typing: Any, first: Any, second: Any) -> Any:
    """Quicker than by `_rank`, but what it gives after a NaN must not be used."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_DOUBLE, [_DOUBLE, _DOUBLE])
        maximum = builder.module.declare_intrinsic("llvm.maxnum", [_DOUBLE], kind)
        return builder.call(maximum, args, fastmath=("nnan", "nsz"))

    return numba.float64(numba.float64, numba.float64), build


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """A hint to the cache, which is harmless past the array's end. `offset` is in bytes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        start = builder.bitcast(context.make_array(array)(context, builder, args[0]).data, pointer)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        to_read, nearest_cache, data = number(0), number(3), number(1)
        builder.call(hint, [builder.gep(start, [args[1]]), to_read, nearest_cache, data])
        return context.get_dummy_value()

    return numba.none(array, numba.intp), build


@_compiled
def _fetch_ahead(part: Array) -> None:
    """Upcasting keeps the processor too busy to ask for memory early enough by itself."""
    for offset in range(_AHEAD, _AHEAD + part.size * part.itemsize, _LINE):
        _prefetch(part, offset)


@_compiled
def _with_pair(sums: _Sums, candidate: Any, reference: Any) -> _Sums:
    errors, sizes, worst, largest = sums
    value = _wide(reference)
    error = _minus(_wide(candidate), value)
    worst, largest = _larger(worst, abs(error)), _larger(largest, abs(value))
    return errors + error * error, sizes + value * value, worst, largest


@_compiled
def norms(candidate: Array, reference: Array, block: int) -> Array:
    """Give each block's sums of squares of the error and of `reference`, and their peaks."""
    found = np.empty(((candidate.size + block - 1) // block, 4))
    stretch = _STRETCH // min(candidate.itemsize, reference.itemsize)
    for number in range(len(found)):
        mine, other = candidate[number * block :][:block], reference[number * block :][:block]
        sums = (0.0, 0.0, 0.0, 0.0)
        for start in range(0, mine.size, stretch):
            my_part, other_part = mine[start:][:stretch], other[start:][:stretch]
            _fetch_ahead(my_part)
            _fetch_ahead(other_part)
            for at in range(my_part.size):
                sums = _with_pair(sums, my_part[at], other_part[at])
        errors, sizes, worst, largest = sums
        found[number, 0], found[number, 1] = errors, sizes
        found[number, 2] = np.nan if np.isnan(errors) else worst
        found[number, 3] = np.nan if np.isnan(sizes) else largest
    return found


@_compiled
def _margin(candidate: Any, reference: Any, share: float, least: float) -> Any:
    """Below zero if they are apart. NaN if either is, or if `reference` is infinite."""
    value = _wide(reference)
    allowed = share * abs(value)
    return _minus(allowed if allowed > least else least, abs(_minus(_wide(candidate), value)))


@intrinsic  # type: ignore[untyped-decorator]
def _are_neighbours(typing: Any, first: Any, second: Any) -> Any:
    """Finite, of one type, and at most one last place apart. Their bits tell, with no upcasting."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if first != second:
            return context.get_constant(numba.boolean, False)
        number = ir.IntType(first.bitwidth)
        candidate, reference = (builder.bitcast(value, number) for value in args)
        below = partial(builder.icmp_unsigned, "<")
        near = below(builder.add(builder.sub(candidate, reference), number(1)), number(3))
        for bits in (candidate, reference):
            size = builder.and_(bits, number((1 << number.width - 1) - 1))
            near = builder.and_(near, below(size, number(_INFINITY[first])))
        return near

    return numba.boolean(first, second), build


@_compiled
def _count_apart(candidate: Array, reference: Array, share: float, least: float) -> int:
    wrong, margins = 0, 0.0
    for at in range(candidate.size):
        margin = _margin(candidate[at], reference[at], share, least)
        wrong, margins = wrong + (margin < 0), margins + margin
    for at in range(candidate.size if np.isnan(margins) else 0):
        a, b = _wide(candidate[at]), _wide(reference[at])
        wrong += np.isnan(_margin(a, b, share, least)) & (a != b) & ((a == a) | (b == b))
    return wrong


@_compiled
def count_apart(candidate: Array, reference: Array, share: float, least: float, block: int) -> int:
    """The elements that are off by more than `share` of themselves, and by more than `least`.

    The two must allow for one last place.
    """
    wrong = 0
    for start in range(0, candidate.size, block):
        mine, other, near = candidate[start:][:block], reference[start:][:block], True
        for at in range(mine.size):
            near &= _are_neighbours(mine[at], other[at])
        if not near:
            wrong += _count_apart(mine, other, share, least)
    return wrong


@_compiled
def count_and_norms(
    candidate: Array, reference: Array, share: float, least: float, block: int
) -> tuple[int, Array]:
    """Count and measure one block after another, while it is in the cache."""
    wrong, found = 0, np.empty(((candidate.size + block - 1) // block, 4))
    for number in range(len(found)):
        mine, other = candidate[number * block :][:block], reference[number * block :][:block]
        found[number] = norms(mine, other, block)[0]
        wrong += _count_apart(mine, other, share, least)
    return wrong, found


@_compiled
def worst_in_units(
    candidate: Array,
    reference: Array,
    old: Array,
    new: Array,
    terms: tuple[float, ...],
    as_excess: bool,
) -> float:
    """The largest finite error beyond two units of an element, or else counted in such units."""
    grain, per_change, least = terms
    worst = 0
    for at in range(candidate.size):
        before, after = _wide(old[at]), _wide(new[at])
        error = abs(_minus(_wide(candidate[at]), _wide(reference[at])))
        size = _magnitude(max(_rank(before), _rank(after)))
        unit = grain * size + per_change * abs(_minus(after, before)) + least
        found = _minus(error, 2 * unit) if as_excess else error / unit
        worst = max(worst, _rank(found) if (found > 0) & (found < np.inf) else 0)
    return float(_magnitude(worst))
