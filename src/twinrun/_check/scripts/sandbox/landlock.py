"""Forbid writes outside some folders, by Landlock. It needs no privilege and no namespace."""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from twinrun._check.scripts.sandbox import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REFER_SINCE, _TRUNCATE_SINCE = 2, 3
_TRUNCATE_CALLS = {"x86_64": 76, "aarch64": 45}


def version() -> int:
    """The kernel's version of Landlock, or 0 if it has none."""
    try:
        return libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(allowed: Iterable[Path]) -> None:
    """Let this process and its children change only these folders. Raises `OSError`."""
    known = version()
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    rights |= _REFER * (known >= _REFER_SINCE) | _TRUNCATE * (known >= _TRUNCATE_SINCE)
    ruleset = libc.call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for path in allowed:
        own = rights if os.path.isdir(path) else rights & (_WRITE_FILE | _TRUNCATE)
        with suppress(OSError):  # a pipe takes no rule, and needs none
            handle = os.open(path, os.O_PATH)
            try:
                rule = struct.pack("=Qi", own, handle)
                libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            finally:
                os.close(handle)
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    if known < _TRUNCATE_SINCE:
        _forbid_truncate()


def _forbid_truncate() -> None:
    """Before Linux 6.2, Landlock lets `truncate(path)` through. A seccomp filter refuses it."""
    if (number := _TRUNCATE_CALLS.get(platform.machine())) is None:
        raise OSError(errno.ENOSYS, "this kernel's Landlock lets files be truncated")
    load_number, skip_unless_equal, answer, refuse, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    program = (
        (load_number, 0, 0, 0),
        (skip_unless_equal, 0, 1, number),
        (answer, 0, 0, refuse | errno.EACCES),
        (answer, 0, 0, allow),
    )
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
    )
    as_filter = 2
    libc.prctl(
        libc.PR_SET_SECCOMP, as_filter, struct.pack("HP", len(program), ctypes.addressof(code))
    )
