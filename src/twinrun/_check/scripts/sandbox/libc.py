"""The Linux calls that Python's `os` lacks."""

import ctypes
import os
from functools import cache

PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 22, 36, 38


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library. Raises `OSError` if it gives -1."""
    converted = (
        ctypes.c_long(argument) if isinstance(argument, int) else argument and os.fsencode(argument)
        for argument in arguments
    )
    if (result := int(getattr(_library(), name)(*converted))) == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def prctl(option: int, first: int, second: int | bytes = 0) -> None:
    call("prctl", option, first, second, 0, 0)
