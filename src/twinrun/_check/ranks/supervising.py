"""Watch this host's ranks while a command runs, and leave none of their processes behind."""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from twinrun._check.ranks.exchange import GRACE, TICK, Exchange
from twinrun._check.scripts.mailbox import Mailbox

_AFTER_SIGTERM = 2


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _with_children(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = {*processes}
    for process in [*found]:
        with suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return found


def _signal(processes: Iterable[psutil.Process], kill: bool) -> None:
    for process in processes:
        with suppress(psutil.Error):
            (process.kill if kill else process.terminate)()


def _wait(processes: Iterable[psutil.Process], seconds: float) -> None:
    deadline, waiting = time.monotonic() + seconds, [*processes]
    while any(map(_is_alive, waiting)) and time.monotonic() < deadline:
        time.sleep(TICK / 4)


class Supervisor:
    """A context around the command. It does nothing unless the command has ranks."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self.exchange: Exchange | None = None
        self.size = 0
        self.ranks: dict[int, psutil.Process | None] = {}  # of this host
        self.stopped = False  # it ended the command, as all had been compared
        self._launchers: set[psutil.Process] = set()
        self._family: set[psutil.Process] = set()
        self._returned = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Supervisor":
        self._thread.start()
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind:
            self._mailbox.touch("interrupted")
        self._returned.set()
        self._thread.join()

    def _run(self) -> None:
        trouble = None
        while True:
            returned = self._returned.is_set()
            self._enlist()
            done = returned and not any(map(_is_alive, self._processes))
            if exchange := self.exchange:
                self._look(exchange)
                trouble = trouble or (exchange.has("trouble") and time.monotonic())
                late = trouble and (done or time.monotonic() - trouble > GRACE)
                if late or exchange.has("stuck") or (returned and self._mailbox.has("interrupted")):
                    return self._end(0)
                if self._is_stopping(exchange):
                    self.stopped = True
                    return self._end(GRACE)
            if done:
                return None
            (time.sleep if returned else self._returned.wait)(TICK)

    @property
    def _processes(self) -> list[psutil.Process]:
        return [process for process in self.ranks.values() if process]

    def _enlist(self) -> None:
        for path in self._mailbox.folder.glob("rank-*[0-9]"):
            if (rank := int(path.name.removeprefix("rank-"))) in self.ranks:
                continue
            facts, self.ranks[rank] = self._mailbox.get(path.name), None
            self.exchange, self.size = Exchange(Path(facts["exchange"])), facts["size"]
            with suppress(psutil.Error):
                self.ranks[rank] = process = psutil.Process(facts["pid"])
                pids = [parent.pid for parent in process.parents()]
                if os.getpid() in pids:
                    # The last before this process is twinrun's own: a worker, or the reaper.
                    self._launchers.update(process.parents()[: pids.index(os.getpid())][:-1])

    def _look(self, exchange: Exchange) -> None:
        self._family = _with_children([*self._processes, *self._launchers]) | {
            process for process in self._family if _is_alive(process)
        }
        exchange.refresh()
        exchange.beat("judge" if 0 in self.ranks else "hosts")
        for rank, process in self.ranks.items():
            gone = not (process and _is_alive(process)) and exchange.touch(f"gone-{rank}")
            if gone and not (exchange.standing(rank)["over"] or exchange.has(f"ended-{rank}")):
                exchange.touch("trouble")

    def _is_stopping(self, exchange: Exchange) -> bool:
        stopping = {rank for rank in self.ranks if self._mailbox.has(f"stopping-{rank}")}
        here = bool(stopping) and all(
            exchange.has(f"gone-{r}") for r in self.ranks.keys() - stopping
        )
        return here and all(exchange.standing(rank)["over"] for rank in range(self.size))

    def _end(self, patience: float) -> None:
        """A launcher goes first, or it would report its ranks' end as a crash, or restart them."""
        ranks = self._processes
        family = self._family | _with_children([*ranks, *self._launchers])
        _signal(self._launchers - {*ranks}, kill=True)
        self._mailbox.touch("released")
        _wait(ranks, patience)
        _signal(ranks, kill=False)
        _wait(ranks, _AFTER_SIGTERM)
        _signal(family, kill=True)
        _wait(family, _AFTER_SIGTERM)
        if self.exchange:
            for rank in self.ranks:
                self.exchange.touch(f"gone-{rank}")
