"""Arrays in files with no name, so that nothing is left behind however the process ends."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from twinrun._side import Array, Shape

_FULL = 1 << 30
_ALIGNMENT = 64
_WORTH_MAPPING = 1 << 20

_spare: list[IO[bytes]] | None = None


@contextmanager
def recycling() -> Iterator[None]:
    """A file that is done with is written over, which is several times quicker than a new one."""
    global _spare
    before, _spare = _spare, []
    try:
        yield
    finally:
        spare, _spare = _spare, before
        for file in spare or ():
            file.close()


def _forget() -> None:
    """A forked process must not write over its parent's files."""
    global _spare
    _spare = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def _release(file: IO[bytes], process: int) -> None:
    if _spare is not None and process == os.getpid():
        _spare.append(file)
    else:
        file.close()


class _Pages(mmap.mmap):
    spill: "Spill"  # which must not be written over while an array lies in these pages


class Spill:
    def __init__(self) -> None:
        self._file = _spare.pop() if _spare else tempfile.TemporaryFile(prefix="twinrun-")  # noqa: SIM115
        self._end = 0
        weakref.finalize(self, _release, self._file, os.getpid())

    @property
    def is_full(self) -> bool:
        return self._end >= _FULL

    def write(self, content: memoryview) -> int:
        offset = self._file.seek(self._end + -self._end % _ALIGNMENT)
        self._end = offset + content.nbytes
        self._file.write(content)
        self._file.flush()
        return offset

    def read(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_MAPPING:
            self._file.seek(offset)
            return np.frombuffer(bytearray(self._file.read(size)), dtype).reshape(shape)
        before = offset % mmap.ALLOCATIONGRANULARITY
        descriptor, access = self._file.fileno(), mmap.ACCESS_COPY
        pages = _Pages(descriptor, before + size, access=access, offset=offset - before)
        pages.spill = self
        return np.frombuffer(pages, dtype, offset=before).reshape(shape)
