"""Where an opaque candidate's fault lies, and in which passes.

The fault is already proven. Here less and less of the model goes through the engine, with nothing
hooked inside, and each run is asked only whether the same outer tensors are still wrong.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from twinrun._compare import paths, search
from twinrun._compare.blackbox.outer import OUTER, Outer
from twinrun._compare.lockstep.faults import Fault
from twinrun._compare.lockstep.float64_runs import Float64Runs
from twinrun._compare.lockstep.runner import Recording
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._errors import Unavailable
from twinrun._graph import Aim, Engine
from twinrun._judge import limits
from twinrun._judge.distance import Norms, distance, is_float
from twinrun._judge.outer import still_shows
from twinrun._judge.ruling import Outcome, noise_floor
from twinrun._report import Phase

# The tensors that are watched: those with the largest errors in floors.
_WITNESSES = 4
_NO_MODULE = "."
EVERYTHING = range(2**31)

History = Sequence[tuple[Stage, Recording]]


@dataclass(frozen=True)
class Blame:
    where: str | None
    passes: tuple[str, ...]
    remarks: tuple[str, ...]
    aim: Aim  # the least that shows the fault


class Search:
    """Places a `fault`, or with None an outright failure. `history` are the steps before it."""

    def __init__(self, outer: Outer, fault: Fault | None, engine: Engine, history: History) -> None:
        self._outer, self._engine, self._history = outer, engine, history
        self._phase = fault.phase if fault else None
        ranked = sorted(
            fault.tensors if fault else (), key=lambda t: -(t.ruling.floors or math.inf)
        )
        self._witnesses = ranked[:_WITNESSES]
        # An error that is lost in the real run's rounding is followed in float64.
        self._wide = bool(ranked) and all(t.ruling.outcome is Outcome.FORMULA for t in ranked)
        self._lines = [self._measure(tensor) for tensor in self._witnesses]
        self._replay = False

    def _measure(self, tensor: Tensor) -> tuple[Norms, Norms]:
        """The tensor's error, and the noise that a part's error must stand out from."""
        reference, candidate = tensor.comparison.reference, tensor.comparison.candidate
        if not (
            reference
            and candidate
            and reference.shape == candidate.shape
            and is_float(reference.dtype)
        ):
            return Norms(), Norms()
        sample, context = self._outer.sample(tensor, self._wide), self._outer.context(tensor)
        noise = noise_floor(sample, context) * limits.KERNEL_FLOORS
        if self._wide and sample.wide_candidate is not None and sample.wide_reference is not None:
            return distance(sample.wide_candidate, sample.wide_reference).error, Norms()
        error = distance(sample.candidate, sample.reference).error
        return error, noise if tensor.ruling.floors or error.times(noise) > 1 else Norms()

    @property
    def limit(self) -> float:
        """A relative error that the fault exceeds, and rounding does not."""
        errors = [t.ruling.error for t in self._witnesses if t.ruling.error]
        noise = limits.UNHOOKED_FLOORS * self._outer.trial.precision
        return min(noise, min(errors, default=math.inf) * limits.FLIP_SHRINKS_TO)

    def shows(self, aim: Aim) -> bool | None:
        """Say whether the fault shows, or give None if the engine cannot run so."""
        main = self._outer.trial
        with self._engine.aimed(aim), suppress(Unavailable):
            for stage, recording in self._history if self._replay else ():
                Trial(stage, OUTER, recording)
            trial = Trial(main.stage, OUTER, main.recording)
            failure = trial.run.failure
            if self._phase is None:
                return None if failure and failure.unsupported else failure is not None
            return None if failure else self._has_fault(trial)
        return None

    def _has_fault(self, trial: Trial) -> bool | None:
        found = {t.key: t for t in trial.tensors}
        misfits = {misfit.source.key for misfit in trial.follower.misfits}
        wide = Float64Runs(trial, self._witnesses) if self._wide else None
        for witness, line in zip(self._witnesses, self._lines, strict=True):
            if witness.key in misfits or witness.key not in found:
                return True
            comparison = found[witness.key].comparison
            reference, candidate = comparison.reference, comparison.candidate
            if wide:
                reference, candidate = (
                    self._outer.wide.reference(comparison),
                    wide.candidate(comparison),
                )
                if candidate is None:
                    return None
            if (reference is None) != (candidate is None):
                return True
            if reference and candidate and still_shows(candidate.load(), reference.load(), *line):
                return True
        return False

    def blame(self, called: Sequence[str]) -> Blame:
        """Place the fault. `called` are the modules that the reference calls, in order."""
        where, aim = (None, Aim()) if self._phase is Phase.UPDATE else self._place(called)
        if aim == Aim() and not self._shows_at_all(aim):
            return Blame(where, (), ("it did not show again in a fresh run",), aim)
        passes, advice = search.guilty_passes(
            self._engine, lambda off: self.shows(replace(aim, off=off)) is False
        )
        remarks = list(advice)
        if self._replay:
            remarks.insert(0, "it shows only after the earlier steps have run")
        if passes and aim != Aim() and self.shows(Aim(off=frozenset(passes))) is not False:
            remarks.append("that mends this place, but the whole model still differs")
        return Blame(where, passes, tuple(remarks), aim)

    def _shows_at_all(self, aim: Aim) -> bool:
        for replay in (False, True) if self._history else (False,):
            self._replay = replay
            if self.shows(aim):
                return True
        return False

    def _place(self, called: Sequence[str]) -> tuple[str | None, Aim]:
        if self._engine.weights:
            return None, Aim()
        if self._shows_at_all(Aim(parts=EVERYTHING)) and self.shows(Aim(parts=range(0))) is False:
            parts = list(self._engine.parts)
            window = search.narrowest(len(parts), lambda r: bool(self.shows(Aim(parts=r))))
            if self.shows(Aim(parts=window)):
                return paths.common(parts[window.start : window.stop]), Aim(parts=window)
        # The capture itself is wrong, or the fault needs more than the graph.
        if not self._shows_at_all(Aim()):
            return None, Aim()
        if self._shows_in(frozenset([_NO_MODULE])):
            return None, Aim()  # earlier steps have left the two sides' Python state apart
        where, aim = "", Aim()
        while children := paths.outermost([p for p in called if paths.is_inside(p, where)]):
            if not self._shows_in(frozenset(children)):
                break
            needed = search.minimal(children, self._shows_in)
            aim = Aim(modules=frozenset(needed))
            if len(needed) > 1:
                break
            where = needed[0]
        return where, aim

    def _shows_in(self, modules: frozenset[str]) -> bool:
        return bool(self.shows(Aim(modules=modules)))
