"""A script's batch, which is never seen whole: what enters the model, and what the loss reads."""

import math
from collections.abc import Mapping
from dataclasses import replace

from twinrun._compare.lockstep import repacked
from twinrun._compare.lockstep.calls import Calls
from twinrun._compare.lockstep.follower import Follower
from twinrun._compare.lockstep.given import finding_in
from twinrun._compare.slots import pair_slots, same_kind
from twinrun._compare.state import Given
from twinrun._judge import limits
from twinrun._report import Finding, Phase, count
from twinrun._script import Program
from twinrun._side import Array, Call, Key, Role, Stored
from twinrun._trace.trace import Arranged, Source, Trace


def inputs_of(trace: Trace) -> dict[Key, Stored]:
    keys = (Key(site, slot) for site, slots in trace.sites.items() for slot in slots)
    return {key: stored for key in keys if key in trace.given and (stored := trace.get(key))}


def _first_inputs(trace: Trace) -> list[Stored]:
    """The first input of the first module that is called, in each of its calls."""
    given = [(key, stored) for key, stored in inputs_of(trace).items() if stored.shape]
    first = [(key.site.path, key.slot) for key, _ in given[:1]]
    return [stored for key, stored in given if [(key.site.path, key.slot)] == first]


def differ_in_layout(reference: Trace, candidate: Trace, trains: bool) -> bool:
    """Whether two steps were given the same data, padded, packed or cached otherwise."""
    ref, cand = _first_inputs(reference), _first_inputs(candidate)
    if [stored.digest for stored in ref] == [stored.digest for stored in cand]:
        return False
    a, b = ([stored.load() for stored in side] for side in (ref, cand))
    is_cached = not trains and bool(a and b) and repacked.continues(a[0], b[0])
    return is_cached or repacked.is_repacked(a, b)


class PastTheCache(Calls):
    """Where only one side has a cache, steers no layer, so that the cache stays the script's own.

    The model's results are still replaced, so that rounding cannot make it pick another token.
    """

    _is_cached = False

    def match(self, call: Call, inputs: Mapping[str, Array], digests: Mapping[str, bytes]) -> None:
        twins = self._by_path.get(self._pairing.modules.get(call.path, "\0"), [])
        if self._candidate.callers[call] is None and len(twins) == 1:
            reference = self._reference.inputs(twins[0])
            shared = (slot for slot in inputs if slot in reference and inputs[slot].ndim > 1)
            if any(repacked.continues(inputs[slot], reference[slot].load()) for slot in shared):
                self._is_cached, self.matched[call] = True, twins[0]
        if not self._is_cached:
            super().match(call, inputs, digests)

    def source(self, call: Call, array: Array, key: Key, stored: Stored) -> Source | None:
        if self._is_cached and key.site.role is Role.INPUT:
            return None
        return super().source(call, array, key, stored)


def with_clues(
    finding: Finding, reference: Trace, candidate: Trace, batches: Mapping[int, set[bytes]]
) -> Finding:
    """Add clues to a finding. `batches` has the digests of each recorded step's inputs."""
    digests = {stored.digest for stored in inputs_of(candidate).values()} - batches[finding.step]
    steps = [number for number, reference in batches.items() if digests and digests <= reference]
    calls = [len({key.site for key in trace.given}) for trace in (candidate, reference)]
    if calls[0] != calls[1] and not steps:
        text = (
            f"the model is given {count(calls[0], 'batch', 'batches')} in this step, and in the "
            f"reference {calls[1]:,}: look at accumulation, or for a trial call without no_grad()"
        )
        return replace(finding, details=(*finding.details, text))
    if not steps:
        return finding
    number = min(steps, key=lambda number: abs(number - finding.step))
    text = f"the batch at step {finding.step} is the one from step {number}"
    return replace(finding, details=(text, *finding.details[:1]), pattern=None)


def misshapen(step: int, reference: Trace, cand: Trace, follower: Follower) -> Finding | None:
    """Such a batch cannot be replaced, so nothing after it can be judged."""
    if split := follower.calls.split:
        rows, ref = split.rows
        text = f"the step has {count(rows, 'row')} in all, and the reference's has {ref:,}"
        details = text, "look at the batch size, and at the number of batches in one update"
        finding = Finding(step=step, phase=Phase.DATA, where=None, details=details)
        return None if rows % ref == 0 and rows >= ref else finding
    first = [next(iter(inputs_of(trace)), None) for trace in (cand, reference)]
    if first[0] is None or first[1] is None or first[0].site.call not in follower.calls.matched:
        return None
    slots, ref_slots = cand.sites[first[0].site], reference.sites[first[1].site]
    for slot, twin in pair_slots(slots, ref_slots, lambda a, b: len(a) == len(b)).items():
        given = Given(f"input {twin}", ref_slots[twin], slots[slot])
        # A static cache takes its mask whole, with a row for each query.
        is_expanded = (
            "mask" in twin and len({len(s.shape) for s in (ref_slots[twin], slots[slot]) if s}) > 1
        )
        if not (given.fits or is_expanded):
            return finding_in(given, step, Phase.DATA, None, "")
    return None


def with_shared_targets(reference: Program, cand: Program) -> Program:
    """Targets are made before the tape begins, so float64 would keep their rounding."""
    constants = [*cand.constants]
    ref = [reference.constants[index] for index in reference.targets]
    digests = {target.digest for target in ref}
    for index in (i for i in cand.targets if constants[i].digest not in digests):
        mine = constants[index]
        alike = (t for t in ref if (t.shape, t.dtype) == (mine.shape, mine.dtype))
        constants[index] = next((t for t in alike if Given("", t, mine).agrees()), mine)
    return replace(cand, constants=constants)


def may_be_rounding(finding: Finding, precision: float) -> bool:
    """Say whether rounding may explain a batch that a whole network made, such as a teacher."""
    line = min(limits.PLAUSIBLE_UNITS * precision, limits.STALE_SHARE)
    return finding.error is not None and finding.error <= line


def target_finding(step: int, wrong: Given) -> Finding:
    clue = "the model's inputs agree; this is a tensor that only the loss reads"
    return finding_in(wrong, step, Phase.DATA, None, "", clue)


def wrong_targets(reference: Program, cand: Program, trace: Trace) -> list[Given]:
    """Two losses may flatten one target in two ways, so only the values count."""
    rows = next((stored.shape[0] for stored in inputs_of(trace).values() if stored.shape), 1)
    ref, mine = (
        [
            Arranged([stored], lambda parts: parts[0].reshape(-1))
            for stored in (program.constants[index] for index in program.targets)
            if (size := math.prod(stored.shape)) > 1 and size % max(rows, 1) == 0
        ]
        for program in (reference, cand)
    )
    for target in ref:
        alike = [
            other for other in mine if other.shape == target.shape and same_kind(other, target)
        ]
        if alike and not any(Given("", target, other).agrees() for other in alike):
            return [Given("the target", target, alike[0])]
    return []
