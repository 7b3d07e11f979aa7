"""Record a case, or replay it, as a script in processes of its own."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from twinrun._backends.torch.case_script import order
from twinrun._backends.torch.variants.on_ranks import OnRanks
from twinrun._check import systems
from twinrun._check.ranks import TIMEOUT, workers
from twinrun._check.scripts.launch import InnerFault
from twinrun._check.scripts.record import record
from twinrun._check.scripts.replay import Replay, replay
from twinrun._check.way import Way
from twinrun._compare.recorded.recording import Wanted
from twinrun._compare.sides import Options
from twinrun._errors import Unavailable, UsageError
from twinrun._judge.verdict import inconclusive
from twinrun._messages import Message, Note, Reason
from twinrun._report import Report, notes_of, with_notes
from twinrun._trace.folder import Reader

_SCRIPT = "twinrun._backends.torch.case_script.script"
_UNSEEN = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
_COMPILING = 10  # times the timeout, since a compiler stands still while it waits for another
_NOT_FOR_CASES = (Note.START_STEP, Note.ENVIRONMENT, Note.SCRIPT_STOPPED)


def parallel_of(way: Way) -> OnRanks | None:
    return next((variant for variant in way.variants if isinstance(variant, OnRanks)), None)


class Scripts:
    """Records and replays a case as a script, in one scratch folder.

    Its methods raise `UsageError` and `Unavailable` where the script does.
    """

    def __init__(
        self,
        folder: Path,
        seed: int,
        span: tuple[int, int],
        options: Options,
        ways: Sequence[Way],
        saving: order.Saving | None = None,
    ) -> None:
        """`span` has the first step that is recorded, and the end."""
        systems.require_for_variant()
        self._folder, self._seed, self._span, self._options = folder, seed, span, options
        self._most_ranks = max(way.ranks for way in ways)
        self._saving, self._runs = saving, 0
        self._trace = folder / "trace"
        self.messages: dict[str, Any] = {}  # of the latest run

    @property
    def observed(self) -> frozenset[str]:
        return frozenset(self.messages.get("observed", ()))

    def _start(self, way: Way, role: str, doing: str) -> tuple[list[str], dict[str, Any]]:
        if self._options.progress:
            self._options.progress(0 if role != order.LOADS else self._span[0], doing)
        self._runs += 1
        (run_folder := self._folder / str(self._runs)).mkdir()
        specs, compiler = way.without(way.engines).specs, next(iter(way.engines), None)
        todo = order.Order(
            way.source, specs, compiler, self._seed, *self._span, self._folder, self._saving
        )
        order.write(todo, run_folder / "order")
        parallel, how = parallel_of(way), dict[str, Any]()
        if self._most_ranks:
            ranks = workers.Ranks(way.ranks, self._most_ranks, int(role == order.LOADS))
            usual = TIMEOUT * (_COMPILING if compiler else 1)
            how = {"workers": ranks, "timeout": (parallel and parallel.timeout) or usual}
        return [sys.executable, "-m", _SCRIPT, str(run_folder / "order"), role], how

    def _read_messages(self) -> None:
        found = sorted((self._folder / str(self._runs)).glob("*.json"), reverse=True)
        self.messages = {} if found else {"fails": "its process died"}
        for path in found:
            self.messages |= json.loads(path.read_bytes())
        if "usage" in self.messages:
            raise UsageError(self.messages["usage"])
        if "unavailable" in self.messages:
            raise Unavailable(Message(**self.messages["unavailable"]))

    def record(self, way: Way, role: str, doing: str) -> Report | None:
        """Record the reference. Gives a report only if it fails."""
        command, how = self._start(way, role, doing)
        wanted = Wanted(self._trace, *self._span, light=False)
        done = record(command, wanted, False, **how or _UNSEEN)
        if done.interrupted:
            raise KeyboardInterrupt
        if done.fault:
            raise InnerFault(done.fault)
        self._read_messages()
        if done.ending and parallel_of(way):
            workers.dismiss()
            error = done.ending.exception
            ending = replace(done.ending, details=(error,)) if error else done.ending
            return inconclusive(Reason.REFERENCE_FAILS(f"the reference fails at {ending}"))
        if "fails" in self.messages:
            why = self.messages["fails"]
            return inconclusive(Reason.REFERENCE_FAILS(f"the reference fails\n{why}"))
        if done.refusal:
            raise UsageError(f"The check stopped: {done.refusal}.")
        self._span = self._span[0], self._span[0] + done.steps
        return None

    def replay(self, way: Way, role: str, first: int, doing: str) -> Report:
        command, how = self._start(way, role, doing)
        # A case's code writes where it likes, as it does in twinrun's own process.
        options, anywhere = self._options, (Path(self._folder.anchor),)
        request = Replay(
            self._trace, command, first, options.ignore, options.mapping, options.exact, anywhere
        )
        request = replace(request, progress=options.progress, **how)
        report = replay(request, Reader(self._trace), **{} if how else _UNSEEN)
        self._read_messages()
        if how and (report.findings and "observed" not in self.messages):
            workers.dismiss()
        return with_notes(report, (n for n in notes_of(report) if n.code not in _NOT_FOR_CASES))

    def unsteady(self, way: Way, why: str = "") -> Report | None:
        """A finding counts only if the reference, run again, agrees with its trace."""
        options, self._options = self._options, replace(self._options, mapping={})
        control = self.replay(way, order.PLAIN, 0, "seeing whether the reference repeats")
        self._options = options
        if not control.findings:
            return None
        reason = Reason.REFERENCE_NOT_REPEATABLE(
            f"the reference does not repeat{why}: {control.findings[0]}\n"
            "Look for an unseeded generator, a clock, or a kernel that is not deterministic."
        )
        return inconclusive(reason)
