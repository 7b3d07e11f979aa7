"""Run the user's command with twinrun waiting inside it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from twinrun._check.scripts import reaper
from twinrun._check.scripts.mailbox import Mailbox
from twinrun._errors import UsageError

_PASSED_ON = [getattr(signal, n) for n in ("SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, n)]


Run = Callable[[Sequence[str], Mailbox], int]


class InnerFault(Exception):
    """A fault of twinrun's own, in the script's process."""


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise UsageError("There is no command. Put it after `--`, as in `-- python train.py`.")
    if shutil.which(command[0]) is None:
        is_script = command[0].endswith(".py")
        fix = f"Write `python {command[0]}`." if is_script else "Check its name, and PATH."
        raise UsageError(f"{command[0]!r} is not a program that can be run. {fix}")


@contextmanager
def mailbox_with(order: Mapping[str, Any]) -> Iterator[Mailbox]:
    with tempfile.TemporaryDirectory(prefix="twinrun-") as scratch:
        mailbox = Mailbox(Path(scratch))
        mailbox.put("order", order)
        yield mailbox


def run(
    command: Sequence[str], mailbox: Mailbox, reaped: ExitStack | None = None, **streams: Any
) -> int:
    """Run the command, and give its exit status as a shell would.

    With `reaped`, it runs in the order's sandbox, and all its processes end when that stack closes.
    """
    if reaped is not None:
        return _run_reaped(command, mailbox, reaped, streams)
    try:
        environment = os.environ | mailbox.environment()
        process = subprocess.Popen(command, env=environment, close_fds=False, **streams)
    except OSError as error:
        raise UsageError(f"{command[0]!r} cannot be run: {error.strerror}.") from None

    def pass_on(number: int) -> None:
        # A terminal has sent its Ctrl-C to the command already.
        if number != signal.SIGINT or not _is_in_foreground():
            process.send_signal(number)

    with _on_signal(mailbox, pass_on):
        return _as_in_a_shell(process.wait())


def _run_reaped(
    command: Sequence[str], mailbox: Mailbox, stack: ExitStack, streams: Mapping[str, Any]
) -> int:
    line, far_end = socket.socketpair()
    with far_end:
        far_end.set_inheritable(True)
        words = [sys.executable, "-m", reaper.__name__, str(far_end.fileno()), str(mailbox.folder)]
        process = subprocess.Popen([*words, *command], close_fds=False, **streams)

    def end(number: int = 0) -> None:
        with suppress(OSError):
            line.sendall(reaper.DONE)

    stack.enter_context(_on_signal(mailbox, end))
    stack.enter_context(line)
    stack.callback(process.wait)
    stack.callback(end)
    with line.makefile() as replies:
        status = replies.readline()
    if not status:
        mailbox.touch("interrupted")  # the reaper was killed, and that has ended the command
    return _as_in_a_shell(int(status or 1))


def _as_in_a_shell(status: int) -> int:
    return status if status >= 0 else 128 - status


@contextmanager
def _on_signal(mailbox: Mailbox, action: Callable[[int], None]) -> Iterator[None]:
    def handle(number: int, frame: object) -> None:
        mailbox.touch("interrupted")
        action(number)

    in_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, handle) for n in (signal.SIGINT, *_PASSED_ON) if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def raise_inner(kind: str, text: str) -> NoReturn:
    if kind == "fault":
        raise InnerFault(f"in the script's process:\n{text}")
    raise UsageError(f"{text[0].upper()}{text[1:]}." if text.startswith(("a ", "the ")) else text)


def raise_inner_error(mailbox: Mailbox) -> None:
    for kind in ("fault", "refusal"):
        if text := mailbox.get(kind):
            raise_inner(kind, text)


def why_no_step(mailbox: Mailbox, trains: bool | None = None) -> str:
    """Say why the script showed no step.

    `trains` is the kind of step that was looked for, if only one would do.
    """
    if mailbox.has("unattached") and not mailbox.has("claimed"):
        cause = (mailbox.folder / "unattached").read_text("utf-8")
        return f"{cause}\nInstall twinrun in that environment, with torch 2.6 or newer."
    if not mailbox.has("attached"):
        return (
            "no Python process of the command imported torch or paddle\n"
            "twinrun gets in through PYTHONPATH, which python -I, -E and -S, sudo and containers "
            "shut out."
        )
    if mailbox.has("claimed"):
        return "the script called its model, and no optimizer's step followed"
    if trains is False:
        return "the trace is of inference, and the script trains or calls no model"
    return (
        f"the script {'never trained' if trains else 'called no'} {'a ' * bool(trains)}"
        "module with weights\n"
        "A model that is called only inside a compiled function is out of sight: compile the "
        "model itself. So is one whose optimizer holds a flat copy of the weights."
    )
