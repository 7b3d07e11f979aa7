"""One rank in lockstep with a trace. It judges its state itself, and writes down all the rest."""

from functools import partial

from twinrun._compare import paths
from twinrun._compare.beside import Compared
from twinrun._compare.lockstep.follower import Follower, Scope
from twinrun._compare.pairing import Model, Pairing
from twinrun._compare.ranks.draws import SharedDraws
from twinrun._compare.ranks.view import View
from twinrun._compare.recorded.lineup import state_after
from twinrun._compare.recorded.lockstep import Replayed
from twinrun._compare.recorded.played import Both
from twinrun._compare.recorded.recording import Writing
from twinrun._compare.recorded.start import Start
from twinrun._compare.sides import Options
from twinrun._compare.state import Given
from twinrun._judge.verdict import Evidence, conclude
from twinrun._messages import Note
from twinrun._report import Finding, Phase, Report
from twinrun._script import Drawn, Script, Steering, Taken
from twinrun._side import Entry, Snapshot
from twinrun._trace.codec import Step

# A training step writes these and does not read them, so only rank 0's ever matter.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Following(Replayed):
    def __init__(
        self, view: View, script: Script, first: int, options: Options, writing: Writing
    ) -> None:
        self._view, self._writing = view, writing
        super().__init__(view, script, first, options)
        self._rank, self._ranks = script.team.rank, script.team.size
        self._steering: tuple[Step, Follower] | None = None
        self._left = Snapshot({})
        self._awaited: tuple[Script, Step] | None = None

    def _pair(self, reference: Model, candidate: Model) -> Pairing:
        return self._view.pairing if self._view.is_stage else super()._pair(reference, candidate)

    def begin(self, script: Script, number: int) -> Steering:
        self.check_arrivals()
        step = self._view.step(number)
        self._hand_over(script, self._arrive(script, step), step.state)
        writing, handed = self._writing.begin(script, number), dict[int, Drawn]()
        joined, ranks, rank = self._view.joined(number), self._ranks, self._rank
        calls = partial(SharedDraws, joined=joined, ranks=ranks, rank=rank, handed=handed)
        structure, store = self._reference.structure, self._writing.store
        follower = Follower(step.trace, structure, self._pairing, Scope(), store, {}, True, calls)
        self._steering = step, follower
        return Steering(Both(writing.hook, follower), writing.keep, handed)

    def _is_wrong(self, start: Start, given: Given, resumed: bool) -> bool:
        """Between steps, DDP gives every rank the buffers of rank 0, and FSDP does not."""
        info, entry = start.structure.tensors.get(given.name), Entry(given.name)
        wrong = super()._is_wrong(start, given, resumed)
        if not wrong or not info or info.is_weight:
            return wrong

        def is_in(state: Snapshot) -> bool:
            return Given("", state.arrays.get(entry), given.candidate).identical

        steps = self._view.joined(start.step.number).steps
        unread = paths.last(given.name) in _STATISTICS
        if self._rank and unread and (is_in(self._left) or is_in(steps[0].state)):
            self.note(
                Note.RANK_COPIES_DIFFER(
                    "only one side gives every rank the buffers of rank 0 between steps"
                )
            )
            return False
        if resumed and any(is_in(step.state) for step in steps):
            self.note(
                Note.RANK_COPIES_DIFFER(
                    "each rank had buffers of its own, such as BatchNorm's statistics, and the "
                    "checkpoint kept another rank's: broadcast them from rank 0 before saving"
                )
            )
        return True

    def _beside_at(self, start: Start, when: str, resumed: bool) -> Compared:
        """An average of the weights is often kept on rank 0 alone."""
        outcome = super()._beside_at(start, when, resumed)
        return Compared(handed=outcome.handed) if self._rank else outcome

    def end(self, script: Script, taken: Taken) -> None:
        assert self._steering
        (step, follower), self._steering = self._steering, None
        self._writing.end(step.number, taken)
        self._tally.steps += 1
        self._compare_draws(step, taken, whole=follower.calls.in_step)
        # What an owner has still to send is left alone, and is compared as the next step begins.
        after = state_after(step).arrays.items()
        self._left = Snapshot({e: stored for e, stored in after if e.name not in self._view.others})
        self._hand_over(script, self._start(script, step), self._left)
        self._awaited = (script, step) if self._view.others else None
        self._last = step.number

    def finish(self, script: Script, moment: str) -> None:
        self.check_arrivals()
        if not any(phase is Phase.UPDATE for phase, _ in self._findings):
            super().finish(script, moment)

    def check_arrivals(self) -> None:
        """Since the step, the script may have loaded other weights, but hardly the old ones."""
        if self._awaited is None:
            return
        (script, step), self._awaited = self._awaited, None
        after = state_after(step).arrays
        for given in self._start(script, step).model():
            before = step.state.arrays.get(entry := Entry(given.name))
            changed = not Given("", before, after.get(entry)).identical
            is_weight = self._reference.structure.tensors[given.name].is_weight
            if is_weight and changed and given.identical:
                details = (
                    f"{given.name} still has the value from before the step",
                    "an optimizer on this rank must hold it, or its owner must broadcast it",
                )
                where, phase = paths.parent(given.name), Phase.UPDATE
                self._add_to_place(
                    Finding(
                        step=step.number,
                        phase=phase,
                        where=where,
                        tensor=given.name,
                        details=details,
                    )
                )
                return

    def conclusion(self, name: str) -> Report:
        """What this rank adds to the answer."""
        evidence = Evidence(
            findings=tuple(self._findings.values()),
            doubts=self._doubts,
            unseen=self._unseen,
            bits_differ=self._tally.bits_differ,
        )
        notes = *self._candidate.notes, *self._notes
        return conclude(name, evidence, self._tally.coverage((), ()), notes)
