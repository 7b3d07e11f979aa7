"""Train a side for some steps, save it, and hold a fresh one that loads it to the same bits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinrun._compare.lockstep.driver import Lockstep
from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.recorded.start import Start
from twinrun._compare.sides import Options, Stop, reference_fails
from twinrun._judge.verdict import diverged, inconclusive
from twinrun._messages import Note
from twinrun._opening import Checkpoint, Resumable
from twinrun._report import Finding, Phase, Report, add_notes, agrees
from twinrun._script import Settings
from twinrun._side import Array, Failed, Plan, Snapshot
from twinrun._trace.store import Store
from twinrun._trace.trace import Arranged, Selection

ONE_BATCH_SIZE = Note.LEFT_OUT("the case does not run at another batch size, so that was left out")
_SMALLEST_HALF = 2  # BatchNorm cannot train on one row


@dataclass(frozen=True)
class Course:
    steps: range  # after the checkpoint
    checkpoint: Checkpoint
    resizes: bool  # the last step has another batch size


@dataclass(frozen=True)
class _Moment:
    number: int
    state: Snapshot
    helpers: Mapping[str, Settings]


def report(
    reference: Resumable, load: Callable[[], Resumable], course: Course, options: Options
) -> Report:
    stop, origin = course.steps.start, reference.start(Store().keep)
    state = origin
    for step in range(stop):
        if options.progress:
            options.progress(0, "training and saving")
        keep = Store().keep
        try:
            batch = reference.batch(step, keep)
        except Failed as error:
            return inconclusive(reference_fails(step, error.failure))
        run = reference.run(step, state, batch, Plan(depth=0, keep=keep), Listener())
        if run.failure:
            return inconclusive(reference_fails(step, run.failure))
        assert run.after
        state = run.after
    moment, doing = _Moment(stop, state, reference.helpers(state)), "save"
    try:
        way, doing = reference.save(state, course.checkpoint), "load"
        driver = _Resumed(reference, load(), (origin, moment), course, options)
    except Failed as error:
        details = (f"the checkpoint does not {doing}: {error}",)
        return diverged(Finding(step=stop, phase=Phase.STATE, where=None, details=details))
    found = driver.report("")
    how = f"saved before step {stop} through {way}, and loaded in a fresh process"
    how += f"; it also ran at batch size {driver.other_size}" if driver.other_size else ""
    return with_checkpoint(found, how)


def with_checkpoint(report: Report, how: str) -> Report:
    """Say how the candidate was saved and loaded."""
    report = replace(report, coverage=replace(report.coverage, evidence=(how,)))
    return report if agrees(report) else add_notes(report, Note.CHECKPOINT(f"it was {how}"))


class _Started:
    """A side whose start has been taken already, and which has moved on since."""

    def __init__(self, side: Resumable, state: Snapshot) -> None:
        self._side, self._state = side, state

    def start(self, keep: object, anew: bool = False) -> Snapshot:
        return self._state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._side, name)


class _Resumed(Lockstep):
    def __init__(
        self,
        reference: Resumable,
        candidate: Resumable,
        past: tuple[Snapshot, _Moment],
        course: Course,
        options: Options,
    ) -> None:
        self._origin, self._moment = past
        super().__init__(_Started(reference, self._moment.state), candidate, options)
        self._helpers, self._course = candidate.helpers(self._states[1]), course
        self.other_size = 0

    def _numbers(self) -> range:
        return self._course.steps

    def _compare_start(self) -> None:
        structure = self._reference.structure
        start = Start(self._moment, structure, self._states[1], self._helpers, self._pairing)
        model, optimizer = (
            [
                g
                for g in self._tally.add_given(self._moment.number, Phase.STATE, given)
                if not g.identical
            ]
            for given in (start.model(), start.optimizer())
        )
        self._compare_tying(self._moment.number)
        for finding in start.model_findings(model, True, self._origin):
            self._add(finding)
        lost = [start.optimizer_finding(optimizer, True)] if optimizer else []
        if lost := lost + start.helper_findings():
            self._add(replace(lost[0], details=tuple(text for f in lost for text in f.details)))
            self._stopped_because = "the steps that follow would all inherit it"
            raise Stop

    def _stage(self, step: int) -> Stage:
        stage = super()._stage(step)
        if not (self._course.resizes and step == self._course.steps[-1]):
            return stage
        size = next((s.shape[0] for s in stage.reference.batch.arrays.values() if s.shape), 0)
        other = size // 2 if size >= 2 * _SMALLEST_HALF else 2 * size
        rows = np.arange(other) % max(size, 1)
        reference, candidate = (
            replace(runner, batch=_with_rows(runner.batch, size, rows))
            for runner in (stage.reference, stage.candidate)
        )
        resized = replace(stage, reference=reference, candidate=candidate)
        if not size or resized.record(Scope(depth=0)).run.failure:
            self._notes.append(ONE_BATCH_SIZE)
            return stage
        self.other_size = other
        return resized


def _with_rows(batch: Snapshot, size: int, rows: Array) -> Snapshot:
    arrays = {
        entry: Arranged([stored], Selection(0, rows)) if stored.shape[:1] == (size,) else stored
        for entry, stored in batch.arrays.items()
    }
    return replace(batch, arrays=arrays)
