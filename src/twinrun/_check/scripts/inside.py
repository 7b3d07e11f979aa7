"""What runs in the script's process, from the moment it has imported torch."""

import atexit
import os
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from twinrun._check.scripts.guard import Guard
from twinrun._check.scripts.mailbox import VARIABLE, Mailbox
from twinrun._drivers.recorded.recording import Recording, Wanted
from twinrun._drivers.recorded.replaying import Replaying
from twinrun._drivers.sides import Options
from twinrun._errors import UsageError
from twinrun._frameworks.torch.script import savers
from twinrun._frameworks.torch.script.session import Session
from twinrun._render.terminal import Terminal
from twinrun._script import Enough, Fingerprint, Script, Steering, Taken
from twinrun._side import Failure
from twinrun._trace.folder import Reader


def _say(text: str) -> None:
    with suppress(OSError, ValueError):
        Terminal(sys.stderr).say(f"twinrun: {text}")


def attach(scratch: str) -> None:
    mailbox = Mailbox(Path(scratch))
    mailbox.touch("attached")
    observer = _Observer(mailbox)
    atexit.register(observer.close)
    Session(observer).attach()


class _Observer:
    """Of all the processes that a command starts, the first to call a model is the script."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._process, order = mailbox, 0, mailbox.get("order")
        self.light: bool = order.get("light", False)
        self._guard: Guard | None = None
        self._inner: Recording | Replaying
        if order["command"] == "record":
            wanted = Wanted(Path(order["trace"]), order["first"], order["end"], self.light)
            self._inner = Recording(wanted, _say, lambda now: self._tell(asdict(now)))
            return
        trace = Reader(Path(order["trace"]))
        options = Options(0, tuple(order["ignore"]), order["mapping"], exact=order["exact"])
        name, first = order["name"], order["first"]
        self._inner = Replaying(trace, name, options, first, lambda now: self._tell(asdict(now)))
        self._guard = Guard(Path(order["keeping"]), (mailbox.folder, *map(Path, order["spared"])))
        savers.announce(self._guard.protect)
        sys.addaudithook(self._guard.audit)

    def _tell(self, standing: object) -> None:
        with suppress(FileNotFoundError):  # twinrun's command is gone, and the script goes on
            self._mailbox.put("standing", standing)

    def wants(self, trains: bool) -> bool:
        return self._inner.wants(trains)

    def begin(self, script: Script) -> Steering | None:
        if not self._process:
            self._claim()
        return self._inner.begin(script)

    def _claim(self) -> None:
        if not self._mailbox.touch("claimed"):
            self._mailbox.touch("others")
            raise Enough
        self._process = os.getpid()
        os.environ.pop(VARIABLE, None)
        if (ranks := os.environ.get("WORLD_SIZE", "1")) != "1":
            raise UsageError(
                f"the script runs on {ranks} ranks, and twinrun follows one process. Run it on one"
            )
        if self._guard:
            self._guard.steering_begins()

    def end(self, script: Script, taken: Taken | None, prints: Mapping[str, Fingerprint]) -> None:
        self._inner.end(script, taken, prints)

    def unfinished(self, backward: bool) -> None:
        if isinstance(self._inner, Replaying):
            self._inner.unfinished(backward)

    def crashed(self, failure: Failure) -> None:
        if isinstance(self._inner, Replaying):
            self._inner.crashed(failure)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, OSError):
            error = UsageError(f"a file cannot be written: {error.strerror}. Make room for it")
        self.close()
        known = isinstance(error, UsageError)
        text = str(error).rstrip(".") if known else "".join(traceback.format_exception(error))
        with suppress(OSError):
            self._mailbox.put("refusal" if known else "fault", text)
        if isinstance(self._inner, Replaying):
            self._inner.abandon()
        else:
            _say(f"the recording has stopped, and the script goes on{f': {text}' * known}.")

    def close(self) -> None:
        if isinstance(self._inner, Recording) and self._process == os.getpid():
            with suppress(OSError):
                self._inner.close()
