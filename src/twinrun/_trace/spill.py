"""Arrays in files with no name, so that nothing is left behind however the process ends."""

import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from twinrun._errors import NoRoom
from twinrun._side import Array, Shape

_FULL = 1 << 30
_ALIGNMENT = 64
_WORTH_MAPPING = 1 << 20

_spare: list[IO[bytes]] | None = None


@contextmanager
def recycling() -> Iterator[None]:
    """A file that is done with is written over, which is several times quicker than a new one."""
    global _spare
    if _spare is not None:
        yield
        return
    _spare = []
    try:
        yield
    finally:
        spare, _spare = _spare, None
        if spare:
            # The system may be writing them to disk, and closing then waits for seconds.
            threading.Thread(target=_close, args=(spare,), name="twinrun-closer").start()


def _close(files: list[IO[bytes]]) -> None:
    for file in files:
        file.close()


def _forget() -> None:
    """A forked process must not write over its parent's files."""
    global _spare
    _spare = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def _release(file: IO[bytes], spare: list[IO[bytes]] | None) -> None:
    """A file serves only the check that made it. The next may have another TMPDIR."""
    if spare is not None and spare is _spare:
        spare.append(file)
    else:
        file.close()


class _Pages(mmap.mmap):
    spill: "Spill"  # which must not be written over while an array lies in these pages


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoRoom(f"the step's tensors ({error.strerror})") from None


class Spill:
    """One file of arrays. Writing in a thread would only take a core from the step."""

    def __init__(self) -> None:
        with _explaining():
            self._file = _spare.pop() if _spare else tempfile.TemporaryFile(prefix="twinrun-")  # noqa: SIM115
        self._end, self._old_size = 0, os.fstat(self._file.fileno()).st_size
        self._lock = threading.Lock()
        weakref.finalize(self, _release, self._file, _spare)

    def has_room(self, size: int) -> bool:
        """A file grows only once the spare ones are used up."""
        return self._end + size <= self._old_size or (self._end < _FULL and not _spare)

    def write(self, content: memoryview) -> int:
        offset = self._end + -self._end % _ALIGNMENT
        self._end = offset + content.nbytes
        with self._lock, _explaining():
            self._file.seek(offset)
            self._file.write(content)
            self._file.flush()
        return offset

    def read(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_MAPPING:
            with self._lock:
                self._file.seek(offset)
                return np.frombuffer(bytearray(self._file.read(size)), dtype).reshape(shape)
        before = offset % mmap.ALLOCATIONGRANULARITY
        descriptor, access = self._file.fileno(), mmap.ACCESS_COPY
        pages = _Pages(descriptor, before + size, access=access, offset=offset - before)
        pages.spill = self
        return np.frombuffer(pages, dtype, offset=before).reshape(shape)
