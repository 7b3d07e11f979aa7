"""Ask the system to handle a run's memory in the way that suits large tensors."""

import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_HUGE_PAGE = 2 << 20


@cache
def _from_libc(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


@contextmanager
def older_objects_frozen() -> Iterator[None]:
    """A step makes many objects, and each full collection would walk all of the framework's."""
    is_ours = not gc.get_freeze_count()
    if is_ours:
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()


def trim() -> None:
    """glibc keeps what middling tensors leave, where the larger ones of float64 cannot use it."""
    if trimmer := _from_libc("malloc_trim"):
        trimmer(0)


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages, as NumPy does. New memory is then filled three times as quickly."""
    start, end = address + -address % _HUGE_PAGE, (address + size) // _HUGE_PAGE * _HUGE_PAGE
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if start < end and advice and (advise := _from_libc("madvise")):
        advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
