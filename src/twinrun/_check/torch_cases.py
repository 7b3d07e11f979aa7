"""Checks whose case is PyTorch code.

An engine is judged apart from all else that differs. `after.py+bfloat16+compile` is two
comparisons: the case against `after.py+bfloat16`, hooked at every module, and that against itself
compiled.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from twinrun._backends.torch.engines.choice import AS_WRITTEN
from twinrun._backends.torch.sides import Kept, open_engine, open_side, open_sides
from twinrun._backends.user_passes import check_known
from twinrun._case import Case, function_of, is_model_file
from twinrun._check import comparisons, parallel, resuming
from twinrun._check.as_script import Way
from twinrun._check.extras import with_extras
from twinrun._check.request import Candidate, Request, split
from twinrun._check.sharing import Shared
from twinrun._compare.blackbox.driver import Opaque
from twinrun._compare.blackbox.refolded import Refolded
from twinrun._compare.differences.driver import Differences
from twinrun._compare.lockstep.driver import Lockstep, SplitReference
from twinrun._compare.lockstep.remembered import Outdated
from twinrun._compare.sides import Options, reference_fails
from twinrun._errors import CannotRun, Unavailable, UsageError
from twinrun._function import NO_TRAINING
from twinrun._graph import Pass, switches
from twinrun._messages import Note
from twinrun._opening import Unbuilt
from twinrun._report import Phase, Report, Verdict, add_notes, agrees
from twinrun._side import Side
from twinrun._spec import Spec

_Sides = Callable[[Kept], AbstractContextManager[tuple[Side, Side]]]
_PRUNING = ("eval", "forward-only")
_DIFFERENCES = "finite-differences"


@dataclass(frozen=True)
class _Way:
    """How one side runs."""

    case: Case | Path
    plain: tuple[Spec, ...]
    engines: tuple[Spec, ...]
    file: Path | None = None  # an ONNX model that stands for the case's

    @property
    def is_opaque(self) -> bool:
        return bool(self.engines or self.file)


@dataclass(frozen=True)
class _Hooked:
    report: Report
    names: Mapping[str, str]
    compiles: tuple[bool, bool]
    converted: bool = False


def _way(request: Request, candidate: Candidate) -> _Way:
    if is_model_file(candidate.case):
        plain, engines = split(candidate.specs)
        if wrong := [spec.text for spec in engines if spec.name not in ("onnxruntime", "passes")]:
            raise UsageError(f"{wrong[0]!r} is for PyTorch cases, not for {candidate.case}.")
        return _Way(request.case, plain, engines, candidate.case)
    return _Way(candidate.case or request.case, *split(candidate.specs))


def check(request: Request, candidate: Candidate, options: Options, sweeping: bool) -> Report:
    return comparisons.conclude(
        _comparisons(request, candidate, options, sweeping), request, candidate.name
    )


def _comparisons(
    request: Request, candidate: Candidate, options: Options, sweeping: bool
) -> Iterator[Report]:
    if any(spec.name in resuming.NAMES for spec in request.reference):
        raise UsageError("reload and resume are candidates. Give them to --against.")
    if any(spec.name == _DIFFERENCES for spec in request.reference):
        raise UsageError(f"{_DIFFERENCES} is a candidate. Give it to --against.")
    if differences := [spec for spec in candidate.specs if spec.name == _DIFFERENCES]:
        rest = replace(candidate, specs=_without(candidate.specs, differences))
        yield from _gradient_comparisons(request, rest, options, sweeping)
        return
    savings = [spec for spec in candidate.specs if spec.name in resuming.NAMES]
    rest = replace(candidate, specs=tuple(s for s in candidate.specs if s not in savings))
    ranks = [_ranks_of(specs) for specs in (request.reference, rest.specs)]
    if (only := [*savings, *ranks[1], *ranks[0]]) and is_model_file(rest.case):
        raise UsageError(f"{only[0].text!r} is for PyTorch cases, not for {rest.case}.")
    if only and function_of(request.case):
        raise CannotRun(NO_TRAINING)
    way = _way(request, rest)
    is_same = rest.case is None and rest.specs == request.reference
    if any(ranks) and not (savings and is_same):
        for report in _comparisons_on_ranks(request, rest, options, sweeping):
            yield replace(report, candidate=candidate.name)
    elif not (savings and is_same):
        yield from _running_comparisons(request, rest, options, sweeping)
    loader = Way(way.case, way.plain)
    # A checkpoint that the reference's ranks wrote is resumed on another number of them.
    reshards = ranks[0] and all(spec.name == ranks[0][0].name for spec in ranks[1])
    saver = Way(way.case, (*_without(way.plain, ranks[1]), *ranks[0])) if reshards else loader
    saver = loader if ranks[0] == ranks[1] else saver
    for saving in savings:
        report = resuming.check(saver, loader, saving, request.seed, options)
        notes = [
            Note.LEFT_OUT(f"{saving.text} was checked without {spec.text}") for spec in way.engines
        ]
        yield add_notes(replace(report, candidate=candidate.name), *notes)


def _gradient_comparisons(
    request: Request, rest: Candidate, options: Options, sweeping: bool
) -> Iterator[Report]:
    """Engines and ranks are compared with the plain run, whose gradients are then checked."""
    if is_model_file(rest.case):
        raise UsageError(f"{_DIFFERENCES!r} is for PyTorch cases, not for {rest.case}.")
    alone = rest.case is None and not rest.specs
    if not alone and (rest.case is not None or rest.specs != request.reference):
        yield from _comparisons(request, rest, options, sweeping)
    way = _way(request, replace(rest, specs=request.reference) if alone else rest)
    elsewhere = (*resuming.NAMES, *parallel.NAMES)
    specs = [spec for spec in way.plain if spec.name not in elsewhere]
    with open_side(way.case, specs, request.seed) as side:
        report, compiles = Differences(side, options).report(rest.name), side.traits.compiles
    yield report
    if alone and (way.is_opaque or compiles):
        compiled = _Way(way.case, tuple(specs), way.engines or (AS_WRITTEN,))
        yield _opaque(request, compiled, rest.name, options)


def _ranks_of(specs: Sequence[Spec]) -> list[Spec]:
    found = [spec for spec in specs if spec.name in parallel.NAMES]
    others = [*found[1:], *(spec for spec in specs if spec.name in _PRUNING)]
    if found and others:
        raise UsageError(f"{found[0].text} and {others[0].text} cannot be joined. Check each.")
    return found


def _without(specs: Sequence[Spec], others: Sequence[Spec]) -> tuple[Spec, ...]:
    return tuple(spec for spec in specs if spec not in others)


def _comparisons_on_ranks(
    request: Request, candidate: Candidate, options: Options, sweeping: bool
) -> Iterator[Report]:
    """What one process can tell is judged there first, where a step can be run at will."""
    ref, cand = _Way(request.case, *split(request.reference)), _way(request, candidate)
    ranks, ranked = _ranks_of(cand.plain), Way(cand.case, cand.plain)
    if _ranks_of(ref.plain):
        if any(spec.name in _PRUNING for spec in cand.plain):
            raise CannotRun("the reference has ranks, and those train")
        if candidate.case is not None or cand.plain != ref.plain or not cand.is_opaque:
            yield parallel.check(Way(ref.case, ref.plain), ranked, request.seed, options)
        for way in (w for w in (cand, ref) if w.is_opaque and (w is cand or w != cand)):
            single = replace(way, plain=_without(way.plain, _ranks_of(way.plain)))
            yield _opaque(request, single, candidate.name, options)
    else:
        alone = replace(candidate, specs=_without(candidate.specs, ranks))
        if alone.case is not None or alone.specs != request.reference:
            yield from _running_comparisons(request, alone, options, sweeping)
        splits = [
            spec for spec in cand.plain if spec.name == "accumulate" and spec not in ref.plain
        ]
        whole = Way(cand.case, _without(cand.plain, [*ranks, *splits]))
        yield parallel.check(whole, ranked, request.seed, replace(options, mapping={}))
    for spec in cand.engines if ranks else ():
        if spec.name == "compile" and not spec.options.keys() & {"only", "off", "optimizer"}:
            compiled = replace(ranked, compiler=spec)
            yield parallel.check(ranked, compiled, request.seed, replace(options, mapping={}))
        else:
            note = Note.LEFT_OUT(
                f"{spec.text} was checked in one process, and the ranks without it"
            )
            yield comparisons.only_a_note(note)


def _running_comparisons(
    request: Request, candidate: Candidate, options: Options, sweeping: bool
) -> Iterator[Report]:
    ref, cand = _Way(request.case, *split(request.reference)), _way(request, candidate)
    names: Mapping[str, str] = {}
    other = None if cand.file else candidate.case
    if other is not None or cand.plain != ref.plain or not (cand.is_opaque or ref.is_opaque):
        hooked = _hooked(request, other, (ref, cand), candidate.name, options, sweeping)
        yield hooked.report
        names = hooked.names
        if hooked.compiles[1] and not cand.is_opaque:
            cand = replace(cand, engines=(AS_WRITTEN,))
        if hooked.compiles[0] and other is not None and not ref.is_opaque:
            ref = replace(ref, engines=(AS_WRITTEN,))
    if cand.is_opaque:
        yield comparisons.renamed(_opaque(request, cand, candidate.name, options), names)
    if ref.is_opaque and ref != cand:
        report = _opaque(replace(request, dot=None), ref, candidate.name, options)
        yield comparisons.about_the_reference(report, "+".join(spec.text for spec in ref.engines))


def _hooked(
    request: Request,
    other: Case | Path | None,
    ways: tuple[_Way, _Way],
    name: str,
    options: Options,
    sweeping: bool,
) -> _Hooked:
    specs = ways[0].plain, ways[1].plain
    sides = partial(open_sides, request.case, other, *specs, request.seed, sweeping)
    with suppress(SplitReference):
        found = _beside_shared(request.shared, sides, name, options) if request.shared else None
        if found is None:
            with sides() as both:
                found = _lockstep(*both, name, options)
        if _may_be_refolded(found):
            with sides() as fresh:
                whole = Refolded(*fresh, options).report(name)
            is_cleared = agrees(whole) or whole.coverage.unseen
            found = replace(found, report=whole) if is_cleared else found
        return found
    mapping = {new: old for old, new in request.mapping.items()}
    with sides() as (reference, candidate):
        driver = Lockstep(candidate, reference, replace(options, mapping=mapping, swapped=True))
        report = driver.report(name)
        return _Hooked(report, {}, (reference.traits.compiles, candidate.traits.compiles))


def _lockstep(reference: Side, candidate: Side, name: str, options: Options) -> _Hooked:
    driver = Lockstep(reference, candidate, options)
    report = driver.report(name)
    compiles = reference.traits.compiles, candidate.traits.compiles
    return _Hooked(report, driver.names, compiles, driver.converted)


def _beside_shared(shared: Shared, sides: _Sides, name: str, options: Options) -> _Hooked | None:
    """None if the candidate needs a reference of its own."""
    if (runs := shared.runs) is None:
        return None
    kept = shared.reference = shared.reference or Kept()
    with suppress(Outdated), sides(kept) as (reference, candidate):
        if kept.side is not reference:
            return _lockstep(reference, candidate, name, options)
        found = _lockstep(reference, candidate, name, replace(options, remembered=runs))
        # What the earlier candidates used up, such as an iterator, must not count against this one.
        if runs.candidates == 1 or found.report.verdict is not Verdict.INCONCLUSIVE:
            return found
    shared.give_up()
    return None


def _may_be_refolded(hooked: _Hooked) -> bool:
    """Other weights in other modules may still compute the same, though they would train apart."""
    report = hooked.report
    starts_apart = any((f.step, f.phase) == (0, Phase.STATE) for f in report.findings)
    infers = (
        {Phase.FORWARD} <= set(report.coverage.phases) <= {Phase.DATA, Phase.STATE, Phase.FORWARD}
    )
    return infers and (hooked.converted or (starts_apart and bool(report.coverage.unmatched)))


def _opaque(request: Request, way: _Way, name: str, options: Options) -> Report:
    for spec in way.engines:
        if spec.name != "passes" and (off := spec.options.get("off")):
            known = _passes(request, replace(way, engines=tuple(map(_all_on, way.engines))))
            check_known(spec.text, off.split(","), switches(known))
    with open_engine(way.case, way.plain, way.engines, request.seed, way.file) as (plain, other):
        assert other.engine
        driver = Opaque(plain, other, other.engine, replace(options, mapping={}))
        return with_extras(driver.report(name), driver, request)


def _all_on(spec: Spec) -> Spec:
    return replace(spec, options={key: text for key, text in spec.options.items() if key != "off"})


def passes(request: Request, candidate: Candidate) -> Sequence[Pass]:
    way = _way(request, candidate)
    if not way.is_opaque:
        raise UsageError(
            f"{candidate.name} has no passes. Those that do are compile, onnxruntime and passes."
        )
    return _passes(request, way)


def _passes(request: Request, way: _Way) -> Sequence[Pass]:
    try:
        with open_engine(way.case, way.plain, way.engines, request.seed, way.file) as (
            plain,
            other,
        ):
            assert other.engine
            return Opaque(plain, other, other.engine, Options(steps=1)).passes()
    except Unbuilt as error:
        raise Unavailable(reference_fails(0, error.failure)) from None
