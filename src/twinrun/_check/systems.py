"""What needs more of the operating system than Python gives everywhere."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from twinrun._errors import CannotRun, UsageError

NO_SANDBOX = (
    "the script could overwrite real files with steered numbers, and this system cannot prevent "
    "that: it takes Linux, with user namespaces or Landlock. Copy your checkpoints to a safe "
    "place, and add `--allow-writes /`"
)
_NEEDS_POSIX = "needs Linux or macOS. On Windows, run it in WSL"


def _is_posix() -> bool:
    """Other processes are watched through forks, signals, file locks and pipes."""
    return hasattr(os, "fork")


def require_for_variant() -> None:
    """Refuse a variant that runs its sides in processes of their own."""
    if not _is_posix():
        raise CannotRun(f"it starts other processes, which {_NEEDS_POSIX}")


def require_for_record() -> None:
    if not _is_posix():
        raise UsageError(f"`twinrun record` {_NEEDS_POSIX}.")


def require_for_replay(writable: Sequence[Path]) -> None:
    """Refuse a replay that this system cannot make safe.

    `writable` are the folders in which the user allows real writes.
    """
    if not _is_posix():
        raise UsageError(f"`twinrun replay` {_NEEDS_POSIX}.")
    if sys.platform != "linux" and not may_write_anywhere(writable):
        raise UsageError(f"{NO_SANDBOX[0].upper()}{NO_SANDBOX[1:]}.")


def may_write_anywhere(writable: Sequence[Path]) -> bool:
    return any(folder == folder.parent for folder in writable)
