"""Arrays kept once for each content: in memory at first, then in a temporary file."""

import tempfile
import weakref
from dataclasses import dataclass
from typing import IO, Any, Protocol

import numpy as np
import xxhash

from twinrun._errors import UsageError
from twinrun._side import Array, Shape, Stored

_MEMORY = 128 << 20
_ALWAYS_IN_MEMORY = 4096


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def digest(array: Array) -> bytes:
    hashed = xxhash.xxh3_128(f"{array.dtype.name}{array.shape}".encode())
    hashed.update(raw_bytes(array))
    return hashed.digest()


def digest_of_bytes(content: bytes) -> bytes:
    return xxhash.xxh3_128(content).digest()


class _Spill:
    """A file with no name, so that nothing is left behind however the process ends."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(prefix="twinrun-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, array: Array) -> int:
        offset = self._file.seek(0, 2)
        self._file.write(raw_bytes(array))
        self._file.flush()
        return offset

    def read(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        self._file.seek(offset)
        self._file.readinto(raw_bytes(array))  # type: ignore[attr-defined]
        return array


@dataclass(frozen=True, eq=False)
class _Kept:
    digest: bytes
    shape: Shape
    dtype: np.dtype[Any]
    place: Array | tuple[_Spill, int]

    def load(self) -> Array:
        if isinstance(self.place, tuple):
            spill, offset = self.place
            return spill.read(offset, self.shape, self.dtype)
        return self.place


def glance(array: Array) -> Stored:
    """No copy is made, so it holds only until the array changes."""
    return _Kept(digest(array), array.shape, array.dtype, array)


class Keeper(Protocol):
    def keep(self, array: Array, known_digest: bytes | None = None) -> Stored: ...


class Store:
    """Its file is freed when the last array that lies in it is dropped."""

    def __init__(self, memory: int = _MEMORY) -> None:
        self._room = memory
        self._kept: dict[bytes, Stored] = {}
        self._spill: _Spill | None = None

    def keep(self, array: Array, known_digest: bytes | None = None) -> Stored:
        name = known_digest or digest(array)
        if name not in self._kept:
            self._kept[name] = _Kept(name, array.shape, array.dtype, self._place(array))
        return self._kept[name]

    def add(self, stored: Stored) -> None:
        """An array that is kept elsewhere needs no copy here."""
        self._kept.setdefault(stored.digest, stored)

    def _place(self, array: Array) -> Array | tuple[_Spill, int]:
        if array.nbytes <= max(self._room, _ALWAYS_IN_MEMORY):
            self._room -= array.nbytes
            return np.array(array, order="C")
        try:
            self._spill = self._spill or _Spill()
            return self._spill, self._spill.write(array)
        except OSError as error:
            raise UsageError(
                f"Tensors cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room, or check a smaller batch."
            ) from None
