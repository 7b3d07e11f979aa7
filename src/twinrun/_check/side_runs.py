"""Comparisons that know their sides only by the protocol: any backend, any two, any Python."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from twinrun._backends.shared.saving import Reload, Saving
from twinrun._case import function_of, is_model_file
from twinrun._check.remote import host
from twinrun._check.remote.side import FarSide, open_far
from twinrun._check.remote.team import open_team
from twinrun._check.request import Candidate, Request
from twinrun._check.way import Hooked, Way
from twinrun._compare import resumed
from twinrun._compare.lockstep.driver import Lockstep, SplitReference
from twinrun._compare.ports.driver import Ported
from twinrun._compare.sides import Options
from twinrun._errors import NothingCompared, Unavailable, UsageError
from twinrun._messages import Note, Reason
from twinrun._opening import Checkpoint, Opening, Unbuilt
from twinrun._report import Report, Verdict, add_notes, agrees, notes_of, some, with_notes
from twinrun._side import Failed, Learner, Side, Snapshot
from twinrun._trace.store import Store

_MOST_SWAPS = 24  # each costs a step
_Ways = tuple[Way, Way]  # the reference's and the candidate's


class _OtherLibrary(Exception):
    """Two cases of one framework turn out to be a model and its port."""


@contextmanager
def _built(is_reference: bool) -> Iterator[None]:
    try:
        yield
    except Failed as error:
        raise Unbuilt(error.failure, is_reference) from None


class SideRuns:
    def __init__(self, request: Request, candidate: Candidate) -> None:
        if is_model_file(request.case) or is_model_file(candidate.case):
            raise UsageError(
                "An ONNX model is compared with another, or with a PyTorch case, in this Python."
            )
        self._request, self._has_other_case = request, candidate.case is not None

    def _opening(self, way: Way, **more: Any) -> Opening:
        request = self._request
        opening = Opening(way.source, way.role, request.seed, way.hooked, inputs=request.inputs)
        return replace(opening, **more)

    def _open(self, stack: ExitStack, way: Way, is_reference: bool, **more: Any) -> Any:
        opening = self._opening(way, **more)
        with _built(is_reference):
            if way.python:
                return stack.enter_context(open_far(way.backend, opening, way.python))
            return stack.enter_context(way.backend.open(opening))

    def lockstep(self, reference: Way, candidate: Way, options: Options) -> Hooked:
        if reference.backend == candidate.backend:
            with suppress(_OtherLibrary):
                return self._lockstep((reference, candidate), options, ported=False)[0]
        if function_of(reference.source) or function_of(candidate.source):
            raise UsageError("A function is compared with a function in its own framework.")
        return self._port((reference, candidate), options)

    def _lockstep(
        self, ways: _Ways, options: Options, ported: bool = True, **more: Any
    ) -> tuple[Hooked, list[dict[str, str]]]:
        """Compare in lockstep, and for a port also give other maps of its layers to try."""
        texts = [{spec.text for spec in way.hooked} for way in ways]
        is_one_case = not (self._has_other_case or ways[1].python)
        exact = is_one_case and texts[0] ^ texts[1] == {"repeat"}
        beside = tuple(spec for spec in ways[1].hooked if spec.text not in texts[0])
        with ExitStack() as stack:
            reference = self._open(stack, ways[0], True, beside=beside, ported=ported, **more)
            candidate = self._open(stack, ways[1], False, exact=exact, ported=ported, **more)
            if reference.traits.library != candidate.traits.library and not ported:
                raise _OtherLibrary
            for way, side in zip(ways, (reference, candidate), strict=True) if ported else ():
                if not (way.python or hasattr(side, "conventions")):
                    raise UsageError(
                        f"A {way.backend.title} case cannot be compared with another framework's, "
                        "since its backend does not say how to pair the weights."
                    )
            if reference.traits.backward != candidate.traits.backward and not beside:
                why = "only one of the two has a loss or a step. Give both one"
                raise NothingCompared(Reason.NOTHING_COMPARED(why))
            make = partial(Ported, reseeded=partial(self._reseeded, ways)) if ported else Lockstep
            try:
                with _built(False):
                    driver = make(reference, candidate, options)
                    report = driver.report("")
            except SplitReference:
                why = "only the reference splits its batch. Swap the two"
                raise Unavailable(Reason.OTHER_BATCH_SPLIT(why)) from None
            swaps = [*islice(driver.swaps(), _MOST_SWAPS)] if isinstance(driver, Ported) else []
            report = _with_versions(report, ways, candidate) if ways[1].python else report
            compiles = reference.traits.compiles, candidate.traits.compiles
            has_keys = reference.traits.has_shared_keys and not (ported or exact)
        if has_keys and report.findings:
            # Sharing goes by the order of the draws, which vmap and a loop do not have in common.
            again = self._lockstep(ways, options, ported, shares_draws=False)[0].report
            report = again if agrees(again) else report
        return Hooked(report, driver.names, compiles), swaps

    def _reseeded(self, ways: _Ways) -> tuple[Snapshot, Snapshot]:
        with ExitStack() as stack:
            seed = self._request.seed + 1
            sides = [self._open(stack, way, way is ways[0], ported=True, seed=seed) for way in ways]
            reference, candidate = (side.start(Store().keep) for side in sides)
            return reference, candidate

    def _port(self, ways: _Ways, options: Options) -> Hooked:
        """Copied weights cannot show that layers were paired wrongly, so other pairs are tried."""

        def mapped(swap: dict[str, str]) -> Options:
            return replace(options, mapping={**options.mapping, **swap})

        found, swaps = self._lockstep(ways, options)
        least, best = sum(finding.step == 0 for finding in found.report.findings), None
        for swap in swaps:
            if not least:
                break
            tried = self._lockstep(ways, replace(mapped(swap), steps=1))[0].report
            if tried.verdict is not Verdict.INCONCLUSIVE and len(tried.findings) < least:
                least, best = len(tried.findings), swap
        if best is None:
            return found
        found = self._lockstep(ways, mapped(best))[0]
        pairs = some(map("=".join, best.items()))
        note = Note.PAIRED_BY_GUESS(
            f"layers alike were paired in the way that agrees best: {pairs}"
        )
        return replace(found, report=with_notes(found.report, [note, *notes_of(found.report)]))

    def on_ranks(self, reference: Way, candidate: Way, options: Options) -> Hooked:
        opening = self._opening(candidate, specs=candidate.specs)
        with ExitStack() as stack:
            single = self._open(stack, reference, True)
            with _built(False):
                team = stack.enter_context(open_team(candidate.backend, opening, candidate.ranks))
                report = Lockstep(single, team, options).report("")
                return Hooked(report, {}, (single.traits.compiles,) * 2)

    def resumed(self, saver: Way, loader: Way, saving: Saving, options: Options) -> Report:
        reloads, span = isinstance(saving, Reload), saving.span(options.steps)
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="twinrun-"))
            checkpoint = Checkpoint(Path(folder), saving.format or None, reloads)

            def load() -> Any:
                opening = self._opening(loader, checkpoint=checkpoint, reseeded=reloads, exact=True)
                return stack.enter_context(open_far(loader.backend, opening, None))

            course = resumed.Course(range(*span), checkpoint, reloads)
            return resumed.report(self._open(stack, saver, True), load, course, options)

    @contextmanager
    def open_engine(self, way: Way) -> Iterator[tuple[Side, Side]]:
        specs = tuple(spec for spec in way.specs if spec in (*way.hooked, *way.engines))
        with ExitStack() as stack:
            plain = self._open(stack, way, True, specs=specs, with_engine=False)
            yield plain, self._open(stack, way, True, specs=specs, with_engine=True)

    @contextmanager
    def open_alone(self, way: Way) -> Iterator[Learner]:
        with ExitStack() as stack:
            yield self._open(stack, way, True)


def _with_versions(report: Report, ways: _Ways, candidate: FarSide) -> Report:
    if candidate.process.child.poll() is not None:
        return report
    there = candidate.process.peer.call(None, "versions", ways[1].backend)
    here = host.versions(ways[0].backend)
    return add_notes(
        report, Note.ENVIRONMENT(f"the candidate ran {there}, and the reference {here}")
    )
