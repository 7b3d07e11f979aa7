"""One recording at a time in a trace's folder. A lock ends with the processes that hold it."""

import hashlib
import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from twinrun._errors import UsageError
from twinrun._trace import folder

_LOCKS = ".recording-*.lock"
# Several commands make one recording, if a launcher tells them apart or each starts some ranks.
_RANKS = ("RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_ONE_OF_SEVERAL = re.compile(r"--(nnodes|node.rank|num.machines|machine.rank)\b")


def _lock(path: Path) -> int | None:
    """The open file that holds the lock, or None if another process has it."""
    import fcntl  # Windows has none, and imports this module for `check`

    while True:
        handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(handle)
            return None
        except OSError:
            return handle  # some cluster file systems have no locks
        if os.fstat(handle).st_nlink:  # or its last holder has removed it meanwhile
            return handle
        os.close(handle)


def _in_use(trace: Path) -> UsageError:
    return UsageError(
        f"{trace} is in use by another `twinrun record`. Name another folder, or wait for its end."
    )


@contextmanager
def for_command(trace: Path, command: Sequence[str]) -> Iterator[None]:
    """Refuse a second command on this host before it starts. Its processes inherit the lock."""
    who = [socket.gethostname(), *map(os.environ.get, _RANKS)]
    who += command if any(map(_ONE_OF_SEVERAL.search, command)) else ()
    name = hashlib.sha256(ascii(who).encode()).hexdigest()[:16]
    if (handle := _lock(trace / _LOCKS.replace("*", name))) is None:
        raise _in_use(trace)
    os.set_inheritable(handle, True)
    try:
        yield
    finally:
        os.close(handle)


def claim_part(trace: Path, rank: int, force: bool) -> None:
    """Take one rank's part for the rest of this process, whichever host wants it too."""
    if _lock(trace / _LOCKS.replace("*", f"rank-{rank}")) is None:
        raise _in_use(trace)
    if not (rank or force or folder.is_blank(trace)):
        raise UsageError(f"{trace} has been filled by another `twinrun record`. Name a new folder.")


def clear(trace: Path) -> bool:
    """Remove the locks that nobody holds, and say whether that was all of them."""
    for path in trace.glob(_LOCKS):
        with suppress(OSError):
            if (handle := _lock(path)) is not None:
                path.unlink()
                os.close(handle)
    return not any(trace.glob(_LOCKS))
