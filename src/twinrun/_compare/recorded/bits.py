"""Two traces side by side: the first step and tensor whose bits differ."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from twinrun._compare import paths
from twinrun._compare.recorded import parting
from twinrun._compare.recorded.lineup import ending_of
from twinrun._compare.recorded.replaying import changed_environment
from twinrun._compare.results_table import Entry, Name, ResultsTable
from twinrun._detail import UNDECIDED, Module
from twinrun._errors import UsageError
from twinrun._judge.ruling import Outcome, Ruling
from twinrun._judge.verdict import Evidence, Unseen, conclude
from twinrun._messages import Note, Reason
from twinrun._report import (
    Coverage,
    Finding,
    Phase,
    Report,
    agrees,
    count,
    module_name,
    on_ranks,
    some,
    with_detail,
)
from twinrun._script import (
    AFTER_STEP,
    AT_START,
    FINAL_STATE,
    LATER_STEPS,
    TAKEN,
    Fingerprint,
    print_name,
)
from twinrun._side import BESIDE, GRADIENT_OF, VALUE_OF, Key, Role
from twinrun._trace.codec import Step
from twinrun._trace.folder import Reader
from twinrun._trace.prints import Prints

_PHASES = {
    Role.LOSS: (Phase.LOSS, ""),
    Role.GRADIENT: (Phase.BACKWARD, "gradient"),
    Role.APPLIED_GRADIENT: (Phase.BACKWARD, "gradient for the optimizer"),
    Role.AFTER_UPDATE: (Phase.UPDATE, "after the update"),
}
_PHASE_ORDER = [*Phase]
_OTHER_BITS = Ruling(Outcome.UNDECIDED)
_NO_VERDICT = (
    "bits alone cannot tell rounding from a bug: record step {0} in full (--steps {0}:{1}), and "
    "replay the other script against it"
)
_DRIFTS = (
    "the norms first lie a thousandth apart at step {}, with no sharp jump: that is drift, or a "
    "fault in the steps just before"
)


class _Name(NamedTuple):
    phase: Phase
    what: str
    number: int
    name: str

    @property
    def is_boundary(self) -> bool:
        return self.what.startswith(("input", "output"))


def _parsed(text: str) -> _Name:
    phase, what, number, name = text.split("|", 3)
    return _Name(Phase(phase), what, int(number), name)


def _prints_of(step: Step, first: bool) -> Prints:
    """A full step, as a light one would have it, with every module."""
    found = {
        print_name(Phase.STATE, entry.name, AT_START, 0): stored
        for entry, stored in step.state.arrays.items()
        if first and not entry.slot
    }
    for site, slots in step.trace.sites.items():
        for slot, stored in slots.items():
            value = VALUE_OF.get(site.role, site.role)
            if value in GRADIENT_OF:
                what = f"{value.name.lower()} {slot}".strip()
                given = Key(site, slot) in step.trace.given
                phase = Phase.DATA if given else Phase.FORWARD
                phase, what = (
                    (phase, what) if value is site.role else (Phase.BACKWARD, what + ".grad")
                )
            elif site.role is Role.FINAL:
                phase, what = Phase.STATE, AFTER_STEP
            elif site.role in _PHASES:
                phase, what = _PHASES[site.role]
                what = f"{slot} {what}".strip()
            else:
                continue
            name = "loss" if site.role is Role.LOSS else site.path
            found |= {print_name(phase, name, what, site.number): stored} if stored else {}
    return {name: Fingerprint(stored.digest, float("nan")) for name, stored in found.items()}


def _steps(trace: Reader) -> Iterator[tuple[int, Prints]]:
    if trace.header.light:
        return trace.log()
    return ((n, _prints_of(trace.step(n), n == trace.numbers[0])) for n in trace.numbers)


def _digests(prints: Prints, what: str) -> dict[str, bytes]:
    names = ((_parsed(text), fingerprint) for text, fingerprint in prints.items())
    return {name.name: fingerprint.digest for name, fingerprint in names if name.what == what}


def _offset(reference: Reader, candidate: Reader) -> int:
    """What to add to the candidate's step numbers, if it resumes the reference."""
    number, prints = next(_steps(candidate), (0, {}))
    start = _digests(prints, AT_START)
    for ref, found in _steps(reference) if reference.header.trains and start else ():
        if _digests(found, AT_START) == start:
            return ref - number
        if (after := _digests(found, AFTER_STEP)) and after == start:
            return ref + 1 - number
    return 0


def _subject(text: str) -> str:
    name = _parsed(text)
    subject = f"the {name.what} of {module_name(name.name)}"
    if not (name.is_boundary or name.what.startswith("gradient")):
        subject = "the loss" if name.phase is Phase.LOSS else f"{name.name} {name.what}"
    return subject + (f" (number {name.number + 1} in the step)" if name.number else "")


def _finding(
    step: int, text: str, reference: Fingerprint | None, candidate: Fingerprint | None
) -> Finding:
    subject = _subject(text)
    if not (reference and candidate):
        details = [f"only the {'reference' if reference else 'candidate'} has {subject}"]
    else:
        details = [f"the first bits that differ are in {subject}"]
        if reference.norm == reference.norm or candidate.norm == candidate.norm:
            details.append(
                f"its norm is {candidate.norm:.9g}, and the reference's {reference.norm:.9g}"
            )
    phase, where, tensor = _placed(text)
    return Finding(step=step, phase=phase, where=where, tensor=tensor, details=tuple(details))


@lru_cache(1 << 16)
def _placed(text: str) -> Name:
    name = _parsed(text)
    tensor = paths.join(name.name, name.what.replace(" ", ".")) if name.is_boundary else name.name
    placed = name.phase not in (Phase.DATA, Phase.LOSS)
    where = (name.name if name.is_boundary else paths.parent(name.name)) if placed else None
    return Name(name.phase, where, tensor)


def _write_losses(table: ResultsTable, steps: Iterator[tuple[int, Prints, Prints]]) -> None:
    """A light trace keeps a loss's size, not its sign."""
    name = print_name(Phase.LOSS, "loss", "", 0)
    for number, ref, cand in steps:
        if name in ref and name in cand:
            table.add_loss(number, ref[name].norm, cand[name].norm)


def _is_ignored(text: str, ignore: tuple[str, ...]) -> bool:
    return bool(ignore) and paths.matches(_parsed(text).name, ignore)


def compare_traces(reference: Reader, candidate: Reader, ignore: tuple[str, ...]) -> Report:
    """Compare each rank with the one of its number, and give the earliest difference."""
    if len(reference.parts) != len(candidate.parts):
        sizes = [count(len(trace.parts), "rank") for trace in (reference, candidate)]
        raise UsageError(
            f"{reference.folder} is of {sizes[0]} and {candidate.folder} of {sizes[1]}, so their "
            "bits must differ. Use `twinrun replay`, which matches the rows."
        )
    pairs = zip(reference.parts, candidate.parts, strict=True)
    reports = [_compare_parts(*pair, ignore) for pair in pairs]
    if len(reports) == 1:
        return reports[0]

    def when(report: Report) -> tuple[float, int, bool]:
        first = next(iter(report.findings), None)
        order = _PHASE_ORDER.index(first.phase) if first else 0
        return first.step if first else math.inf, order, agrees(report)

    report = min(reports, key=when)
    ranks = [rank for rank, other in enumerate(reports) if when(other) == when(report)]
    coverage = replace(
        report.coverage,
        tensors=sum(other.coverage.tensors for other in reports),
        identical_tensors=sum(other.coverage.identical_tensors for other in reports),
    )
    findings = tuple(on_ranks(finding, ranks) for finding in report.findings)
    report = with_detail(report, ranks=len(reports))
    return replace(report, candidate=str(candidate.folder), coverage=coverage, findings=findings)


def _compare_parts(reference: Reader, candidate: Reader, ignore: tuple[str, ...]) -> Report:
    if reference.header.light != candidate.header.light:
        raise UsageError(
            f"One of {reference.folder} and {candidate.folder} is a light trace, and the other is "
            "not. Record both the same way."
        )
    offset = _offset(reference, candidate)
    notes = changed_environment(reference.header.environment, candidate.header.environment)
    notes += [Note.START_STEP(f"its step 0 is the reference's step {offset}")] if offset else []
    own_steps = ((number + offset, prints) for number, prints in _steps(candidate))
    tally, lone, phases = Coverage(), dict[str, None](), set[Phase]()
    evidence: Evidence | None = None
    table = ResultsTable()
    left, number = Counter[str](), -1
    for number, ref, cand in _in_step(_steps(reference), own_steps, left):
        names = [text for text in {**ref, **cand} if not _is_ignored(text, ignore)]
        shared = [text for text in names if text in ref and text in cand]
        lone |= {t: None for t in names if (t in ref) != (t in cand) and AT_START not in t}
        wrong = [text for text in shared if ref[text].digest != cand[text].digest]
        # Other names inside the model, or other parts of a batch, are no difference in themselves.
        wrong += [t for t in lone if t in names and _lacks_gradient(t, ref, cand)]
        phases |= {Phase(text.partition("|")[0]) for text in shared}
        tally = replace(
            tally,
            steps=tally.steps + 1,
            tensors=tally.tensors + len(shared),
            identical_tensors=tally.identical_tensors + len(set(shared) - set(wrong)),
        )
        equal = (_placed(text) for text in shared if ref[text].digest == cand[text].digest)
        table.add(number, equal, [Entry(_placed(t), _OTHER_BITS, UNDECIDED) for t in wrong])
        if wrong:
            first = next(filter(set(wrong).__contains__, names))
            findings: tuple[Finding, ...] = (
                _finding(number, first, ref.get(first), cand.get(first)),
            )
            others = "the comparison ends at the first difference"
            steps = partial(_light_steps, reference, candidate, offset, ignore)
            if sharp := parting.sharpest(steps(), number):
                findings = _sharp_finding(sharp), *findings
                others = "after the first difference only norms count"
            elif (apart := parting.first_apart(steps()) or 0) > number:
                notes.append(Note.BITS_ONLY(_DRIFTS.format(apart)))
            evidence, step = Evidence(findings=findings, others=others), findings[0].step
            notes.append(Note.BITS_ONLY(_NO_VERDICT.format(step, step + 1)))
            break
    unmatched = tuple(dict.fromkeys(_parsed(text).name for text in lone))
    notes += (
        [Note.UNMATCHED(f"only one trace has tensors of {some(map(module_name, unmatched))}")]
        if lone
        else []
    )
    coverage = replace(
        tally,
        phases=tuple(phase for phase in Phase if phase in phases),
        modules=len(reference.header.structure.modules),
        unmatched=unmatched,
    )
    notes += [
        Note.MORE_STEPS(f"the {who} goes on for {count(rest, 'more step')}")
        for who, rest in left.items()
    ]
    if not (evidence or left) and (final := _final_finding(reference, candidate, ignore)):
        findings = (replace(final, step=number),)
        evidence = Evidence(findings=findings, others="the bits are equal until then")
    if not evidence:
        is_short = left["reference"] and not paths.matches(LATER_STEPS, ignore)
        unseen = (
            [Unseen(LATER_STEPS, "the candidate ends before the reference")] if is_short else []
        )
        evidence = _agreement(coverage, [_parsed(text) for text in lone], unseen)
    _write_losses(table, _light_steps(reference, candidate, offset, ()))
    modules = (
        Module(p, info.kind, info.source) for p, info in reference.header.structure.modules.items()
    )
    recorded_with = dict(reference.header.environment)
    detail = replace(
        table.detail(modules, evidence.findings), lockstep=False, recorded_with=recorded_with
    )
    return conclude(str(candidate.folder), evidence, coverage, notes, detail)


def _light_steps(
    reference: Reader, candidate: Reader, offset: int, ignore: tuple[str, ...]
) -> Iterator[tuple[int, Prints, Prints]]:
    """Give the steps of two light traces, which go on after their first difference."""
    own_steps = ((number + offset, prints) for number, prints in _steps(candidate))
    both = _in_step(_steps(reference), own_steps, Counter()) if reference.header.light else ()
    for number, ref, cand in both:
        yield number, {text: p for text, p in ref.items() if not _is_ignored(text, ignore)}, cand


def _sharp_finding(found: parting.Parting) -> Finding:
    how = "is not finite on one side" if math.isinf(found.gap) else f"differs by {found.gap:.1e}"
    text = (
        f"the runs part sharply here: the norm of {_subject(found.name)} {how}, and until now no "
        f"norm differed by more than {found.before:.1e}"
    )
    phase, where, tensor = _placed(found.name)
    return Finding(step=found.step, phase=phase, where=where, tensor=tensor, details=(text,))


def _lacks_gradient(text: str, reference: Prints, candidate: Prints) -> bool:
    name = _parsed(text)
    weight = (print_name(p, name.name, AFTER_STEP, 0) for p in (Phase.UPDATE, Phase.STATE))
    in_both = any(other in reference and other in candidate for other in weight)
    return name.what == "gradient" and not name.number and in_both


def _final_finding(reference: Reader, candidate: Reader, ignore: tuple[str, ...]) -> Finding | None:
    """Compare the final states of two traces that took them after one step, at one moment."""
    if reference.final is None or candidate.final is None or paths.matches(FINAL_STATE, ignore):
        return None
    steps = reference.step(reference.final), candidate.step(candidate.final)
    if ending_of(reference).get(TAKEN) != ending_of(candidate).get(TAKEN):
        return None
    ref, cand = (
        {e.name: s.digest for e, s in step.state.arrays.items() if not e.slot} for step in steps
    )
    # Lists are numbered as they are found, and a resumed script may keep more of them.
    listed = [{d for n, d in side.items() if n.endswith("]")} for side in (ref, cand)]
    same_lists = listed[0] <= listed[1] or listed[1] <= listed[0]
    for name in (name for name in ref if cand.get(name, ref[name]) != ref[name]):
        if not (paths.matches(name, ignore) or (same_lists and name.endswith("]"))):
            where = None if name.startswith(BESIDE) else paths.parent(name)
            tensor = name.removeprefix(BESIDE)
            details = (f"the first bits that differ are in {tensor}, after the last step",)
            return Finding(step=0, phase=Phase.STATE, where=where, tensor=tensor, details=details)
    return None


def _agreement(coverage: Coverage, lone: list[_Name], unseen: list[Unseen]) -> Evidence:
    why = "hold no tensor of the same name" if coverage.steps else "have no step in common"
    # In training, equal weights after each step vouch for the outputs.
    infers = Phase.LOSS not in coverage.phases
    missed = [n.name for n in lone if n.what == AFTER_STEP]
    outputs = (n for n in lone if infers and n.what.startswith("output"))
    missed += [f"the {n.what} of {module_name(n.name)}" for n in outputs]
    doubts = [
        Reason.NOT_COMPARED(f"only one trace has {some(missed)}, and all else agrees")
    ] * bool(missed)
    evidence = Evidence(doubts=doubts, unseen=unseen)
    return evidence if coverage.tensors else Evidence(empty=f"the two traces {why}")


def _in_step(
    reference: Iterator[tuple[int, Prints]],
    candidate: Iterator[tuple[int, Prints]],
    left: Counter[str],
) -> Iterator[tuple[int, Prints, Prints]]:
    """The steps that both have. `left` is told how many more either has after them."""
    a, b = next(reference, None), next(candidate, None)
    while a and b:
        if a[0] == b[0]:
            yield a[0], a[1], b[1]
        behind = a[0] <= b[0], b[0] <= a[0]
        a, b = next(reference, None) if behind[0] else a, next(candidate, None) if behind[1] else b
    if rest := sum(1 for _ in itertools.chain(filter(None, (a, b)), reference, candidate)):
        left["reference" if a else "candidate"] = rest
