"""A script in lockstep with a trace. The script sets the pace: each step is begun, then ended."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from twinrun._compare.lockstep import repacked
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.explain import explain
from twinrun._compare.lockstep.follower import Follower, Scope
from twinrun._compare.lockstep.hooks import Recorder
from twinrun._compare.lockstep.runner import Recording, Runner
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Trial
from twinrun._compare.pairing import Model, pair
from twinrun._compare.recorded import batch
from twinrun._compare.recorded.between_steps import BetweenSteps
from twinrun._compare.recorded.examine import TapedExamination
from twinrun._compare.recorded.lineup import state_after
from twinrun._compare.recorded.played import Both, Played, Tape
from twinrun._compare.sides import Options, Stop, failure_finding
from twinrun._compare.state import Given
from twinrun._compare.tokens.alignment import align
from twinrun._compare.tokens.gathering import Gathering
from twinrun._compare.tokens.stages import by_token
from twinrun._messages import Note, Reason
from twinrun._report import Finding, Phase
from twinrun._script import Script, Steering, Taken
from twinrun._side import BESIDE, GENERATOR, Failure, Snapshot
from twinrun._trace.codec import Step
from twinrun._trace.folder import Steps
from twinrun._trace.store import Store
from twinrun._trace.trace import Trace

_NO_BATCH = Snapshot({})


@dataclass(frozen=True)
class _Open:
    step: Step
    stage: Stage
    keeper: Recorder
    follower: Follower


class Replayed(BetweenSteps):
    def __init__(self, trace: Steps, script: Script, first: int, options: Options) -> None:
        super().__init__(trace, script, first, options)
        self._open: _Open | None = None
        self._same_draws = first >= trace.numbers[0]  # so far, both have drawn the same numbers

    def stop(self, stop: Stop) -> None:
        self._halt(stop)

    def unfinished(self, step: int, backward: bool) -> None:
        if not backward:
            self._halt(
                Stop(
                    Reason.SCRIPT_ENDED_EARLY(
                        f"the script ended in step {step}, before its backward pass"
                    )
                )
            )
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
        steered = stage if script.trains else replace(stage, calls=batch.PastTheCache)
        keeper, follower = Recorder(store), steered.follower(Scope(), recording)
        self._open = _Open(step, stage, keeper, follower)
        return Steering(Both(keeper, follower), store.keep, step.program.draws, follower)

    def end(self, script: Script, taken: Taken) -> None:
        assert self._open
        opened, self._open = self._open, None
        candidate_trace = opened.keeper.trace
        candidate_trace.given.update(taken.given)
        candidate_trace.tracked -= taken.muted
        candidate_trace.without_gradients = opened.follower.trace.without_gradients
        runner, calls = opened.stage.candidate, opened.follower.calls
        program = batch.with_shared_targets(opened.step.program, taken.program)
        side = replace(self._sides[1], tape=Tape(candidate_trace, taken.run, program))
        stage = replace(opened.stage, candidate=replace(runner, side=side))
        self._last = None
        if batch.differ_in_layout(opened.step.trace, candidate_trace, script.trains):
            self._judge_repacked(self._relaid(stage, candidate_trace, script.trains))
        elif calls.reference_is_split and calls.split:
            raise Stop(
                Reason.OTHER_BATCH_SPLIT(
                    "each side splits its batch another way. Record the whole batch at once"
                )
            )
        elif calls.reference_is_split:
            self._judge_swapped(stage, Recording(candidate_trace, taken.run))
        else:
            self._judge(replace(opened, stage=stage), taken)
        self._compare_taped_clipping(stage, [opened.step], [taken.program])
        self._hand_over(script, self._start(script, opened.step), state_after(opened.step))
        self._last = opened.step.number

    def _relaid(self, stage: Stage, candidate: Trace, trains: bool) -> Stage:
        """Give the stage for a step whose two sides lay their data out differently."""
        reference, recorded = stage.reference.side, stage.recorded
        assert isinstance(reference, Played) and recorded
        if not (tokens := align(recorded.trace, candidate, may_inherit=not trains)):
            self._note_repacked(trains)
            return stage.unmatched()
        stage.store.adopt(s for slots in recorded.trace.sites.values() for s in slots.values() if s)
        found = self._layouts((recorded.trace, candidate), tokens)
        gathering = Gathering(recorder := Recorder(stage.store), found[0], recalls=False)
        reference.show(gathering)
        gathering.finish()
        return replace(by_token(stage, found), recorded=Recording(recorder.trace, recorded.run))

    def _judge_repacked(self, stage: Stage) -> None:
        """Judge both tapes played freely, since the script was steered by what does not fit it."""
        assert stage.recorded
        trial = Trial(stage, Scope(steered=False), stage.recorded)
        if trial.run.failure:
            raise Stop(
                Reason.OTHER_BATCH_LAYOUT(
                    f"{repacked.OTHER_LAYOUT}, and the script's step cannot be run again freely"
                )
            )
        self._weigh(TapedExamination(trial, self._options.ignore, set(self._findings)).run())

    def _judge(self, opened: _Open, taken: Taken) -> None:
        step, stage, candidate_trace, follower = (
            opened.step,
            opened.stage,
            opened.keeper.trace,
            opened.follower,
        )
        assert stage.recorded
        if wrong := batch.misshapen(step.number, step.trace, candidate_trace, follower):
            self._add(batch.with_clues(wrong, step.trace, candidate_trace, self._batches_by_step()))
            raise Stop
        self._compare_draws(step, taken, whole=not follower.calls.split)
        scope, known = Scope(bridged=taken.bridged), set(self._findings)
        trial = Trial(stage, scope, stage.recorded, made=(follower, taken.run))
        result = TapedExamination(trial, self._options.ignore, known).run()
        if own := self._came_with:
            self._came_with, before = None, Snapshot({**stage.candidate.state.arrays, **own.arrays})
            result = self._with_converted_weights(result, before)
            lost = stage.pairing.tensors.keys() - self._pairing.tensors.keys()
            self._handed |= {e: stored for e, stored in own.arrays.items() if e.name in lost}
        wrong_loss = any(f.phase is Phase.LOSS for f in result.faults) and not follower.calls.split
        if wrong_loss and (
            targets := batch.wrong_targets(step.program, taken.program, candidate_trace)
        ):
            self._add(batch.target_finding(step.number, targets[0]))
            result.faults = [f for f in result.faults if f.phase is not Phase.LOSS]
        try:
            self._weigh(result)
        finally:
            if (place := (Phase.DATA, None)) in self._findings.keys() - known:
                self._reconsider_batch(self._findings[place], opened, result, taken)

    def _look_again(self, stage: Stage) -> Result:
        assert stage.recorded
        trial = Trial(stage, Scope(), stage.recorded)
        if trial.run.failure:
            return Result(trial, failure=trial.run.failure)
        return TapedExamination(trial, self._options.ignore, set()).run()

    def _reconsider_batch(
        self, found: Finding, opened: _Open, result: Result, taken: Taken
    ) -> None:
        place, step = (found.phase, found.where), opened.step
        self._findings[place] = placed = batch.with_clues(
            found, step.trace, opened.keeper.trace, self._batches_by_step()
        )
        wrong = [
            Given("", t.comparison.reference, t.comparison.candidate)
            for t in result.judged
            if t.phase is Phase.DATA and not t.comparison.identical
        ] or batch.wrong_targets(step.program, taken.program, opened.keeper.trace)
        doubt = self._unseeded.of_batch(step.number, wrong) if placed == found else None
        grain = max(result.trial.precision, self._grain_beside)
        unhooked = self._grain_beside and not any(
            c.path.startswith(BESIDE) for c in step.trace.callers
        )
        if unhooked and not self._options.exact and batch.may_be_rounding(found, grain):
            doubt = Reason.NO_NOISE_FLOOR(
                f"at step {found.step}, {found.details[0]}\nIf a model that no optimizer holds "
                "made it, that may be rounding. Record and replay that model by itself."
            )
        if doubt:
            del self._findings[place]
            self._doubts.append(doubt)

    def _batches_by_step(self) -> Mapping[int, set[bytes]]:
        traces = ((number, self._trace.step(number).trace) for number in self._trace.numbers)
        return {n: {s.digest for s in batch.inputs_of(trace).values()} for n, trace in traces}

    def _compare_draws(self, step: Step, taken: Taken, whole: bool) -> None:
        """A generator's state counts once something draws from it, and while the two keep pace."""
        reference, candidate = [*step.program.draws], [*taken.program.draws]
        alike = self._same_draws and step.device == taken.device and whole
        self._same_draws = alike and reference == candidate
        if not (alike and reference and candidate and reference[0] != candidate[0]):
            return
        if not taken.redrawn and not any(stats.drew_unshared for stats in taken.run.stats.values()):
            return
        if doubt := self._unseeded.of_draws():
            self._doubts.append(doubt)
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
        candidate, reference = (
            Model(runner.side.structure, runner.state, list) for runner in sides
        )
        pairing = pair(
            candidate, reference, {new: old for old, new in self._options.mapping.items()}
        )
        for stats in whole.run.stats.values():
            stats.drew_unshared |= stats.drew
        stage = replace(
            stage, reference=sides[0], candidate=sides[1], pairing=pairing, recorded=whole
        )
        trial = Trial(stage, Scope(), whole)
        if trial.run.failure or pairing.tensors.keys() != self._reference.structure.tensors.keys():
            raise Stop(
                Reason.OTHER_BATCH_SPLIT(
                    "the trace splits its batch and the script does not. Record the whole batch"
                )
            )
        result = TapedExamination(trial, self._options.ignore, set()).run()
        self._tally.add_step(result)
        for finding in map(explain, result.faults):
            self._add(
                replace(finding, where=finding.where and self._pairing.nearest(finding.where))
            )
            self.note(
                Note.SIDES_SWAPPED(
                    "the trace splits its batch, so the findings call it the candidate"
                )
            )
        self._note_doubts(result)
