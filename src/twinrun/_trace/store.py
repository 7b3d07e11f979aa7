"""Arrays kept once for each content: in memory at first, then in a temporary file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

from twinrun._dtypes import name_of
from twinrun._on_device import OnDevice
from twinrun._side import Array, Shape, Stored
from twinrun._trace.spill import Spill

_MEMORY = 32 << 20
_ALWAYS_IN_MEMORY = 4096

# Set while tensors stay on a GPU, whose digest an equal array on the host must have too.
digest_as_on_device: Callable[[Array], bytes | None] | None = None


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def digest(array: Array) -> bytes:
    if isinstance(array, OnDevice):
        return array.digest()
    if digest_as_on_device and (found := digest_as_on_device(array)):
        return found
    hashed = xxhash.xxh3_128(f"{name_of(array.dtype)}{array.shape}".encode())
    hashed.update(raw_bytes(array))
    return hashed.digest()


def digest_of_bytes(content: bytes) -> bytes:
    return xxhash.xxh3_128(content).digest()


@dataclass(frozen=True, eq=False)
class _Kept:
    digest: bytes
    shape: Shape
    dtype: np.dtype[Any]
    place: Array | tuple[Spill, int]

    def load(self) -> Array:
        if isinstance(self.place, tuple):
            spill, offset = self.place
            return spill.read(offset, self.shape, self.dtype)
        return self.place


def glance(array: Array) -> Stored:
    """Wrap an array with no copy, so that the result holds only until the array changes."""
    return _Kept(digest(array), array.shape, array.dtype, array)


class Keeper(Protocol):
    def keep(self, array: Array, known_digest: bytes | None = None) -> Stored: ...


class Store:
    """A file is freed when the last array that lies in it is dropped."""

    def __init__(self, memory: int = _MEMORY) -> None:
        self._room = memory
        self.size = 0  # in bytes
        self._kept: dict[bytes, Stored] = {}
        self._spill: Spill | None = None

    @property
    def has_spilled(self) -> bool:
        return self._spill is not None

    def keep(self, array: Array, known_digest: bytes | None = None) -> Stored:
        name = known_digest or digest(array)
        if name not in self._kept:
            there = array.kept(name) if isinstance(array, OnDevice) else None
            self._kept[name] = there or _Kept(name, array.shape, array.dtype, self._place(array))
            self.size += array.nbytes
        return self._kept[name]

    def adopt(self, arrays: Iterable[Stored]) -> None:
        """Arrays that are kept elsewhere need no copy here."""
        for stored in arrays:
            self._kept.setdefault(stored.digest, stored)

    def _place(self, array: Array) -> Array | tuple[Spill, int]:
        if array.nbytes <= max(self._room, _ALWAYS_IN_MEMORY):
            self._room -= array.nbytes
            return np.array(array, order="C")
        if self._spill is None or not self._spill.has_room(array.nbytes):
            self._spill = Spill()
        return self._spill, self._spill.write(raw_bytes(array))


class NotKept(Exception):
    """The values of an array were asked for, and only its digest is there."""


@dataclass(frozen=True, eq=False)
class Unkept:
    digest: bytes
    shape: Shape
    dtype: np.dtype[Any]

    def load(self) -> Array:
        raise NotKept


class Digests(Store):
    """Keeps the values only of small arrays, such as a loss."""

    def keep(self, array: Array, known_digest: bytes | None = None) -> Stored:
        if array.nbytes <= _ALWAYS_IN_MEMORY:
            return super().keep(array, known_digest)
        return Unkept(known_digest or digest(array), array.shape, array.dtype)
