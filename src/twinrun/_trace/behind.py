"""Write to files in a thread, while the step that made the bytes goes on."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from threading import Lock

import numpy as np

from twinrun._side import Array

# A tensor may change as soon as its hook returns, so it waits in buffers, of which there are few.
_PIECE = 4 << 20
_PIECES = 16


class _Writer:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "twinrun-writer")
        self._busy: deque[tuple[Future[None], Array]] = deque()
        self._lock = Lock()

    def hand(
        self, piece: memoryview, write: Callable[[int, memoryview], None], at: int
    ) -> Future[None]:
        with self._lock:
            if self._busy and (len(self._busy) == _PIECES or self._busy[0][0].done()):
                oldest, buffer = self._busy.popleft()
                oldest.exception()  # waits; its error is for its own file to raise
            else:
                buffer = np.empty(_PIECE, np.uint8)
            np.copyto(copy := buffer[: piece.nbytes], np.frombuffer(piece, np.uint8))
            self._busy.append((job := self._thread.submit(write, at, copy.data), buffer))
        return job


@cache
def _writer(process: int) -> _Writer:
    """A forked process has none of its parent's threads."""
    return _Writer()


def write_behind(
    content: memoryview, write: Callable[[int, memoryview], None], at: int
) -> list[Future[None]]:
    """Write bytes in the background. `write(offset, piece)` is called for each piece, in order."""
    writer = _writer(os.getpid())
    starts = range(0, content.nbytes, _PIECE)
    return [writer.hand(content[start : start + _PIECE], write, at + start) for start in starts]
