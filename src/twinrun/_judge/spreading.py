"""Hand large arrays to the compiled loops, in a piece for each thread."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numpy as np

from twinrun._dtypes import name_of
from twinrun._side import Array

T = TypeVar("T")

BLOCK = 1 << 15
# Loading Numba takes as long as NumPy needs for so many elements. It is loaded once that time has
# been spent, or is about to be. A call of NumPy's costs as much as a third of a block.
_WORTH_LOADING = 1 << 27
_FOR_A_THREAD = 1 << 19
_MOST_THREADS = 8  # more would only wait for the memory
_CONVERTED_AT_ONCE = 1 << 20
_AS_BITS = {"float16": np.uint16, "bfloat16": np.int16}

_spent = 0


def loops_for(elements: int) -> Any:
    """The module of compiled loops, or None where NumPy should do the work."""
    global _spent
    _spent += elements + BLOCK // 3
    return loops() if elements and _spent >= _WORTH_LOADING else None


@cache
def loops() -> Any:
    try:
        from twinrun._judge import fused
    except ImportError:  # another Python may lack Numba, or have a NumPy that is too new for it
        return None
    return fused


def spread(work: Callable[..., T], *arrays: Array) -> list[T]:
    """Call `work` on pieces of the arrays, in threads, in a type that the loops can read."""
    longest = None if all(map(_is_native, arrays)) else _CONVERTED_AT_ONCE
    return in_threads(lambda *pieces: work(*map(_readable, pieces)), *arrays, longest=longest)


def in_threads(work: Callable[..., T], *arrays: Array, longest: int | None = None) -> list[T]:
    """Call `work` in threads, on whole blocks of each array."""
    flat = [array.reshape(-1) for array in arrays]
    size = flat[0].size
    threads = max(1, min(size // _FOR_A_THREAD, _processors()))
    length = min(-(-size // (threads * BLOCK)) * BLOCK, longest or size)

    def do(start: int) -> T:
        return work(*(array[start : start + length] for array in flat))

    first, *rest = range(0, size, length)
    if threads == 1:
        return [*map(do, (first, *rest))]
    mine = len(rest) // threads
    others = _helpers(os.getpid()).map(do, rest[mine:])
    return [*map(do, (first, *rest[:mine])), *others]


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "twinrun")


def _processors() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_THREADS)


def _is_native(array: Array) -> bool:
    return array.dtype.isnative and name_of(array.dtype) in ("float32", "float64", *_AS_BITS)


def _readable(piece: Array) -> Array:
    """Read-only and contiguous, so that each loop is compiled once for a pair of types."""
    if piece.dtype.itemsize == 1:
        piece = _values_of(piece.dtype).take(piece.view(np.uint8))
    piece = np.ascontiguousarray(piece, None if _is_native(piece) else np.float64)
    piece = piece.view(_AS_BITS.get(name_of(piece.dtype), piece.dtype))
    piece.flags.writeable = False
    return piece


@cache
def _values_of(dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
