"""Run two sides in lockstep for some steps, and report."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from twinrun._compare import paths
from twinrun._compare.beside import Beside, Compared
from twinrun._compare.blackbox.listed import Constants, constants_finding
from twinrun._compare.lockstep import converted, given, operators, repacked, scores, stretches
from twinrun._compare.lockstep.accuracy import Accuracy
from twinrun._compare.lockstep.clipping import has_clipped, other_clipping
from twinrun._compare.lockstep.examine import Examination, Result
from twinrun._compare.lockstep.explain import explain
from twinrun._compare.lockstep.faults import Fault, Place, first_misshapen, is_ignored
from twinrun._compare.lockstep.hashes import (
    compare_hashes,
    may_compare_hashes,
    may_compare_hashes_after,
)
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.lockstep.unpaired import Unpaired
from twinrun._compare.pairing import Model, Pairing
from twinrun._compare.sides import Stop, TwoSides, failure_finding
from twinrun._compare.tokens.alignment import Tokens, align
from twinrun._compare.tokens.kinds import LOSS, Layout, layouts
from twinrun._compare.tokens.stages import by_token, into_a_decoding_loop, survey, unplaced
from twinrun._errors import CannotRun, NoEffect
from twinrun._judge import limits
from twinrun._judge.ruling import GUILTY, Outcome
from twinrun._judge.verdict import OTHERS_AGREE_IN_LOCKSTEP, Unseen
from twinrun._messages import Reason
from twinrun._report import Finding, Phase, some
from twinrun._script import Program
from twinrun._side import GENERATOR, REWINDS, Entry, Failure, Role, Site, Snapshot, Stored
from twinrun._trace.codec import Step
from twinrun._trace.trace import Trace


class SplitReference(Exception):
    """Only the reference splits its batch. Parts can follow a whole, so the sides must swap."""


class Lockstep(TwoSides):
    _moved: frozenset[Place] = frozenset()  # of faults that were reported at a nearer function
    _others_agree = OTHERS_AGREE_IN_LOCKSTEP
    _tries_hashes = True
    _latest: Stage | None = None  # of the steps that can be taken again
    _clips_in_python: Unseen | None = None  # until a step shows how
    _converted: frozenset[str] = frozenset()  # weights that the candidate keeps
    _skipped: int | None = None  # tensors with no twin, if the next step may go by hashes

    @cached_property
    def _beside(self) -> Beside:
        return Beside((self._reference.structure, self._candidate.structure), self._pairing.modules)

    def _pair(self, reference: Model, candidate: Model) -> Pairing:
        return operators.pair_with_operators(
            reference, candidate, self._states, self._options.mapping
        )

    def _compare_start(self) -> None:
        structures = self._reference.structure, self._candidate.structure
        self._states = (
            self._states[0],
            given.with_drawn_weights(structures, self._states, self._pairing),
        )
        super()._compare_start()
        self._compare_beside(0, "at the start")

    def _compare_beside(self, step: int, when: str) -> None:
        called = cache(partial(self._call_order, self._reference, self._states[0]))
        handed = self._take_beside(step, self._beside.compare(step, self._states, when, called))
        reference, candidate = self._states
        self._states = (
            reference,
            replace(candidate, arrays={**candidate.arrays, **handed}) if handed else candidate,
        )

    def _take_beside(self, step: int, outcome: Compared) -> dict[Entry, Stored]:
        """Count what was found beside the model, and give what the candidate should go on with."""
        self._tally.add_given(step, Phase.STATE, outcome.compared)
        for unseen in outcome.unseen:
            self._miss(unseen)
        for finding in outcome.findings:
            self._add_to_place(finding)
        return outcome.handed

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

    def _is_repacked(self, reference: Snapshot, candidate: Snapshot) -> bool:
        a, b = (
            next((s for s in batch.arrays.values() if s.shape), None)
            for batch in (reference, candidate)
        )
        if not (a and b) or a.digest == b.digest or self._reference.traits.function:
            return False
        return repacked.is_repacked([a.load()], [b.load()])

    def _stage(self, step: int) -> Stage:
        stage = super()._stage(step)
        moves = self._reference.traits.moves_tokens, self._candidate.traits.moves_tokens
        if not (stage.repacked or any(moves)):
            return stage
        if (traces := survey(stage)) is None:
            return stage.unmatched()  # the step itself will report the failure
        if tokens := align(*traces):
            return by_token(stage, self._layouts(traces, tokens))
        if stage.repacked or not all(moves):
            self._note_repacked(self._reference.traits.backward)
            return stage.unmatched()
        return stage

    def _layouts(self, traces: tuple[Trace, Trace], tokens: Tokens) -> tuple[Layout, Layout]:
        """Lay out both sides' tokens, and note what that leaves out."""
        has_loss = any(site.role is Role.TOTAL_LOSS for site in traces[0].sites)
        found = layouts(tokens, traces, self._pairing.modules, has_loss)
        for slot, shape in unplaced(traces, found).items():
            if shape or not has_loss:
                self._miss(Unseen(paths.join("output", slot), repacked.UNPLACED))
            elif slot != LOSS:
                self._tally.mention(repacked.OF_EACH_PART, [paths.join("output", slot)])
        if tokens.filler is not None:
            self._tally.mention(repacked.FILLER, [str(tokens.filler)])
        self._notes.append(repacked.BY_TOKEN_WITH_CACHE if tokens.inherits else repacked.BY_TOKEN)
        self._tally.bits_differ = True
        return found

    def _note_repacked(self, trains: bool) -> None:
        if not trains:
            raise Stop(repacked.NOTHING_SHARED)
        self._notes.append(repacked.NOTE)
        self._tally.bits_differ = True

    def _with_converted_weights(self, first: Result, own: Snapshot) -> Result:
        """Look at the first step again if weights may be meant to differ.

        `own` is the state with which the candidate came.
        """
        wrong, (lone, others) = self._starts_apart, self._unpaired.weights()
        if (
            not (wrong or first.faults)
            or self._candidate.traits.exact
            or first.trial.stage.repacked
        ):
            return first
        lone += [paths.join(self._pairing.nearest(paths.parent(n)), paths.last(n)) for n in others]
        if (found := converted.find(first, own, wrong, lone)) is None:
            return first
        result = self._look_again(found.stage)
        if result.failure:
            return first
        for finding in given.state_findings(wrong):
            self._findings.pop((finding.phase, finding.where), None)
        for finding in given.state_findings([g for g in wrong if g.name not in found.weights]):
            self._add(finding)
        self._converted = found.weights
        self._pair_anew(found.stage.pairing)
        self._notes.append(converted.note(result, found.weights))
        for unseen in () if result.faults else converted.hidden_by_rounding(result):
            self._miss(unseen)
        is_right = not any(fault.phase is Phase.FORWARD for fault in result.faults)
        if is_right and (names := some(converted.permuted_gradients(result.faults))):
            raise Stop(
                Reason.CONVERTED_WEIGHTS(
                    f"the gradients of {names} are the reference's in another order, which their "
                    "values do not tell\nCompare the two from a trained checkpoint."
                )
            )
        return result

    def _look_again(self, stage: Stage) -> Result:
        return self._look_at(stage)

    def _look_at(self, stage: Stage, untouched: Trial | None = None) -> Result:
        examination = Examination(stage, self._options.ignore, {*self._findings, *self._moved})
        self._require_sound(stage.step, examination.recording.run.failure, examination.recording)
        return examination.run(untouched)

    def _may_clip(self) -> bool:
        return self._reference.traits.own_step or self._candidate.traits.own_step

    def _finish(self) -> None:
        super()._finish()
        if self._latest and not self._latest.taped:
            self._compare_clipping(self._latest)

    def _compare_clipping(self, stage: Stage) -> None:
        is_open = Phase.UPDATE in self._tally.phases and not (self._findings or self._doubts)
        if is_open and self._may_clip() and (found := other_clipping(stage)):
            self._miss(found.unseen)
            self._clips_in_python = found.unseen if found.is_in_python else None

    def _compare_taped_clipping(
        self, stage: Stage, reference: Sequence[Step], candidate: Sequence[Program]
    ) -> None:
        """Equal tapes clip alike, and one step is enough to tell of others."""
        tapes = [step.program.code for step in reference], [own.code for own in candidate]
        if self._tally.steps == 1 and tapes[0] != tapes[1]:
            self._compare_clipping(stage)
        if self._clips_in_python in self._unseen and has_clipped(reference[0].trace):
            self._unseen = [each for each in self._unseen if each != self._clips_in_python]

    def _step(self, step: int) -> None:
        stage = self._latest = self._stage(step)
        if step == 0 and may_compare_hashes(stage) and not self._findings:
            self._skipped = 0
        hashed = None if self._skipped is None else compare_hashes(stage, self._skipped)
        if isinstance(hashed, Result):
            self._conclude_step(hashed)
            return
        result = self._look_at(stage, hashed)
        # Hashes that fail where the bits turn out equal would fail every time.
        self._tries_hashes &= self._skipped is None or result.bits_differ or step == 0
        may_try_hashes = (
            self._tries_hashes and may_compare_hashes_after(result) and not self._findings
        )
        self._skipped = result.trial.follower.skipped if may_try_hashes else None
        if step == 0:
            result = self._with_converted_weights(result, self._states[1])
            stage = result.trial.stage
        if step == 0 and result.faults and self._pairing.by_chance:
            stage, result = self._without_chance_pairs(stage, result)
        if closer := into_a_decoding_loop(result, self._look_at):
            self._moved |= {fault.place for fault in result.faults if fault.phase is Phase.FORWARD}
            result = closer
        if rewritten := stretches.rewritten(result, self._findings):
            self._pairing = operators.without(self._pairing, rewritten)
            result = self._look_at(replace(stage, pairing=self._pairing))
            result.cleared += rewritten
        if result.failure and result.failure.unsupported:
            raise CannotRun(f"{result.failure.text}")
        if (calls := result.trial.follower.calls).reference_is_split:
            if calls.split is None and not self._options.swapped:
                raise SplitReference
            raise Stop(
                Reason.OTHER_BATCH_SPLIT(
                    "each side splits its batch another way. Compare each with the whole batch"
                )
            )
        self._conclude_step(result)

    def _conclude_step(self, result: Result) -> None:
        stage = result.trial.stage
        self._weigh(result)
        if stage.step == 0:
            self._gather_evidence(result)
            self._compare_rounded_constants(result.trial)
        self._compare_generators(result.trial)
        self._advance(result.trial)
        self._compare_beside(stage.step, "after the step")

    def _compare_rounded_constants(self, trial: Trial) -> None:
        """Constants in 16 bits get so much room that another form of GELU would pass."""
        rounds = self._reference.traits.rounds_constants or self._candidate.traits.rounds_constants
        is_narrow = rounds and trial.precision > limits.FLOAT32 and not self._findings
        if is_narrow and (changes := Constants(trial.stage, self._options.ignore).changes()):
            self._add(constants_finding(trial.stage.step, changes))

    def _compare_generators(self, trial: Trial) -> None:
        """Find a side whose generator never moves on, which seeding each step anew would hide."""
        runs = trial.recording.run, trial.run
        reference, candidate = (REWINDS in run.observed for run in runs)
        both_drew = all(any(stats.drew for stats in run.stats.values()) for run in runs)
        if reference != candidate and both_drew and not self._findings:
            text = (
                f"the {'candidate' if candidate else 'reference'} restores or reseeds its "
                "generator after drawing, as fork_rng does, so its next step may get the same "
                "random numbers"
            )
            step, details = trial.stage.step, (text,)
            self._add_to_place(
                Finding(step=step, phase=Phase.STATE, where=None, tensor=GENERATOR, details=details)
            )

    def _without_chance_pairs(self, stage: Stage, result: Result) -> tuple[Stage, Result]:
        """A GELU in a ReLU's place is a fault there. A Dropout in that place is no twin at all."""
        if not (blamed := self._pairing.by_chance & {fault.owner for fault in result.faults}):
            return stage, result
        fewer = replace(stage, pairing=operators.without(self._pairing, blamed), draws={})
        again = self._look_at(fewer)
        if again.failure or len(again.faults) >= len(result.faults):
            return stage, result
        self._pair_anew(fewer.pairing)
        return fewer, again

    def _pair_anew(self, pairing: Pairing) -> None:
        self._pairing, structures = pairing, (self._reference.structure, self._candidate.structure)
        self._unpaired = Unpaired(*structures, pairing, self._options.ignore, self._converted)

    def _weigh(self, result: Result) -> None:
        self._tally.add_step(result)
        lone = self._unpaired.judge(result)
        for finding in [
            *lone.findings,
            *(
                found
                for f in result.faults
                if f.owner not in lone.owners
                for found in self._placed(f)
            ),
        ]:
            self._add(finding)
        if not (self._reference.traits.foreign or result.trial.stage.taped):
            self._doubt_the_reference(result)
        self._note_doubts(result)
        self._doubt_lone_results(result.trial)
        self._doubt_integers(result.trial)
        if result.failure:
            self._add_failure(result, result.failure)
            raise Stop
        if lone.doubt:
            raise Stop(lone.doubt)
        if self._pairing.entangled and self._findings:
            raise Stop  # one memory cannot be given two of the reference's tensors

    def _doubt_the_reference(self, result: Result) -> None:
        """A faulty kernel that is given as the reference would swell its own noise floor."""
        excused = [
            tensor
            for tensor in result.judged
            if (tensor.ruling.error or 0) > limits.ACCURATE_SHARE
            and not is_ignored(tensor, self._options.ignore)
            and (self._reference.traits.function or _is_in_float32(tensor, result.trial))
        ]
        if self._findings or not excused:
            return
        accuracy, precision = Accuracy(result.trial, excused), result.trial.recording.run.precision
        remark = f"it is the case itself that is so far, in {precision}, from its run in float64"
        for finding in accuracy.findings(accuracy.unsound(), remark):
            self._add(finding)

    def _doubt_lone_results(self, trial: Trial) -> None:
        """Doubt results that were not compared, if there is no loss to show that they differ."""
        if any(tensor.phase is Phase.LOSS for tensor in trial.tensors):
            return
        for site, slot in trial.follower.lone_results:
            name = paths.join(paths.join(site.path, "output"), slot)
            if not paths.matches(name, self._options.ignore):
                self._doubts.append(
                    Reason.NOT_COMPARED(
                        f"at step {trial.stage.step}, the model's {name} was not compared: the "
                        "batch is split, and it has no rows in common with the reference's\nCheck "
                        "its shape, or leave it out with --ignore."
                    )
                )
                return

    def _doubt_integers(self, trial: Trial) -> None:
        """Doubt equal tokens whose logits were not compared, if there is no loss."""
        if any(tensor.phase is Phase.LOSS for tensor in trial.tensors):
            return
        trace, seen = trial.recording.trace, {tensor.key.site for tensor in trial.tensors}
        outermost = (call for call, caller in trace.callers.items() if caller is None)
        hidden = (inner for outer in outermost for inner in scores.behind(trace, outer))
        lone = [call for call in hidden if Site(Role.OUTPUT, *call) not in seen]
        judged = converted.judge_scores(trial.stage) if lone and self._converted else None
        if any(tensor.ruling.outcome in GUILTY for tensor in judged or ()):
            text = f"the scores behind its integers differ: check {some(sorted(self._converted))}"
            self._add(
                Finding(step=trial.stage.step, phase=Phase.FORWARD, where="", details=(text,))
            )
        if judged is not None and all(t.ruling.outcome is not Outcome.UNDECIDED for t in judged):
            return
        for call in lone:
            why = "its output has no twin, and the integers made of it can hide an error"
            self._miss(Unseen(call.path, why))

    def _placed(self, fault: Fault) -> list[Finding]:
        parts = stretches.placed(converted.with_weights_named(fault, self._converted))
        self._moved |= {fault.place} - {(fault.phase, where) for _, where in parts}
        found = ((self._explain(part), where) for part, where in parts)
        return [
            finding if where == fault.owner else replace(finding, where=where)
            for finding, where in found
        ]

    def _explain(self, fault: Fault) -> Finding:
        return explain(fault)

    def _add_failure(self, result: Result, failure: Failure) -> None:
        trial = result.trial
        where = None if failure.path is None else self._pairing.nearest(failure.path)
        finding = failure_finding(trial.stage.step, failure, where)
        if (cause := first_misshapen(trial)) and failure.phase in (Phase.FORWARD, Phase.LOSS):
            earlier = explain(Fault(Phase.FORWARD, cause.owner, (cause,), trial, 0))
            finding = replace(earlier, details=(*earlier.details, *finding.details))
        if known := self._findings.pop((finding.phase, finding.where), None):
            finding = replace(known, details=(*known.details, finding.details[-1]), settings=())
        self._add(replace(finding, exception=failure.text))

    def _gather_evidence(self, result: Result) -> None:
        sides = self._candidate, self._reference
        observed = result.trial.run.observed, result.trial.recording.run.observed
        texts = [{variant.text for variant in side.variants} for side in sides]
        alone = len(texts[0] ^ texts[1]) == 1
        for index, other in ((0, 1), (1, 0)):
            for variant in (v for v in sides[index].variants if v.text not in texts[other]):
                try:
                    found = variant.evidence(
                        observed[index], observed[other], alone and result.bits_differ
                    )
                except NoEffect as error:
                    if self._findings or self._doubts:
                        continue
                    who = (
                        "it" if alone and not index else ("the reference's " * index + variant.text)
                    )
                    raise NoEffect(error.why, who) from None
                self._evidence.append(f"in the reference, {found}" if index else found)


def _is_in_float32(tensor: Tensor, trial: Trial) -> bool:
    """Whether it is of the forward pass, where no narrow type or flipped ReLU swells a floor."""
    is_excused = tensor.ruling.outcome is Outcome.ROUNDING and all(tensor.wide)
    is_forward = tensor.phase in (Phase.FORWARD, Phase.LOSS)
    return trial.is_wide(tensor.owner) and is_excused and is_forward
