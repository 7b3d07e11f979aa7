"""What a replayed script holds before each step and after the last, against the trace's state."""

from dataclasses import replace

from twinrun._compare import paths
from twinrun._compare.beside import Compared
from twinrun._compare.lockstep.driver import Lockstep
from twinrun._compare.recorded.lineup import state_after
from twinrun._compare.recorded.played import Played
from twinrun._compare.recorded.start import AT_BEGINNING, Start
from twinrun._compare.recorded.unseeded import Unseeded
from twinrun._compare.sides import Options, Stop
from twinrun._compare.state import Given, paired_state
from twinrun._judge.distance import is_float, unit
from twinrun._judge.verdict import Unseen
from twinrun._messages import Message, Note, Reason
from twinrun._report import Phase
from twinrun._script import (
    CRASH,
    FINAL_STATE,
    LATER_STEPS,
    NEXT_STEP,
    SCALER,
    SCHEDULER,
    TAKEN,
    Script,
    Settings,
)
from twinrun._side import BESIDE, Entry, Side, Snapshot, Stored
from twinrun._trace.codec import Step, only_state
from twinrun._trace.folder import Steps
from twinrun._trace.store import Store, glance


class BetweenSteps(Lockstep):
    def __init__(self, trace: Steps, script: Script, first: int, options: Options) -> None:
        """`first` is the step with which the script began."""
        self._trace, self._first = trace, first
        step = trace.step(max(first, trace.numbers[0]))
        reference = Played(trace.header.structure, step.state, script, elsewhere=True)
        candidate = Played(
            script.structure, script.state(glance), script, notes=script.notes, exact=options.exact
        )
        super().__init__(reference, candidate, options)
        self._sides = reference, candidate
        self._tally.use_globs([LATER_STEPS, FINAL_STATE])
        self._unseeded, self._trains = Unseeded(trace), script.trains
        self._grain_beside = 0.0  # the rounding unit of the script's other models, if it has any
        self._handed: dict[Entry, Stored] = {}  # beside the model
        self._came_with: Snapshot | None = None  # if its first weights are not the trace's
        self._last: int | None = None  # the latest step, unless it ended the comparison
        self._if_it_trains_on: list[Unseen] | None = None  # set once the model runs freely
        self._scheduled: tuple[Settings, Settings] = {}, {}
        self._scaled: tuple[Settings, Settings] = {}, {}

    def _call_order(self, side: Side, start: Snapshot) -> list[str]:
        return []  # pairing must be done before the script's first call

    def note(self, note: Message) -> None:
        self._notes.append(note)

    def calls_again(self, script: Script) -> None:
        """Note that the script calls its model again where the recorded one ended."""
        last, unseen = self._last, [*self._unseen]
        self.finish(script, NEXT_STEP)
        self._last, self._unseen, self._if_it_trains_on = last, unseen, self._unseen

    def trains_on(self) -> None:
        assert self._if_it_trains_on is not None
        self._last, self._unseen = None, self._if_it_trains_on
        last = self._trace.numbers[-1]
        self.note(
            Note.MORE_STEPS(f"the recorded script ended after step {last}, and this one trains on")
        )

    def _schedules(self) -> tuple[Settings, Settings]:
        return self._scheduled

    def _scalers(self) -> tuple[Settings, Settings]:
        return self._scaled

    def _arrive(self, script: Script, step: Step) -> Start:
        if script.structure.tensors.keys() != self._candidate.structure.tensors.keys():
            raise Stop(
                Reason.OTHER_MODEL(f"at step {step.number} the script went on to another model")
            )
        self._compare_state(start := self._start(script, step))
        return start

    def _is_wrong(self, start: Start, given: Given, resumed: bool) -> bool:
        return start.is_wrong(given, resumed) or (self._options.exact and not given.identical)

    def _start(self, script: Script, step: Step) -> Start:
        structure = self._reference.structure
        return Start(step, structure, script.state(glance), script.helpers(), self._pairing)

    def _hand_over(self, script: Script, start: Start, state: Snapshot) -> dict[Entry, Stored]:
        arrays, current = {**start.aligned(state).arrays, **self._handed}, start.own.arrays
        self._handed = {}
        script.adopt(
            {e: s for e, s in arrays.items() if e not in current or current[e].digest != s.digest}
        )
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
        beside = self._beside_at(start, AT_BEGINNING, resumed)
        reference, candidate = (
            helpers.get(SCHEDULER, {}) for helpers in (start.step.helpers, start.helpers)
        )
        self._scaled = start.step.helpers.get(SCALER, {}), start.helpers.get(SCALER, {})
        # One that is advanced for each rank or each part of a batch counts in other units.
        keeps_pace = reference.get("last_epoch") == candidate.get("last_epoch")
        self._scheduled = (
            (reference, candidate) if keeps_pace or not (reference and candidate) else ({}, {})
        )
        if is_first:
            self._compare_tying(number)
        if is_first and number > self._first:
            self._handed = beside.handed
            if model or optimizer:
                self.note(
                    Note.START_STEP(
                        f"the script reached step {number} in another state and was given the "
                        "trace's; the steps before it are not in the trace, and were not judged"
                    )
                )
            if start.is_far():
                self._doubts.append(
                    Reason.OTHER_START(
                        f"the script reached step {number} in a state that is far from the "
                        f"trace's\nRecord from step {self._first} on, to tell drift from a bug."
                    )
                )
            return
        origin = self._trace.step(0).state if model and 0 in self._trace.numbers else None
        if is_first and not number and (doubt := self._unseeded.of_weights(model)):
            self._doubts.append(doubt)
            model, beside.findings = [], []
        if is_first and not resumed and (model or any(self._unpaired.weights())):
            self._keep_start(start, model)
        findings = start.model_findings(model, resumed, origin)
        if optimizer and not any(phase is Phase.UPDATE for phase, _ in self._findings):
            findings.append(start.optimizer_finding(optimizer, resumed))
        for finding in findings:
            self._add_to_place(finding)
        self._handed = self._take_beside(number, beside)
        for finding in start.helper_findings() if resumed else ():
            self._add_to_place(finding)

    def _keep_start(self, start: Start, wrong: list[Given]) -> None:
        """The script's own weights are about to be overwritten."""
        store = Store()
        kept_state = {
            e: store.keep(s.load(), s.digest) for e, s in start.own.arrays.items() if not e.slot
        }
        kept = {stored.digest: stored for stored in kept_state.values()}
        self._came_with = Snapshot(kept_state)
        self._starts_apart = [
            replace(g, candidate=g.candidate and kept[g.candidate.digest]) for g in wrong
        ]

    def _beside_at(self, start: Start, when: str, resumed: bool) -> Compared:
        number, trace = start.step.number, self._trace
        if not any(
            e.name.startswith(BESIDE) for s in (start.step.state, start.own) for e in s.arrays
        ):
            return Compared()
        of_modules = (
            s
            for e, s in start.own.arrays.items()
            if e.name.startswith(BESIDE) and e.name[-1] != "]"
        )
        self._grain_beside = max(
            (unit(s.dtype) for s in of_modules if is_float(s.dtype)), default=0
        )
        near = [n for n in (number - 1, number + 1) if n in trace.numbers or n == trace.final]
        return self._beside.compare(
            number,
            (start.step.state, start.own),
            when,
            lambda: {call.path for call in trace.step(number).trace.callers},
            [trace.step(n).state for n in near],
            resumed,
        )

    def finish(self, script: Script, moment: str) -> None:
        """Compare what the script has made of its state since its last step."""
        if self._last is None or not self._trains:
            return
        number, trace, self._last = self._last + 1, self._trace, None
        if number in trace.numbers or paths.matches(FINAL_STATE, self._options.ignore):
            return  # if it has stopped early, the report says so
        if number == trace.final:
            step = trace.step(number)
        else:
            step = only_state(number, state_after(last := trace.step(number - 1)), last.helpers)
        start, when = self._start(script, step), "after the last step"
        given = [g for g in start.model() if not paths.matches(g.name, self._options.ignore)]
        reference = step.helpers.get(TAKEN, {}).get(TAKEN)
        at_first = paired_state(*self._states, self._pairing)
        one_type = {g.name for g in at_first if _have_one_type(g) and reference == moment}
        wrong = [
            g
            for g in given
            if g.fits and not g.identical
            if self._is_wrong(start, g, resumed=False)
            or (g.name in one_type and not _have_one_type(g))
        ]
        tensors = self._reference.structure.tensors
        ran_freely = self._if_it_trains_on is not None
        unsure = [g for g in wrong if ran_freely and not tensors[g.name].is_weight]
        unsure += start.rebuilt(given) if number == trace.final else []
        for candidate in unsure:
            self._miss(Unseen(candidate.name, f"{when}, the two scripts do not hold it alike"))
        findings = start.model_findings([g for g in wrong if g not in unsure], False, None, when)
        if number == trace.final:
            beside = self._beside_at(start, when, resumed=False)
            findings += beside.findings
            for unseen in beside.unseen if step.helpers[TAKEN][TAKEN] == moment else ():
                self._miss(unseen)
        found = {finding.tensor for finding in self._findings.values()}
        for finding in (finding for finding in findings if finding.tensor not in found):
            if reference == moment != CRASH:
                self._add_to_place(replace(finding, step=number - 1))
                continue
            kept = f"the trace has it {reference}" if reference else "the trace ends with that step"
            why = f"{moment}, it is not what the last step left in the trace, and {kept}"
            self._miss(Unseen(finding.tensor or "", why))

    def _unseen_so_far(self) -> list[Unseen]:
        """A script that is killed never comes to `finish`."""
        why = "the script was gone before the state that follows its last step could be read"
        is_due = self._trains and self._last == self._trace.numbers[-1]
        pending = is_due and not paths.matches(FINAL_STATE, self._options.ignore)
        return super()._unseen_so_far() + [Unseen(FINAL_STATE, why)] * pending


def _have_one_type(given: Given) -> bool:
    return len({stored.dtype for stored in (given.reference, given.candidate) if stored}) == 1
