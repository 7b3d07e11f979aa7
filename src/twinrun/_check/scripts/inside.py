"""What runs in the script's process, from the moment it has imported a framework."""

import atexit
import multiprocessing
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache, partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from twinrun._backends import registry
from twinrun._backends.shared.patching import FRAMES_PER_FRAME
from twinrun._check.ranks.exchange import Post
from twinrun._check.scripts import locks, reaper
from twinrun._check.scripts.mailbox import VARIABLE, Mailbox
from twinrun._check.scripts.sandbox import copies
from twinrun._check.scripts.sandbox.folder import Sandbox
from twinrun._compare.recorded.recording import Progress, Recording, Wanted
from twinrun._compare.recorded.replaying import Replaying, Standing, hooks_beside
from twinrun._compare.sides import Options
from twinrun._errors import NoRoom, Unavailable, UsageError, is_out_of_room
from twinrun._messages import Message
from twinrun._render.terminal import Terminal
from twinrun._script import CRASH, EXIT, Enough, Fingerprint, Script, Steering, Taken, Team
from twinrun._side import Failure
from twinrun._trace.folder import Reader


@contextmanager
def _generator_kept(put_back: Callable[[Any], None] = random.setstate) -> Iterator[None]:
    """Libraries draw from Python's generator as they load, and the script must not notice ours."""
    state = random.getstate()
    try:
        yield
    finally:
        put_back(state)


def _say(text: str) -> None:
    with suppress(OSError, ValueError):
        Terminal(sys.stderr).say(f"twinrun: {text}")


@cache
def _observer_in(scratch: str) -> "_Observer":
    mailbox = Mailbox(Path(scratch))
    mailbox.touch("attached")
    sys.setrecursionlimit(sys.getrecursionlimit() * FRAMES_PER_FRAME)
    observer = _Observer(mailbox)
    atexit.register(observer.close)
    return observer


def attach(scratch: str, framework: str = "torch") -> None:
    observer = _observer_in(scratch)
    if framework == registry.PADDLE.name:
        from twinrun._backends.paddle.script import session

        session.Session(observer).attach()
        return
    from twinrun._backends.torch.script import savers, team
    from twinrun._backends.torch.script.session import Session

    (torch_session := Session(observer)).attach()
    observer.calls = lambda: torch_session.calls
    if view := copies.of_this_process():
        savers.redirect(view.for_writing, view.for_reading)
    if Mailbox(Path(scratch)).get("order").get("on workers"):
        observer.enlist(team.Team())


class _Observer:
    """Observes the first of a rank's processes to call a model, which is the script."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._process, self._rank = mailbox, 0, 0
        self._order = order = mailbox.get("order")
        self.light: bool = order.get("light", False)
        self.records = order["command"] == "record"
        self.hooks_beside = not self.light
        self._moment: str | None = EXIT  # None once watching has failed
        self._post: Post | None = None
        self.calls: Callable[[], int] = int  # of any module: a sign of life
        self._recorded_with: Mapping[str, str] = {}
        self._inner: Recording | Replaying
        if self.records:
            spike = order["spike"] and Path(order["spike"])
            wanted = Wanted(
                Path(order["trace"]),
                order["first"],
                order["end"],
                self.light,
                spike,
                order["recorded by"],
            )
            self._inner = Recording(wanted, _say, self._tell_progress)
            return
        trace = Reader(Path(order["trace"]))
        self._recorded_with = trace.header.environment
        self.hooks_beside = hooks_beside(trace)
        self._trace_has_ranks = len(trace.parts) > 1
        options = Options(0, tuple(order["ignore"]), order["mapping"], exact=order["exact"])
        self._inner = Replaying(trace, order["name"], options, order["first"], self._tell_standing)

    def _tell(self, name: str, value: object) -> None:
        with suppress(FileNotFoundError):  # twinrun's command is gone, and the script goes on
            self._mailbox.put(name, value)

    def _tell_progress(self, progress: Progress) -> None:
        self._tell(f"progress-{self._rank}", asdict(progress))
        if self._post:
            self._post.tell({"report": None, "step": progress.seen, "over": False})

    def _tell_standing(self, standing: Standing) -> None:
        (self._post.tell if self._post else partial(self._tell, "standing"))(asdict(standing))

    def enlist(self, team: Team) -> None:
        """Enlist this rank, so that its failure or hang ends the others."""
        folder = self._mailbox.folder / "exchange"
        on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(team.size) or team.size == 1
        if team.has_group and not on_one_host and (shared := self._order.get("exchange")):
            folder = Path(shared + reaper.OF_RANKS)
        folder = Path(team.first_offer("exchange", str(folder)))
        self._post = Post(self._mailbox, folder, team.rank, team.size, self._order["timeout"])
        if team.size > 1:
            self._post.watch(self.calls)
        if isinstance(self._inner, Replaying):
            self._inner.own_steps = self._post.exchange.steps

    def wants(self, trains: bool) -> bool:
        return self._inner.wants(trains)

    @_generator_kept()
    def begin(self, script: Script) -> Steering | None:
        if not self._process:
            self._require_framework(script.environment())
            self._claim(script.team)
        try:
            return self._inner.begin(script)
        except SystemExit:
            self._tell("stopped", True)  # a launcher may turn the script's status into its own
            if self._post:
                self._post.wait_to_stop()
            raise

    def _require_framework(self, environment: Mapping[str, str]) -> None:
        reference, candidate = (
            [f for f in registry.BUILTIN.values() if f.name in e]
            for e in (self._recorded_with, environment)
        )
        if reference and reference != candidate:
            raise UsageError(
                f"the trace is of {reference[0].title}, and the script uses {candidate[0].title}. "
                "Write the two as cases, and compare them with `twinrun check`"
            )

    def _claim(self, team: Team) -> None:
        if not self._mailbox.touch(f"claimed-{team.rank}"):
            self._mailbox.touch("others")
            raise Enough
        self._mailbox.touch("claimed")
        self._process, self._rank = os.getpid(), team.rank
        os.environ.pop(VARIABLE, None)
        if multiprocessing.parent_process():  # such a process may end without calling atexit
            Finalize(None, self._finish, exitpriority=0)
        if isinstance(self._inner, Recording):
            locks.claim_part(Path(self._order["trace"]), team.rank, self._order["force"])
        elif not self._post and (team.size > 1 or self._trace_has_ranks):
            self.enlist(team)

    @_generator_kept()
    def end(self, script: Script, taken: Taken | None, prints: Mapping[str, Fingerprint]) -> None:
        self._inner.end(script, taken, prints)

    def unfinished(self, backward: bool) -> None:
        if isinstance(self._inner, Replaying):
            self._inner.unfinished(backward)

    def crashed(self, failure: Failure) -> None:
        self._moment = CRASH
        folder = self._order.get("sandbox")
        is_over = isinstance(self._inner, Replaying) and self._inner.is_over
        if folder and not is_over and (limit := Sandbox(Path(folder)).hindrance(failure)):
            self._give_up(limit.reworded(f"{limit}\n{failure.text}"))
        elif isinstance(self._inner, Replaying):
            self._inner.crashed(failure)
        if self._post:
            self._post.failed(failure)

    def _give_up(self, why: Message) -> None:
        """A limit of twinrun's has ended the replay."""
        with suppress(OSError):
            self._mailbox.put("limit", asdict(why))
            if self._post:
                self._post.broke("limit", asdict(why))

    def fail(self, error: BaseException) -> None:
        self._moment = None
        if isinstance(self._inner, Replaying):
            if isinstance(error, OSError) and is_out_of_room(str(error)):
                error = NoRoom("the replay's own files")
            if isinstance(error, Unavailable):
                self._give_up(error.message)
                self._inner.abandon()
        if isinstance(error, OSError):
            error = UsageError(f"a file cannot be written: {error.strerror}. Make room for it")
        self._close_trace()
        known = isinstance(error, UsageError | Unavailable)
        text = str(error).rstrip(".") if known else "".join(traceback.format_exception(error))
        with suppress(OSError):
            self._mailbox.put("refusal" if known else "fault", text)
            if self._post:
                self._post.broke("refusal" if known else "fault", text)
        if isinstance(self._inner, Replaying):
            self._inner.abandon()
        else:
            _say(f"the recording has stopped, and the script goes on{f': {text}' * known}.")

    def _finish(self) -> None:
        try:
            if self._moment and self._process == os.getpid():
                self._inner.finish(self._moment)
        except Exception as error:
            with suppress(SystemExit):
                self.fail(error)

    def close(self) -> None:
        self._finish()
        if self._post:
            self._post.ended()
        self._close_trace()

    def _close_trace(self) -> None:
        if isinstance(self._inner, Recording) and self._process == os.getpid():
            with suppress(OSError):
                self._inner.close()
