"""Which tensor at a boundary, or in a batch, is which on the other side."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from twinrun._judge.distance import is_float
from twinrun._side import AFTERWARDS, Shape


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


def same_kind(a: Shaped, b: Shaped) -> bool:
    """Floats go with floats, booleans with booleans, and integers with integers."""
    return (is_float(a.dtype), a.dtype == np.bool_) == (is_float(b.dtype), b.dtype == np.bool_)


def pair_slots(
    candidate: Mapping[str, Shaped | None],
    reference: Mapping[str, Shaped | None],
    fits: Callable[[Shape, Shape], bool] = tuple.__eq__,
) -> dict[str, str]:
    """Pair slots by name, then those that only one side has by order, kind and shape."""
    paired = {slot: slot for slot in candidate if slot in reference}
    loose = [slot for slot in reference if slot not in candidate and not slot.endswith(AFTERWARDS)]
    for slot, mine in candidate.items():
        for other in loose if slot not in paired and not slot.endswith(AFTERWARDS) else ():
            twin = reference[other]
            if mine is None or twin is None:
                continue
            if same_kind(mine, twin) and fits(mine.shape, twin.shape):
                paired[slot] = other
                loose.remove(other)
                break
    return paired
