"""Whether two constants are one, of which a graph holds what its type can."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from twinrun._dtypes import finfo
from twinrun._judge import limits
from twinrun._judge.distance import blocks, is_float, tiniest, unit
from twinrun._side import Array


def is_rounded(a: Array, b: Array) -> bool:
    """Whether the narrower of two arrays holds the other's values, as near as its type allows."""
    if a.size != b.size or not (is_float(a.dtype) and is_float(b.dtype)):
        return False
    narrow = max(a.dtype, b.dtype, key=unit)
    return all(rounds_to(x, y, narrow).all() for x, y in blocks(a, b))


def rounds_to(x: Array, y: Array, narrow: np.dtype[Any]) -> Array:
    """Tell for each pair of elements whether one is the other, as stored in the type `narrow`."""
    grain, tiny, largest = unit(narrow), tiniest(narrow), float(finfo(narrow).max)
    with np.errstate(all="ignore"):
        low, high = np.minimum(np.abs(x), np.abs(y)), np.maximum(np.abs(x), np.abs(y))
        near = (x == y) | (np.abs(x - y) < np.maximum(limits.STORED_UNITS * grain * high, tiny))
        # Converters clamp what would underflow or overflow, each to limits of its own.
        under = high <= limits.CLAMPED_TINY * tiny
        over = (high > largest) & (low >= limits.MASK_VALUE) & (x * y > 0)
    return np.asarray(near | under | over)


def is_same_number(a: float, b: float, types: Iterable[np.dtype[Any]]) -> bool:
    """Whether two numbers are equal, or one is the other as stored in one of these types."""
    if math.isclose(a, b, rel_tol=limits.SETTING_TOLERANCE):
        return True
    with np.errstate(all="ignore"):
        stored = [(np.array(x).astype(t), x, y) for t in types for x, y in ((a, b), (b, a))]
    return any(
        math.isclose(float(held), value, rel_tol=limits.PRINTED_TOLERANCE)
        and is_rounded(held, np.array(other))
        for held, value, other in stored
    )
