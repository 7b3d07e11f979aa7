"""One step, examined until every difference has a ruling and a place (rules 6 and 7)."""

from dataclasses import dataclass, field, replace

from twinrun._compare.lockstep import overflow, scores, tf32
from twinrun._compare.lockstep.faults import Fault, Place, gather, is_ignored, with_their_backward
from twinrun._compare.lockstep.flips import everyday_flips
from twinrun._compare.lockstep.follower import UNTOUCHED, UNTOUCHED_FORWARD, Scope
from twinrun._compare.lockstep.hook_check import (
    agrees_untouched,
    floors_are_rounding,
    hooks_change_nothing,
    hooks_change_outputs,
)
from twinrun._compare.lockstep.judging import judge_trial
from twinrun._compare.lockstep.lossy import precision_faults
from twinrun._compare.lockstep.repeat import is_unsteady
from twinrun._compare.lockstep.runner import Recording
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.lockstep.whole_modules import WholeModules
from twinrun._judge import limits
from twinrun._judge.ruling import CLEARED, GUILTY, Outcome
from twinrun._messages import Message, Note, Reason
from twinrun._report import Phase
from twinrun._side import Failure, Role
from twinrun._trace.store import Store

_AFTER_THE_LOSS = (Phase.BACKWARD, Phase.UPDATE, Phase.STATE)


@dataclass
class Result:
    """What one step showed."""

    trial: Trial
    judged: list[Tensor] = field(default_factory=list)
    rejudged: list[Tensor] = field(default_factory=list)  # with fewer hooks
    faults: list[Fault] = field(default_factory=list)
    undecided: list[tuple[Tensor, Trial]] = field(default_factory=list)
    unsteady: list[Fault] = field(default_factory=list)  # where the reference does not repeat
    cleared: list[str | None] = field(default_factory=list)  # only their insides differ
    by_design: list[str] = field(default_factory=list)
    ignored: list[Tensor] = field(default_factory=list)
    failure: Failure | None = None
    untouched: Trial | None = None  # with nothing replaced, so that its loss is its own
    without_tf32: list[Tensor] = field(default_factory=list)  # as judged again, more sharply
    bits_differ: bool = False
    notes: list[Message] = field(default_factory=list)
    doubts: list[Message] = field(default_factory=list)


class Examination:
    """Examines one step until every difference has a ruling and a place.

    `known` are the places found in earlier steps, which need no more proof.
    """

    def __init__(self, stage: Stage, ignore: tuple[str, ...], known: set[Place]) -> None:
        self._stage, self._ignore, self._known = stage, ignore, known
        self._keep = stage.after
        self._scope = Scope()
        self.recording = stage.record(self._scope, self._keep)
        self._notes: list[Message] = []
        if self.recording.run.failure:
            self._scope = Scope(depth=0)
            first, self.recording = self.recording, stage.record(self._scope, self._keep)
            self._note_unhooked("reference", first.run.failure)

    def _note_unhooked(self, who: str, failure: Failure | None) -> None:
        why = failure.text.splitlines()[0] if failure else ""
        self._notes.append(
            Note.JUDGED_WHOLE(
                f"parts of the {who} ran without hooks, because with them it raised {why}"
            )
        )

    def run(self, untouched: Trial | None = None) -> Result:
        """Examine the step. `untouched` has its outer tensors, if it has run without hooks."""
        trial = self._lockstep()
        self._result = result = Result(trial, failure=trial.run.failure, notes=self._notes)
        if trial.follower.calls.reference_is_split or (
            result.failure and result.failure.unsupported
        ):
            return result
        result.judged = judge_trial(trial, known=self._known)
        first = None if self._stage.taped else overflow.first_overflow(result.judged)
        if first and (skipped := overflow.doubt(first, self._try(UNTOUCHED))):
            result.doubts.append(skipped)
            result.judged = [t for t in result.judged if t.phase not in _AFTER_THE_LOSS]
            faults = self._look_at_whole_modules(self._settle(trial, result.judged))
            result.faults = [fault for fault in faults if fault.place not in self._known]
            return result
        faults = self._settle(trial, result.judged)
        if not result.failure:
            faint = [fault for fault in faults if fault.is_faint]
            faults = self._look_at_whole_modules(faults)
            faults = self._look_at_whole_step(faults)
            if lost := [f for f in faint if f.place not in {kept.place for kept in faults}]:
                faults = sorted([*faults, *lost], key=lambda fault: fault.order)
                result.cleared.clear()
            faults = sorted([*faults, *self._lossy(faults)], key=lambda f: f.order)
            if faults or not self._hooks_hide_nothing(untouched):
                faults = self._confirm_untouched(faults)
        result.faults = self._drop_unsteady([f for f in faults if f.place not in self._known])
        if not result.failure and tf32.may_hide_a_fault(trial, result.judged):
            self._add_faults_without_tf32()
        return result

    def _add_faults_without_tf32(self) -> None:
        result, places = self._result, {fault.place for fault in self._result.faults}
        plain = Examination(tf32.switched_off(self._stage), self._ignore, self._known).run()
        sharp = [f if f.place in places else f.remark(tf32.REMARK) for f in plain.faults]
        others = [f for f in result.faults if all(f.owner != found.owner for found in sharp)]
        result.faults = sorted([*others, *sharp], key=lambda fault: fault.order)
        result.without_tf32 = plain.judged
        result.undecided += plain.undecided
        result.unsteady += plain.unsteady

    def _lossy(self, faults: list[Fault]) -> list[Fault]:
        result, places = self._result, {fault.place for fault in faults}
        tensors = [
            tensor
            for tensor in result.judged
            if not (is_ignored(tensor, self._ignore) or self._is_by_design(tensor, result.trial))
            if self._known.isdisjoint([(tensor.phase, tensor.owner), (Phase.FORWARD, tensor.owner)])
        ]
        return [f for f in precision_faults(result.trial, tensors) if f.place not in places]

    def _hooks_hide_nothing(self, untouched: Trial | None) -> bool:
        """Try the short way through rule 7, for a step cleared by segments or token by token.

        Once a step has passed, a later one with the same operators needs only a forward pass.
        """
        result, stage = self._result, self._stage
        main = result.trial
        reference, candidate = self.recording.run.segments, main.run.segments
        is_open = main.by_segments or (stage.tokens and main.scope == Scope())
        if not (reference and candidate and is_open and result.bits_differ):
            return False
        if reference.hooks_may_matter or candidate.hooks_may_matter:
            return False
        if (outlines := (reference.outline, candidate.outline)) in stage.proven:
            untouched = Trial(stage, UNTOUCHED_FORWARD, self.recording)
            untouched.tensors = [t for t in untouched.tensors if t.phase is not Phase.BACKWARD]
        result.untouched = untouched = untouched or self._try(UNTOUCHED)
        if untouched.run.failure or untouched.recording.run.failure:
            return False
        if not (agrees_untouched(main, untouched) or hooks_change_nothing(main, untouched)):
            return False
        stage.proven.add(outlines)
        return True

    def _lockstep(self) -> Trial:
        """The main trial, with as many hooks as the two sides allow."""
        trial = self._try(self._scope, self._keep)
        if trial.run.failure:
            trial = self._retreat(trial)
        if trial.run.failure:
            return trial
        if self._has_other_passes(trial):
            trial = self._try(replace(trial.scope, steered=False), self._keep)
        return self._bridge(self._past_the_outputs(trial, self._keep), self._keep)

    def _has_other_passes(self, trial: Trial) -> bool:
        """Backward passes cannot be compared one by one unless the two sides make as many."""
        passes = sum(site.role is Role.LOSS for site in self.recording.trace.sites)
        trains = self._stage.candidate.side.traits.backward
        return trains and trial.follower.steered and trial.follower.passes != passes

    def _past_the_outputs(self, trial: Trial, keep: Store | None = None) -> Trial:
        if not trial.follower.takes_another_output():
            return trial
        again = self._try(replace(trial.scope, loss_moved=True), keep)
        return trial if again.run.failure else again

    def _try(self, scope: Scope, keep: Store | None = None) -> Trial:
        return Trial(self._stage, scope, self._recording_for(scope), keep)

    def _recording_for(self, scope: Scope) -> Recording:
        same = (scope.depth, scope.untouched) == (self._scope.depth, False)
        return self.recording if same else self._stage.record(scope)

    def _bridge(self, trial: Trial, keep: Store | None = None) -> Trial:
        """Carry the reference's gradient over a gap, so that the modules behind it are spared."""
        trains = self._stage.candidate.side.traits.backward
        if trains and (missing := trial.follower.missing_gradients()):
            bridged = self._try(replace(trial.scope, bridged=missing), keep)
            return trial if bridged.run.failure else bridged
        return trial

    def _retreat(self, trial: Trial) -> Trial:
        """A candidate that runs when left alone was broken by what it was fed. Feed it less."""
        failure = trial.run.failure
        if not failure or failure.unsupported or self._try(UNTOUCHED).run.failure:
            return trial
        path = self._stage.pairing.modules.get(failure.path or "", "")
        scopes = [
            replace(trial.scope, opaque=frozenset([outer]))
            for outer in (path, *trial.owners.enclosing(path))
        ]
        for scope in [*scopes, replace(trial.scope, steered=False), Scope(depth=0, steered=False)]:
            if not (fewer := self._try(scope, self._keep)).run.failure:
                self._note_unhooked("candidate", failure)
                return fewer
        return trial

    def _settle(
        self, trial: Trial, judged: list[Tensor], floors: float = limits.KERNEL_FLOORS
    ) -> list[Fault]:
        """The faults of one trial, less what is ignored, meant, or a flip."""
        result = self._result
        result.bits_differ |= any(not t.comparison.identical for t in trial.tensors)
        doubtful = [t for t in judged if t.ruling.outcome in (*GUILTY, Outcome.UNDECIDED)]
        ignored = with_their_backward(doubtful, self._ignore)
        result.ignored += ignored
        doubtful = [t for t in doubtful if t not in ignored]
        result.by_design += [t.owner or "" for t in doubtful if self._is_by_design(t, trial)]
        doubtful = [t for t in doubtful if not self._is_by_design(t, trial)]
        doubtful = self._without_flips(trial, doubtful, floors)
        unshared = [t for t in doubtful if trial.drew_unshared(t)]
        guilty = [t for t in doubtful if t.ruling.outcome in GUILTY and t not in unshared]
        if not trial.scope.untouched:
            result.undecided += [(t, trial) for t in doubtful if t not in guilty]
        faults = gather(trial, guilty)
        return [f for f in faults if not all(is_ignored(t, self._ignore) for t in f.tensors)]

    def _is_by_design(self, tensor: Tensor, trial: Trial) -> bool:
        if not self._stage.candidate.side.traits.by_design or tensor.owner is None:
            return False
        keepers = map(trial.owners.of_weight, trial.changed_buffers)
        return trial.stats[0][tensor.owner].drew or tensor.owner in keepers

    def _without_flips(self, trial: Trial, tensors: list[Tensor], floors: float) -> list[Tensor]:
        """A ReLU or a top-k that rounding flipped comes out right once the weights are nudged."""
        settled = {t.group for t in tensors if t.ruling.outcome in (Outcome.FORMULA, Outcome.PLAIN)}
        suspects = {
            t.comparison.key: t.group
            for t in tensors
            if t.group not in settled
            and (t.phase, t.owner) not in self._known
            and not (trial.wide_failure or trial.run.failure)
            and not (trial.scope.untouched and t.ruling.outcome is Outcome.UNDECIDED)
        }
        flips = set()
        tries = {t.comparison.key: [t] for t in tensors if t.comparison.key in suspects}
        for attempt in range(limits.NUDGES):
            if not suspects:
                break
            stage = self._stage.nudged(attempt, trial.precision)
            again = Trial(stage, trial.scope, stage.record(trial.scope))
            if again.run.failure or again.recording.run.failure:
                break
            judged = judge_trial(again, floors, only=suspects.values())
            fine = {t.comparison.key for t in again.tensors}
            fine -= {
                t.comparison.key for t in judged if t.ruling.outcome in (*GUILTY, Outcome.UNDECIDED)
            }
            flips |= fine & suspects.keys()
            suspects = {key: group for key, group in suspects.items() if key not in fine}
            for tensor in (t for t in again.tensors if t.comparison.key in suspects):
                tries[tensor.comparison.key].append(tensor)
        if trial.scope.opaque or not trial.follower.steered or trial.scope.depth is not None:
            flips |= everyday_flips(trial, {key: tries[key] for key in suspects})
        return [t for t in tensors if t.comparison.key not in flips]

    def _retry(self, scope: Scope, floors: float) -> list[Fault] | None:
        trial = self._try(replace(scope, bridged=frozenset()))
        if trial.run.failure:
            return None
        trial = self._bridge(trial)
        judged = judge_trial(trial, floors)
        self._result.rejudged += judged
        return self._settle(trial, judged, floors)

    def _loose_floors(self, floors: float = limits.UNHOOKED_FLOORS) -> float:
        accepted = (
            t.ruling.floors or 0
            for t in self._result.judged
            if t.ruling.outcome is Outcome.LONG_SUM
        )
        return max(floors, limits.INHERITED_GROWTH * max(accepted, default=0))

    def _look_at_whole_modules(self, faults: list[Fault]) -> list[Fault]:
        result, floors = self._result, self._loose_floors(limits.OPAQUE_FLOORS)
        whole = WholeModules(result.trial, lambda scope: self._retry(scope, floors), result.cleared)
        # A module whose backward pass is known to be wrong may still be right forward, as a whole.
        fresh = {f.owner for f in faults if f.phase is Phase.FORWARD and f.place not in self._known}
        return whole.review(faults, {owner for _, owner in self._known} - fresh)

    def _look_at_whole_step(self, faults: list[Fault]) -> list[Fault]:
        """A user's step may reach the same gradients by another road."""
        main, sides = self._result.trial, (self._stage.reference.side, self._stage.candidate.side)
        late = [f for f in faults if f.phase in (Phase.LOSS, Phase.BACKWARD)]
        if not late or not main.follower.steered or not any(side.traits.own_step for side in sides):
            return faults
        if all(f.place in self._known for f in late):
            return faults
        again = self._retry(replace(main.scope, steered=False), self._loose_floors())
        if again is None or any(
            f.phase in (Phase.FORWARD, Phase.LOSS, Phase.BACKWARD) for f in again
        ):
            return faults
        # A side that skips its update for a NaN has shown the optimizer no gradient.
        if any(t.ruling.misplaced for fault in late for t in fault.tensors):
            return faults
        # A loss that differs while its gradient agrees was not merely scaled.
        rescaled = any(
            t.phase is Phase.BACKWARD and t.owner is None and t.ruling.outcome in GUILTY
            for t in self._result.judged
        )
        self._result.cleared.append(None)
        return [f for f in faults if f not in late or (f.phase is Phase.LOSS and not rescaled)]

    def _confirm_untouched(self, faults: list[Fault]) -> list[Fault]:
        result = self._result
        if result.by_design or any(t.phase is not Phase.UPDATE for t in result.ignored):
            result.untouched = self._try(UNTOUCHED_FORWARD)
            return faults
        phases = {f.phase for f in faults}
        if phases & {Phase.DATA, Phase.FORWARD, Phase.LOSS, Phase.BACKWARD}:
            faults = self._trace_to_outputs(faults)
            if faults or not self._stage.tokens:
                return faults
            phases = set()
        trial = result.untouched = self._try(UNTOUCHED)
        if trial.run.failure and not trial.recording.run.failure:
            result.failure = trial.run.failure
            return faults
        differs = any(not tensor.comparison.identical for tensor in trial.tensors)
        are_harmless = (
            differs and not result.undecided and hooks_change_nothing(result.trial, trial)
        )
        if are_harmless and floors_are_rounding(result.trial, trial):
            result.bits_differ = True
            return faults
        floors = self._loose_floors()
        found = [
            f
            for f in self._settle(trial, judge_trial(trial, floors), floors)
            if f.phase not in phases
        ]
        if not found or found[0].place in self._known:
            return faults
        fault = found[0]
        deepest = max(
            len(self.recording.trace.lineage(c)) for c in self.recording.trace.callers or [None]
        )
        for depth in range(1, deepest - 1):
            closer = self._retry(replace(result.trial.scope, depth=depth), floors)
            closer = [f for f in closer or () if f.phase not in phases]
            if not closer:
                break
            fault = closer[0]
        text = (
            "it shows only while this module's insides run untouched: look for an in-place change"
        )
        return [*faults, fault.remark(text + ", shared memory or a fused kernel")]

    def _trace_to_outputs(self, faults: list[Fault]) -> list[Fault]:
        forward = [fault for fault in faults if fault.phase is Phase.FORWARD]
        if not forward:
            return faults
        trial = self._result.untouched = self._try(UNTOUCHED_FORWARD)
        new = [fault for fault in forward if fault.owner and fault.place not in self._known]
        if not new or trial.run.failure or trial.recording.run.failure:
            return faults
        trial.tensors = [t for t in trial.tensors if t.key.site.role is Role.OUTPUT]
        judged = judge_trial(trial, self._loose_floors())
        wrong = [t for t in judged if t.ruling.outcome in GUILTY]
        if wrong:
            error = max(t.ruling.error or 0 for t in wrong)
            text = f"the model's outputs are off by {error:.1e} of their size"
            text = text if len(new) == 1 and error else "the model's outputs differ too"
        elif trial.follower.misfits:
            return faults
        elif self._owes_it_to_the_layout(forward, trial, judged):
            self._result.cleared += [fault.owner for fault in forward]
            return []
        elif not self._stage.taped and hooks_change_outputs(self._stage):
            self._result.doubts.append(
                Reason.HOOKS_CHANGE_RESULT(
                    "hooking its modules changes what a side computes, as where code asks whether "
                    "a layer has returned its very input, and the untouched outputs agree\n"
                    "Compare the two as scripts, with `twinrun record` and `replay`, which keep "
                    "that."
                )
            )
            return []
        else:
            text = "the error does not reach the model's outputs, or is lost in their rounding"
        return [f.remark(text) if f is new[0] else f for f in faults]

    def _owes_it_to_the_layout(
        self, faults: list[Fault], untouched: Trial, judged: list[Tensor]
    ) -> bool:
        """Whether float64 shows that gross differences cancel, as those of rotary positions do."""
        tokens = self._stage.tokens
        if tokens is None or tokens.inherits or not (self._stage.upcasts and untouched.tensors):
            return False
        trace = self.recording.trace
        if any(scores.behind(trace, call) for call, by in trace.callers.items() if by is None):
            return False  # equal integers clear nothing
        errors = (t.ruling.formula_error or 0 for fault in faults for t in fault.tensors)
        is_gross = all(error > limits.REFACTOR_SHARE for error in errors)
        return is_gross and all(t.ruling.outcome in CLEARED for t in judged)

    def _drop_unsteady(self, faults: list[Fault]) -> list[Fault]:
        repeats: dict[Scope, Trial] = {}
        self._result.unsteady = [fault for fault in faults if is_unsteady(fault, repeats)]
        return [fault for fault in faults if fault not in self._result.unsteady]
