"""A folder that all ranks of one run share, with the twinrun command of each host."""

import faulthandler
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from twinrun._check.scripts.mailbox import Mailbox
from twinrun._errors import is_own_code
from twinrun._side import Failure

GRACE = 5  # seconds for the other ranks to notice a failure, or for a stopped script to clean up
TICK = 0.1


class Exchange(Mailbox):
    @property
    def steps(self) -> Path:
        """The candidate's own trace."""
        return self.folder / "steps"

    def standing(self, rank: int) -> dict[str, Any]:
        return self.get(f"standing-{rank}") or {"report": None, "step": 0, "over": False}

    def stack(self, rank: int) -> str:
        """Give the stack that a rank had when it was told to end."""
        path = self.folder / f"stack-{rank}"
        return path.read_text("utf-8", "replace") if path.exists() else ""

    def refresh(self) -> None:
        """A network file system remembers that a file was absent, until its folder is listed."""
        with suppress(OSError):
            os.listdir(self.folder)

    def beat(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).write_text(uuid.uuid4().hex)

    def latest_beat(self, name: str) -> bytes:
        self.refresh()
        with suppress(OSError):
            return (self.folder / name).read_bytes()
        return b""


class Post:
    """One rank's end of the exchange. Its host's command finds it through the mailbox."""

    def __init__(
        self, mailbox: Mailbox, folder: Path, rank: int, size: int, timeout: float
    ) -> None:
        self._mailbox, self._rank, self._timeout = mailbox, rank, timeout
        self.exchange = exchange = Exchange(folder)
        self._process, self.over = os.getpid(), False
        exchange.steps.mkdir(parents=True, exist_ok=True)
        exchange.touch(f"host-{mailbox.folder.name}")
        self._stack = (folder / f"stack-{rank}").open("w")
        if hasattr(faulthandler, "register"):
            faulthandler.register(signal.SIGTERM, self._stack, chain=True)
        mailbox.put(f"rank-{rank}", {"pid": self._process, "exchange": str(folder), "size": size})

    def _put(self, name: str, value: Any) -> None:
        with suppress(FileNotFoundError):  # twinrun's command is gone
            if self._process == os.getpid():
                self.exchange.put(f"{name}-{self._rank}", value)

    def tell(self, standing: dict[str, Any]) -> None:
        self.over = standing["over"]
        self._put("standing", standing)

    def failed(self, failure: Failure) -> None:
        if not self.exchange.has(f"failure-{self._rank}"):
            self._put("failure", asdict(failure))
        if not self.over:
            self.exchange.touch("trouble")

    def broke(self, kind: str, why: object) -> None:
        """twinrun itself cannot go on."""
        self._put("broken", [kind, why])
        self.exchange.touch("trouble")

    def ended(self) -> None:
        self._put("ended", True)

    def wait_to_stop(self) -> None:
        """A launcher kills all its ranks once one exits, and another may still be writing."""
        self._mailbox.touch(f"stopping-{self._rank}")
        deadline = time.monotonic() + 2 * self._timeout
        while not self._mailbox.has("released") and time.monotonic() < deadline:
            time.sleep(TICK / 4)

    def watch(self, calls: Callable[[], int]) -> None:
        """Watch this rank for a hang. `calls` counts its calls of modules."""
        arguments = threading.main_thread().ident, calls
        threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def _watch(self, thread: int, calls: Callable[[], int]) -> None:
        """Call a rank stuck if it stays at one instruction while no rank calls a module.

        Reading and writing the trace counts as moving too, however slow the disk.
        """
        place: object = None
        count, pulse, since = calls(), b"", time.monotonic()
        while time.monotonic() - since < self._timeout:
            time.sleep(min(1.0, self._timeout / 8))
            frame = sys._current_frames().get(thread)
            moved = place != (place := frame and (id(frame), frame.f_code, frame.f_lasti))
            in_twinrun = frame is not None and is_own_code(frame.f_code.co_filename)
            del frame
            if count != (count := calls()) or (moved and in_twinrun):
                self.exchange.beat("pulse")
            if pulse != (pulse := self.exchange.latest_beat("pulse")) or moved:
                since = time.monotonic()
        self.exchange.touch("stuck")
