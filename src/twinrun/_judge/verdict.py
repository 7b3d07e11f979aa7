"""From evidence to a verdict. A verdict claims only what was seen."""

import glob
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from twinrun._detail import Detail
from twinrun._messages import Message, Note, Reason
from twinrun._report import (
    Coverage,
    Finding,
    Report,
    Verdict,
    add_notes,
    agrees,
    notes_of,
    some,
    with_notes,
)

ALL_BITS = "every compared bit is equal"
ONLY_ROUNDING = "rounding explains every difference"
SAME_MATHEMATICS = f"the same mathematics, and {ONLY_ROUNDING}"
NO_FURTHER = "the comparison could go no further"
OTHERS_AGREE = "all the others agree"
OTHERS_AGREE_IN_LOCKSTEP = f"{OTHERS_AGREE}, given the same inputs"


@dataclass(frozen=True)
class Unseen:
    """Something that a run reads or writes, and that could not be compared."""

    name: str  # as `--ignore` takes it
    why: str  # a clause, such as "it is an object of the class Config, which was not opened"


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that a comparison has found, less what the user has asked to ignore.

    Attributes:
        findings: The causes of divergence.
        others: What a report with findings says of the other tensors.
        doubts: Why some difference has no ruling.
        unseen: What was left out of the comparison.
        empty: Why no tensor was compared, if none was.
        bits_differ: Some compared tensor has other bits.
        in_float64: Both sides ran in float64 on every such tensor.
    """

    findings: Sequence[Finding] = ()
    others: str = NO_FURTHER
    doubts: Sequence[Message] = ()
    unseen: Sequence[Unseen] = ()
    empty: str | None = None
    bits_differ: bool = False
    in_float64: bool = False


def conclude(
    candidate: str,
    evidence: Evidence,
    coverage: Coverage | None = None,
    notes: Iterable[Message] = (),
    detail: Detail | None = None,
) -> Report:
    """Make the report that the evidence bears. No verdict is given anywhere else.

    Args:
        candidate: The candidate's name.
        evidence: What the comparison has found.
        coverage: What it has compared. The names of what is unseen are added here.
        notes: What else is worth knowing.
        detail: What the page draws.
    """
    coverage = coverage or Coverage()
    unseen = dict.fromkeys((*coverage.unseen, *(part.name for part in evidence.unseen)))
    (verdict, reason), notes = _decide(evidence), [*notes]
    has_ignored = any(note.code == DIFFERENCES_IGNORED.code for note in notes)
    if has_ignored and verdict in (Verdict.IDENTICAL, Verdict.ROUNDING):
        reason = f"apart from what was ignored, {reason}"
    report = Report(
        candidate=candidate,
        verdict=verdict,
        reason=str(reason),
        reason_code=reason.code if isinstance(reason, Message) else None,
        coverage=replace(coverage, unseen=tuple(unseen)),
        findings=tuple(evidence.findings),
        detail=detail,
    )
    if evidence.findings:
        doubts = [doubt.first_line for doubt in evidence.doubts[:1]]
        missed = [_not_compared(evidence.unseen)] if evidence.unseen else []
        notes = [*doubts, *notes, *missed]
    return with_notes(report, notes)


def _decide(evidence: Evidence) -> tuple[Verdict, str | Message]:
    if evidence.findings:
        return Verdict.DIVERGED, evidence.others
    if evidence.doubts:
        return Verdict.INCONCLUSIVE, evidence.doubts[0]
    if evidence.unseen:
        reason = _not_compared(evidence.unseen)
        return Verdict.INCONCLUSIVE, reason.reworded(f"{reason}\n{_how_to_accept(evidence)}")
    if evidence.empty is not None:
        return Verdict.INCONCLUSIVE, nothing_compared(evidence.empty)
    if not evidence.bits_differ:
        return Verdict.IDENTICAL, ALL_BITS
    return Verdict.ROUNDING, SAME_MATHEMATICS if evidence.in_float64 else ONLY_ROUNDING


def inconclusive(reason: Message, candidate: str = "") -> Report:
    """Report a comparison that has ended with nothing but a reason."""
    return conclude(candidate, Evidence(doubts=[reason]))


def diverged(*findings: Finding, candidate: str = "") -> Report:
    """Report a comparison that has ended with nothing but findings."""
    return conclude(candidate, Evidence(findings=findings))


def with_findings(report: Report, findings: Sequence[Finding], others: str = NO_FURTHER) -> Report:
    """Revise a report for findings that were made outside its comparison."""
    return _revised(report, Evidence(findings=findings, others=others))


def with_doubt(report: Report, doubt: Message) -> Report:
    """Revise a report for a doubt that came later. Its findings stand, and agreement does not."""
    if report.findings:
        return add_notes(report, doubt.first_line)
    return _revised(report, Evidence(doubts=[doubt]))


def with_unseen(report: Report, *unseen: Unseen) -> Report:
    """Revise a report that agrees, for something that its comparison has left out."""
    return _revised(report, Evidence(unseen=unseen)) if agrees(report) else report


def _revised(report: Report, evidence: Evidence) -> Report:
    return conclude(report.candidate, evidence, report.coverage, notes_of(report), report.detail)


def nothing_compared(why: str) -> Message:
    return Reason.NOTHING_COMPARED(f"nothing was compared: {why}")


def not_repeatable(why: str) -> Message:
    return Reason.REFERENCE_NOT_REPEATABLE(f"the reference does not repeat: {why}")


def undecidable(code: Reason, why: str) -> Message:
    """The doubt about a difference that could not be put to its test."""
    return code(f"the deciding test was not possible: {why}")


def quantized(name: str, error: float) -> Message:
    """The doubt about a tensor that only one side quantizes."""
    return undecidable(
        Reason.QUANTIZED,
        f"{name} is off by {error:.1e} of its size, and only one side is quantized\n"
        "twinrun cannot tell that loss from a fault. Judge it by the model's own metric.",
    )


# Templates of notes, which end with the names that `--ignore` has matched.
DIFFERENCES_IGNORED = Note.IGNORED("differences ignored on request: {}")
UNSEEN_IGNORED = Note.IGNORED("not compared, and ignored on request: {}")


def _not_compared(unseen: Sequence[Unseen]) -> Message:
    first, others = unseen[0], [part.name for part in unseen if part.name != unseen[0].name]
    more = f"; nor was {some(others)}" if others else ""
    return Reason.NOT_COMPARED(f"{first.name} was not compared: {first.why}{more}")


def _how_to_accept(evidence: Evidence) -> str:
    rest = "All else agrees. " * (evidence.empty is None)
    return (
        f"{rest}To accept that, name it with --ignore, as in --ignore {_glob(evidence.unseen[0])}."
    )


def _glob(unseen: Unseen) -> str:
    return shlex.quote(glob.escape(unseen.name))
