"""Run a command in lockstep with a trace, where it can change no real file."""

import shlex
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from twinrun._check.ranks import TIMEOUT
from twinrun._check.ranks.answer import leaving, standing_of
from twinrun._check.ranks.supervising import Supervisor
from twinrun._check.scripts import launch, reaper
from twinrun._check.scripts.mailbox import Mailbox
from twinrun._check.scripts.sandbox.folder import Sandbox
from twinrun._check.systems import may_write_anywhere
from twinrun._compare import paths
from twinrun._compare.recorded.lineup import ending_of
from twinrun._compare.recorded.replaying import STOPPED
from twinrun._compare.sides import Options, Progress, failure_finding
from twinrun._errors import UsageError, short_path
from twinrun._judge.verdict import inconclusive, nothing_compared, with_doubt, with_findings
from twinrun._messages import Message, Note, Reason
from twinrun._render.json import report_from
from twinrun._report import Phase, Report, add_notes, agrees, count, some
from twinrun._script import CRASH, FINAL_STATE, LATER_STEPS, TAKEN
from twinrun._secrets import masked_words
from twinrun._side import Failure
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
    writable: tuple[Path, ...] = ()  # folders in which the script's writes are real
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
    """Shorten a long command. The script's name stays, and as much after it as fits."""
    words = [Path(command[0]).name, *map(short_path, masked_words(command[1:]))]
    if len(name := shlex.join(words)) <= _LONGEST_NAME:
        return name
    starts = (n for n in range(1, len(words)) if words[n].endswith(".py") or words[n - 1] == "-m")
    first = next(starts, 1)
    # The module after -m may be a launcher, with the script behind it.
    at = next((n for n in range(first, len(words)) if words[n].endswith(".py")), first)
    start = shlex.join([words[0], *["..."] * (at > 1), *words[at : at + 1]])
    name = f"{start} {shlex.join(words[at + 1 :])}".rstrip()
    most = max(_LONGEST_NAME, len(start) + 4)
    return name if len(name) <= most else f"{name[: most - 3]}..."


def replay(request: Replay, trace: Reader, **streams: Any) -> Report:
    name = _name(request.command)
    if not trace.numbers:
        return inconclusive(nothing_compared(f"{request.trace} holds no finished step"), name)
    if request.first is not None and request.first > trace.numbers[-1]:
        raise UsageError(
            f"--from-step is {request.first}, and {request.trace} ends with step "
            f"{trace.numbers[-1]}. Record more steps."
        )
    order: dict[str, Any] = {"command": "replay", "trace": str(trace.folder.resolve())}
    order |= {"name": name, "first": request.first, "exact": request.exact}
    order |= {"ignore": request.ignore, "mapping": request.mapping}
    order |= {"timeout": request.timeout, "on workers": bool(request.workers)}
    notes: list[Message] = []
    with ExitStack() as stack:
        order |= {"exchange": (exchange := stack.enter_context(_exchange_in(trace)))}
        sandbox = stack.enter_context(_sandbox(request.writable, notes))
        spared = [*request.writable, *([Path(exchange).parent] if exchange else [])]
        order |= {"sandbox": sandbox and str(sandbox.folder), "spared": [*map(str, spared)]}
        mailbox = stack.enter_context(launch.mailbox_with(order))
        stack.enter_context(leaving(ranks := Supervisor(mailbox), mailbox.folder.name))
        with ExitStack() as reaped, ranks:
            run: launch.Run = request.workers or (
                lambda command, mailbox: launch.run(command, mailbox, reaped, **streams)
            )
            status = run(request.command, mailbox)
        if mailbox.has("interrupted"):
            raise KeyboardInterrupt
        launch.raise_inner_error(mailbox)
        limit = Message(**told) if (told := mailbox.get("limit")) else None
        if ranks.exchange and not limit:
            judging = Options(0, request.ignore, request.mapping, request.progress, request.exact)
            judging = replace(judging, has_sampler=not request.workers)
            mailbox.put("standing", standing_of(ranks, trace, name, judging, request.timeout))
        status = STOPPED if ranks.stopped or mailbox.has("stopped") else status
        limit = limit or (sandbox.hindrance(None) if sandbox and status else None)
        report = _answer(mailbox, trace, name, status, limit)
    return add_notes(report, *notes)


@contextmanager
def _exchange_in(trace: Reader) -> Iterator[str | None]:
    """A folder in the trace, where ranks on several hosts can meet. None if it is read-only."""
    folder = trace.folder.resolve() / "replays" / uuid.uuid4().hex
    with suppress(OSError):
        folder.mkdir(parents=True)
    made = str(folder) if folder.is_dir() else None
    try:
        yield made
    finally:
        reaper.remove_exchange(made)


@contextmanager
def _sandbox(writable: Sequence[Path], notes: list[Message]) -> Iterator[Sandbox | None]:
    """Make the sandbox, or None if the script may write anywhere.

    Afterwards `notes` tells what the script has written.
    """
    if may_write_anywhere(writable):
        yield None
        return
    sandbox = Sandbox(Path(tempfile.mkdtemp(prefix="twinrun-replay-")).resolve())
    try:
        yield sandbox
    except BaseException:
        sandbox.discard()
        raise
    changed, versions = sandbox.collect()
    if changed:
        text = (
            f"the script's numbers were steered, so its changes to {count(len(changed), 'file')} "
            f"were kept from the real ones ({some(map(short_path, changed))})"
        )
        text += f"; its versions are in {versions}" if versions.exists() else ""
        notes.append(Note.WRITES_REDIRECTED(text))


def _answer(
    mailbox: Mailbox, trace: Reader, name: str, status: int, limit: Message | None
) -> Report:
    """Make the report from what the script told, and from its exit status.

    `limit` says how twinrun itself may have made the script fail.
    """
    standing = mailbox.get("standing") or {"report": None, "step": 0, "over": False}
    ignore, step = mailbox.get("order")["ignore"], standing["step"]
    if standing["report"]:
        report = report_from(standing["report"])
    else:
        report = inconclusive(_why_no_step(mailbox, trace, step, status), name)
    if standing["over"] and not mailbox.has("limit"):
        if status == STOPPED:
            text = "twinrun stopped the script, as there was no more to compare"
            return add_notes(report, Note.SCRIPT_STOPPED(text))
        if status and agrees(report):
            text = f"after the trace's last step, the command exited with {status}"
            if paths.matches(FINAL_STATE, ignore):
                return add_notes(report, Note.IGNORED(f"{text}; that is ignored on request"))
            if ending_of(trace).get(TAKEN) == CRASH:
                return add_notes(report, Reason.SCRIPT_FAILS_AT_END(text))
            advice = f"See its output, or accept that with --ignore {FINAL_STATE}."
            why = limit or Reason.SCRIPT_FAILS_AT_END(advice)
            return _cut_short(report, why.reworded(f"{text}\n{why}"), FINAL_STATE)
        return report
    if limit:
        return with_doubt(report, limit)
    if status and mailbox.has("attached"):
        finding = failure_finding(step, Failure(Phase.STATE, None, f"it exited with {status}"))
        return with_findings(report, (*report.findings, finding))
    if not standing["report"]:
        return report
    last = trace.numbers[-1]
    missed = f"step {step} was" if step == last else f"steps {step} to {last} were"
    text = f"the script ended after step {step - 1}, so the trace's {missed} not compared"
    if paths.matches(LATER_STEPS, ignore):
        return add_notes(report, Note.IGNORED(f"{text}; that is ignored on request"))
    advice = f"Let it run as long, record fewer steps, or accept it with --ignore {LATER_STEPS}."
    return _cut_short(report, Reason.SCRIPT_ENDED_EARLY(f"{text}\n{advice}"), LATER_STEPS)


def _why_no_step(mailbox: Mailbox, trace: Reader, step: int, status: int) -> Message:
    why = launch.why_no_step(mailbox, trace.header.trains)
    if 0 < step <= trace.numbers[0]:
        why = f"the script ended before step {trace.numbers[0]}, where the trace begins"
    return nothing_compared(f"the command exited with {status}, and {why}" if status else why)


def _cut_short(report: Report, why: Message, unseen: str) -> Report:
    coverage = replace(report.coverage, unseen=(*report.coverage.unseen, unseen))
    return with_doubt(replace(report, coverage=coverage), why)
