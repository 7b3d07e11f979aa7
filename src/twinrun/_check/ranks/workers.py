"""The workers of this process, one for each rank. They start once, and serve every variant."""

import atexit
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from twinrun._check.ranks.exchange import GRACE, TICK
from twinrun._check.scripts.launch import InnerFault
from twinrun._check.scripts.mailbox import Mailbox

_workers: list["subprocess.Popen[bytes]"] = []
_one_run = threading.Lock()
_LATEST_USE = 50  # seconds; a worker that has been idle for longer is about to end itself
_used = [0.0]


@atexit.register
def dismiss() -> None:
    for worker in _workers:
        assert worker.stdin
        worker.stdin.close()
    while _workers:
        with (worker := _workers.pop()), suppress(subprocess.TimeoutExpired):
            try:
                worker.wait(GRACE)
            finally:
                worker.kill()


def _hire(number: int) -> None:
    idle = time.monotonic() - _used[0] > _LATEST_USE
    if idle or any(worker.poll() is not None for worker in _workers):
        dismiss()
    command, pipe = [sys.executable, "-m", "twinrun._check.ranks.worker"], subprocess.PIPE
    # Otherwise glibc keeps the memory of each whole weight that a rank has sharded.
    env = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)} | os.environ
    new = [
        subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, env=env, start_new_session=True)
        for _ in range(number - len(_workers))
    ]
    _workers.extend(new)
    if not all(worker.stdout and worker.stdout.readline() for worker in new):
        raise InnerFault("a worker did not start; its error is above.\n")


def _loopback() -> str:
    return next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")


@dataclass(frozen=True)
class Ranks:
    """Runs a Python command on so many ranks, or with none as a plain process."""

    number: int
    most: int = 0  # that a later command will need; they start side by side
    first: int = 0  # each worker hashes strings its own way, as a fresh process does

    def __call__(self, command: Sequence[str], mailbox: Mailbox, output: str = os.devnull) -> int:
        """Run the command, and give the first exit status that is not 0."""
        with _one_run:
            try:
                _hire(max(self.number, self.most, self.first + 1))
                chosen = (_workers * 2)[self.first :][: max(self.number, 1)]
                for rank, worker in enumerate(chosen):
                    self._send(worker, rank, command, mailbox, output)
                return self._wait(chosen)
            except BaseException:
                dismiss()
                raise
            finally:
                _used[0] = time.monotonic()

    def _send(
        self,
        worker: "subprocess.Popen[bytes]",
        rank: int,
        command: Sequence[str],
        mailbox: Mailbox,
        output: str,
    ) -> None:
        ranks = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        ranks |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.number))
        ranks |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _loopback())
        inherited = {name: value for name, value in os.environ.items() if name not in ranks}
        order = {"command": command, "mailbox": str(mailbox.folder), "output": output}
        order |= {"folder": os.getcwd()}
        environment = inherited | (ranks if self.number else {})
        assert worker.stdin
        worker.stdin.write(json.dumps(order | {"environment": environment}).encode() + b"\n")

    def _wait(self, chosen: Sequence["subprocess.Popen[bytes]"]) -> int:
        waiting, status, deadline = [w.stdout for w in chosen if w.stdout], 0, float("inf")
        while waiting:
            if time.monotonic() > deadline:
                dismiss()
                break
            for pipe in select.select(waiting, [], [], TICK)[0]:
                waiting.remove(pipe)
                reply = int(pipe.readline() or 1)
                status = status or reply
                deadline = min(deadline, time.monotonic() + 2 * GRACE) if status else deadline
        return status if status >= 0 else 128 - status
