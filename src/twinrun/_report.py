"""The answer to a comparison, as plain data that can say itself in words."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from twinrun._detail import Detail
from twinrun._messages import Message
from twinrun._secrets import masked

# One screen holds this many findings in full; the rest get a line each, then a count.
_FINDINGS_IN_FULL = 3
_FINDINGS_LISTED = 8
_NAMES_LISTED = 4


class _Word(str, Enum):
    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class Verdict(_Word):
    """Whether two runs agree. Each member equals its string."""

    IDENTICAL = "identical"
    ROUNDING = "rounding"
    DIVERGED = "diverged"
    INCONCLUSIVE = "inconclusive"


class Phase(_Word):
    """The part of a step in which a difference starts. Each member equals its string."""

    DATA = "data"
    STATE = "state"
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    UPDATE = "update"


_PHASE_NAMES = {
    Phase.DATA: "the batch",
    Phase.STATE: "state",
    Phase.FORWARD: "forward pass",
    Phase.LOSS: "the loss",
    Phase.BACKWARD: "backward pass",
    Phase.UPDATE: "optimizer's update",
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause of divergence, at its first occurrence."""

    step: int
    phase: Phase
    where: str | None
    tensor: str | None = None
    module_class: str | None = None
    source: str | None = None
    error: float | None = None
    floors: float | None = None
    pattern: str | None = None
    settings: tuple[str, ...] = ()
    details: tuple[str, ...] = ()
    passes: tuple[str, ...] = ()
    rank: int | None = None  # the first of `ranks`
    ranks: tuple[int, ...] = ()  # those that show it
    exception: str | None = None  # the candidate's error, if it fails where the reference runs

    def __post_init__(self) -> None:
        _mask(self, "settings", "details", "exception")

    def __str__(self) -> str:
        return "\n".join(_finding_lines(self))


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """What was compared, and how small an error would have been found."""

    steps: int = 0
    phases: tuple[Phase, ...] = ()
    modules: int = 0
    tensors: int = 0
    identical_tensors: int = 0
    skipped_tensors: int = 0
    unmatched: tuple[str, ...] = ()
    unseen: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    formula_sensitivity: float | None = None
    kernel_sensitivity: float | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of comparing one candidate with the reference."""

    candidate: str
    verdict: Verdict
    reason: str
    reason_code: str | None = None  # only if the verdict is inconclusive
    coverage: Coverage = Coverage()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    note_codes: tuple[str, ...] = ()  # one for each note
    detail: Detail | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        _mask(self, "candidate", "reason", "notes")

    def __str__(self) -> str:
        lines = _divergence_lines(self) if self.findings else _summary_lines(self)
        lines += [f"  note: {note}" for note in self.notes]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from twinrun._render.html import in_notebook

        return in_notebook(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _mask(data: object, *names: str) -> None:
    for name in names:
        if (text := getattr(data, name)) is not None:
            text = masked(text) if isinstance(text, str) else tuple(map(masked, text))
            object.__setattr__(data, name, text)


def reason_of(report: Report) -> Message:
    """The reason of an inconclusive report."""
    assert report.reason_code
    return Message(report.reason_code, report.reason)


def notes_of(report: Report) -> list[Message]:
    return [Message(*note) for note in zip(report.note_codes, report.notes, strict=True)]


def with_notes(report: Report, notes: Iterable[Message]) -> Report:
    """Replace a report's notes. One that comes twice is kept once."""
    unique = dict.fromkeys(notes)
    texts, codes = tuple(note.text for note in unique), tuple(note.code for note in unique)
    return replace(report, notes=texts, note_codes=codes)


def add_notes(report: Report, *notes: Message) -> Report:
    return with_notes(report, [*notes_of(report), *notes])


def with_detail(report: Report, **changes: Any) -> Report:
    return replace(report, detail=replace(report.detail or Detail(), **changes))


def agrees(report: Report) -> bool:
    return report.verdict in (Verdict.IDENTICAL, Verdict.ROUNDING)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def bytes_text(number: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if number >= size:
            return f"{number / size:,.1f} {unit}"
    return f"{math.ceil(number / 1e3)} kB"


def some(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = len(unique) - _NAMES_LISTED
    return ", ".join(unique[:_NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def module_name(path: str) -> str:
    return path or "the model itself"


def rank_names(ranks: Iterable[int]) -> str:
    first, *rest = numbers = sorted(ranks)
    if not rest:
        return f"rank {first}"
    if len(rest) > 1 and rest[-1] - first == len(rest):
        return f"ranks {first} to {rest[-1]}"
    if len(numbers) > _NAMES_LISTED:
        return f"ranks {some(map(str, numbers))}"
    return f"ranks {', '.join(map(str, numbers[:-1]))} and {rest[-1]}"


def on_ranks(finding: Finding, ranks: Iterable[int]) -> Finding:
    numbers = tuple(sorted({*ranks}))
    return replace(finding, rank=numbers[0] if numbers else None, ranks=numbers)


def headline(finding: Finding) -> str:
    ranks = f"{rank_names(finding.ranks)}, " if finding.ranks else ""
    text = f"step {finding.step}, {ranks}{_PHASE_NAMES[finding.phase]}"
    kind = finding.module_class
    if kind and kind.endswith("()"):
        text, kind = f"{text} of {kind}", None
    elif finding.where is not None:
        text += f" of {module_name(finding.where)}"
    facts = ", ".join(fact for fact in (kind, finding.source) if fact)
    return f"{text} ({facts})" if facts else text


def in_one_line(report: Report) -> str:
    if not report.findings:
        evidence = "; ".join(report.coverage.evidence) if agrees(report) else ""
        return evidence or report.reason.partition("\n")[0]
    more = len(report.findings) - 1
    return headline(report.findings[0]) + (f", and {count(more, 'more finding')}" if more else "")


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def explanation(finding: Finding) -> list[str]:
    """Say the likeliest cause first, and then what was seen."""
    changed = ", ".join(finding.settings)
    cause = changed and f"settings that differ (reference -> candidate): {changed}"
    lines = cause, *finding.details[:1], finding.pattern, *finding.details[1:]
    return [line for line in lines if line]


def _finding_lines(finding: Finding) -> list[str]:
    lines = (line for text in explanation(finding) for line in text.splitlines())
    return [headline(finding), *(f"  {line}" for line in lines)]


def extent(coverage: Coverage) -> str:
    kind = "training step" if {Phase.LOSS, Phase.BACKWARD} <= {*coverage.phases} else "step"
    tensors = count(coverage.tensors, "tensor")
    return f"{count(coverage.steps, kind)}, {tensors}" if coverage.steps else tensors


def _divergence_lines(report: Report) -> list[str]:
    lines = []
    for number, finding in enumerate(report.findings[:_FINDINGS_LISTED]):
        first, *body = _finding_lines(finding)
        lines.append(f"DIVERGED  {report.candidate}, {first}" if number == 0 else f"also {first}")
        lines += body if number < _FINDINGS_IN_FULL else []
    if (more := len(report.findings) - _FINDINGS_LISTED) > 0:
        lines.append(f"and {more:,} more, all in --html, --json and report.findings")
    return [*lines, f"{extent(report.coverage)}: {report.reason}."]


def _summary_lines(report: Report) -> list[str]:
    first, *rest = report.reason.splitlines() or [""]
    lines = [f"{report.verdict.upper()}  {report.candidate}: {first}", *(f"  {x}" for x in rest)]
    if not agrees(report):
        return [*lines, *(f"  {line}" for line in where_to_read(report))]
    return [*lines, *(f"  {line}" for line in what_was_covered(report))]


def where_to_read(report: Report) -> list[str]:
    return [f"see {report.reason_code} in twinrun's docs/codes.md"] if report.reason_code else []


def what_was_covered(report: Report) -> list[str]:
    """Say what a report that agrees has covered."""
    coverage = report.coverage
    phases = ", ".join(coverage.phases)
    lines = [f"{extent(coverage)} in {count(coverage.modules, 'module')} ({phases})"]
    lines += [f"took effect: {evidence}" for evidence in coverage.evidence]
    if report.verdict is Verdict.IDENTICAL:
        lines.append("would have found: one changed bit")
    elif (coverage.formula_sensitivity or math.inf) >= (coverage.kernel_sensitivity or math.nan):
        share = f"{coverage.kernel_sensitivity:.0e} of a typical tensor's size"
        lines.append(f"would have found: an error of {share}")
    elif coverage.formula_sensitivity and coverage.kernel_sensitivity:
        lines.append(
            f"would have found: a formula off by {coverage.formula_sensitivity:.0e} of a typical"
            f" tensor's size, a kernel off by {coverage.kernel_sensitivity:.0e}"
        )
    return lines
