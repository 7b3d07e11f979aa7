"""Checks that know their sides only by the protocol: any framework, any two, and any Python."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from twinrun._backends.detection import backend_of
from twinrun._backends.registry import Backend
from twinrun._backends.settings import Settings
from twinrun._backends.shared.saving import Reload, Saving
from twinrun._backends.user_passes import check_known
from twinrun._case import Case, function_of, is_model_file
from twinrun._check import comparisons
from twinrun._check.extras import with_extras
from twinrun._check.remote import host
from twinrun._check.remote.side import FarSide, open_far
from twinrun._check.remote.team import open_team
from twinrun._check.request import Candidate, Request, settings_of
from twinrun._compare import resumed
from twinrun._compare.blackbox.driver import Opaque
from twinrun._compare.differences.driver import Differences
from twinrun._compare.lockstep.driver import Lockstep, SplitReference
from twinrun._compare.ports.driver import Ported
from twinrun._compare.sides import Options, reference_fails
from twinrun._errors import NothingCompared, Unavailable, UsageError
from twinrun._graph import Pass, switches
from twinrun._messages import Note, Reason
from twinrun._opening import Checkpoint, Opening, Unbuilt
from twinrun._report import Report, Verdict, add_notes, notes_of, some, with_notes
from twinrun._side import Failed, Snapshot
from twinrun._spec import Spec
from twinrun._trace.store import Store

_MOST_SWAPS = 24  # each costs a step

# Checks a candidate in its own framework and Python.
Alone = Callable[[Request, Candidate], Report]


@dataclass(frozen=True)
class _Way:
    """How one side runs."""

    framework: Backend
    source: Case | Path
    variants: tuple[Settings, ...]
    python: Path | None = None

    @property
    def hooked(self) -> tuple[Spec, ...]:
        return tuple(variant.spec for variant in self.variants if variant.hooked)

    @property
    def engines(self) -> tuple[Spec, ...]:
        return tuple(variant.spec for variant in self.variants if variant.opaque)


def _way(source: Case | Path, specs: Sequence[Spec], python: Path | None = None) -> _Way:
    framework = backend_of(source)
    return _Way(framework, source, tuple(settings_of(framework, spec) for spec in specs), python)


@contextmanager
def _built(is_reference: bool) -> Iterator[None]:
    try:
        yield
    except Failed as error:
        raise Unbuilt(error.failure, is_reference) from None


def check(request: Request, candidate: Candidate, options: Options, alone: Alone) -> Report:
    report = comparisons.conclude(
        _Check(request, candidate, options).comparisons(alone), request, candidate.name
    )
    return replace(report, candidate=candidate.name)


def passes(request: Request, candidate: Candidate) -> Sequence[Pass]:
    check = _Check(request, candidate, Options(steps=1))
    if not check.way.engines:
        able = ", ".join(kind.name() for kind in check.way.framework.variants if kind.opaque)
        fix = f"Those that run a graph are {able}." if able else "Nor has any other for this case."
        raise UsageError(f"{candidate.name} has no passes. {fix}")
    try:
        return check.passes(check.way)
    except Unbuilt as error:
        raise Unavailable(reference_fails(0, error.failure)) from None


class _Check:
    def __init__(self, request: Request, candidate: Candidate, options: Options) -> None:
        if is_model_file(request.case) or is_model_file(candidate.case):
            raise UsageError(
                "An ONNX model is compared with another, or with a PyTorch case, in this Python."
            )
        self._request, self._candidate, self._options = request, candidate, options
        self._reference_way = _way(request.case, request.reference)
        self.way = _way(candidate.case or request.case, candidate.specs, request.python)
        self._compiles = False  # the candidate asks for a compiler itself
        self._ported = self.way.framework != self._reference_way.framework
        if self._ported and (function_of(request.case) or function_of(candidate.case)):
            raise UsageError("A function is compared with a function in PyTorch or NumPy.")
        crosses = self._ported or request.python
        for variant in self._reference_way.variants:
            if not variant.hooked and (crosses or not variant.opaque):
                raise UsageError(
                    f"{variant.text} cannot be the reference here. Check it by itself."
                )

    def _opening(self, way: _Way, **more: Any) -> Opening:
        request, role = self._request, "the case" if way is self._reference_way else "the candidate"
        opening = Opening(way.source, role, request.seed, way.hooked, inputs=request.inputs)
        return replace(opening, **more)

    def _open(self, stack: ExitStack, way: _Way, is_reference: bool, **more: Any) -> Any:
        opening = self._opening(way, **more)
        far = way.python or opening.checkpoint
        with _built(is_reference):
            return stack.enter_context(
                open_far(way.framework, opening, way.python) if far else way.framework.open(opening)
            )

    def comparisons(self, alone: Alone) -> Iterator[Report]:
        candidate, reference, names = self.way, self._reference_way, dict[str, str]()
        later = [variant for variant in candidate.variants if not variant.hooked]
        is_same = (
            self._candidate.case is None
            and candidate.hooked == reference.hooked
            and not candidate.python
        )
        if not (is_same and (later or any(not v.hooked for v in reference.variants))):
            yield self._port(names) if self._ported else self._lockstep(names, self._options, [])
        if self._ported or candidate.python:
            if later or candidate.engines or self._compiles:
                request = replace(
                    self._request, case=candidate.source, reference=candidate.hooked, mapping={}
                )
                yield comparisons.renamed(
                    alone(request, replace(self._candidate, case=None)), names
                )
            return
        if candidate.engines or self._compiles:
            yield comparisons.renamed(self._graph(candidate, self._request), names)
        if reference.engines and not (is_same and reference.engines == candidate.engines):
            report = self._graph(reference, replace(self._request, dot=None))
            yield comparisons.about_the_reference(
                report, "+".join(spec.text for spec in reference.engines)
            )
        for variant in (variant for variant in later if not variant.opaque):
            if isinstance(variant, Saving):
                report = self._resumed(variant)
            else:
                report = self._on_ranks(variant) if variant.ranks else self._differences()
            yield comparisons.renamed(report, names)

    def _lockstep(
        self, names: dict[str, str], options: Options, swaps: list[dict[str, str]]
    ) -> Report:
        """It fills `names`, and for a port `swaps`."""
        cand, ref = self.way, self._reference_way
        texts = [{spec.text for spec in way.hooked} for way in (ref, cand)]
        same = self._candidate.case is None and not cand.python
        exact = same and texts[0] ^ texts[1] == {"repeat"}
        beside = tuple(spec for spec in cand.hooked if spec.text not in texts[0])
        with ExitStack() as stack:
            reference = self._open(stack, ref, True, beside=beside, ported=self._ported)
            candidate = self._open(stack, cand, False, exact=exact, ported=self._ported)
            if reference.traits.backward != candidate.traits.backward and not beside:
                raise NothingCompared(
                    Reason.NOTHING_COMPARED(
                        "only one of the two has a loss or a step. Give both one"
                    )
                )
            try:
                with _built(False):
                    make = partial(Ported, reseeded=self._reseeded) if self._ported else Lockstep
                    driver = make(reference, candidate, options)
                    report = driver.report(self._candidate.name)
            except SplitReference:
                raise Unavailable(
                    Reason.OTHER_BATCH_SPLIT("only the reference splits its batch. Swap the two")
                ) from None
            names.update(driver.names)
            swaps += islice(driver.swaps(), _MOST_SWAPS) if isinstance(driver, Ported) else ()
            self._compiles = candidate.traits.compiles
            return self._with_versions(report, candidate) if cand.python else report

    def _reseeded(self) -> tuple[Snapshot, Snapshot]:
        with ExitStack() as stack:
            ways, seed = ((self._reference_way, True), (self.way, False)), self._request.seed + 1
            sides = [self._open(stack, *way, ported=True, seed=seed) for way in ways]
            reference, candidate = (side.start(Store().keep) for side in sides)
            return reference, candidate

    def _port(self, names: dict[str, str]) -> Report:
        """Copied weights cannot show that layers were paired wrongly, so other pairs are tried."""

        def mapped(swap: dict[str, str]) -> Options:
            return replace(self._options, mapping={**self._options.mapping, **swap})

        swaps: list[dict[str, str]] = []
        report = self._lockstep(names, self._options, swaps)
        least, best = sum(finding.step == 0 for finding in report.findings), None
        for swap in swaps:
            if not least:
                break
            tried = self._lockstep({}, replace(mapped(swap), steps=1), [])
            if tried.verdict is not Verdict.INCONCLUSIVE and len(tried.findings) < least:
                least, best = len(tried.findings), swap
        if best is None:
            return report
        report = self._lockstep(names, mapped(best), [])
        pairs = some(f"{reference}={candidate}" for reference, candidate in best.items())
        note = Note.PAIRED_BY_GUESS(
            f"layers alike were paired in the way that agrees best: {pairs}"
        )
        return with_notes(report, [note, *notes_of(report)])

    def _with_versions(self, report: Report, candidate: FarSide) -> Report:
        if candidate.process.child.poll() is not None:
            return report
        there = candidate.process.peer.call(None, "versions", self.way.framework)
        here = host.versions(self._reference_way.framework)
        note = Note.ENVIRONMENT(f"the candidate ran {there}, and the reference {here}")
        return add_notes(report, note)

    @contextmanager
    def _engine(self, way: _Way) -> Iterator[Opaque]:
        specs = tuple(v.spec for v in way.variants if v.hooked or v.opaque)
        with ExitStack() as stack:
            plain = self._open(stack, way, True, specs=specs, with_engine=False)
            other = self._open(stack, way, True, specs=specs, with_engine=True)
            yield Opaque(plain, other, other.engine, replace(self._options, mapping={}))

    def passes(self, way: _Way) -> Sequence[Pass]:
        with self._engine(way) as driver:
            return driver.passes()

    def _graph(self, way: _Way, request: Request) -> Report:
        """A variant that has been judged with hooks stands, even if no graph can be made of it."""
        try:
            return self._opaque(way, request)
        except Unavailable as error:
            if not (way.engines and all(spec in way.hooked for spec in way.engines)):
                raise
            why = ": ".join(error.why.splitlines()[:2])
            note = Note.LEFT_OUT(f"it was not checked as a program, since {why}")
            return comparisons.only_a_note(note)

    def _opaque(self, way: _Way, request: Request) -> Report:
        for variant in (variant for variant in way.variants if variant.off):
            check_known(variant.text, variant.off, switches(self.passes(way)))
        with self._engine(way) as driver:
            return with_extras(driver.report(self._candidate.name), driver, request)

    def _differences(self) -> Report:
        with ExitStack() as stack:
            side = self._open(stack, self.way, True)
            return Differences(side, self._options).report(self._candidate.name)

    def _on_ranks(self, variant: Settings) -> Report:
        opening = self._opening(self.way, specs=(*self.way.hooked, variant.spec))
        with ExitStack() as stack:
            reference = self._open(stack, self.way, True)
            with _built(False):
                team = stack.enter_context(open_team(self.way.framework, opening, variant.ranks))
                driver = Lockstep(reference, team, replace(self._options, mapping={}))
                return driver.report(self._candidate.name)

    def _resumed(self, variant: Saving) -> Report:
        reloads, span = isinstance(variant, Reload), variant.span(self._options.steps)
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="twinrun-"))
            checkpoint = Checkpoint(Path(folder), variant.format or None, reloads)

            def load() -> Any:
                opening = self._opening(
                    self.way, checkpoint=checkpoint, reseeded=reloads, exact=True
                )
                return stack.enter_context(open_far(self.way.framework, opening, None))

            reference = self._open(stack, self.way, True)
            course = resumed.Course(range(*span), checkpoint, reloads)
            return resumed.report(reference, load, course, replace(self._options, mapping={}))
