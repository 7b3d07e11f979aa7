"""Run a case plainly and through an engine, from the same state at each step, and report."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from twinrun._compare import paths, search, sizes
from twinrun._compare.blackbox import others
from twinrun._compare.blackbox.blame import EVERYTHING, Blame, History, Search
from twinrun._compare.blackbox.listed import Constants, constants_finding, listing_of, settings_of
from twinrun._compare.blackbox.outer import OUTER, Means, Outer, settle
from twinrun._compare.blackbox.scores import scores_behind
from twinrun._compare.dumps.following import run_freely
from twinrun._compare.dumps.unread import sift, unread_weights
from twinrun._compare.graphs.names import lacks_output
from twinrun._compare.lockstep import tf32
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.explain import explain
from twinrun._compare.lockstep.faults import Fault, gather, is_ignored, tensor_name
from twinrun._compare.lockstep.finite import first_not_finite
from twinrun._compare.lockstep.repeat import is_unsteady
from twinrun._compare.lockstep.runner import Recording
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.sides import (
    Options,
    Stop,
    TwoSides,
    call_order,
    failure_finding,
    reference_fails,
)
from twinrun._errors import CannotRun, Unavailable
from twinrun._graph import Aim, Arrays, Drawing, Engine, Files, Pass
from twinrun._judge import limits
from twinrun._judge.ruling import GUILTY, Outcome
from twinrun._judge.verdict import DIFFERENCES_IGNORED, Unseen, quantized, undecidable
from twinrun._messages import Note, Reason
from twinrun._report import Finding, Phase, Report, headline, some
from twinrun._side import Side
from twinrun._trace.store import Store

# A fault may need what the engine learnt in earlier steps. The first few and the last are kept.
_STEPS_KEPT = 4
_BEHIND = "the integers are equal, and these are the floats that they are picked from"


class Opaque(TwoSides):
    def __init__(self, reference: Side, candidate: Side, engine: Engine, options: Options) -> None:
        # A file's outputs can be ignored by their bare names, as between two files.
        bare = [f"output.{glob}" for glob in options.ignore if engine.weights]
        super().__init__(reference, candidate, replace(options, ignore=(*options.ignore, *bare)))
        self._tally.sees_weights = not engine.weights
        self._tally.use_globs(bare)
        self._engine, self._first_state = engine, self._states[0]
        self._means = Means(
            engine.float64, bool(engine.weights), upcasted_all=lambda: engine.upcasted_all
        )
        self._history: list[tuple[Stage, Recording]] = []
        self._earlier: History = []
        self._found: tuple[Search | None, Blame, Finding] | None = None
        self._shapes: set[object] = set()  # of the batches at which constants were read
        self._branches: dict[str, bool] = {}  # whether some batch has taken each

    @cached_property
    def _called(self) -> list[str]:
        return list(dict.fromkeys(call_order(self._reference, self._first_state)))

    def _step(self, step: int) -> None:
        stage, keep = self._stage(step), Store()
        recording = stage.record(OUTER, keep)
        self._require_sound(step, recording.run.failure, recording)
        self._earlier = self._history
        self._history = [*self._history[:_STEPS_KEPT], (stage, recording)]
        outer = Outer(stage, recording, keep)
        result = self._examine(outer)
        trials = [(outer, result, list[str]())]
        if tf32.may_hide_a_fault(outer.trial, result.judged):
            plain = Outer(without := tf32.switched_off(stage), without.record(OUTER))
            trials.insert(0, (plain, self._examine(plain, [tf32.REMARK]), [tf32.REMARK]))
            result.without_tf32 = trials[0][1].judged
        self._tally.add_step(result)
        self._count(result)
        for trial, found, remarks in trials:
            self._convict(trial, found, remarks)
            self._note_doubts(found)
        if step == 0:
            self._engine.evidence()
        shapes = tuple(stored.shape for stored in stage.reference.batch.arrays.values())
        if shapes not in self._shapes or not all(self._branches.values()):
            self._shapes.add(shapes)  # a new shape may have made a new graph
            self._compare_constants(stage)
        if behind := self._examine_scores(outer):
            self._count(behind)
            self._note_doubts(behind)
        self._advance(outer.trial)

    def _count(self, result: Result) -> None:
        self._tally.bits_differ |= result.bits_differ
        self._tally.in_float64 &= all(t.ruling.formula_error is not None for t in result.judged)

    def _examine(self, outer: Outer, remarks: Sequence[str] = ()) -> Result:
        """Rule on the outer tensors of one run. Raises `Stop` if the candidate fails."""
        trial, ignore = outer.trial, self._options.ignore
        if failure := trial.run.failure:
            if failure.unsupported:
                raise CannotRun(f"{failure.text}")
            self._place(outer, None, failure_finding(trial.stage.step, failure), remarks)
        judged = settle(outer, self._means, ignore)
        result = Result(trial, judged, bits_differ=bool(judged))
        wrong = [t for t in judged if t.ruling.outcome in (*GUILTY, Outcome.UNDECIDED)]
        result.ignored = [t for t in wrong if is_ignored(t, ignore)]
        wrong = [t for t in wrong if not is_ignored(t, ignore)]
        stats = trial.recording.run.stats.values()
        if (
            wrong
            and not self._engine.shares_draws
            and any(module_stats.drew for module_stats in stats)
        ):
            raise Stop(
                undecidable(
                    Reason.RANDOM_NUMBERS_NOT_SHARED,
                    "the model draws random numbers, and the "
                    "candidate cannot be given the same\nPass the noise in as an input.",
                )
            )
        unshared = any(module_stats.drew_unshared for module_stats in stats)
        guilty = [t for t in wrong if t.ruling.outcome in GUILTY and not unshared]
        result.undecided = [(t, trial) for t in wrong if t not in guilty]
        self._drop_ignored_misfits(result)
        # Nothing is replaced inside, so whatever follows the first fault may be inherited.
        fault = next(iter(gather(trial, guilty)), None)
        if fault and is_unsteady(fault, {}):
            result.unsteady, fault = [fault], None
        result.faults = [fault] if fault else []
        return result

    def _drop_ignored_misfits(self, result: Result) -> None:
        """An output that the candidate lacks, or gives in another shape, can be ignored too."""
        follower = result.trial.follower
        if self._engine.weights:
            self._tally.use_globs(c.key.slot for c in (*follower.comparisons, *follower.misfits))
        for tensor in [Tensor(misfit, Phase.FORWARD, None) for misfit in follower.misfits]:
            names = [tensor_name(tensor), *self._engine.lacking.get(tensor.key.slot, ())]
            if any(paths.matches(name, self._options.ignore) for name in names):
                follower.misfits.remove(tensor.comparison)
                self._tally.use_globs(names)
                result.ignored.append(tensor)

    def _convict(self, outer: Outer, result: Result, remarks: Sequence[str] = ()) -> None:
        for fault in result.faults:
            if (
                self._engine.quantized
                and (error := fault.tensors[0].ruling.error)
                and math.isfinite(error)
            ):
                raise Stop(quantized(tensor_name(fault.tensors[0]), error))
            self._place(outer, fault, _explain(fault, self._engine), remarks)

    def _examine_scores(self, outer: Outer, remarks: Sequence[str] = ()) -> Result | None:
        scores = scores_behind(outer.trial)
        if scores.unseen:
            self._miss(scores.unseen)
        if scores.stage is None:
            return None
        behind = Outer(scores.stage, scores.stage.record(OUTER))
        remarks = (_BEHIND, *remarks)
        self._convict(behind, result := self._examine(behind, remarks), remarks)
        return result

    def _compare_constants(self, stage: Stage) -> None:
        """Compare the constants, and note the branches that the candidate takes."""
        constants, listing = (
            Constants(stage, self._options.ignore),
            listing_of(stage, stage.candidate),
        )
        for name, is_taken in listing.branches.items() if listing else ():
            self._branches[name] = is_taken or self._branches.get(name, False)
        if (changes := constants.changes(listing) if listing else None) is None:
            self._notes.append(
                Note.LEFT_OUT("the constants of the candidate's graph could not be read")
            )
            return
        self._tally.use_globs(constants.ignored)
        self._tally.mention(DIFFERENCES_IGNORED, constants.ignored)
        if not changes:
            return

        def mends(off: frozenset[str]) -> bool:
            with self._engine.aimed(Aim(off=off)), suppress(Unavailable):
                return constants.changes() == []
            return False

        self._watch()
        finding = constants_finding(stage.step, changes)
        passes, advice = search.guilty_passes(self._engine, mends)
        self._stop_at(finding, None, Blame(finding.where, passes, tuple(advice), Aim()))

    def _try_other_inputs(self) -> None:
        stage = self._history[-1][0]
        batch, free = others.arrays_of(stage), others.FreeAxes(stage, self._engine)
        self._earlier = self._history  # the graph was captured at one of those

        def runs(arrays: Arrays) -> bool:
            remark = sizes.only_at(arrays, batch)
            return free.allow(arrays) and self._try(others.with_batch(stage, arrays), remark)

        # Another size brings no other formula, and a length that is baked in is no faint error.
        means, self._means = self._means, replace(self._means, only_in_doubt=True)
        self._notes += sizes.try_each(batch, free.axes, runs, self._options.ignore)
        self._tally.use_globs(a for axes in free.axes.values() for a in axes if isinstance(a, str))
        self._means = means
        for arrays in sizes.other_values(batch) if self._branches else ():
            if self._takes_new_branch(other := others.with_batch(stage, arrays)):
                self._try(other, sizes.OTHER_BRANCH)
        for name in (name for name, is_taken in self._branches.items() if not is_taken):
            self._miss(Unseen(name, "no batch runs this part of the file. Give one that does"))

    def _compare_weights(self) -> None:
        if not (weights := self._engine.weights):
            return
        first, *later = (stage.reference for stage, _ in self._history)
        found = unread_weights(run_freely(0, first, Store()), weights(), later)
        sifted = sift(found, self._options.ignore)
        self._tally.use_globs(sifted.excused)
        self._tally.mention(DIFFERENCES_IGNORED, sifted.excused)
        for unseen in sifted.unseen:
            self._miss(unseen)
        for finding in sifted.findings:
            self._add(finding)

    def _try(self, stage: Stage, remark: str) -> bool:
        """Look for a fault on inputs that twinrun made up. False if the reference refuses them."""
        recording = stage.record(OUTER, Store())
        if recording.run.failure or first_not_finite(recording.trace):
            return False
        outer = Outer(stage, recording)
        self._convict(outer, result := self._examine(outer, [remark]), [remark])
        self._count(result)
        self._examine_scores(outer, [remark])
        if self._takes_new_branch(stage):
            self._compare_constants(stage)
        return True

    def _takes_new_branch(self, stage: Stage) -> bool:
        waiting = [name for name, is_taken in self._branches.items() if not is_taken]
        listing = listing_of(stage, stage.candidate) if waiting else None
        return listing is not None and any(map(listing.branches.get, waiting))

    def _place(
        self, outer: Outer, fault: Fault | None, finding: Finding, remarks: Sequence[str]
    ) -> None:
        if self._engine.weights and fault:  # it has no place, but a constant may tell one
            changes = Constants(outer.trial.stage, self._options.ignore).changes()
            finding = replace(finding, settings=(*finding.settings, *settings_of(changes or ())))
        found = Search(outer, fault, self._engine, self._earlier)
        blame = found.blame(self._called)
        known = finding.where if finding.phase in (Phase.STATE, Phase.UPDATE) else None
        where = known if blame.where is None else blame.where
        self._stop_at(
            replace(finding, where=where, details=(*finding.details, *remarks)), found, blame
        )

    def _stop_at(self, finding: Finding, found: Search | None, blame: Blame) -> None:
        finding = replace(finding, passes=blame.passes, details=(*finding.details, *blame.remarks))
        self._found = found, blame, finding
        if finding.where and paths.matches(finding.where, self._options.ignore):
            raise Stop(
                Reason.IGNORED_ERROR_SPREADS(
                    f"{finding.where} differs and is ignored, but its error cannot be kept from "
                    "the rest"
                )
            )
        self._add(finding)
        self._stopped_because = "the check stops at its first fault"
        raise Stop

    def _finish(self) -> None:
        self._evidence = [self._engine.evidence()]
        self._notes += self._engine.notes
        self._try_other_inputs()
        self._compare_weights()
        covered = self._engine.covered
        covered = self._reference.structure.modules if covered is None else covered
        inside = {outer for path in covered for outer in paths.outwards(path)}
        self._tally.modules |= inside
        owners = {
            paths.parent(n)
            for n, info in self._reference.structure.tensors.items()
            if info.is_weight
        }
        if owners <= inside:
            return
        layers = [path for path in self._called if path in owners and self._engine.is_meant(path)]
        left = [path for path in layers if path not in inside]
        if len(left) > limits.UNCOMPILED_SHARE * len(layers):
            raise Unavailable(
                Reason.NO_EFFECT(
                    f"it had little effect: {len(left)} of {len(layers)} layers ran uncompiled, "
                    f"{some(left)}\n{self._engine.why_left_out()}"
                )
            )
        self._notes += [Note.UNCOMPILED(f"ran uncompiled: {some(left)}")] if left else []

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
            raise Unavailable(stop.reason) from None
        recording = stage.record(OUTER, Store())
        if failure := recording.run.failure:
            raise Unavailable(reference_fails(0, failure))
        with self._engine.aimed(Aim(watch=True)):
            if failure := Trial(stage, OUTER, recording).run.failure:
                raise CannotRun(f"{failure.text}")
        return self._engine.passes()

    def drawing(self) -> Drawing | None:
        if not self._history:
            return None
        self._watch()
        return self._engine.drawing(self._found[1].where if self._found else None)

    def reproducers(self) -> Iterator[Files]:
        if self._found is None or (found := self._found[0]) is None:
            return
        _, blame, finding = self._found
        summary = "\n".join([headline(finding), *finding.details])
        # The search ended on the guilty parts. Failing that, the fault may need the whole graph.
        if blame.aim.parts is not None and (files := self._engine.reproducer(found.limit, summary)):
            yield files
            if found.shows(Aim(parts=EVERYTHING)):
                yield self._engine.reproducer(found.limit, summary) or files


def _explain(fault: Fault, engine: Engine) -> Finding:
    if names := engine.lacking.get(fault.tensors[0].key.slot):
        return replace(explain(fault), details=(lacks_output(names[0]),), pattern=None)
    if any(t.ruling.outcome is Outcome.PLAIN and t.ruling.floors for t in fault.tensors):
        fault = fault.remark("it stays when the values are nudged, so it is no flipped ReLU or tie")
    return explain(fault)
