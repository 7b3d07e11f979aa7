"""The page's tables: candidates and ranks by phase, what ranks hold, and what layers lose."""

from itertools import groupby
from typing import NamedTuple

from twinrun._detail import CLEARED, DIGITS, EQUAL, IGNORED, OUTSIDE, UNDECIDED, UNSEEN, Detail
from twinrun._report import Finding, Phase, Report, Verdict, agrees, module_name, rank_names

PHASES = tuple(Phase)
_RANKED = 20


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
    if report.verdict is Verdict.IDENTICAL:
        return Cell("identical", "= equal")
    if marks == {EQUAL} and report.detail:
        return _equal(report.detail, phase)
    if agrees(report) or (marks and marks <= {EQUAL, *DIGITS}):
        return Cell("rounding", "≈ rounding" if marks else "✓ agrees")
    return Cell("none", "○ over the line" if CLEARED in marks else "no finding")


def _equal(detail: Detail, phase: Phase) -> Cell:
    """Say no more than was found: in lockstep, and at the steps at which it was compared."""
    rows = [row.marks for row in detail.rows if row.phase == phase]
    seen = [steps for n, steps in enumerate(detail.columns) if any(m[n] == EQUAL for m in rows)]
    is_given = detail.lockstep and phase not in (Phase.DATA, Phase.STATE)
    text = "= equal" + " given the same input" * is_given
    if len(seen) < len(detail.columns):
        is_one = seen[0][0] == seen[-1][1]
        text += f" at step {seen[0][0]}" if is_one else " at some steps"
    return Cell("none" if is_given else "identical", text)


def of_holdings(report: Report) -> list[tuple[str, str, str, str]]:
    """Give a row for each run of ranks that hold alike. There are none if all hold everything."""
    held = report.detail.holdings if report.detail else ()
    if not any(each.shards or each[1:] != held[0][1:] for each in held):
        return []
    return [
        (
            rank_names(each.rank for each in alike),
            " to ".join(dict.fromkeys(map(module_name, (first, last)))),
            f"{whole:,}",
            f"{shards:,}" + f", cut along axis {' and '.join(map(str, axes))}" * bool(axes),
        )
        for (first, last, whole, shards, axes), alike in groupby(held, lambda each: each[1:])
    ]


def of_losses(report: Report) -> list[tuple[str, float]]:
    """Rank a quantized candidate's layers by the share of its output that each loses."""
    if not (detail := report.detail) or not detail.quantized:
        return []
    lost: dict[str, float] = {}
    for row in (row for row in detail.rows if row.module != OUTSIDE and row.worst):
        name = module_name(detail.modules[row.module].path)
        lost[name] = max(lost.get(name, 0), (row.worst and row.worst.error) or 0)
    ranked = sorted(lost.items(), key=lambda item: -item[1])
    return [item for item in ranked[:_RANKED] if item[1]]
