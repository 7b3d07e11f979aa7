"""What every comparison of two sides does: the start, each batch, the verdict and the report."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from twinrun._compare import paths, state
from twinrun._compare.lockstep import given
from twinrun._compare.lockstep.doubts import doubts_of
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.faults import Place
from twinrun._compare.lockstep.finite import first_not_finite
from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.lockstep.notes import Tally
from twinrun._compare.lockstep.remembered import Outdated, Remembered
from twinrun._compare.lockstep.runner import Recording, Runner
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Trial
from twinrun._compare.lockstep.unpaired import Unpaired
from twinrun._compare.pairing import Model, Pairing, pair
from twinrun._compare.variables import without_effect
from twinrun._detail import Module
from twinrun._errors import Unavailable
from twinrun._judge.update import changed_settings
from twinrun._judge.verdict import (
    NO_FURTHER,
    OTHERS_AGREE,
    UNSEEN_IGNORED,
    Evidence,
    Unseen,
    conclude,
    not_repeatable,
)
from twinrun._messages import Message, Note, Reason
from twinrun._report import Finding, Phase, Report, module_name
from twinrun._script import SCALER
from twinrun._side import CONSTANT, WRITTEN, Failed, Failure, Plan, Run, Side, Snapshot
from twinrun._trace import heap
from twinrun._trace.spill import recycling
from twinrun._trace.store import Store

_GROWTH = ("growth_factor", "backoff_factor", "growth_interval")  # a GradScaler's settings

Progress = Callable[[int, str], None]


@dataclass(frozen=True)
class Options:
    steps: int
    ignore: tuple[str, ...] = ()
    mapping: Mapping[str, str] = field(default_factory=dict)
    progress: Progress | None = None
    exact: bool = False  # a replayed script must give the trace's bits
    has_sampler: bool = True  # False where twinrun deals a case's rows to the ranks
    swapped: bool = False  # the user's reference is this driver's candidate
    remembered: Remembered | None = None  # the reference's runs for earlier candidates


class Stop(Exception):
    """The comparison cannot go on. With a reason, that leaves it undecided."""

    def __init__(self, *reasons: Message) -> None:
        self.reasons = reasons

    @property
    def reason(self) -> Message:
        """The reason to give where no finding can be reported."""
        return next(iter(self.reasons), not_repeatable("two calls of batch() end differently"))


def failure_finding(step: int, failure: Failure, where: str | None = None) -> Finding:
    details = (f"the candidate fails where the reference runs: {failure.text}",)
    return Finding(
        step=step, phase=failure.phase, where=where, details=details, exception=failure.text
    )


def flaw_findings(step: int, *runs: Run) -> list[Finding]:
    return [
        Finding(step=step, phase=flaw.phase, where=flaw.path, details=(flaw.text,))
        for run in runs
        for flaw in run.flaws
    ]


def reference_fails(step: int, failure: Failure) -> Message:
    place = "" if failure.path is None else f" in {module_name(failure.path)}"
    return Reason.REFERENCE_FAILS(f"the reference fails at step {step}{place}\n{failure.text}")


def require_sound(step: int, failure: Failure | None, recording: Recording | None) -> None:
    """Stop if the reference has failed, or is not finite."""
    if failure:
        raise Stop(reference_fails(step, failure))
    if place := recording and first_not_finite(recording.trace):
        raise Stop(
            Reason.REFERENCE_NOT_FINITE(
                "the reference is not finite: NaN or infinity first appears at "
                f"step {step}, in {place}"
            )
        )


class TwoSides:
    """Takes two sides through the same steps, and gathers the evidence.

    `report` raises `Unavailable` if the candidate cannot run here or had no effect.
    """

    _others_agree = OTHERS_AGREE

    def __init__(self, reference: Side, candidate: Side, options: Options) -> None:
        self._reference, self._candidate, self._options = reference, candidate, options
        self._tally = Tally(options.ignore, reference.structure.modules)
        self._findings: dict[Place, Finding] = {}
        self._doubts: list[Message] = []
        self._unseen: list[Unseen] = []
        self._evidence: list[str] = []
        self._notes: list[Message] = []
        self._batches: dict[bytes, int] = {}
        self._starts_apart: list[state.Given] = []
        self._proven: set[Hashable] = set()
        self._stopped = False
        self._stopped_because = NO_FURTHER
        store = Store()
        first = options.remembered.start(reference) if options.remembered else None
        store.adopt(first.arrays.values() if first else ())
        self._states = first or reference.start(store.keep), candidate.start(store.keep)
        ref, cand = (
            Model(side.structure, start, partial(self._call_order, side, start))
            for side, start in zip((reference, candidate), self._states, strict=True)
        )
        self._pairing = self._pair(ref, cand)
        self._unpaired = Unpaired(
            reference.structure, candidate.structure, self._pairing, options.ignore
        )

    def _pair(self, reference: Model, candidate: Model) -> Pairing:
        return pair(reference, candidate, self._options.mapping)

    @property
    def names(self) -> Mapping[str, str]:
        """The reference's name for each module of the candidate, or for the nearest around it."""
        return {path: self._pairing.nearest(path) for path in self._candidate.structure.modules}

    def report(self, name: str) -> Report:
        try:
            with recycling(), heap.older_objects_frozen():
                self._compare_start()
                for step in self._numbers():
                    self._step(step)
                self._finish()
        except Stop as stop:
            self._halt(stop)
        return self.conclusion(name)

    def _numbers(self) -> range:
        return range(self._options.steps)

    def _halt(self, stop: Stop) -> None:
        self._stopped = True
        self._doubts[:0] = stop.reasons

    def _call_order(self, side: Side, start: Snapshot) -> list[str]:
        return call_order(side, start)

    def conclusion(self, name: str) -> Report:
        """The report on the steps so far."""
        self._doubts += filter(
            None, [self._candidate.traits.blind_spot, self._reference.traits.blind_spot]
        )
        sides = self._reference, self._candidate
        for unseen in (
            *without_effect(*(side.traits.variables for side in sides)),
            *self._not_run(),
        ):
            self._miss(unseen)
        # It is taken over all steps, so a later one may withdraw it.
        lost = self._tally.lost_updates.finding()
        findings = (*self._findings.values(),)
        findings += (lost,) if lost and all(f.phase is not lost.phase for f in findings) else ()
        notes = [*sides[0].notes, *sides[1].notes, *self._unpaired.notes(), *self._tally.notes()]
        notes += self._notes
        modules = (
            Module(p, info.kind, info.source) for p, info in sides[0].structure.modules.items()
        )
        detail = self._tally.table.detail(modules, findings)
        if self._options.swapped and findings:
            notes.append(
                Note.SIDES_SWAPPED(
                    "the reference splits its batch, so the findings call it the candidate"
                )
            )
            names = {b: a for a, b in self._pairing.modules.items()}
            findings = tuple(
                replace(f, where=None if f.where is None else names.get(f.where)) for f in findings
            )
            detail = detail.renamed(names)
        coverage = self._tally.coverage(self._unpaired.names(), self._evidence)
        return conclude(name, self._evidence_for(findings), coverage, notes, detail)

    def _not_run(self) -> Iterator[Unseen]:
        """What is known to differ, and that the steps have not brought into play."""
        reference, candidate = self._reference.traits.not_shown, self._candidate.traits.not_shown
        yield from (
            Unseen(*part)
            for part in reference
            if candidate.get(part, reference[part]) != reference[part]
        )
        scalers = ({n: v for n, v in side.items() if n in _GROWTH} for side in self._scalers())
        if (changed := ", ".join(changed_settings(*scalers))) and not self._findings:
            yield Unseen(SCALER, f"its settings differ, which more steps may show: {changed}")
        schedules = self._schedules()
        for side, who in enumerate(("reference", "candidate")):
            # A side whose rate has moved with no scheduler sets it by hand.
            is_alone = not schedules[1 - side] and self._tally.has_one_rate(1 - side)
            if schedules[side] and is_alone and not (CONSTANT in schedules[side] or self._findings):
                yield Unseen("scheduler", f"only the {who} has one, and it has yet to act")
        if changed := ", ".join(changed_settings(*schedules)):
            why = f"the schedulers differ, which more steps may show: {changed}"
            # Schedulers of two classes may give one name two meanings.
            lone = schedules[0].keys() ^ schedules[1].keys()
            if all(WRITTEN in name for name in lone) and not self._findings:
                yield Unseen("scheduler", why)
            else:
                self._notes.append(Note.SCHEDULERS_DIFFER(why))

    def _schedules(self) -> tuple[Mapping[str, object], Mapping[str, object]]:
        return self._reference.structure.schedule, self._candidate.structure.schedule

    def _scalers(self) -> tuple[Mapping[str, object], Mapping[str, object]]:
        return self._reference.traits.scaler, self._candidate.traits.scaler

    def _evidence_for(self, findings: tuple[Finding, ...]) -> Evidence:
        tally = self._tally
        others = "some others are undecided" if self._doubts else self._others_agree
        others = self._stopped_because if self._stopped else others
        empty = "the model returned no tensor"
        empty = "every output is ignored" if self._options.ignore else empty
        return Evidence(
            findings=findings,
            others=others,
            doubts=self._doubts,
            unseen=self._unseen_so_far(),
            empty=None if tally.computed else empty,
            bits_differ=tally.bits_differ,
            in_float64=tally.in_float64 and tally.rulings > 0,
        )

    def _unseen_so_far(self) -> list[Unseen]:
        return self._unseen

    def _miss(self, unseen: Unseen) -> None:
        """Note something that cannot be compared, unless the user has accepted that."""
        if paths.matches(unseen.name, self._options.ignore):
            self._tally.use_globs([unseen.name])
            self._tally.mention(UNSEEN_IGNORED, [unseen.name])
        elif unseen not in self._unseen:
            self._unseen.append(unseen)

    def _add(self, finding: Finding) -> None:
        candidate = {
            reference: candidate for candidate, reference in self._pairing.modules.items()
        }.get(finding.where or "")
        if finding.where is not None and finding.where in self._reference.structure.modules:
            reference = self._reference.structure.modules[finding.where]
            info = reference if candidate is None else self._candidate.structure.modules[candidate]
            other = info.kind.lower() != reference.kind.lower() and not info.kind.endswith("()")
            settings = [f"class {reference.kind} -> {info.kind}"] if other else []
            renamed = (
                [f"in the candidate it is {candidate}"]
                if candidate not in (None, finding.where)
                else []
            )
            finding = replace(
                finding,
                module_class=info.kind,
                source=info.source,
                settings=(*settings, *finding.settings),
                details=(*finding.details, *renamed),
            )
        self._findings.setdefault((finding.phase, finding.where), finding)

    def _compare_start(self) -> None:
        paired = list(state.paired_state(*self._states, self._pairing))
        wrong = [g for g in self._tally.add_given(0, Phase.STATE, paired) if not self._agrees(g)]
        self._starts_apart = wrong
        if wrong:
            self._require_repeat(
                self._states[0], self._reference.start(Store().keep, anew=True), "model()"
            )
        for finding in given.state_findings(wrong):
            self._add(finding)
        self._compare_tying(0)

    def _compare_tying(self, step: int) -> None:
        for name, text in self._pairing.retied.items():
            if not paths.matches(name, self._options.ignore):
                where, details = paths.parent(name), (f"{name}: {text}",)
                self._add(
                    Finding(step=step, phase=Phase.STATE, where=where, tensor=name, details=details)
                )

    def _agrees(self, tensor: state.Given) -> bool:
        return tensor.identical if self._candidate.traits.exact else tensor.agrees()

    def _require_repeat(self, first: Snapshot, second: Snapshot, what: str) -> None:
        for entry, stored in first.arrays.items():
            if entry not in second.arrays or second.arrays[entry].digest != stored.digest:
                raise Stop(
                    not_repeatable(
                        f"{what} gave other values of {entry.name} "
                        "when called again\n"
                        "Draw from the global generators, which twinrun seeds, or seed your own."
                    )
                )

    def _step(self, step: int) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        """Called when every step has run. Raises `Unavailable`."""

    def _require_sound(self, step: int, failure: Failure | None, recording: Recording) -> None:
        if failure and failure.unsupported and self._reference.variants:
            raise Unavailable(Reason.CANNOT_RUN(f"the reference cannot run here: {failure.text}"))
        require_sound(step, failure, recording)

    def _advance(self, trial: Trial) -> None:
        for finding in flaw_findings(trial.stage.step, trial.recording.run, trial.run):
            self._add(finding)
        after = trial.recording.run.after, trial.run.after
        assert after[0] and after[1]
        self._states = after[0], after[1]

    def _stage(self, step: int) -> Stage:
        store, sides = Store(), (self._reference, self._candidate)
        try:
            reference = sides[0].batch(step, store.keep)
        except Failed as error:
            raise Stop(reference_fails(step, error.failure)) from None
        runner, remembered = Runner(sides[0], self._states[0], reference), self._options.remembered
        if remembered and not remembered.is_as_before(step, runner):
            raise Outdated
        try:
            candidate = self._laid_out_like(reference, sides[1].batch(step, store.keep))
        except Failed as error:
            self._add(failure_finding(step, error.failure))
            raise Stop from None
        is_repacked = self._is_repacked(reference, candidate)
        if not is_repacked:
            self._compare_batch(step, state.paired_batch(reference, candidate), reference, store)
        aligned = state.align_state(*self._states, self._pairing, sides[0].structure)
        before, after = Store(), Store()  # neither needs a copy of what the step leaves unchanged
        for kept in (before, after):
            kept.adopt(self._states[0].arrays.values())
        stage = Stage(
            step,
            runner,
            Runner(
                sides[1],
                aligned,
                candidate if is_repacked else state.align_batch(reference, candidate),
            ),
            self._pairing,
            partial(self._options.progress or (lambda step, doing: None), step),
            store=before,
            after=after,
            remembered=remembered,
            proven=self._proven,
        )
        return stage.unmatched() if is_repacked else stage

    def _laid_out_like(self, reference: Snapshot, candidate: Snapshot) -> Snapshot:
        return candidate

    def _is_repacked(self, reference: Snapshot, candidate: Snapshot) -> bool:
        """Whether the two batches differ only in layout, and this driver can judge such."""
        return False

    def _compare_batch(
        self, step: int, paired: list[state.Given], reference: Snapshot, store: Store
    ) -> None:
        # A field that only one side has, such as a mask of ones, shows its effect later if it has
        # one.
        shared = [g for g in paired if g.reference and g.candidate] or paired
        counted = self._tally.add_given(step, Phase.DATA, shared)
        if wrong := [tensor for tensor in counted if not self._agrees(tensor)]:
            if (Phase.DATA, None) not in self._findings:
                again = Snapshot({})
                with suppress(Failed):  # as when an iterator has run out
                    again = self._reference.batch(step, store.keep, anew=True)
                self._require_repeat(reference, again, f"batch({step})")
            self._add(given.batch_finding(step, wrong[0], self._batches))
        if not all(g.fits for g in shared):
            raise Stop(
                *([] if wrong else [Reason.OTHER_BATCH_LAYOUT("the two batches differ in shape")])
            )
        self._batches.update((stored.digest, step) for stored in reference.arrays.values())

    def _note_doubts(self, result: Result) -> None:
        self._doubts += doubts_of(result, {owner for _, owner in self._findings})


def call_order(side: Side, start: Snapshot) -> list[str]:
    hook = Listener()
    try:
        side.run(0, start, side.batch(0, Store().keep), Plan(update=False), hook)
    except Failed:
        return []  # the step itself will report it
    return [call.path for call in hook.trace.callers]
