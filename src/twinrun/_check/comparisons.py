"""A check may take several comparisons, one after the other. They make one report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from twinrun._check.extras import without_extras
from twinrun._check.request import Request
from twinrun._compare.sides import failure_finding, reference_fails
from twinrun._judge import verdict
from twinrun._messages import Message, Note
from twinrun._opening import Unbuilt
from twinrun._report import Phase, Report, Verdict, agrees, notes_of, with_notes


def conclude(comparisons: Iterator[Report], request: Request, name: str) -> Report:
    """Run the comparisons until one does not agree, and merge their reports."""
    try:
        reports = []
        for report in comparisons:
            reports.append(report)
            if not agrees(report):
                break
        return without_extras(_merged(reports), request)
    except Unbuilt as error:
        if error.is_reference:
            return verdict.inconclusive(reference_fails(0, error.failure), name)
        return verdict.diverged(failure_finding(0, error.failure), candidate=name)


def only_a_note(note: Message) -> Report:
    """A comparison that was left out, and only says so."""
    return verdict.conclude("", verdict.Evidence(), notes=[note])


def about_the_reference(report: Report, way: str) -> Report:
    evidence = tuple(f"in the reference, {text}" for text in report.coverage.evidence)
    report = replace(report, coverage=replace(report.coverage, evidence=evidence))
    note = Note.ABOUT_REFERENCE(f"this is about the reference, under {way}")
    return report if agrees(report) else with_notes(report, [note, *notes_of(report)])


def renamed(report: Report, names: Mapping[str, str]) -> Report:
    """Findings about the candidate alone, in the reference's naming."""
    found = (
        replace(f, where=names.get(f.where, f.where)) if f.where else f for f in report.findings
    )
    detail = report.detail and report.detail.renamed(names)
    return replace(report, findings=tuple(found), detail=detail)


def _merged(reports: Sequence[Report]) -> Report:
    """The last comparison decides unless it agrees, as all before it did."""
    last, parts = reports[-1], [report.coverage for report in reports]
    notes = [note for report in reversed(reports) for note in notes_of(report)]
    # A pattern has served if any comparison had a use for it.
    ran = [notes_of(report) for report in reports if report.coverage.tensors]
    notes = [n for n in notes if n.code != Note.UNUSED_IGNORE or all(n in each for each in ran)]
    coverage = replace(
        last.coverage,
        steps=last.coverage.steps or max(c.steps for c in parts) * agrees(last),
        phases=tuple(phase for phase in Phase if any(phase in c.phases for c in parts)),
        modules=max(c.modules for c in parts),
        tensors=sum(c.tensors for c in parts),
        identical_tensors=sum(c.identical_tensors for c in parts),
        skipped_tensors=sum(c.skipped_tensors for c in parts),
        unmatched=parts[0].unmatched,
        unseen=tuple(dict.fromkeys(name for c in parts for name in c.unseen)),
        evidence=tuple(text for c in parts for text in c.evidence),
        formula_sensitivity=max(c.formula_sensitivity or 0 for c in parts) or None,
        kernel_sensitivity=max(c.kernel_sensitivity or 0 for c in parts) or None,
    )
    if last.verdict is Verdict.IDENTICAL:
        last = next((report for report in reports if report.verdict is Verdict.ROUNDING), last)
    detail = last.detail or next((report.detail for report in reports if report.detail), None)
    return with_notes(replace(last, coverage=coverage, detail=detail), notes)
