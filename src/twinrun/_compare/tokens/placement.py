"""Where the tokens lie in a tensor, as far as its shape tells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twinrun._side import Array, Shape

ABSENT = -1  # in a grid: padding, or what the other side does not have


@dataclass(frozen=True)
class Placement:
    """The elements of a tensor that belong to some tokens, or to some whole sequences."""

    axes: tuple[int, ...]
    index: tuple[Array, ...]  # along each of those axes
    numbers: Array  # of the token or sequence at each index
    by_token: bool = True

    def _leading(self, array: Array) -> Array:
        rest = (axis for axis in range(array.ndim) if axis not in self.axes)
        return array.transpose(*self.axes, *rest) if self.axes else array[None]

    def trailing(self, shape: Shape) -> Shape:
        """Give the shape of what one token or sequence has."""
        return tuple(size for axis, size in enumerate(shape) if axis not in self.axes)

    def take(self, array: Array) -> Array:
        return self._leading(np.asarray(array))[self.index]

    def put(self, array: Array, values: Array) -> Array:
        """Give a copy of `array` that has `values`, and keeps its own padding."""
        result = np.array(array, max(array.dtype, values.dtype, key=lambda dtype: dtype.itemsize))
        self._leading(result)[self.index] = values
        return result


@dataclass(frozen=True)
class Grid:
    """One call's rows and columns of tokens."""

    tokens: Array  # the number of each
    sequences: Array | None  # the number of each row's, unless some row holds several
    ends: Array | None = None  # by a token's number: whether it is the last of its sequence

    @cached_property
    def _present(self) -> tuple[Array, Array, Array]:
        rows, columns = np.nonzero(self.tokens != ABSENT)
        return rows, columns, self.tokens[rows, columns]

    def rows(self, shape: Shape) -> Placement | None:
        """Place a tensor that has a row for each sequence, as an encoder's results do."""
        if self.sequences is None or shape[:1] != self.sequences.shape:
            return None
        (filled,) = np.nonzero(self.sequences != ABSENT)
        return Placement((0,), (filled,), self.sequences[filled], by_token=False)

    def _shifted(self) -> Placement | None:
        """Place what lies between each token and the next, as the next token's score does.

        A sequence's last token has no such value, and repeats that of the token before it.
        """
        rows, columns, numbers = self._present
        if self.ends is None or not numbers.size:
            return None
        is_last = self.ends[numbers]
        columns, first = columns - is_last, numbers - is_last
        if columns.min() < 0 or columns.max() + 1 >= self.tokens.shape[1] or self.ends[first].any():
            return None
        pairs = self.tokens[rows, columns], self.tokens[rows, columns + 1]
        are_adjacent = np.array_equal(pairs, (first, first + 1))
        return Placement((0, 1), (rows, columns), numbers) if are_adjacent else None

    def place(self, shape: Shape, by_token: bool = False) -> Placement | None:
        """Place a tensor. None if it has no tokens, or has them along two axes as a mask does."""
        height, width = self.tokens.shape
        rows, columns, numbers = self._present
        if len(shape) > 3 and shape[1:].count(width) > 1 < width:
            return None
        if len(shape) > 1 and shape[0] in (height, 1):
            inner = shape[1:] if len(shape) < 4 else shape[1:-1]
            shared = rows * (shape[0] > 1)  # one row may serve all, as a table of positions does
            if width in inner:
                return Placement((0, 1 + inner.index(width)), (shared, columns), numbers)
            if len(shape) == 3 and shape[1] == width - (first := columns.min(initial=width)):
                return Placement((0, 1), (shared, columns - first), numbers)
        if len(shape) > 2 and shape[:2] == (width, height):
            return Placement((0, 1), (columns, rows), numbers)
        if len(shape) < 4 and shape[:2] == (height, width - 1) and self.ends is not None:
            return self._shifted()
        has_tokens = not {width, width - 1}.isdisjoint(shape[1:])
        if not (by_token or has_tokens) and (whole := self.rows(shape)):
            return whole
        if len(shape) > 1 and shape[0] == height * width:
            return Placement((0,), (rows * width + columns,), numbers)
        if len(shape) == 2 and shape[0] == width:
            return Placement((0,), (columns,), numbers)
        return None
