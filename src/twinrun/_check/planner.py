"""Split a check into comparisons, of which each judges one kind of difference.

`after.py+bfloat16+compile` is two: the case against `after.py+bfloat16`, hooked at every module,
and that against itself compiled. Ranks, a resume and finite differences follow in the same way.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from twinrun._backends.detection import backend_of
from twinrun._backends.registry import TORCH
from twinrun._backends.user_passes import check_known
from twinrun._case import function_of, is_model_file
from twinrun._check import comparisons, dumps
from twinrun._check.extras import with_extras
from twinrun._check.request import Candidate, Request, variants_of
from twinrun._check.way import Hooked, Runs, Way
from twinrun._compare import paths
from twinrun._compare.blackbox.driver import Opaque
from twinrun._compare.differences.driver import Differences
from twinrun._compare.sides import Options, reference_fails
from twinrun._errors import CannotRun, Unavailable, UsageError
from twinrun._function import NO_TRAINING
from twinrun._graph import Pass, switches
from twinrun._messages import Note
from twinrun._opening import Unbuilt
from twinrun._report import Report, add_notes

# Checks a candidate in its own framework and Python.
Alone = Callable[[Request, Candidate], Report]

_PRUNING = ("eval", "forward-only")
_DIFFERENCES = "finite-differences"
_OF_FILES = ("onnxruntime", "passes")


class Planner:
    """Plans and runs one check. Raises `UsageError` for variants that cannot be joined."""

    def __init__(
        self, request: Request, candidate: Candidate, options: Options, sweeping: bool = False
    ) -> None:
        self._request, self._given, self._options = request, candidate, options
        file = candidate.case if is_model_file(candidate.case) else None
        other = None if file else candidate.case
        self._reference = Way(backend_of(request.case), request.case, request.reference)
        backend = backend_of(other) if other else self._reference.backend
        self._candidate = Way(
            backend,
            other or request.case,
            candidate.specs,
            request.python,
            file,
            role="the candidate",
        )
        self._has_other_case = other is not None
        self._crosses = backend != self._reference.backend or request.python is not None
        self._names: Mapping[str, str] = {}  # the reference's, for the candidate's modules
        self._runs: Runs
        if backend == TORCH and not self._crosses:
            TORCH.require()
            from twinrun._check.torch_runs import TorchRuns

            self._runs = TorchRuns(request, other, sweeping)
        else:
            from twinrun._check.side_runs import SideRuns

            self._runs = SideRuns(request, candidate)
        self._validate()

    def _validate(self) -> None:
        reference, candidate = self._reference, self._candidate
        for spec, variant in zip(reference.specs, reference.variants, strict=True):
            if variant in reference.savings or spec.name == _DIFFERENCES:
                raise UsageError(f"{spec.name} is a candidate. Give it to --against.")
            has_other_ranks = variant.ranks and reference.backend != TORCH
            if not variant.hooked and (self._crosses or has_other_ranks):
                raise UsageError(f"{spec.text} cannot be the reference here. Check it by itself.")
        for way in (way for way in (reference, candidate) if way.ranked):
            rivals = [v.spec for v in way.variants if v.ranks and v.mesh_axis == "dp"]
            first, *others = way.ranked if way.named("zero") else rivals or way.ranked[:1]
            if others := [*others, *way.named(*_PRUNING)]:
                raise UsageError(f"{first.text} and {others[0].text} cannot be joined. Check each.")
        if candidate.file:
            unfit = candidate.without([*candidate.hooked, *candidate.named(*_OF_FILES)])
            if wrong := [spec.text for spec in (*unfit.specs, *reference.ranked)]:
                raise UsageError(f"{wrong[0]!r} is for PyTorch cases, not for {candidate.file}.")
        if function_of(reference.source) and (
            candidate.savings or candidate.ranks or reference.ranks
        ):
            raise CannotRun(NO_TRAINING)

    def check(self, alone: Alone) -> Report:
        """Run the comparisons, and merge their reports."""
        reports = self._across(alone) if self._crosses else self._comparisons()
        report = comparisons.conclude(reports, self._request, self._given.name)
        return replace(report, candidate=self._given.name)

    def _across(self, alone: Alone) -> Iterator[Report]:
        """Lockstep crosses to the other framework or Python, and all the rest happens there."""
        hooked = self._runs.lockstep(self._reference, self._candidate, self._options)
        _, candidate = yield from self._learn(hooked, self._candidate)
        if candidate.runs_a_graph or candidate.specs != candidate.hooked:
            there = replace(self._request, case=candidate.source, reference=candidate.hooked)
            there = replace(there, mapping={}, ignore=self._later.ignore)
            yield self._renamed(alone(there, replace(self._given, case=None)))

    def _comparisons(self) -> Iterator[Report]:
        candidate = self._candidate
        differences = candidate.named(_DIFFERENCES)
        if differences and self._reference.ranks:
            raise CannotRun("finite differences run in one process, and the reference has ranks")
        if differences and differences == candidate.specs and not self._has_other_case:
            yield from self._gradients(self._reference, then_its_graph=True)
            return
        running = candidate.without([*differences, *(saving.spec for saving in candidate.savings)])
        is_new = running.specs == candidate.specs or not self._is_the_reference(running)
        if is_new:
            has_ranks = running.ranks or self._reference.ranks
            yield from self._on_ranks(running) if has_ranks else self._in_one_process(running)
        yield from self._resumes(running)
        if differences:
            yield from self._gradients(running, then_its_graph=not is_new)

    def _is_the_reference(self, candidate: Way) -> bool:
        return self._given.case is None and candidate.specs == self._reference.specs

    def _renamed(self, report: Report) -> Report:
        return comparisons.renamed(report, self._names)

    @property
    def _later(self) -> Options:
        """The options of a comparison of the candidate with itself, which uses its own names."""
        ignore = paths.translated(self._options.ignore, self._names)
        return replace(self._options, mapping={}, ignore=ignore)

    def _learn(self, hooked: Hooked, candidate: Way) -> Generator[Report, None, tuple[Way, Way]]:
        """Yield the report, and return both ways with what it has shown of their compilers."""
        self._names, ways = hooked.names, (self._reference, candidate)
        # Without another case, the candidate's graph is the reference's too.
        calls = hooked.compiles[0] and self._has_other_case, hooked.compiles[1]
        replaced = any(does and way.runs_a_graph for way, does in zip(ways, calls, strict=True))
        note = Note.LEFT_OUT("a case's own call of a compiler was left out for the engine named")
        yield add_notes(hooked.report, *[note] * replaced)
        reference, candidate = (
            replace(way, compiles=does and not way.runs_a_graph)
            for way, does in zip(ways, calls, strict=True)
        )
        return reference, candidate

    def _in_one_process(self, candidate: Way) -> Iterator[Report]:
        reference = self._reference
        has_graph = reference.only_engines or candidate.only_engines or candidate.file
        if self._has_other_case or candidate.hooked != reference.hooked or not has_graph:
            hooked = self._runs.lockstep(reference, candidate, self._options)
            reference, candidate = yield from self._learn(hooked, candidate)
        yield from self._graphs(reference, candidate)

    def _graphs(self, reference: Way, candidate: Way) -> Iterator[Report]:
        """Compare each side that runs a graph with itself, run plainly in one process."""
        reference, candidate = (way.without(way.ranked) for way in (reference, candidate))
        if candidate.runs_a_graph:
            judge = partial(self._graph, candidate, self._request, self._later)
            if candidate.file and candidate.backend == TORCH and not candidate.named("passes"):
                judge = partial(dumps.of_onnx_file, self._request, candidate, self._later, judge)
            yield self._renamed(judge())
        if reference.runs_a_graph and reference != candidate:
            yield self._references_graph(reference, replace(self._request, dot=None))

    def _references_graph(self, way: Way, request: Request) -> Report:
        report = self._graph(way, request, replace(self._options, mapping={}))
        engines = "+".join(spec.text for spec in way.engines)
        return comparisons.about_the_reference(report, engines or "the case's own compiler")

    def _on_ranks(self, candidate: Way) -> Iterator[Report]:
        """What one process can tell is judged there first, where a step can be run at will."""
        reference, ranked = self._reference, candidate.without(candidate.only_engines)
        if reference.ranks:
            if candidate.named(*_PRUNING):
                raise CannotRun("the reference has ranks, and those train")
            plain = reference.without(reference.only_engines)
            if self._has_other_case or ranked != plain or not candidate.runs_a_graph:
                hooked = self._runs.on_ranks(plain, ranked, self._options)
                reference, candidate = yield from self._learn(hooked, candidate)
            if self._has_other_case and (candidate.runs_a_graph or self._candidate.savings):
                # The ranks have paired the modules, but only in their own processes.
                no_steps = replace(self._options, steps=0)
                self._names = self._runs.lockstep(reference, candidate, no_steps).names
            yield from self._graphs(reference, candidate)
        else:
            if not self._is_the_reference(single := candidate.without(candidate.ranked)):
                yield from self._in_one_process(single)
            splits = [spec for spec in candidate.named("accumulate") if spec not in reference.specs]
            whole = ranked.without([*ranked.ranked, *splits])
            yield self._renamed(self._runs.on_ranks(whole, ranked, self._later).report)
        for spec in candidate.only_engines if candidate.ranks else ():
            if spec.name == "compile" and not spec.options.keys() & {"only", "off", "optimizer"}:
                hooked = self._runs.on_ranks(ranked, ranked.adding(spec), self._later)
                yield self._renamed(hooked.report)
            else:
                text = f"{spec.text} was checked in one process, and the ranks without it"
                yield comparisons.only_a_note(Note.LEFT_OUT(text))

    def _resumes(self, running: Way) -> Iterator[Report]:
        saver = loader = running.without(running.only_engines)
        ranked = self._reference.ranked
        # A checkpoint that the reference's ranks wrote is resumed on another number of them.
        if ranked and ranked != loader.ranked and loader.named(ranked[0].name) == loader.ranked:
            saver = loader.without(loader.ranked).adding(*ranked)
        for saving in self._candidate.savings:
            report = self._runs.resumed(saver, loader, saving, self._later)
            texts = (f"{saving.text} was checked without {s.text}" for s in running.only_engines)
            yield self._renamed(add_notes(report, *map(Note.LEFT_OUT, texts)))

    def _gradients(self, way: Way, then_its_graph: bool) -> Iterator[Report]:
        """Finite differences of the plain run. Its engines and ranks are compared with that."""
        with self._runs.open_alone(way) as side:
            report = Differences(side, self._later).report(self._given.name)
            way = replace(way.without(way.ranked), compiles=side.traits.compiles)
        yield self._renamed(report)
        if then_its_graph and way.runs_a_graph:
            yield self._references_graph(way, self._request)

    def _graph(self, way: Way, request: Request, options: Options) -> Report:
        try:
            for variant in (v for v in way.variants if v.off and v.spec.name != "passes"):
                check_known(variant.text, variant.off, switches(self._every_pass(way)))
            with self._engine(way, options) as driver:
                return with_extras(driver.report(self._given.name), driver, request)
        except Unavailable as error:
            # A variant that has been judged with hooks stands, even if no graph can be made of it.
            if way.only_engines or not way.engines:
                raise
            why = ": ".join(error.why.splitlines()[:2])
            note = Note.LEFT_OUT(f"it was not checked as a program, since {why}")
            return comparisons.only_a_note(note)

    @contextmanager
    def _engine(self, way: Way, options: Options) -> Iterator[Opaque]:
        with self._runs.open_engine(way) as (plain, other):
            assert other.engine
            yield Opaque(plain, other, other.engine, options)

    def passes(self) -> Sequence[Pass]:
        """List the passes of the candidate's engine."""
        if not self._candidate.runs_a_graph:
            kinds = variants_of(self._candidate.backend)
            able = ", ".join(kind.name() for kind in kinds if kind.opaque)
            fix = f"Those that run a graph are {able}." if able else "Nor has any other here."
            raise UsageError(f"{self._given.name} has no passes. {fix}")
        return self._passes(self._candidate)

    def _every_pass(self, way: Way) -> Sequence[Pass]:
        """List them with none switched off, unless one of those is off because it crashes."""
        with suppress(CannotRun):
            return self._passes(_all_on(way))
        return self._passes(way)

    def _passes(self, way: Way) -> Sequence[Pass]:
        try:
            with self._engine(way, Options(steps=1)) as driver:
                return driver.passes()
        except Unbuilt as error:
            raise Unavailable(reference_fails(0, error.failure)) from None


def _all_on(way: Way) -> Way:
    specs = (
        replace(spec, options={key: text for key, text in spec.options.items() if key != "off"})
        for spec in way.specs
    )
    return replace(way, specs=tuple(specs))
