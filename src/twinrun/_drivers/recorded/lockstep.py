"""A script in lockstep with a trace. The script sets the pace: each step is begun, then ended."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from twinrun._drivers import paths
from twinrun._drivers.pairing import Model, pair
from twinrun._drivers.recorded import batch
from twinrun._drivers.recorded.examine import TapedExamination
from twinrun._drivers.recorded.lineup import state_after
from twinrun._drivers.recorded.played import Both, Played, Tape
from twinrun._drivers.recorded.start import Start
from twinrun._drivers.sides import Options, Stop, failure_finding
from twinrun._drivers.state import Given
from twinrun._drivers.tapped.driver import Lockstep
from twinrun._drivers.tapped.explain import explain
from twinrun._drivers.tapped.follower import Follower, Scope
from twinrun._drivers.tapped.stage import Recording, Runner, Stage
from twinrun._drivers.tapped.taps import Recorder
from twinrun._drivers.tapped.trial import Trial
from twinrun._report import Finding, Phase
from twinrun._script import LATER_STEPS, Script, Steering, Taken
from twinrun._side import Entry, Failure, Side, Snapshot, Stored
from twinrun._trace.codec import Step
from twinrun._trace.folder import Steps
from twinrun._trace.store import Store, glance

GENERATOR = "generator"
_NO_BATCH = Snapshot({})


def _differs(first: Stored | None, second: Stored | None) -> bool:
    return bool(first and second and first.digest != second.digest)


@dataclass(frozen=True)
class _Open:
    step: Step
    stage: Stage
    keeper: Recorder
    follower: Follower


class Replayed(Lockstep):
    def __init__(self, trace: Steps, script: Script, first: int, options: Options) -> None:
        """`first` is the step with which the script began."""
        self._trace, self._first = trace, first
        step = trace.step(max(first, trace.numbers[0]))
        reference = Played(trace.header.layout, step.state, script, elsewhere=True)
        candidate = Played(
            script.layout, script.state(glance), script, notes=script.notes, exact=options.exact
        )
        super().__init__(reference, candidate, options)
        self._sides = reference, candidate
        self._tally.use_globs([LATER_STEPS])
        self._open: _Open | None = None
        self._beside: dict[str, bytes] = {}
        self._same_draws = first == step.number  # so far, the two have drawn the same numbers

    def _call_order(self, side: Side, start: Snapshot) -> list[str]:
        return []  # pairing must be done before the script's first call

    def note(self, text: str) -> None:
        self._notes.append(text)

    def stop(self, stop: Stop) -> None:
        self._halt(stop)

    def unfinished(self, step: int, backward: bool) -> None:
        if not backward:
            self._halt(Stop(f"the script ended in step {step}, before its backward pass"))
            return
        text = "backward ran, and no optimizer's step followed before the script ended"
        self._add(Finding(step=step, phase=Phase.UPDATE, where=None, details=(text,)))
        self._halt(Stop())

    def crashed(self, step: int, failure: Failure) -> None:
        where = None if failure.path is None else self._pairing.nearest(failure.path)
        self._add(failure_finding(step, failure, where))
        self._halt(Stop())

    def begin(self, script: Script, number: int) -> Steering:
        step, store = self._trace.step(number), Store()
        start = self._arrive(script, step)
        arrays = self._hand_over(script, start, step.state)
        for entry, stored in arrays.items():
            if stored is start.own.arrays.get(entry):
                arrays[entry] = store.keep(stored.load(), stored.digest)
        reference = replace(self._sides[0], tape=Tape(step.trace, step.run, step.program))
        stage = Stage(
            number,
            Runner(reference, step.state, _NO_BATCH),
            Runner(self._sides[1], Snapshot(arrays), _NO_BATCH),
            self._pairing,
            lambda doing: None,
            store,
            taped=True,
            recorded=(recording := Recording(step.trace, step.run)),
        )
        self._require_sound(number, None, recording)
        keeper, follower = Recorder(store), stage.follower(Scope(), recording)
        self._open = _Open(step, stage, keeper, follower)
        return Steering(Both(keeper, follower), store.keep, step.program.draws, follower)

    def _arrive(self, script: Script, step: Step) -> Start:
        if script.layout.tensors.keys() != self._candidate.layout.tensors.keys():
            raise Stop(f"at step {step.number} the script went on to another model")
        self._compare_state(start := self._start(script, step))
        return start

    def _is_wrong(self, start: Start, given: Given, resumed: bool) -> bool:
        return start.is_wrong(given, resumed) or (self._options.exact and not given.identical)

    def _start(self, script: Script, step: Step) -> Start:
        layout = self._reference.layout
        return Start(step, layout, script.state(glance), script.helpers(), self._pairing)

    def _hand_over(self, script: Script, start: Start, state: Snapshot) -> dict[Entry, Stored]:
        arrays, own = dict(start.aligned(state).arrays), start.own.arrays
        script.adopt({e: s for e, s in arrays.items() if e not in own or own[e].digest != s.digest})
        return arrays

    def _compare_state(self, start: Start) -> None:
        number, is_first = start.step.number, not self._tally.steps
        resumed = is_first and number > 0 and number == self._first
        model, optimizer = (
            [
                g
                for g in self._tally.add_given(number, Phase.STATE, given)
                if self._is_wrong(start, g, resumed)
            ]
            for given in (start.model(), start.optimizer())
        )
        if is_first:
            self._compare_tying(number)
        if is_first and number > self._first:
            if model or optimizer:
                self.note(
                    f"the script reached step {number} in another state and was given the trace's; "
                    "the steps before it are not in the trace, and were not judged"
                )
            if start.is_far():
                self._doubts.append(
                    f"the script reached step {number} in a state that is far from the trace's\n"
                    f"Record from step {self._first} on, to tell drift from a bug."
                )
            return
        origin = self._trace.step(0).state if model and 0 in self._trace.numbers else None
        findings = start.model_findings(model, resumed, origin)
        if optimizer and not any(phase is Phase.UPDATE for phase, _ in self._findings):
            findings.append(start.optimizer_finding(optimizer, resumed))
        findings += self._compare_beside(start, resumed)
        for finding in [*findings, *(start.helper_findings() if resumed else ())]:
            self._add_to_place(finding)

    def _compare_beside(self, start: Start, resumed: bool) -> list[Finding]:
        """Modules that follow the training, as an average does. A fixed one shows in the loss."""
        number, before, beside = start.step.number, self._beside, start.beside()
        self._beside = {g.name: g.candidate.digest for g in beside if g.candidate}
        wrong = [g for g in beside if start.is_wrong(g, resumed)]
        near = [n for n in (number - 1, number + 1) if wrong and n in self._trace.numbers]
        states = [self._trace.step(n).state.arrays for n in near]
        moving = [
            g
            for g in wrong
            if before.get(g.name, self._beside[g.name]) != self._beside[g.name]
            or any(_differs(arrays.get(Entry(g.name)), g.reference) for arrays in states)
        ]
        return start.beside_findings(moving, resumed)

    def _add_to_place(self, finding: Finding) -> None:
        """What is lost outside the model has no module, so it shares one finding."""
        if paths.matches(finding.tensor or "", self._options.ignore):
            self._tally.use_globs([finding.tensor or ""])
        elif finding.where is None and (known := self._findings.get((Phase.STATE, None))):
            if known.step == finding.step:
                details = (*known.details, *finding.details)
                self._findings[Phase.STATE, None] = replace(known, details=details)
        else:
            self._add(finding)

    def end(self, script: Script, taken: Taken) -> None:
        assert self._open
        opened, self._open = self._open, None
        own = opened.keeper.trace
        own.given.update(taken.given)
        own.tracked -= taken.muted
        own.without_gradients = opened.follower.trace.without_gradients
        runner, calls = opened.stage.candidate, opened.follower.calls
        program = batch.with_shared_targets(opened.step.program, taken.program)
        side = replace(self._sides[1], tape=Tape(own, taken.run, program))
        stage = replace(opened.stage, candidate=replace(runner, side=side))
        if calls.reference_is_split and calls.split:
            raise Stop("each side splits its batch another way. Record the whole batch at once")
        if calls.reference_is_split:
            self._judge_swapped(stage, Recording(own, taken.run))
        else:
            self._judge(replace(opened, stage=stage), taken)
        self._hand_over(script, self._start(script, opened.step), state_after(opened.step))

    def _judge(self, opened: _Open, taken: Taken) -> None:
        step, stage, own, follower = opened.step, opened.stage, opened.keeper.trace, opened.follower
        assert stage.recorded
        if wrong := batch.misshapen(step.number, step.trace, own, follower):
            self._add(batch.with_clues(wrong, step.trace, own, self._batches_by_step()))
            raise Stop
        self._compare_draws(step, taken, whole=not follower.calls.split)
        scope, known = Scope(bridged=taken.bridged), set(self._findings)
        trial = Trial(stage, scope, stage.recorded, made=(follower, taken.run))
        result = TapedExamination(trial, self._options.ignore, known).run()
        if any(f.phase is Phase.LOSS for f in result.faults) and not follower.calls.split:
            rows = next((s.shape[0] for s in batch.inputs_of(own).values() if s.shape), 1)
            if wrong := batch.wrong_target(step.number, step.program, taken.program, rows):
                self._add(wrong)
                result.faults = [f for f in result.faults if f.phase is not Phase.LOSS]
        try:
            self._weigh(result)
        finally:
            if (place := (Phase.DATA, None)) in self._findings.keys() - known:
                self._reconsider_batch(self._findings[place], opened, trial.precision)

    def _reconsider_batch(self, found: Finding, opened: _Open, precision: float) -> None:
        place, exact = (found.phase, found.where), self._candidate.traits.exact
        if self._beside and not exact and batch.may_be_rounding(found, precision):
            del self._findings[place]
            self._doubts.append(
                f"at step {found.step}, {found.details[0]}\nIf a model that no optimizer holds "
                "made it, that may be rounding. Record and replay that model by itself."
            )
            return
        traces = opened.step.trace, opened.keeper.trace
        self._findings[place] = batch.with_clues(found, *traces, self._batches_by_step())

    def _batches_by_step(self) -> Mapping[int, set[bytes]]:
        traces = ((number, self._trace.step(number).trace) for number in self._trace.numbers)
        return {n: {s.digest for s in batch.inputs_of(trace).values()} for n, trace in traces}

    def _compare_draws(self, step: Step, taken: Taken, whole: bool) -> None:
        """A generator's state counts once something draws from it, and while the two keep pace."""
        theirs, own = [*step.program.draws], [*taken.program.draws]
        alike = self._same_draws and step.device == taken.device and whole
        self._same_draws = alike and theirs == own
        if not (alike and theirs and own and theirs[0] != own[0]):
            return
        if not taken.redrawn and not any(work.drew_unshared for work in taken.run.work.values()):
            return
        cause = "the seeds differ, or something else has drawn from it on one side"
        if step.number and step.number == self._first:
            cause = "the generator was not restored: save and load what get_rng_state() gives"
        details = "the random numbers differ: the generator is in another state", cause
        self._add_to_place(
            Finding(
                step=step.number, phase=Phase.STATE, where=None, tensor=GENERATOR, details=details
            )
        )

    def _judge_swapped(self, stage: Stage, whole: Recording) -> None:
        """Parts can follow a whole and not the reverse, so the trace's tape follows the script."""
        sides = stage.candidate, stage.reference
        own, theirs = (Model(runner.side.layout, runner.state, list) for runner in sides)
        pairing = pair(own, theirs, {new: old for old, new in self._options.mapping.items()})
        for work in whole.run.work.values():
            work.drew_unshared |= work.drew
        stage = replace(
            stage, reference=sides[0], candidate=sides[1], pairing=pairing, recorded=whole
        )
        trial = Trial(stage, Scope(), whole)
        if trial.run.failure or pairing.tensors.keys() != self._reference.layout.tensors.keys():
            raise Stop("the trace splits its batch and the script does not. Record the whole batch")
        result = TapedExamination(trial, self._options.ignore, set()).run()
        self._tally.add_step(result)
        for finding in map(explain, result.faults):
            self._add(
                replace(finding, where=finding.where and self._pairing.nearest(finding.where))
            )
            self.note("the trace splits its batch, so the findings call it the candidate")
        self._note_doubts(result)
