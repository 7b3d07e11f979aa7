"""Start the other process, and make sure that it ends."""

import io
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from twinrun._check.remote.wire import Peer
from twinrun._errors import UsageError

_BOOT = str(Path(__file__).with_name("boot.py"))
_SECONDS_TO_START = 120
_LAST_LINES = 6
_NEEDED = "numpy ml_dtypes xxhash"


@dataclass(frozen=True)
class Process:
    peer: Peer
    child: "subprocess.Popen[bytes]"
    log: IO[bytes]

    def last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(5)
        self.log.seek(max(self.log.seek(0, os.SEEK_END) - 4096, 0))
        lines = self.log.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
        status = self.child.returncode or 0
        how = f"by signal {-status}" if status < 0 else f"with status {status}"
        return "\n  ".join([f"its process ended {how}", *lines])


@contextmanager
def started(python: Path | None, variables: Mapping[str, str] | None = None) -> Iterator[Process]:
    """What it prints is kept from the terminal, and shown if it dies."""
    environment = dict(os.environ) | dict(variables or {})
    for name in ("PYTHONHOME", "PYTHONPATH") if python else ():
        environment.pop(name, None)
    with tempfile.TemporaryFile(prefix="twinrun-") as log:
        try:
            child = subprocess.Popen(
                [python or sys.executable, _BOOT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                bufsize=0,
            )
        except OSError as error:
            raise UsageError(f"--python {python} does not start: {error.strerror}.") from None
        assert isinstance(child.stdin, io.RawIOBase) and child.stdout
        try:
            process = Process(Peer(child.stdout, io.BufferedWriter(child.stdin)), child, log)
            _greet(process, python or Path(sys.executable))
            yield process
        finally:
            child.kill()
            child.wait()
            child.stdin.close()
            child.stdout.close()


def _greet(process: Process, python: Path) -> None:
    """Whatever a site's start-up code prints comes before the greeting."""
    incoming = process.peer.incoming
    while os.name == "nt" or select.select([incoming], [], [], _SECONDS_TO_START)[0]:
        line = incoming.readline(4096).decode(errors="replace")
        if line.rstrip().endswith("ready"):
            return
        if line.rstrip().endswith("lacks python"):
            raise UsageError(f"{python} is older than Python 3.10. Use a newer environment.")
        if line.startswith("lacks "):
            raise UsageError(
                f"{python} {line.strip()}, which twinrun needs there too. "
                f"Run `{python} -m pip install {_NEEDED}`."
            )
        if not line:
            break
    raise UsageError(
        f"--python {python} does not answer as Python 3.10 or newer would: {process.last_words()}"
    )
