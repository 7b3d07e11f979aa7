"""How each phase fared, for a table of candidates or of ranks."""

from itertools import groupby
from typing import NamedTuple

from twinrun._detail import CLEARED, DIGITS, EQUAL, IGNORED, UNDECIDED, UNSEEN
from twinrun._report import Finding, Phase, Report, Verdict, agrees, module_name, rank_names

PHASES = tuple(Phase)


class Cell(NamedTuple):
    kind: str
    text: str


_NOT_COMPARED, _UNSURE = Cell("none", "·"), Cell("inconclusive", "? undecided")


def of_candidate(report: Report) -> list[Cell]:
    return [_fault(phase, report.findings) or _without_fault(report, phase) for phase in Phase]


def of_ranks(report: Report) -> list[tuple[str, list[Cell]]]:
    """Neighbours that fare alike share a row. A finding with no ranks is of all together."""
    size = report.detail.ranks if report.detail else 1
    shown = [(finding, {*finding.ranks}) for finding in report.findings]
    plain = [_without_fault(report, phase) for phase in Phase]
    wrong = {finding.phase for finding in report.findings}

    def findings(rank: int) -> tuple[Finding, ...]:
        return tuple(finding for finding, ranks in shown if rank in ranks or not ranks)

    def cells(findings: tuple[Finding, ...]) -> list[Cell]:
        return [
            _fault(phase, findings)
            or (Cell("rounding", "✓ no finding") if phase in wrong else other)
            for phase, other in zip(Phase, plain, strict=True)
        ]

    if size <= 8:
        groups = [(findings(rank), [rank]) for rank in range(size if size > 1 else 0)]
    else:
        groups = [(shared, [*ranks]) for shared, ranks in groupby(range(size), findings)]
    return [(rank_names(ranks), cells(shared)) for shared, ranks in groups]


def _fault(phase: Phase, findings: tuple[Finding, ...]) -> Cell | None:
    if not (in_phase := [finding for finding in findings if finding.phase is phase]):
        return None
    place = (
        f"at step {in_phase[0].step}"
        if in_phase[0].where is None
        else f"in {module_name(in_phase[0].where)}"
    )
    return Cell("diverged", f"✕ {place}" + (f" +{len(in_phase) - 1}" if in_phase[1:] else ""))


def _without_fault(report: Report, phase: Phase) -> Cell:
    rows = report.detail.rows if report.detail else ()
    marks = {mark for row in rows if row.phase == phase for mark in row.marks} - {UNSEEN}
    if IGNORED in marks and not marks & {UNDECIDED}:
        return Cell("none", "some ignored")
    if phase not in report.coverage.phases:
        return _NOT_COMPARED
    if report.verdict is Verdict.INCONCLUSIVE or UNDECIDED in marks:
        return _UNSURE
    if report.verdict is Verdict.IDENTICAL or marks == {EQUAL}:
        return Cell("identical", "= equal")
    if agrees(report) or (marks and marks <= {EQUAL, *DIGITS}):
        return Cell("rounding", "≈ rounding" if marks else "✓ agrees")
    return Cell("none", "○ over the line" if CLEARED in marks else "no finding")
