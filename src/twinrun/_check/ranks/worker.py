"""Run by `python -m`: it imports PyTorch once, and then forks for each command that it is sent.

A fork starts at once, and nothing that one command patches or breaks is there for the next.
"""

import atexit
import importlib
import json
import os
import runpy
import select
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from twinrun._check.ranks.exchange import TICK

_SLOW_TO_IMPORT = (
    "twinrun._check.scripts.inside",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.checkpoint",
)
_IDLE = 60  # seconds, after which it gives its memory back


def run_here(command: Sequence[str], mailbox: str) -> NoReturn:
    """Do in a forked process what starting Python with these arguments, under twinrun, would."""
    status = 1
    try:
        atexit._clear()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        vars(sys).pop("last_value", None)
        importlib.import_module(_SLOW_TO_IMPORT[0]).attach(mailbox)
        as_module = command[1] == "-m"
        sys.argv = list(command[1 + as_module :])
        sys.modules.pop(sys.argv[0], None)
        try:
            (runpy.run_module if as_module else runpy.run_path)(sys.argv[0], run_name="__main__")
            status = 0
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except BaseException as error:
            sys.last_value = error
            traceback.print_exc()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(status)


def _serve(line: str, replies: int) -> int:
    order = json.loads(line)
    if not (child := os.fork()):
        os.setsid()
        os.close(replies)
        os.chdir(order["folder"])
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (1, 2):
            os.dup2(os.open(order["output"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        os.environ.clear()
        os.environ.update(order["environment"])
        run_here(order["command"], order["mailbox"])
    try:
        # Anything on the input, or its end, means that twinrun has given up.
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if select.select([0], [], [], TICK / 10)[0]:
                raise SystemExit
        return os.waitstatus_to_exitcode(ended[1])
    finally:
        for kill in (os.killpg, os.kill)[: 1 + (not ended[0])]:
            with suppress(OSError):
                kill(child, signal.SIGKILL)
        if not ended[0]:
            os.waitpid(child, 0)


def main() -> None:
    replies = os.dup(1)
    os.dup2(2, 1)
    for name in _SLOW_TO_IMPORT:
        importlib.import_module(name)
    os.write(replies, b"0\n")
    while select.select([0], [], [], _IDLE)[0] and (line := sys.stdin.readline()):
        os.write(replies, f"{_serve(line, replies)}\n".encode())


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # twinrun has ended
        main()
