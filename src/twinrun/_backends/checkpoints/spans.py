"""Stretches of a file, which are mapped into memory only while they are in use."""

import io
import mmap
import struct
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from twinrun._errors import UsageError
from twinrun._side import Array

# Less than this is cheaper to read than to map.
WORTH_MAPPING = 1 << 16
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # of a zip's member: a mark, and two fields' lengths


@dataclass(frozen=True)
class Span:
    """A stretch of a file, or of `content` that was unpacked from it."""

    path: Path
    start: int
    size: int
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def whole(cls, path: Path) -> "Span":
        return cls(path, 0, path.stat().st_size)

    @classmethod
    def holding(cls, path: Path, content: bytes) -> "Span":
        return cls(path, 0, len(content), content)

    def part(self, start: int, size: int | None = None) -> "Span":
        size = self.size - start if size is None else size
        if start < 0 or size < 0 or start + size > self.size:
            raise EOFError(f"{size:,} bytes at {start:,} lie past the end")
        return replace(self, start=self.start + start, size=size)

    def array(self) -> Array:
        """Give the span's bytes, read-only."""
        if self.content is not None:
            return np.frombuffer(self.content, np.uint8, self.size, self.start)
        with self.path.open("rb") as file:
            if self.size < WORTH_MAPPING:
                file.seek(self.start)
                return np.frombuffer(file.read(self.size), np.uint8, self.size)
            skipped = self.start % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(
                file.fileno(),
                skipped + self.size,
                access=mmap.ACCESS_READ,
                offset=self.start - skipped,
            )
        return np.frombuffer(mapped, np.uint8, self.size, skipped)

    def head(self, size: int) -> bytes:
        return self.part(0, min(size, self.size)).array().tobytes()

    def open(self) -> "io.BufferedReader[Any]":
        return io.BufferedReader(_Window(self))


class _Window(io.RawIOBase):
    """A span as a file of its own."""

    def __init__(self, span: Span) -> None:
        self._span, self._at = span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._span.size)[whence]) < 0:
            raise OSError("a place before the start of the file")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self._span.size - self._at)) <= 0:
            return 0
        memoryview(buffer)[:size] = self._span.part(self._at, size).array().data
        self._at += size
        return size


def member(span: Span, archive: zipfile.ZipFile, name: str) -> Span:
    """A member of the zip archive in `span`. Only a compressed one is read now."""
    info = archive.getinfo(name)
    if info.compress_type != zipfile.ZIP_STORED:
        return Span.holding(span.path, archive.read(info))
    mark, *lengths = _LOCAL_HEADER.unpack(span.part(info.header_offset).head(_LOCAL_HEADER.size))
    if mark != b"PK\3\4":
        raise ValueError(f"{name} is not where the archive says")
    return span.part(info.header_offset + _LOCAL_HEADER.size + sum(lengths), info.file_size)


def is_inside(name: object) -> bool:
    """Whether a file's name leads no further than the folder that it is relative to."""
    if not isinstance(name, str) or not name or "\0" in name:
        return False
    return not PurePath(name).is_absolute() and ".." not in PurePath(name).parts


def inside(owner: Path, name: Any) -> Path:
    """The file that `owner` keeps data in. No file may have another folder's bytes reported."""
    if not is_inside(name):
        raise UsageError(
            f"{owner} names {name!r}, which is no file in its own folder. Save it again."
        )
    if not (path := owner.parent / str(name)).is_file():
        raise UsageError(f"{owner} keeps its tensors in {path}, which is missing. Copy it too.")
    return path
