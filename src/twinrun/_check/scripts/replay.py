"""Run a command in lockstep with a trace, and undo what it does to files."""

import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from twinrun._check.ranks import TIMEOUT
from twinrun._check.ranks.answer import leaving, standing_of
from twinrun._check.ranks.supervising import Supervisor
from twinrun._check.scripts import guard, launch
from twinrun._check.scripts.mailbox import Mailbox
from twinrun._drivers.recorded.replaying import STOPPED
from twinrun._drivers.sides import Options, Progress
from twinrun._errors import UsageError, short_path
from twinrun._render.json import report_from
from twinrun._report import Finding, Phase, Report, Verdict, agrees, count, some
from twinrun._trace.folder import Reader

_LONGEST_NAME = 80


@dataclass(frozen=True)
class Replay:
    trace: Path
    command: Sequence[str]
    first: int | None = None
    ignore: tuple[str, ...] = ()
    mapping: Mapping[str, str] = field(default_factory=dict)
    exact: bool = False  # one changed bit is a finding
    spared: tuple[str, ...] = ()  # folders in which the script's changes stand
    timeout: float = TIMEOUT
    workers: launch.Run | None = None  # they run the command, in place of a new process
    progress: Progress | None = None


def open_trace(path: Path) -> Reader:
    trace = Reader(path)
    if trace.header.light:
        raise UsageError(
            f"{path} is a light trace, which has no values to replay. Compare it with another by "
            "`twinrun diff`, or record without --light."
        )
    trace.verify()
    return trace


def _name(command: Sequence[str]) -> str:
    name = shlex.join([Path(command[0]).name, *map(short_path, command[1:])])
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def replay(request: Replay, trace: Reader, **streams: Any) -> Report:
    name = _name(request.command)
    if not trace.numbers:
        reason = f"nothing was compared: {request.trace} holds no finished step"
        return Report(candidate=name, verdict=Verdict.INCONCLUSIVE, reason=reason)
    if request.first is not None and request.first > trace.numbers[-1]:
        raise UsageError(
            f"--from-step is {request.first}, and {request.trace} ends with step "
            f"{trace.numbers[-1]}. Record more steps."
        )
    keeping = Path(tempfile.mkdtemp(prefix="twinrun-replay-"))
    order = {"command": "replay", "trace": str(trace.folder.resolve()), "name": name}
    options: dict[str, Any] = {
        "first": request.first,
        "ignore": request.ignore,
        "mapping": request.mapping,
    }
    options |= {"exact": request.exact, "keeping": str(keeping), "spared": request.spared}
    options |= {"timeout": request.timeout, "on workers": bool(request.workers)}
    run: launch.Run = request.workers or (lambda *given: launch.run(*given, **streams))
    with (
        launch.mailbox_with(order | options) as mailbox,
        leaving(ranks := Supervisor(mailbox), mailbox.folder.name),
    ):
        try:
            with ranks:
                status = run(request.command, mailbox)
        finally:
            notes = _undo(keeping)
        if mailbox.has("interrupted"):
            raise KeyboardInterrupt
        launch.raise_inner_error(mailbox)
        if ranks.exchange:
            judging = Options(0, request.ignore, request.mapping, request.progress, request.exact)
            mailbox.put("standing", standing_of(ranks, trace, name, judging, request.timeout))
        report = _answer(mailbox, trace, name, STOPPED if ranks.stopped else status)
    return replace(report, notes=(*report.notes, *notes))


def _undo(keeping: Path) -> list[str]:
    try:
        changed = guard.undo(keeping)
    except OSError as error:
        raise UsageError(
            f"The script changed {error.filename}, which could not be put back: {error.strerror}. "
            f"The copies from before the replay are in {keeping}, listed in its journal."
        ) from None
    if not changed:
        shutil.rmtree(keeping)
        return []
    return [
        f"the script's numbers were steered, so what it did to {count(len(changed), 'file')} was "
        f"undone ({some(map(short_path, changed))}); its versions are in {keeping}"
    ]


def _answer(mailbox: Mailbox, trace: Reader, name: str, status: int) -> Report:
    standing = mailbox.get("standing") or {"report": None, "step": 0, "over": False}
    step, blank = standing["step"], Report(candidate=name, verdict=Verdict.INCONCLUSIVE, reason="")
    report = report_from(standing["report"]) if standing["report"] else blank
    if standing["over"]:
        if status == STOPPED:
            return _with(report, "twinrun stopped the script, as there was no more to compare")
        if status and agrees(report):
            return _with(report, f"after the trace's last step, the command exited with {status}")
        return report
    if status and mailbox.has("attached"):
        details = (f"the candidate fails where the reference runs: it exited with {status}",)
        finding = Finding(step=step, phase=Phase.STATE, where=None, details=details)
        findings, reason = (*report.findings, finding), "the comparison could go no further"
        return replace(report, verdict=Verdict.DIVERGED, reason=reason, findings=findings)
    if standing["report"]:
        left = count(trace.numbers[-1] + 1 - step, "more step")
        return _with(report, f"the script ended after step {step - 1}, and the trace has {left}")
    why = launch.why_no_step(mailbox, trace.header.trains)
    if 0 < step <= trace.numbers[0]:
        why = f"the script ended before step {trace.numbers[0]}, where the trace begins"
    if status:
        why = f"the command exited with {status}, and {why}"
    return replace(report, reason=f"nothing was compared: {why}")


def _with(report: Report, note: str) -> Report:
    return replace(report, notes=(*report.notes, note))
