"""At which step of a trace a script begins."""

from collections import Counter
from collections.abc import Mapping

from twinrun._compare import state
from twinrun._compare.pairing import Model, pair
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._script import TAKEN, Settings
from twinrun._side import Entry, ModelStructure, Role, Snapshot, Stored
from twinrun._trace.codec import Step
from twinrun._trace.folder import Reader, Steps
from twinrun._trace.store import digest_of_bytes


def weights_digest(snapshot: Snapshot, structure: ModelStructure) -> str:
    """Give a digest that is equal for the same weights, whatever their names."""
    names = (name for name, info in structure.tensors.items() if info.is_weight)
    found = (snapshot.arrays.get(Entry(name)) for name in names)
    return digest_of_bytes(b"".join(sorted(s.digest for s in found if s))).hex()


def state_after(step: Step) -> Snapshot:
    arrays: dict[Entry, Stored] = dict(step.state.arrays)
    for site, slots in step.trace.sites.items():
        if site.role in (Role.AFTER_UPDATE, Role.FINAL):
            arrays |= {Entry(site.path, slot): stored for slot, stored in slots.items() if stored}
    return Snapshot(arrays)


def _updates(snapshot: Snapshot) -> int:
    """The optimizer's own count of its steps, if it keeps one."""
    counts = (s.load() for e, s in snapshot.arrays.items() if e.slot == "step" and not s.shape)
    return max((int(count) for count in counts if 0 <= count < 2**53), default=0)


def first_step(
    trace: Steps, candidate: Snapshot, structure: ModelStructure, mapping: Mapping[str, str]
) -> int:
    """Find the script's first step, which may lie before the trace's steps, or after them."""
    numbers, reference = trace.numbers, trace.header.structure
    starts = {number: trace.step(number).state for number in numbers}
    starts[numbers[-1] + 1] = state_after(trace.step(numbers[-1]))
    weights, updates = weights_digest(candidate, structure), _updates(candidate)
    same = [n for n, start in starts.items() if weights_digest(start, reference) == weights]
    counted = [n for n, start in starts.items() if updates and _updates(start) == updates]
    if same and not (counted and set(same).isdisjoint(counted)):
        # The weights stand still while the learning rate is 0, and in inference.
        return max(same, key=lambda number: _shared(starts[number], candidate))
    if counted:
        return counted[0]
    if updates and (latest := _updates(starts[numbers[-1] + 1])):
        return max(numbers[-1] + 1 + updates - latest, 0)
    if weights == trace.header.origin:
        return 0
    models = Model(reference, starts[numbers[0]], list), Model(structure, candidate, list)
    pairing = pair(*models, mapping)
    apart = {
        number: sum(map(_apart, state.paired_state(start, candidate, pairing)))
        for number, start in starts.items()
    }
    nearest = min(apart, key=apart.__getitem__)
    return nearest if apart[nearest] * limits.NEARER < apart[numbers[0]] else numbers[0]


def _shared(first: Snapshot, second: Snapshot) -> int:
    a, b = (Counter(s.digest for s in snapshot.arrays.values()) for snapshot in (first, second))
    return (a & b).total() - abs(a.total() - b.total())


def _apart(given: state.Given) -> float:
    reference, candidate = given.reference, given.candidate
    if (
        not (reference and candidate and given.fits and is_float(reference.dtype))
        or given.identical
    ):
        return 0.0
    return min(distance(candidate.load(), reference.load()).relative, 1.0)


def ending_of(trace: Reader) -> Settings:
    """When the state after the last step was taken, and whether that was the script's last."""
    return {} if trace.final is None else trace.parts[0].step(trace.final).helpers.get(TAKEN, {})
