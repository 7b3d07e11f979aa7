"""Give the memory that a run has freed back to the system."""

import ctypes
import sys
from functools import cache
from typing import Any


@cache
def _trimmer() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim() -> None:
    """glibc keeps what middling tensors leave, where the larger ones of float64 cannot use it."""
    if trimmer := _trimmer():
        trimmer(0)
