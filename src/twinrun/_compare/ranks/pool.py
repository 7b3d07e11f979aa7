"""Which rows of the reference a part holds, where the reference may be in parts itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from twinrun._compare.lockstep.rows import Rows, nearest
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._side import Array, Shape, Stored
from twinrun._trace.trace import Selection, peek


def other_axes(candidate: Shape, reference: Sequence[Shape]) -> list[int] | None:
    """The axis along which the shapes differ, if there is one. None if there is more to it."""
    if any(len(shape) != len(candidate) for shape in reference):
        return None
    axes = [
        axis
        for axis in range(len(candidate))
        if any(shape[axis] != candidate[axis] for shape in reference)
    ]
    return axes if len(axes) < 2 else None


def _apart(candidate: Array, reference: Array) -> float:
    if not is_float(candidate.dtype):
        return 0.0 if np.array_equal(candidate, reference) else np.inf
    found = distance(candidate, reference)
    return np.inf if found.misplaced else found.relative


def best_rows(
    rows_given: Array, parts: Sequence[Stored], guesses: Sequence[Selection], search: Sequence[int]
) -> Selection | None:
    """The guess that the values bear out, or else the nearest rows along an axis of `search`."""
    arrays = [peek(part) for part in parts]

    def tries() -> Iterator[Selection]:
        yield from guesses
        for axis in search:
            whole = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)
            rows: Rows | None = nearest(rows_given, whole, axis)
            yield from [Selection(axis, rows.index)] if rows else []

    best, least = None, limits.SAME_ROWS
    for rows in tries():
        if (apart := _apart(rows_given, rows(arrays))) < least:
            best, least = rows, apart
        if least <= limits.SURE_ROWS:
            break
    return best


@dataclass
class Pool:
    """A part's samples, among those of some of the reference's parts laid end to end."""

    axis: int
    sizes: Sequence[int]
    samples: Array
    _known: dict[tuple[Shape, ...], Selection] = field(default_factory=dict)

    def is_in_order(self) -> bool:
        return bool(np.array_equal(self.samples, np.arange(sum(self.sizes))))

    def guesses(self, candidate: Shape, reference: Sequence[Shape]) -> list[Selection]:
        """A tensor may have several rows for a sample, next to each other or far apart."""
        if (axes := other_axes(candidate, reference)) is None:
            return []
        found = [known] if (known := self._known.get((candidate, *reference))) else []
        ends = np.cumsum(self.sizes)
        part = np.searchsorted(ends, self.samples, side="right")
        sizes = np.asarray(self.sizes)[part]
        starts = ends[part] - sizes
        rows = len(self.samples)
        usual = sorted(
            range(len(candidate)), key=lambda axis: (candidate[axis] != rows, axis != self.axis)
        )
        for axis in axes or usual:
            each, rest = divmod(candidate[axis], rows)
            if rest or [shape[axis] for shape in reference] != [each * size for size in self.sizes]:
                continue
            within = np.arange(each)
            orders = [self.samples[:, None] * each + within]
            if each > 1:
                orders.append(starts * each + within[:, None] * sizes + (self.samples - starts))
            found += [Selection(axis, order.ravel()) for order in orders]
        return found

    def locate(self, rows_given: Array, parts: Sequence[Stored], search: bool) -> Selection | None:
        """Find a rank's rows. Without `search`, those in the batch's proportions keep its order."""
        shapes = [part.shape for part in parts]
        guesses, axes = (
            self.guesses(rows_given.shape, shapes),
            other_axes(rows_given.shape, shapes) or [],
        )
        if rows := best_rows(rows_given, parts, guesses, axes if search else []):
            self._known[(rows_given.shape, *shapes)] = rows
            return rows
        # What has the same shape in every part, and no axis like the batch's, is a statistic.
        sure = (
            g for g in guesses if axes or (g.axis, len(g.index)) == (self.axis, len(self.samples))
        )
        return next(sure, None)
