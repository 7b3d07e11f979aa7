"""Run by `python -m`: it starts a replay's command in its sandbox, and outlives all that it starts.

It writes the command's exit status to twinrun. When twinrun hangs up, however that has ended, it
ends every process under it.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from twinrun._check.scripts.mailbox import Mailbox
from twinrun._check.scripts.sandbox import libc
from twinrun._check.scripts.sandbox.folder import Sandbox
from twinrun._check.systems import NO_SANDBOX

DONE = b"."  # from twinrun, which will clean up itself
OF_RANKS = "-ranks"  # ends the name of the folder in which all hosts meet, beside this host's own
_AFTER_SIGTERM = 1.0  # seconds


def sandbox_of(mailbox: Mailbox) -> Sandbox | None:
    """The one that the mailbox's order asks for."""
    order = mailbox.get("order")
    if not order.get("sandbox"):
        return None
    return Sandbox(Path(order["sandbox"]), (mailbox.folder, *map(Path, order["spared"])))


def _enter(way: Callable[[], None] | None, group: int, environment: dict[str, str]) -> None:
    os.setpgid(0, group)  # twinrun's, which has the terminal
    os.environ.update(environment)
    if way:
        way()
        libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)


def _start(
    command: Sequence[str], mailbox: Mailbox, group: int
) -> "subprocess.Popen[bytes] | None":
    sandbox = sandbox_of(mailbox)
    ways: Sequence[Callable[[], None] | None] = sandbox.ways() if sandbox else [None]
    for way in ways:
        entering = partial(_enter, way, group, mailbox.environment())
        try:
            return subprocess.Popen(command, close_fds=False, preexec_fn=entering)
        except subprocess.SubprocessError:
            continue
        except OSError as error:
            mailbox.put("refusal", f"{command[0]!r} cannot be run: {error.strerror}.")
            return None
    mailbox.put("refusal", NO_SANDBOX)
    return None


def _wait_for_all(process: "subprocess.Popen[bytes] | None", line: socket.socket) -> None:
    """Orphans become this process's children, so it has none only once the whole tree is gone."""
    with suppress(ChildProcessError):
        while True:
            child, status = os.wait()
            if process and child == process.pid:
                process.returncode = os.waitstatus_to_exitcode(status)
                with suppress(OSError):
                    line.sendall(f"{process.returncode}\n".encode())


def _signal_all(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)


def main(handle: str, folder: str, *command: str) -> None:
    line, mailbox, group = socket.socket(fileno=int(handle)), Mailbox(Path(folder)), os.getpgrp()
    line.set_inheritable(False)
    os.setpgid(0, 0)  # a signal to twinrun's whole group must leave it alive
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    sandbox, exchange = sandbox_of(mailbox), mailbox.get("order")["exchange"]
    if (process := _start(command, mailbox, group)) is None:
        line.sendall(b"1\n")
    (waiting := threading.Thread(target=_wait_for_all, args=(process, line))).start()
    said = b""
    with suppress(OSError):
        said = line.recv(1)
    _signal_all(signal.SIGTERM)
    waiting.join(_AFTER_SIGTERM)
    while waiting.is_alive():
        _signal_all(signal.SIGKILL)
        time.sleep(0.01)
    if said != DONE:
        shutil.rmtree(mailbox.folder, ignore_errors=True)
        remove_exchange(exchange and exchange + OF_RANKS)
        remove_exchange(exchange)
        if sandbox:
            sandbox.discard()


def remove_exchange(folder: str | None) -> None:
    """Remove this host's folder in the trace, and the one round it if no other replay uses it."""
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(os.path.dirname(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
