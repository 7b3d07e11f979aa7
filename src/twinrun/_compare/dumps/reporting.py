"""The report on one dump."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from twinrun._compare import paths
from twinrun._compare.blackbox.listed import constants_finding
from twinrun._compare.constants import changed_constants
from twinrun._compare.dumps import words
from twinrun._compare.dumps.boundaries import tensor_name
from twinrun._compare.dumps.following import FORWARD
from twinrun._compare.dumps.judging import Judge, Judged
from twinrun._compare.dumps.matching import Matcher
from twinrun._compare.dumps.results import Results
from twinrun._compare.dumps.unread import sift
from twinrun._compare.dumps.weights import other_weights
from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.results_table import Entry, Name, ResultsTable
from twinrun._detail import IGNORED, UNDECIDED, CloseUp, Detail, Module
from twinrun._dump import Dump
from twinrun._judge.closeup import close_up
from twinrun._judge.ruling import Outcome
from twinrun._judge.verdict import (
    DIFFERENCES_IGNORED,
    OTHERS_AGREE_IN_LOCKSTEP,
    UNSEEN_IGNORED,
    Evidence,
    Unseen,
    conclude,
)
from twinrun._listing import Listing
from twinrun._messages import Message, Note
from twinrun._report import Coverage, Finding, Phase, Report, some
from twinrun._trace.trace import Trace

_UNMATCHED = Note.UNMATCHED("these of the candidate's tensors match none of the reference's: {}")


@dataclass(frozen=True)
class Reporting:
    judge: Judge
    dump: Dump
    judged: Sequence[Judged]
    ignore: tuple[str, ...]

    def _is_ignored(self, *names: str | None) -> bool:
        return any(paths.matches(name, self.ignore) for name in filter(None, names))

    def _is_heeded(self, item: Judged) -> bool:
        return not self._is_ignored(item.match.name, item.owner, tensor_name(item.match.key))

    def _findings(self) -> dict[str | None, Finding]:
        found: dict[str | None, Finding] = {}
        guilty = [item for item in self.judged if item.is_guilty and self._is_heeded(item)]
        for item in guilty:
            if item.owner not in found:
                clues = [] if found else words.clues(guilty, self.judged, self.judge, self.dump)
                found[item.owner] = words.finding(item, self.judge, clues)
        return found

    def _other_constants(self) -> list[Finding]:
        """Quantization's noise hides another eps or form of GELU, which a graph shows."""
        reference, own = self.judge.reference, Listing()
        if reference.step or not (self.dump.quantization and self.dump.listing):
            return []
        runner, plan = reference.runner, replace(FORWARD, depth=0, listing=own)
        runner.side.run(0, runner.state, runner.batch, plan, Listener())
        changes = changed_constants(own, self.dump.listing())
        heeded = [change for change in changes if not self._is_ignored(change.reference.place)]
        return [constants_finding(0, heeded)] if heeded else []

    def _misreadings(self) -> Iterator[Finding]:
        """Place each at the first matched tensor that is made from there on."""
        order = {name: number for number, name in enumerate(self.dump.tensors)}
        matched = sorted(self.judged, key=lambda item: order[item.match.name])
        for each in self.dump.misreadings:
            later = (item for item in matched if order[item.match.name] >= order[each.tensor])
            if (item := next(later, None)) and self._is_heeded(item):
                name = tensor_name(item.match.key)
                yield words.placed(self.judge.reference, item.owner, name, (each.text,))

    def _unseen(self, matcher: Matcher, results: Results) -> Iterator[Unseen]:
        for name in matcher.named.keys() - {item.match.name for item in self.judged}:
            shape = self.judge.reference.boundaries.stored[matcher.named[name][0]].shape
            given = self.dump.tensors[name].shape
            yield Unseen(name, f"its shape is {[*given]}, and the reference's {[*shape]}")
        matches = [item.match for item in self.judged]
        for name in matcher.like_results(matches) if self.dump.outputs is None else ():
            yield Unseen(name, "it has the shape of a result of the model, and other values")
        yield from results.unseen([item.match.key for item in self.judged])

    def _notes(
        self, left: list[str], unseen: list[Unseen], weights: list[str]
    ) -> Iterator[Message]:
        yield from self.judge.reference.runner.side.notes
        if self.dump.quantization and not self.judge.reference.step:
            yield from words.losses(self.judged)
        excused = [i.match.name for i in self.judged if i.is_guilty and not self._is_heeded(i)]
        accepted = [part.name for part in unseen if self._is_ignored(part.name)]
        listed = (
            (_UNMATCHED, left),
            (UNSEEN_IGNORED, accepted),
            (DIFFERENCES_IGNORED, excused + weights),
        )
        yield from (note.naming(some(names)) for note, names in listed if names)

    def report(self, matcher: Matcher, results: Results, followed: Trace) -> Report:
        """Conclude. `followed` is the reference's run on the dump's tensors."""
        matches = [item.match for item in self.judged]
        findings, unseen = [*self._findings().values()], [*self._unseen(matcher, results)]
        outer = results.findings(followed, self.judge.unit)
        findings = findings or [f for f in outer if not self._is_ignored(f.tensor)][:1]
        findings = findings or self._other_constants() or [*self._misreadings()]
        found = () if findings else other_weights(self.judge, self.dump, self._is_ignored)
        weights = sift(found, self.ignore)
        findings, unseen = findings + weights.findings, unseen + weights.unseen
        heeded = [item for item in self.judged if self._is_heeded(item)]
        left = [] if self.dump.is_complete else matcher.left_over(matches)
        has_computed = any(item.owner is not None for item in heeded)
        evidence = Evidence(
            findings=findings,
            others=OTHERS_AGREE_IN_LOCKSTEP,
            doubts=[
                words.doubt(i, self.judge) for i in heeded if i.ruling.outcome is Outcome.UNDECIDED
            ],
            unseen=[part for part in unseen if not self._is_ignored(part.name)],
            empty=None if has_computed else "no float that the model computes was matched",
            bits_differ=bool(self.dump.untouched) or not all(i.identical for i in self.judged),
        )
        lines = [item.ruling.kernel_line for item in heeded if item.ruling.kernel_line]
        coverage = Coverage(
            phases=(Phase.FORWARD,),
            modules=len({item.owner for item in self.judged} - {None}),
            tensors=len(matches),
            identical_tensors=sum(item.identical for item in self.judged),
            skipped_tensors=len(left),
            unmatched=tuple(left),
            evidence=(*self.dump.evidence, words.how_matched(matches, self.judge)),
            kernel_sensitivity=statistics.median(lines) if lines else None,
        )
        return conclude(
            "",
            evidence,
            coverage,
            self._notes(left, unseen, weights.excused),
            self._detail(findings),
        )

    def _detail(self, findings: list[Finding]) -> Detail:
        table, equal, entries = ResultsTable(), [], []
        for item in self.judged:
            name = Name(Phase.FORWARD, item.owner, tensor_name(item.match.key))
            if item.identical:
                equal.append(name)
            elif item.reference:
                mark = UNDECIDED if item.ruling.outcome is Outcome.UNDECIDED else None
                mark = IGNORED if item.is_guilty and not self._is_heeded(item) else mark
                named = any(finding.tensor == name.tensor for finding in findings)
                size = math.prod(item.reference.shape)
                entries.append(Entry(name, item.ruling, mark, size, partial(_look, item), named))
        table.add(self.judge.reference.step, equal, entries)
        modules = self.judge.reference.runner.side.structure.modules.items()
        detail = table.detail((Module(p, info.kind, info.source) for p, info in modules), findings)
        return replace(detail, quantized=bool(self.dump.quantization))


def _look(item: Judged) -> CloseUp | None:
    assert item.reference
    return close_up(item.candidate.load(), item.reference.load())
