"""Tensors in safetensors files, each named by the digest of its type, shape and bits.

The library's NumPy side lacks the 8-bit types and copies all that it writes, so the format, which
is a length, a JSON header and the data, is written here. The tests read it with the library.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinrun._dtypes import named_type
from twinrun._side import Array, Shape, Stored
from twinrun._trace import files
from twinrun._trace.files import Listed
from twinrun._trace.store import digest, raw_bytes

# The names that safetensors has for types, with NumPy's.
TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{k[0].upper()}{bits}": f"{k}{bits}" for k in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_NAMES = {ours: theirs for theirs, ours in TYPES.items()}
_SHARD = 64 << 20
_LONGEST_HEADER = 100_000_000  # the library's own limit


@dataclass(frozen=True, eq=False)
class OnDisk:
    digest: bytes
    shape: Shape
    dtype: np.dtype[Any]
    places: dict[bytes, tuple[Path, int]]  # has it once its shard is written

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self) -> Array:
        path, offset = self.places[self.digest]
        array = np.empty(self.shape, self.dtype)
        with files.parsing(path), path.open("rb") as file:
            file.seek(offset)
            if file.readinto(raw_bytes(array)) != self.size:
                raise files.damaged(path, "is cut short")
        return array

    def peek(self) -> Array:
        """The file itself, of which only what is used is read."""
        if not (self.shape and self.size):
            return self.load()
        path, offset = self.places[self.digest]
        with files.parsing(path):
            return np.asarray(np.memmap(path, self.dtype, "r", offset, self.shape))


class ShardWriter:
    """Writes tensors to a trace's shards.

    `keep` runs in the middle of a script's step, so it leaves its errors to `flush`.
    """

    def __init__(self, folder: Path, first: int = 0) -> None:
        self._folder, self._count = folder, first
        self._kept: dict[bytes, OnDisk] = {}
        self._places: dict[bytes, tuple[Path, int]] = {}
        self._waiting: dict[bytes, Array] = {}
        self._waiting_size = 0
        self._error: OSError | None = None
        self._written: list[Listed] = []

    def keep(self, array: Array, known_digest: bytes | None = None) -> Stored:
        name = known_digest or digest(array)
        if name not in self._kept:
            self._kept[name] = OnDisk(name, array.shape, array.dtype, self._places)
            self._waiting_size += array.nbytes
            full = self._waiting_size >= _SHARD
            self._waiting[name] = array if full else array.copy()
            if full:
                self._write()
        return self._kept[name]

    def flush(self) -> list[Listed]:
        """The files written since the last time. Raises `OSError`."""
        self._write()
        if self._error:
            raise self._error
        written, self._written = self._written, []
        return written

    def _write(self) -> None:
        # The widest types come first, so that each tensor is aligned.
        waiting = dict(sorted(self._waiting.items(), key=lambda item: -item[1].itemsize))
        self._waiting, self._waiting_size = {}, 0
        if not waiting or self._error:
            return
        entries: dict[str, Any] = {}
        end = 0
        for name, array in waiting.items():
            offsets = [end, end := end + array.nbytes]
            entry = {
                "dtype": _NAMES[str(array.dtype)],
                "shape": array.shape,
                "data_offsets": offsets,
            }
            entries[name.hex()] = entry
        header = files.encoded(entries)
        header += b" " * (-len(header) % 8)
        header = len(header).to_bytes(8, "little") + header
        path = self._folder / f"tensors-{self._count:06}.safetensors"
        self._count += 1
        try:
            with path.open("wb") as file:
                file.write(header)
                for name, array in waiting.items():
                    self._places[name] = path, file.tell()
                    file.write(raw_bytes(array))
        except OSError as error:
            self._error = error
        self._written.append(Listed(path.name, len(header) + end, files.checksum(header)))


def read_shards(folder: Path, listed: Iterable[Listed]) -> dict[str, OnDisk]:
    """Checks the headers. Each tensor's name is the checksum of the rest."""
    found: dict[str, OnDisk] = {}
    places: dict[bytes, tuple[Path, int]] = {}
    for shard in listed:
        files.check_size(path := files.inside(folder, shard.name), shard)
        with files.parsing(path), path.open("rb") as file:
            header = file.read(8)
            header += file.read(min(int.from_bytes(header, "little"), _LONGEST_HEADER))
            if files.checksum(header) != shard.checksum:
                raise files.altered(path)
            for name, entry in json.loads(header[8:]).items():
                shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
                if not all(type(n) is int and n >= 0 for n in (*shape, start, end)):
                    raise ValueError
                stored = OnDisk(
                    bytes.fromhex(name), shape, named_type(TYPES[entry["dtype"]]), places
                )
                if stored.size != end - start or len(header) + end > shard.size:
                    raise ValueError
                found[name], places[stored.digest] = stored, (path, len(header) + start)
    return found


def verify(tensors: Iterable[OnDisk]) -> None:
    for stored in tensors:
        with files.parsing(path := stored.places[stored.digest][0]):
            if digest(stored.load()) != stored.digest:
                raise files.altered(path)
