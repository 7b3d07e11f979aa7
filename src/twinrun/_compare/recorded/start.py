"""The state in which a script begins a step, beside the trace's: what a resume lost."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from twinrun._compare import paths, state
from twinrun._compare.lockstep.given import finding_in, state_findings
from twinrun._compare.pairing import Pairing
from twinrun._compare.state import Given
from twinrun._judge import limits
from twinrun._judge.distance import distance
from twinrun._judge.update import changed_settings
from twinrun._report import Finding, Phase, count, some
from twinrun._script import OPTIMIZER, RATE, SCALER, SCHEDULER, Settings
from twinrun._side import BESIDE, Entry, ModelStructure, Snapshot, Stored
from twinrun._trace.trace import arranged

AT_BEGINNING = "as the step begins"

_LOST = {
    RATE: "the learning rate was not restored",
    SCHEDULER: "the learning-rate scheduler was not restored",
    SCALER: "the GradScaler was not restored",
}
_KNOWN_STATE = dict.fromkeys(("exp_avg", "moment1"), "moments were")
_KNOWN_STATE |= dict.fromkeys(("momentum_buffer", "velocity"), "momentum was")


class Moment(Protocol):
    """The reference as a step begins."""

    @property
    def number(self) -> int: ...
    @property
    def state(self) -> Snapshot: ...
    @property
    def helpers(self) -> Mapping[str, Settings]: ...


@dataclass(frozen=True)
class Start:
    step: Moment
    structure: ModelStructure  # the reference's
    own: Snapshot
    helpers: Mapping[str, Settings]
    pairing: Pairing

    @property
    def related(self) -> bool:
        """Optimizers of one kind mean the same by the names of their state."""
        return self.helpers.get(OPTIMIZER) == self.step.helpers.get(OPTIMIZER)

    def model(self) -> list[Given]:
        judged = {name: link for name, link in self.pairing.tensors.items() if link.judged}
        pairing = replace(self.pairing, tensors=judged)
        return list(state.paired_state(self.step.state, self.own, pairing))

    def rebuilt(self, model: list[Given]) -> list[Given]:
        """What only one side still has, and what both have gained and differ in, as by pruning."""
        gained = (
            Given(entry.name, stored, self.own.arrays[entry])
            for entry, stored in self.step.state.arrays.items()
            if not (
                entry.slot or entry.name in self.structure.tensors or entry.name.startswith(BESIDE)
            )
            if entry in self.own.arrays
        )
        lost = (g for g in model if (g.reference is None) != (g.candidate is None))
        return [*lost, *(g for g in gained if not g.agrees())]

    def is_far(self) -> bool:
        """Whether the typical weight, or the optimizer's typical tensor, is another altogether."""
        groups = [[*map(_apart, given)] for given in (self.model(), self.optimizer())]
        return any(statistics.median(group) > limits.DRIFT for group in groups if group)

    def optimizer(self) -> list[Given]:
        found = self._optimizer_state(self.step.state)
        return [Given(paths.join(name, slot), *pair) for _, name, slot, *pair in found]

    def _optimizer_state(
        self, reference: Snapshot
    ) -> Iterator[tuple[str, str, str, Stored | None, Stored | None]]:
        ref, cand = _slots(reference), _slots(self.own)
        for name, link in self.pairing.tensors.items() if self.related else ():
            slots = ref.get(link.names[0], []), cand.get(name, [])
            # Where both have some, state that only one keeps shows its effect in the update.
            chosen = [s for s in slots[0] if s in slots[1]] if all(slots) else slots[0] + slots[1]
            for slot in chosen if link.judged else ():
                parts = [reference.arrays.get(Entry(n, slot)) for n in link.names]
                stored = arranged(parts, link.arrange)
                yield name, link.names[0], slot, stored, self.own.arrays.get(Entry(name, slot))

    def aligned(self, reference: Snapshot) -> Snapshot:
        """The script's state, with the reference's values wherever they have a place in it."""
        arrays = dict(state.align_state(reference, self.own, self.pairing, self.structure).arrays)
        for name, _, slot, ref, cand in self._optimizer_state(reference):
            if ref and (cand is None or cand.shape == ref.shape):
                arrays[Entry(name, slot)] = ref
        return Snapshot(
            {e: stored for e, stored in arrays.items() if not e.name.startswith(BESIDE)}
        )

    def is_wrong(self, given: Given, resumed: bool) -> bool:
        """What was saved and loaded in one type is exact. Buffers may be computed anew."""
        reference, candidate, info = (
            given.reference,
            given.candidate,
            self.structure.tensors.get(given.name),
        )
        learnt = info is None or info.is_weight
        exact = (
            resumed and learnt and reference and candidate and reference.dtype == candidate.dtype
        )
        return not (given.identical if exact else given.agrees())

    def model_findings(
        self, wrong: list[Given], resumed: bool, origin: Snapshot | None, when: str = AT_BEGINNING
    ) -> list[Finding]:
        """Word what is wrong in the model. `origin` is the trace's state at step 0, if any."""
        number = self.step.number
        if not number:
            return state_findings(wrong)
        findings = []
        for learnt, noun in ((True, "weight"), (False, "buffer")):
            chosen = [g for g in wrong if self.structure.tensors[g.name].is_weight == learnt]
            if not chosen:
                continue
            first = chosen[0]
            was = origin.arrays.get(Entry(first.name)) if origin else None
            clue = "it was changed between two steps, on one side or in another way"
            clue = clue if when == AT_BEGINNING else "it was changed after the last step"
            if resumed and was and first.candidate and was.digest == first.candidate.digest:
                clue = f"the {noun} was not restored: it has the value that it had at step 0"
            elif resumed:
                clue = f"the {noun} was not restored as it was saved, or is from another run"
            more = [f"the same holds for {some(g.name for g in chosen[1:])}"] if chosen[1:] else []
            where = paths.parent(first.name)
            findings.append(finding_in(first, number, Phase.STATE, where, f" {when}", clue, *more))
        return findings

    def optimizer_finding(self, wrong: list[Given], resumed: bool) -> Finding:
        number, kind = self.step.number, self.step.helpers[OPTIMIZER]["kind"]
        lost = [g for g in wrong if g.candidate is None]
        if not lost:
            first = next((g for g in wrong if g.reference and g.reference.shape), wrong[0])
            how = "was not restored as it was saved" if resumed else "differs as the step begins"
            clue = f"{kind}'s state {how}: {count(len(wrong), 'tensor')}"
            return finding_in(first, number, Phase.STATE, None, " in the optimizer", clue)
        slots = [paths.last(g.name) for g in lost]
        what = next((text for slot, text in _KNOWN_STATE.items() if slot in slots), "state was")
        weights = count(len({paths.parent(g.name) for g in lost}), "weight")
        details = (
            f"{kind}'s {what} reset: the optimizer has no {some(slots)} for {weights}",
            "save the optimizer's state too, and load it after the optimizer is built",
        )
        return Finding(
            step=number, phase=Phase.STATE, where=None, tensor=lost[0].name, details=details
        )

    def helper_findings(self) -> list[Finding]:
        findings = []
        for name, text in _LOST.items():
            reference, candidate = self.step.helpers.get(name, {}), self.helpers.get(name, {})
            if settings := changed_settings(reference, candidate):
                findings.append(
                    Finding(
                        step=self.step.number,
                        phase=Phase.STATE,
                        where=None,
                        tensor=name,
                        details=(f"{text}: {', '.join(settings)}",),
                    )
                )
        return findings


def _apart(given: Given) -> float:
    if not (given.reference and given.candidate and given.fits):
        return math.inf
    return (
        0.0
        if given.identical
        else distance(given.candidate.load(), given.reference.load()).relative
    )


def _slots(snapshot: Snapshot) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, slot in snapshot.arrays:
        if slot:
            found.setdefault(name, []).append(slot)
    return found
