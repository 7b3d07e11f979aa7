"""Weights that one side holds joined, split, turned or permuted, found by their values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from twinrun._side import Array, Shape, Stored
from twinrun._trace.store import digest_of_bytes
from twinrun._trace.trace import Arrange, Selection

_AXES = (0, 1)


@dataclass(frozen=True)
class Link:
    """How to make one of the candidate's weights or buffers from the reference's."""

    names: tuple[str, ...]
    arrange: Arrange | None = None
    judged: bool = True  # not if the sides tie it differently: then its gradient must differ
    permutes: bool = False  # so its module's tensors are in another order too


def is_distinctive(array: Array) -> bool:
    return array.size > 1 and bool((array != array.flat[0]).any())


def transposed(name: str) -> Link:
    return Link((name,), lambda parts: parts[0].T)


def reshaped(name: str, shape: Shape) -> Link:
    return Link((name,), lambda parts: parts[0].reshape(shape))


def joined(names: tuple[str, ...], axis: int) -> Link:
    return Link(names, lambda parts: np.concatenate(parts, axis))


def cut(name: str, axis: int, index: int, pieces: int) -> Link:
    return Link((name,), lambda parts: np.split(parts[0], pieces, axis)[index])


def find_by_value(array: Array, pool: Mapping[str, Stored]) -> tuple[Link, Link | None] | None:
    """A link that makes `array` from tensors in `pool`, and one that would make its bias."""
    for name, stored in pool.items():
        if (found := _from_one(array, name, stored)) is not None:
            return found
    for axis in _AXES[: array.ndim]:
        if names := _pieces(array, axis, pool):
            return joined(names, axis), joined(names, 0)
    return find_permutation(array, pool)


def find_permutation(array: Array, pool: Mapping[str, Stored]) -> tuple[Link, Link | None] | None:
    """Link an array whose rows or columns are those of some in `pool`, in another order."""
    for axis in _AXES[: array.ndim]:
        wanted = {row: number for number, row in enumerate(_rows(array, axis))}
        if len(wanted) < array.shape[axis]:
            continue  # equal rows cannot be told apart
        rest = array.shape[:axis] + array.shape[axis + 1 :]
        names, index, start = [], np.full(len(wanted), -1), 0
        for name, stored in pool.items():
            shape = stored.shape
            if len(shape) != array.ndim or shape[:axis] + shape[axis + 1 :] != rest:
                continue
            # Only a fused weight, which is cut up, has rows of which the array takes none.
            if shape[axis] <= len(wanted) and next(_rows(stored.load(), axis), b"") not in wanted:
                continue
            places = np.array([wanted.get(row, -1) for row in _rows(stored.load(), axis)], int)
            if (taken := np.flatnonzero(places >= 0)).size:
                names.append(name)
                index[places[taken]] = start + taken
                start += shape[axis]
        if names and index.min() >= 0:
            bias = Link((*names,), Selection(0, index), permutes=True) if axis == 0 else None
            return Link((*names,), Selection(axis, index), permutes=True), bias
    return None


def _rows(array: Array, axis: int) -> Iterator[bytes]:
    return (digest_of_bytes(row.tobytes()) for row in np.moveaxis(np.asarray(array), axis, 0))


def _from_one(array: Array, name: str, stored: Stored) -> tuple[Link, Link | None] | None:
    if int(np.prod(stored.shape)) % array.size:
        return None
    other = stored.load()
    if other.size == array.size:
        if array.ndim == 2 and np.array_equal(other.T, array):
            return transposed(name), Link((name,))
        if np.array_equal(other.reshape(array.shape), array):
            return reshaped(name, array.shape), Link((name,))
        return None
    pieces = other.size // array.size
    for axis in _AXES[: other.ndim]:
        if other.shape[axis] % pieces == 0:
            for index, piece in enumerate(np.split(other, pieces, axis)):
                if np.array_equal(piece, array):
                    return cut(name, axis, index, pieces), cut(name, 0, index, pieces)
    return None


def _pieces(array: Array, axis: int, pool: Mapping[str, Stored]) -> tuple[str, ...]:
    def fitting(start: int) -> Iterator[str]:
        for name, stored in pool.items():
            if len(stored.shape) == array.ndim and stored.shape[axis]:
                piece = array[(slice(None),) * axis + (slice(start, start + stored.shape[axis]),)]
                if piece.shape == stored.shape and np.array_equal(piece, stored.load()):
                    yield name

    names, start = [], 0
    while start < array.shape[axis]:
        if (name := next(fitting(start), None)) is None:
            return ()
        names.append(name)
        start += pool[name].shape[axis]
    return tuple(names)
