"""The comparisons of PyTorch cases in this Python. Their two sides share what they can."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from twinrun._backends.shared.saving import Saving
from twinrun._backends.torch.engines.choice import AS_WRITTEN
from twinrun._backends.torch.sides import Kept, open_engine, open_side, open_sides
from twinrun._backends.torch.unsteered import Unsteered
from twinrun._case import Case
from twinrun._check import dumps, parallel, resuming
from twinrun._check.request import Request
from twinrun._check.sharing import Shared
from twinrun._check.way import Hooked, Way
from twinrun._compare.lockstep.driver import Lockstep, SplitReference
from twinrun._compare.lockstep.remembered import Outdated
from twinrun._compare.sides import Options
from twinrun._errors import UsageError
from twinrun._report import Report, Verdict
from twinrun._side import Learner, Side

_Sides = Callable[[Kept], AbstractContextManager[tuple[Side, Side]]]


@dataclass(frozen=True)
class TorchRuns:
    request: Request
    other: Case | Path | None  # the candidate's case, if it has one of its own
    sweeping: bool

    def lockstep(self, reference: Way, candidate: Way, options: Options) -> Hooked:
        try:
            return self._lockstep(reference, candidate, options)
        except Unsteered as model:
            if candidate.specs or reference.specs != reference.hooked:
                raise UsageError(
                    "A black box or a quantized model is joined with no variant. Check it alone."
                ) from None
            report = dumps.follow(self.request, model.with_traceback(None), options)
            return Hooked(
                dumps.untrained(report, options) if model.trains else report, {}, (False, False)
            )

    def _lockstep(self, reference: Way, candidate: Way, options: Options) -> Hooked:
        request, specs = self.request, (reference.hooked, candidate.hooked)
        sides = partial(open_sides, request.case, self.other, *specs, request.seed, self.sweeping)
        with suppress(SplitReference):
            found = _beside_shared(request.shared, sides, options) if request.shared else None
            if found is None:
                with sides() as both:
                    found = _lockstep(*both, options)
            return found
        mapping = {new: old for old, new in options.mapping.items()}
        with sides() as (first, second):
            driver = Lockstep(second, first, replace(options, mapping=mapping, swapped=True))
            return Hooked(driver.report(""), {}, (first.traits.compiles, second.traits.compiles))

    def on_ranks(self, reference: Way, candidate: Way, options: Options) -> Hooked:
        return parallel.check(reference, candidate, self.request.seed, options)

    def resumed(self, saver: Way, loader: Way, saving: Saving, options: Options) -> Report:
        return resuming.check(saver, loader, saving, self.request.seed, options)

    def open_engine(self, way: Way) -> AbstractContextManager[tuple[Side, Side]]:
        engines = way.engines or (AS_WRITTEN,) * way.compiles
        return open_engine(way.source, way.hooked, engines, self.request.seed, way.file)

    def open_alone(self, way: Way) -> AbstractContextManager[Learner]:
        return open_side(way.source, way.hooked, self.request.seed)


def _lockstep(reference: Side, candidate: Side, options: Options) -> Hooked:
    driver = Lockstep(reference, candidate, options)
    report = driver.report("")
    compiles = reference.traits.compiles, candidate.traits.compiles
    return Hooked(report, driver.names, compiles)


def _beside_shared(shared: Shared, sides: _Sides, options: Options) -> Hooked | None:
    """Compare with the reference that all candidates share. None if this one needs its own."""
    if (runs := shared.runs) is None:
        return None
    kept = shared.reference = shared.reference or Kept()
    with suppress(Outdated), sides(kept) as (reference, candidate):
        if kept.side is not reference:
            return _lockstep(reference, candidate, options)
        found = _lockstep(reference, candidate, replace(options, remembered=runs))
        # What the earlier candidates used up, such as an iterator, must not count against this one.
        if runs.candidates == 1 or found.report.verdict is not Verdict.INCONCLUSIVE:
            return found
    shared.give_up()
    return None
