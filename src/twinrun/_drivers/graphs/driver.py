"""Run two model files, or one in two ways, on some batches, and report."""

import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from twinrun._detail import IGNORED, UNDECIDED, Module
from twinrun._drivers import search
from twinrun._drivers.graphs.explain import node_finding
from twinrun._drivers.graphs.matching import Ran, pair_names
from twinrun._drivers.graphs.outputs import has_flip, wrong_outputs
from twinrun._drivers.graphs.trial import GraphTrial, Twin, precision
from twinrun._drivers.sheet import Entry, Name, Sheet
from twinrun._drivers.sides import (
    Options,
    failure_finding,
    reference_fails,
)
from twinrun._errors import Unavailable
from twinrun._graph import Arrays, Cut, Drawing, Files, GraphSide
from twinrun._judge import limits
from twinrun._judge.closeup import close_up
from twinrun._judge.distance import is_float
from twinrun._judge.ruling import GUILTY, Outcome
from twinrun._judge.verdict import ALL_BITS, SAME_MATHEMATICS
from twinrun._report import Coverage, Finding, Phase, Report, Verdict, headline, some
from twinrun._side import Array, Failed
from twinrun._trace.store import digest

_NONE: frozenset[str] = frozenset()


@dataclass
class _Result:
    """What one batch showed."""

    findings: list[Finding] = field(default_factory=list)
    trial: GraphTrial | None = None
    judged: list[Twin] = field(default_factory=list)
    bits_differ: bool = False
    notes: list[str] = field(default_factory=list)


def _has_fault(result: _Result) -> bool:
    return any(twin.ruling.outcome in GUILTY for twin in result.judged)


def _same_bits(own: Arrays, theirs: Arrays, names: Mapping[str, str]) -> bool:
    return all(a in own and digest(own[a]) == digest(theirs[b]) for a, b in names.items())


class Graphs:
    """`report` raises `Unavailable` if the candidate cannot run here or had no effect."""

    def __init__(
        self,
        reference: GraphSide,
        candidate: GraphSide,
        batches: Iterable[Arrays],
        options: Options,
    ) -> None:
        self._reference, self._candidate = reference, candidate
        self._batches, self._options = batches, options
        self._last = _Result()

    def report(self, name: str) -> Report:
        coverage, lines, differ = Coverage(), [], False
        notes: list[str] = []
        sheet, nodes = Sheet(), list[Module]()
        for step, batch in enumerate(self._batches):
            self._progress(step, "the reference")
            try:
                outputs = self._reference.run(batch)
                graph = self._reference.graph()
                ran = Ran(graph, {**batch, **graph.run(batch)})
            except Failed as error:
                reason = reference_fails(step, error.failure)
                return Report(candidate=name, verdict=Verdict.INCONCLUSIVE, reason=reason)
            if unfit := self._unfit(step, batch, outputs, ran):
                return Report(candidate=name, verdict=Verdict.INCONCLUSIVE, reason=unfit)
            self._last = result = self._examine(step, ran, outputs, _NONE)
            twins = result.trial.twins if result.trial else []
            coverage = Coverage(
                steps=step + 1,
                phases=(Phase.FORWARD,),
                modules=len(graph.nodes),
                tensors=coverage.tensors + len(twins),
                identical_tensors=coverage.identical_tensors + sum(t.identical for t in twins),
                skipped_tensors=coverage.skipped_tensors + max(len(ran.makers) - len(twins), 0),
            )
            lines += [twin.ruling for twin in result.judged]
            notes += result.notes
            differ |= result.bits_differ
            nodes = [Module(node.name, node.kind, node.module) for node in graph.nodes]
            if result.findings:
                self._last = self._blame(step, ran, outputs, result)
            self._write(sheet, step, self._last)
            if result.findings:
                break
        if findings := tuple(self._last.findings):
            verdict, reason = Verdict.DIVERGED, "the check stops at the first batch with a fault"
        elif undecided := [r for r in lines if r.outcome is Outcome.UNDECIDED]:
            verdict = Verdict.INCONCLUSIVE
            reason = (
                f"the deciding test was not possible: {len(undecided)} tensors have no noise floor"
            )
        else:
            verdict, reason = (
                (Verdict.ROUNDING, SAME_MATHEMATICS) if differ else (Verdict.IDENTICAL, ALL_BITS)
            )
            formula, kernel = (
                statistics.median([x for x in found if x and np.isfinite(x)] or [0.0]) or None
                for found in ([r.formula_line for r in lines], [r.kernel_line for r in lines])
            )
            evidence = tuple(self._candidate.evidence())
            coverage = replace(
                coverage, evidence=evidence, formula_sensitivity=formula, kernel_sensitivity=kernel
            )
        return Report(
            candidate=name,
            verdict=verdict,
            reason=reason,
            coverage=coverage,
            findings=findings,
            notes=tuple(dict.fromkeys(notes)),
            detail=sheet.detail(nodes, findings),
        )

    def _write(self, sheet: Sheet, step: int, result: _Result) -> None:
        def name(twin: Twin) -> Name:
            return Name(Phase.FORWARD, twin.nodes[-1].name if twin.nodes else None, twin.name)

        def entry(twin: Twin) -> Entry:
            own, named = twin.sample, any(f.tensor == twin.name for f in result.findings)
            look = partial(close_up, own.candidate, own.reference, own.wide_reference)
            mark = UNDECIDED if twin.ruling.outcome is Outcome.UNDECIDED else None
            mark = IGNORED if self._is_ignored(twin) else mark
            return Entry(name(twin), twin.ruling, mark, own.reference.size, look, named)

        equal = (name(t) for t in (result.trial.twins if result.trial else ()) if t.identical)
        sheet.add(step, equal, [*map(entry, result.judged)])

    def _progress(self, step: int, doing: str) -> None:
        if self._options.progress:
            self._options.progress(step, doing)

    def _unfit(self, step: int, batch: Arrays, outputs: Arrays, ran: Ran) -> str | None:
        """Why the reference cannot serve as one."""
        if not outputs:
            return "nothing was compared: the model has no output that is a tensor"

        def is_bad(array: Array) -> bool:
            return is_float(array.dtype) and bool((np.isnan(array) | (array == np.inf)).any())

        if any(map(is_bad, outputs.values())):
            first = next(
                (name for name, array in ran.tensors.items() if is_bad(array)), "an output"
            )
            return (
                f"the reference is not finite: NaN or infinity first appears at step {step}, in "
                f"{first}\nIf the model needs inputs of another kind, pass them with --inputs."
            )
        if not _same_bits(self._reference.run(batch), outputs, {name: name for name in outputs}):
            return "the reference does not repeat: two runs on the same inputs differ"
        return None

    def _examine(self, step: int, reference: Ran, outputs: Arrays, off: frozenset[str]) -> _Result:
        self._progress(step, "the candidate" if not off else "looking for the guilty passes")
        try:
            graph = self._candidate.graph(off)
            inputs = pair_names(graph.inputs, reference.graph.inputs)
            batch = graph.cast({own: reference.tensors[theirs] for own, theirs in inputs.items()})
            untouched = self._candidate.run(batch, off)
            ran = Ran(graph, {**batch, **graph.run(batch)})
        except Failed as error:
            if error.failure.unsupported:
                raise Unavailable(f"it cannot run here: {error}") from None
            return _Result([failure_finding(step, error.failure)])
        ends = pair_names(untouched, outputs)
        trial = GraphTrial(reference, ran, inputs | ends)
        result = _Result(trial=trial, judged=trial.judge())
        if trial.healed and _has_fault(result):
            # An error that only thins out on its way to the outputs was not made up for.
            closer = GraphTrial(reference, ran, inputs | ends, limits.ACCURATE_SHARE)
            if closer.healed < trial.healed and _has_fault(
                again := _Result(trial=closer, judged=closer.judge())
            ):
                trial, result = closer, again
        result.bits_differ = bool(result.judged) or not _same_bits(untouched, outputs, ends)
        for twin in (t for t in result.judged if t.ruling.outcome in GUILTY):
            if self._is_ignored(twin):
                result.notes.append(f"differences ignored on request: {twin.name}")
            elif all(finding.where != twin.nodes[-1].name for finding in result.findings):
                result.findings.append(node_finding(step, twin))
        # The graph that was looked into stands for the candidate only if it gives the same bits.
        faithful = _same_bits(untouched, ran.tensors, {n: n for n in untouched if n in ran.tensors})
        if not result.notes and not (faithful and (result.findings or has_flip(trial))):
            floors = limits.UNTAPPED_FLOORS if faithful else limits.OPAQUE_FLOORS
            results = {name: (outputs[name], untouched[own]) for own, name in ends.items()}
            outer = next(wrong_outputs(step, trial, results, floors), None)
            result.findings = (result.findings or [outer]) if outer else []
        for name in outputs.keys() - set(ends.values()):
            if not any(fnmatchcase(name, glob) for glob in self._options.ignore):
                details = (f"the candidate has no output {name}",)
                result.findings.append(
                    Finding(
                        step=step, phase=Phase.FORWARD, where=None, tensor=name, details=details
                    )
                )
        if healed := sorted(trial.healed.intersection(reference.tensors)):
            result.notes.append(
                f"some tensors differ in a way that is made up for later: {some(healed)}"
            )
        if [ends[name] for name in untouched if name in ends] != [
            n for n in outputs if n in ends.values()
        ]:
            result.notes.append("the outputs are in another order, and were paired by name")
        return result

    def _is_ignored(self, twin: Twin) -> bool:
        names = twin.name, twin.nodes[-1].name, twin.nodes[-1].module or ""
        return any(fnmatchcase(name, glob) for name in names for glob in self._options.ignore)

    def _blame(self, step: int, reference: Ran, outputs: Arrays, result: _Result) -> _Result:
        def examine(off: frozenset[str]) -> _Result | None:
            try:
                return self._examine(step, reference, outputs, off)
            except Unavailable:
                return None

        def mends(off: frozenset[str]) -> bool:
            again = examine(off)
            return again is not None and not again.findings

        passes, advice = search.guilty_passes(self._candidate, mends)
        layout = self._candidate.layout_passes
        if layout and layout.isdisjoint(passes) and (closer := examine(layout)) and closer.findings:
            result = closer
        findings = [replace(finding, passes=passes) for finding in result.findings]
        findings[0] = replace(findings[0], details=(*findings[0].details, *advice))
        return replace(result, findings=findings)

    def _culprits(self) -> list[Twin]:
        names = {finding.tensor for finding in self._last.findings}
        return [twin for twin in self._last.judged if twin.name in names]

    def drawing(self) -> Drawing | None:
        if (trial := self._last.trial) is None:
            return None
        culprits = self._culprits()
        before = {node.name for twin in culprits for node in twin.nodes}
        after = {node.name for twin in culprits for node in twin.own_nodes}
        return Drawing(trial.reference.graph.nodes, trial.candidate.graph.nodes, (before, after))

    def reproducers(self) -> Iterator[Files]:
        if (trial := self._last.trial) is None or not self._last.findings:
            return
        finding = self._last.findings[0]
        if finding.tensor is None or finding.tensor not in trial.reference.tensors:
            return
        noise = limits.UNTAPPED_FLOORS * precision(trial.reference.tensors[finding.tensor])
        limit = min(noise, (finding.error or np.inf) * limits.FLIP_SHRINKS_TO)
        summary = "\n".join([headline(finding), *finding.details])
        cut = Cut(finding.tensor, trial.reference.tensors, trial.edge)
        yield from self._candidate.reproducers(self._reference, cut, limit, summary)
