"""Run two model files, or one in two ways, on some batches, and report."""

import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, partial

import numpy as np

from twinrun._compare import search, sizes
from twinrun._compare.graphs.bodies import Branches
from twinrun._compare.graphs.explain import node_finding
from twinrun._compare.graphs.matching import Ran, is_close
from twinrun._compare.graphs.names import lacks_output, output_notes, pair_names, pair_outputs
from twinrun._compare.graphs.outputs import has_flip, is_bad, wrong_outputs
from twinrun._compare.graphs.trial import GraphTrial, Twin, in_lockstep, precision
from twinrun._compare.results_table import Entry, Name, ResultsTable
from twinrun._compare.sides import Options, Stop, failure_finding, reference_fails
from twinrun._detail import IGNORED, UNDECIDED, Module
from twinrun._errors import CannotRun, Unavailable
from twinrun._graph import Arrays, Axes, Cut, Drawing, Files, GraphSide
from twinrun._judge import limits
from twinrun._judge.closeup import close_up
from twinrun._judge.distance import distance, is_float
from twinrun._judge.ruling import Outcome, Ruling
from twinrun._judge.verdict import (
    DIFFERENCES_IGNORED,
    UNSEEN_IGNORED,
    Evidence,
    Unseen,
    conclude,
    not_repeatable,
    nothing_compared,
    quantized,
    undecidable,
)
from twinrun._messages import Message, Note, Reason
from twinrun._report import Coverage, Finding, Phase, Report, agrees, count, headline, some
from twinrun._side import Failed
from twinrun._trace.store import digest

_NONE: frozenset[str] = frozenset()
_FORCED = "no batch runs this body, so it was run on the tensors around it"


@dataclass(frozen=True)
class _Batch:
    """The reference's runs on one batch."""

    step: int
    ran: Ran
    outputs: Arrays  # of the untouched model
    forces: bool = False  # a fault of a body that it does not run counts too


@dataclass
class _Result:
    """What one batch showed."""

    findings: list[Finding] = field(default_factory=list)
    trial: GraphTrial | None = None
    judged: list[Twin] = field(default_factory=list)
    bits_differ: bool = False
    notes: list[Message] = field(default_factory=list)
    doubts: list[Message] = field(default_factory=list)


def _same_bits(candidate: Arrays, reference: Arrays, names: Mapping[str, str]) -> bool:
    return all(
        a in candidate and digest(candidate[a]) == digest(reference[b]) for a, b in names.items()
    )


def _holders(name: str) -> list[str]:
    """The names of the nodes in whose bodies a node may lie, and last its own."""
    return [name[:at] for at, letter in enumerate(f"{name}/") if letter == "/"]


def _typical(lines: Iterable[float | None]) -> float | None:
    return statistics.median([x for x in lines if x and np.isfinite(x)] or [0.0]) or None


class Graphs:
    """Compares two graphs. `report` raises `Unavailable` if the candidate cannot be tried."""

    def __init__(
        self,
        reference: GraphSide,
        candidate: GraphSide,
        batches: Iterable[Arrays],
        axes: Axes,
        options: Options,
    ) -> None:
        self._reference, self._candidate = reference, candidate
        self._batches, self._axes, self._options = batches, axes, options
        self._last, self._branches, self._table = _Result(), Branches(), ResultsTable()
        self._coverage, self._nodes = Coverage(), list[Module]()
        self._rulings: list[Ruling] = []
        self._notes: list[Message] = []
        self._doubts: list[Message] = []
        self._suspect: _Batch | None = None  # the first on which a forced body differed
        self._bits_differ, self._in_float64 = False, True

    def report(self, name: str) -> Report:
        try:
            self._run()
        except Stop as stop:
            self._doubts[:0] = stop.reasons
        findings = tuple(self._last.findings)
        if undecided := sum(ruling.outcome is Outcome.UNDECIDED for ruling in self._rulings):
            lacking = count(undecided, "tensor has", "tensors have")
            self._doubts.append(undecidable(Reason.NO_NOISE_FLOOR, f"{lacking} no noise floor"))
        evidence = Evidence(
            findings=findings,
            others="the check stops at the first batch with a fault",
            doubts=self._doubts,
            unseen=self._unseen(),
            bits_differ=self._bits_differ,
            in_float64=self._in_float64 and bool(self._rulings),
        )
        detail = self._table.detail(self._nodes, findings)
        report = conclude(name, evidence, self._coverage, self._notes, detail)
        if not agrees(report):
            return report
        coverage = replace(
            report.coverage,
            evidence=tuple(self._candidate.evidence()),
            formula_sensitivity=_typical(r.formula_line for r in self._rulings if self._in_float64),
            kernel_sensitivity=_typical(ruling.kernel_line for ruling in self._rulings),
        )
        return replace(report, coverage=coverage)

    def _run(self) -> None:
        for step, inputs in enumerate(self._batches):
            batch = self._run_reference(step, inputs)
            result = self._examine(batch, _NONE, self._branches)
            self._count(batch, result)
            self._take(batch, result)
        self._try_other_sizes(batch.step, inputs)
        for other in sizes.other_values(inputs):
            if self._branches.unseen() or self._is_suspect():
                self._try(batch.step, other, sizes.OTHER_BRANCH, for_branches=True)
        if self._suspect and self._is_suspect():
            suspect = replace(self._suspect, forces=True)
            self._take(suspect, self._examine(suspect, _NONE, self._branches.anew()))
        self._bits_differ |= bool(self._branches.forced())
        self._add_rulings(self._branches.forced())

    def _is_suspect(self) -> bool:
        """Whether a body that no batch has run differs when it is forced to."""
        return any(twin.is_guilty for twin in self._branches.forced())

    def _run_reference(self, step: int, inputs: Arrays) -> _Batch:
        """Run the reference on a batch. Raises `Stop` if it cannot serve as one."""
        self._progress(step, "the reference")
        try:
            outputs, graph = self._reference.run(inputs), self._reference.graph()
            ran = Ran(graph, {**inputs, **graph.run(inputs)})
        except Failed as error:
            raise Stop(reference_fails(step, error.failure)) from None
        if not outputs:
            raise Stop(nothing_compared("the model has no output that is a tensor"))
        if any(map(is_bad, outputs.values())):
            first = next((name for name, a in ran.tensors.items() if is_bad(a)), "an output")
            raise Stop(
                Reason.REFERENCE_NOT_FINITE(
                    f"the reference is not finite: NaN or infinity first appears at step {step}, "
                    f"in {first}\nIf the model needs inputs of another kind, pass them with "
                    "--inputs."
                )
            )
        if not _same_bits(self._reference.run(inputs), outputs, {name: name for name in outputs}):
            raise Stop(not_repeatable("two runs on the same inputs differ"))
        return _Batch(step, ran, outputs)

    def _count(self, batch: _Batch, result: _Result) -> None:
        twins, old = result.trial.twins if result.trial else [], self._coverage
        self._coverage = Coverage(
            steps=batch.step + 1,
            phases=(Phase.FORWARD,),
            modules=len(batch.ran.graph.nodes),
            tensors=old.tensors + len(twins),
            identical_tensors=old.identical_tensors + sum(twin.identical for twin in twins),
            skipped_tensors=old.skipped_tensors + max(len(batch.ran.makers) - len(twins), 0),
        )
        self._nodes = [Module(node.name, node.kind, node.module) for node in batch.ran.graph.nodes]
        self._add_rulings(result.judged)

    def _add_rulings(self, judged: list[Twin]) -> None:
        rulings = [twin.ruling for twin in judged if not self._is_ignored(twin)]
        self._rulings += rulings
        self._in_float64 &= all(ruling.formula_error is not None for ruling in rulings)

    def _take(self, batch: _Batch, result: _Result, remark: str | None = None) -> None:
        """Keep what a batch showed. Raises `Stop` at a fault, once it is explained."""
        self._notes += result.notes
        self._doubts += result.doubts
        self._bits_differ |= result.bits_differ
        if self._suspect is None and self._is_suspect():
            self._suspect = batch
        if result.findings:
            result = self._blame(batch, result)
            first = result.findings[0]
            result.findings[0] = replace(first, details=(*first.details, *filter(None, [remark])))
        if result.findings or not remark:
            self._last = result
            self._write(batch.step, result)
        if result.findings:
            raise Stop

    def _try_other_sizes(self, step: int, inputs: Arrays) -> None:
        """A size at which the outputs are about as near as at the usual one needs no more."""
        usual = cache(lambda: self._output_errors(inputs))

        def runs(other: Arrays) -> bool:
            is_open = self._branches.unseen() or self._branches.forced()
            errors = None if is_open else self._output_errors(other)
            if errors and (lines := usual()) and errors.keys() == lines.keys():
                least = limits.KERNEL_FLOORS * limits.FLOAT32 * self._bits_differ
                growth = limits.INHERITED_GROWTH
                if all(errors[name] <= max(growth * lines[name], least) for name in lines):
                    return True
            return self._try(step, other, sizes.only_at(other, inputs))

        self._notes += sizes.try_each(inputs, self._axes, runs, self._options.ignore)

    def _output_errors(self, inputs: Arrays) -> dict[str, float] | None:
        """The untouched outputs' errors, if both sides run and give finite floats of one shape."""
        try:
            reference, graph = self._reference.run(inputs), self._candidate.graph()
            names = pair_names(graph.inputs, self._reference.graph().inputs)
            candidate = self._candidate.run(graph.cast({a: inputs[b] for a, b in names.items()}))
        except Failed:
            return None
        errors = {}
        for mine, name in pair_outputs(candidate, reference, is_ignored=self._is_named).items():
            a, b = candidate[mine], reference[name]
            if a.shape != b.shape or not is_float(b.dtype) or is_bad(a) or is_bad(b):
                return None
            found = distance(a, b)
            errors[name] = np.inf if found.misplaced else found.error.times(found.size)
        return errors

    def _try(self, step: int, inputs: Arrays, remark: str, for_branches: bool = False) -> bool:
        """Look for a fault on inputs that twinrun made up. False if the reference refuses them."""
        try:
            batch = self._run_reference(step, inputs)
        except Stop:
            return False
        if not for_branches or self._branches.is_news(batch.ran):
            self._take(batch, self._examine(batch, _NONE, self._branches), remark)
        return True

    def _unseen(self) -> list[Unseen]:
        unseen = self._branches.unseen()
        if ignored := [part.name for part in unseen if self._is_named(part.name)]:
            self._notes.append(UNSEEN_IGNORED.naming(some(ignored)))
        return [part for part in unseen if part.name not in ignored]

    def _write(self, step: int, result: _Result) -> None:
        def name(twin: Twin) -> Name:
            return Name(Phase.FORWARD, twin.culprit.name if twin.nodes else None, twin.name)

        def entry(twin: Twin) -> Entry:
            sample, named = twin.sample, any(f.tensor == twin.name for f in result.findings)
            look = partial(close_up, sample.candidate, sample.reference, sample.wide_reference)
            mark = UNDECIDED if twin.ruling.outcome is Outcome.UNDECIDED else None
            mark = IGNORED if self._is_ignored(twin) else mark
            return Entry(name(twin), twin.ruling, mark, sample.reference.size, look, named)

        equal = (name(t) for t in (result.trial.twins if result.trial else ()) if t.identical)
        self._table.add(step, equal, [*map(entry, result.judged)])

    def _progress(self, step: int, doing: str) -> None:
        if self._options.progress:
            self._options.progress(step, doing)

    def _examine(self, batch: _Batch, off: frozenset[str], branches: Branches) -> _Result:
        step, reference = batch.step, batch.ran
        self._progress(step, "the candidate" if not off else "looking for the guilty passes")
        try:
            graph = self._candidate.graph(off)
            inputs = pair_names(graph.inputs, reference.graph.inputs)
            given = graph.cast({cand: reference.tensors[ref] for cand, ref in inputs.items()})
            untouched = self._candidate.run(given, off)
            ran = Ran(graph, {**given, **graph.run(given)})
        except Failed as error:
            if error.failure.unsupported:
                raise CannotRun(f"{error}") from None
            return _Result([failure_finding(step, error.failure)])
        ends = pair_outputs(untouched, batch.outputs, is_ignored=self._is_named)
        trial, judged = in_lockstep(reference, ran, inputs | ends)
        result = _Result(trial=trial, judged=branches.judge(trial, judged))
        forced = branches.forced() if batch.forces else []
        result.judged += forced
        result.bits_differ = bool(result.judged) or not _same_bits(untouched, batch.outputs, ends)
        ignored = [twin for twin in result.judged if twin.is_guilty and self._is_ignored(twin)]
        result.notes += [DIFFERENCES_IGNORED.naming(twin.name) for twin in ignored]
        guilty = [twin for twin in result.judged if twin.is_guilty and not self._is_ignored(twin)]
        if lossy := [(twin.ruling.error or 0, twin.name) for twin in guilty if twin.is_quantized]:
            result.doubts.append(quantized(max(lossy)[1], max(lossy)[0]))
        for twin in (twin for twin in guilty if not twin.is_quantized):
            if all(finding.where != twin.culprit.name for finding in result.findings):
                remarks = [_FORCED] if any(twin is other for other in forced) else []
                result.findings.append(node_finding(step, twin, remarks))
        if not (ignored or lossy or batch.forces):
            self._confirm(batch, trial, ends, untouched, result)
        self._compare_names(batch, untouched, ends, result)
        if healed := sorted(trial.healed.intersection(reference.tensors)):
            result.notes.append(
                Note.REFACTORED(
                    f"some tensors differ in a way that is made up for later: {some(healed)}"
                )
            )
        return result

    def _confirm(
        self,
        batch: _Batch,
        trial: GraphTrial,
        ends: Mapping[str, str],
        untouched: Arrays,
        result: _Result,
    ) -> None:
        """Judge the untouched outputs. If they agree, only what needs no real run stands."""
        exposed = {n: trial.candidate.tensors[n] for n in untouched if n in trial.candidate.tensors}
        # For its kernels, the graph that was looked into stands for the candidate only if it gives
        # the same bits. A float16 one seldom does, since the runtime skips roundings between nodes.
        faithful = _same_bits(untouched, exposed, {name: name for name in exposed})
        is_alike = all(is_close(array, untouched[name]) for name, array in exposed.items())
        proven = (t for t in result.judged if t.reset or t.ruling.outcome is Outcome.FORMULA)
        places = {twin.culprit.name for twin in proven} if is_alike else set()
        if faithful and (result.findings or has_flip(trial)):
            return
        floors = limits.UNHOOKED_FLOORS if faithful else limits.OPAQUE_FLOORS
        wanted = {
            candidate_name: name
            for candidate_name, name in ends.items()
            if not self._is_named(name)
        }
        results = {
            name: (batch.outputs[name], untouched[candidate_name])
            for candidate_name, name in wanted.items()
        }
        outer = next(wrong_outputs(batch.step, trial, results, floors), None)
        result.findings = (
            (result.findings or [outer])
            if outer
            else [f for f in result.findings if f.where in places]
        )

    def _compare_names(
        self, batch: _Batch, outputs: Arrays, ends: Mapping[str, str], result: _Result
    ) -> None:
        for name in (name for name in batch.outputs if name not in ends.values()):
            if self._is_named(name):
                result.notes.append(UNSEEN_IGNORED.naming(name))
            else:
                details = (lacks_output(name),)
                result.findings.append(
                    Finding(
                        step=batch.step,
                        phase=Phase.FORWARD,
                        where=None,
                        tensor=name,
                        details=details,
                    )
                )
        result.notes += output_notes(list(outputs), list(batch.outputs), ends)

    def _is_named(self, name: str) -> bool:
        """Whether `ignore` names it, or a body or a scope that it lies in."""
        globs = (pattern for glob in self._options.ignore for pattern in (glob, f"{glob}/*"))
        return any(fnmatchcase(name, glob) for glob in globs)

    def _is_ignored(self, twin: Twin) -> bool:
        return any(map(self._is_named, (twin.name, twin.culprit.name, twin.culprit.module or "")))

    def _blame(self, batch: _Batch, result: _Result) -> _Result:
        def examine(off: frozenset[str]) -> _Result | None:
            try:
                return self._examine(batch, off, self._branches.anew())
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
        # A node in a body is drawn as the node that holds it.
        marked = [{holder for n in names for holder in _holders(n)} for names in (before, after)]
        nodes = trial.reference.graph.nodes, trial.candidate.graph.nodes
        return Drawing(*nodes, (marked[0], marked[1]))

    def reproducers(self) -> Iterator[Files]:
        if (trial := self._last.trial) is None or not self._last.findings:
            return
        finding = self._last.findings[0]
        nodes = trial.reference.graph.nodes
        holder = next((n for n in nodes if n.name in _holders(finding.where or "")[:-1]), None)
        tensor = finding.tensor
        if tensor not in trial.reference.tensors and holder:  # it lies in a body
            tensor = holder.outputs[0]
        if tensor is None or tensor not in trial.reference.tensors:
            return
        noise = limits.UNHOOKED_FLOORS * precision(trial.reference.tensors[tensor])
        limit = min(noise, (finding.error or np.inf) * limits.FLIP_SHRINKS_TO)
        summary = "\n".join([headline(finding), *finding.details])
        cut = Cut(tensor, trial.reference.tensors, trial.edge)
        yield from self._candidate.reproducers(self._reference, cut, limit, summary)
