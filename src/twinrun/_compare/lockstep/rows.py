"""A split batch: which of the reference's rows a part holds."""

from dataclasses import dataclass

import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._side import Array, Shape

# The search for the nearest rows compares every pair, so it stops at this many.
_MOST_PAIRS = 1 << 24


@dataclass(frozen=True)
class Rows:
    axis: int
    index: Array
    found: bool = True  # the values bear it out

    def take(self, whole: Array) -> Array:
        return whole.take(self.index, self.axis)


def split_axis(part: Shape, whole: Shape) -> int | None:
    """The one axis along which `part` is shorter, if that is all that differs."""
    if len(part) != len(whole):
        return None
    axes = [axis for axis in range(len(part)) if part[axis] != whole[axis]]
    return axes[0] if len(axes) == 1 and 0 < part[axes[0]] < whole[axes[0]] else None


class Split:
    """Follows the parts of one step. A part's samples tell where its other tensors' rows lie."""

    def __init__(self) -> None:
        self._samples: Array = np.arange(0)
        self._batch = 0
        self._done = 0
        self._known: dict[tuple[int, int], Array] = {}
        # Equal inputs may have been taken for each other, which their outputs then show.
        self._searched: set[tuple[int, int]] = set()

    @property
    def rows(self) -> tuple[int, int]:
        """Count the rows in the parts so far, and in the reference's batch."""
        return self._done, self._batch

    def begin_part(self, part: Array, whole: Array, axis: int) -> None:
        size, self._batch = part.shape[axis], whole.shape[axis]
        in_order = Rows(axis, np.arange(self._done, self._done + size) % self._batch)
        rows = in_order if holds(in_order, part, whole) else nearest(part, whole, axis)
        self._samples = (rows or in_order).index
        self._done += size
        self._known = {}

    def guesses(self, size: int, total: int) -> list[Array]:
        known = [self._known[size, total]] if (size, total) in self._known else []
        each, rest = divmod(total, self._batch)
        if rest or size != each * len(self._samples):
            return known
        within = np.arange(each)
        samples_first = (self._samples[:, None] * each + within).ravel()
        samples_last = (within[:, None] * self._batch + self._samples).ravel()
        return [*known, samples_first, samples_last]

    def locate(self, part: Array, whole: Array, search: bool = True) -> Rows | None:
        """Find a part's rows. Without `search`, those in the batch's proportions keep its order."""
        if (axis := split_axis(part.shape, whole.shape)) is None:
            return None
        sizes = part.shape[axis], whole.shape[axis]
        guesses = [Rows(axis, index) for index in self.guesses(*sizes)]
        rows = next((rows for rows in guesses if holds(rows, part, whole)), None)
        if rows is None and (search or not guesses or sizes in self._searched):
            rows = nearest(part, whole, axis)  # gathered in another order, as for an expert
            self._searched.add(sizes)
        if rows is None:
            return Rows(axis, guesses[0].index, found=False) if guesses else None
        self._known[sizes] = rows.index
        return rows


def holds(rows: Rows, part: Array, whole: Array) -> bool:
    if not is_float(part.dtype):
        return bool(np.array_equal(part, rows.take(whole)))
    found = distance(part, rows.take(whole))
    return not found.misplaced and found.relative <= limits.SAME_ROWS


def nearest(part: Array, whole: Array, axis: int) -> Rows | None:
    if part.shape[axis] * whole.shape[axis] > _MOST_PAIRS or not part.size:
        return None
    candidate, reference = (
        np.nan_to_num(
            np.moveaxis(a, axis, 0).reshape(a.shape[axis], -1).astype(np.float64),
            posinf=0,
            neginf=0,
        )
        for a in (part, whole)
    )
    apart = np.square(reference).sum(1) - 2 * candidate @ reference.T
    # Each of the reference's rows is used once, so that equal rows are matched as a multiset.
    index = np.empty(len(candidate), np.intp)
    for row, distances in enumerate(apart):
        index[row] = distances.argmin()
        apart[:, index[row]] = np.inf
    rows = Rows(axis, index)
    return rows if holds(rows, part, whole) else None
