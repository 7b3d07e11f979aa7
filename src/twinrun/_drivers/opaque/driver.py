"""Run a case plainly and through an engine, from the same state at each step, and report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from twinrun._drivers import paths
from twinrun._drivers.opaque.blame import EVERYTHING, Blame, Search
from twinrun._drivers.opaque.outer import OUTER, Means, Outer, settle
from twinrun._drivers.sides import (
    Options,
    Stop,
    TwoSides,
    call_order,
    failure_finding,
    reference_fails,
)
from twinrun._drivers.tapped.examine import Result
from twinrun._drivers.tapped.explain import explain
from twinrun._drivers.tapped.faults import Fault, gather, is_ignored
from twinrun._drivers.tapped.repeat import is_unsteady
from twinrun._drivers.tapped.stage import Recording, Stage
from twinrun._drivers.tapped.trial import Trial
from twinrun._errors import Unavailable
from twinrun._graph import Aim, Drawing, Engine, Files, Pass
from twinrun._judge import limits
from twinrun._judge.ruling import GUILTY, Outcome
from twinrun._report import Finding, Phase, Report, headline, some
from twinrun._side import Side
from twinrun._trace.store import Store

# A fault may need what the engine learnt in earlier steps. The first few and the last are kept.
_STEPS_KEPT = 4


class Opaque(TwoSides):
    def __init__(self, reference: Side, candidate: Side, engine: Engine, options: Options) -> None:
        super().__init__(reference, candidate, options)
        self._engine, self._first_state = engine, self._states[0]
        self._history: list[tuple[Stage, Recording]] = []
        self._found: tuple[Search, Blame, Finding] | None = None

    @cached_property
    def _called(self) -> list[str]:
        return list(dict.fromkeys(call_order(self._reference, self._first_state)))

    def _step(self, step: int) -> None:
        stage, keep = self._stage(step), Store()
        recording = stage.record(OUTER, keep)
        self._require_sound(step, recording.run.failure, recording)
        outer = Outer(stage, recording, keep)
        trial, ignore = outer.trial, self._options.ignore
        earlier, self._history = self._history, [*self._history[:_STEPS_KEPT], (stage, recording)]
        if failure := trial.run.failure:
            if failure.unsupported:
                raise Unavailable(f"it cannot run here: {failure.text}")
            self._place(failure_finding(step, failure), Search(outer, None, self._engine, earlier))

        engine = self._engine
        means = Means(engine.float64, engine.has_own_weights, lambda: engine.widened_all)
        judged = settle(outer, means, ignore)
        self._tally.in_float64 &= all(t.ruling.formula_error is not None for t in judged)
        result = Result(trial, judged, bits_differ=bool(judged))
        wrong = [t for t in judged if t.ruling.outcome in (*GUILTY, Outcome.UNDECIDED)]
        result.ignored = [t for t in wrong if is_ignored(t, ignore)]
        wrong = [t for t in wrong if not is_ignored(t, ignore)]
        work = recording.run.work.values()
        if wrong and not self._engine.shares_draws and any(own.drew for own in work):
            raise Stop(
                "the deciding test was not possible: the model draws random numbers, and the "
                "candidate cannot be given the same\nPass the noise in as an input."
            )
        unshared = any(own.drew_unshared for own in work)
        guilty = [t for t in wrong if t.ruling.outcome in GUILTY and not unshared]
        result.undecided = [(t, trial) for t in wrong if t not in guilty]
        # Nothing is replaced inside, so whatever follows the first fault may be inherited.
        fault = next(iter(gather(trial, guilty)), None)
        if fault and is_unsteady(fault, {}):
            result.unsteady, fault = [fault], None
        result.faults = [fault] if fault else []
        self._tally.add_step(result)
        if fault:
            self._place(_explain(fault), Search(outer, fault, self._engine, earlier))
        self._note_doubts(result)
        if step == 0:
            self._engine.evidence()
        self._advance(trial)

    def _place(self, finding: Finding, search: Search) -> None:
        blame = search.blame(self._called)
        known = finding.where if finding.phase in (Phase.STATE, Phase.UPDATE) else None
        where = known if blame.where is None else blame.where
        details = (*finding.details, *blame.remarks)
        finding = replace(finding, where=where, passes=blame.passes, details=details)
        self._found = search, blame, finding
        if finding.where and paths.matches(finding.where, self._options.ignore):
            raise Stop(
                f"{finding.where} differs and is ignored, but its error cannot be kept from the "
                "rest"
            )
        self._add(finding)
        self._stopped_because = "the check stops at its first fault"
        raise Stop

    def _finish(self) -> None:
        self._evidence = [self._engine.evidence()]
        covered = self._engine.covered
        covered = self._reference.layout.modules if covered is None else covered
        inside = {outer for path in covered for outer in paths.outwards(path)}
        self._tally.modules |= inside
        owners = {
            paths.parent(n) for n, info in self._reference.layout.tensors.items() if info.is_weight
        }
        if owners <= inside:
            return
        layers = [path for path in self._called if path in owners and self._engine.is_meant(path)]
        left = [path for path in layers if path not in inside]
        if len(left) > limits.UNCOMPILED_SHARE * len(layers):
            raise Unavailable(
                f"it had little effect: {len(left)} of {len(layers)} layers ran uncompiled, "
                f"{some(left)}\n{self._engine.why_left_out()}"
            )
        self._notes += [f"ran uncompiled: {some(left)}"] if left else []

    def report(self, name: str) -> Report:
        with self._engine.aimed(Aim()):
            return super().report(name)

    def _watch(self) -> None:
        stage, recording = self._history[-1]
        with self._engine.aimed(Aim(watch=True)):
            Trial(stage, OUTER, recording)

    def passes(self) -> Sequence[Pass]:
        try:
            stage = self._stage(0)
        except Stop as stop:
            raise Unavailable(*stop.args) from None
        recording = stage.record(OUTER, Store())
        if failure := recording.run.failure:
            raise Unavailable(reference_fails(0, failure))
        with self._engine.aimed(Aim(watch=True)):
            if failure := Trial(stage, OUTER, recording).run.failure:
                raise Unavailable(f"it cannot run here: {failure.text}")
        return self._engine.passes()

    def drawing(self) -> Drawing | None:
        if not self._history:
            return None
        self._watch()
        return self._engine.drawing(self._found[1].where if self._found else None)

    def reproducers(self) -> Iterator[Files]:
        if self._found is None:
            return
        search, blame, finding = self._found
        summary = "\n".join([headline(finding), *finding.details])
        # The search ended on the guilty parts. Failing that, the fault may need the whole graph.
        if blame.aim.parts is not None and (
            files := self._engine.reproducer(search.limit, summary)
        ):
            yield files
            if search.shows(Aim(parts=EVERYTHING)):
                yield self._engine.reproducer(search.limit, summary) or files


def _explain(fault: Fault) -> Finding:
    if any(t.ruling.outcome is Outcome.PLAIN and t.ruling.floors for t in fault.tensors):
        fault = fault.remark("it stays when the values are nudged, so it is no flipped ReLU or tie")
    return explain(fault)
