"""Stand in for an attribute for a while, and one check at a time."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A hooked module's call takes this many times the frames of a plain one, at most.
FRAMES_PER_FRAME = 4

_ABSENT = object()
_ONE_CHECK = threading.RLock()


@contextmanager
def whole_process() -> Iterator[None]:
    """A check patches the framework and seeds its generators, so other threads' checks wait."""
    with _ONE_CHECK:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit * FRAMES_PER_FRAME)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


@contextmanager
def patched(holder: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(holder).get(name, _ABSENT)
    setattr(holder, name, value)
    try:
        yield
    finally:
        if before is not _ABSENT:
            setattr(holder, name, before)
        elif name in vars(holder):
            delattr(holder, name)
