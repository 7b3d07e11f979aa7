"""State and batches between steps: compare them, then give the candidate the reference's."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from twinrun._compare.pairing import Pairing
from twinrun._compare.slots import pair_slots
from twinrun._judge import limits
from twinrun._judge.distance import Distance, distance, is_float, is_near, unit
from twinrun._side import Array, Entry, ModelStructure, Snapshot, Stored
from twinrun._trace.trace import Arranged, arranged


@dataclass(frozen=True)
class Given:
    """A tensor that both sides are given rather than compute. None if a side lacks it."""

    name: str
    reference: Stored | None
    candidate: Stored | None

    @property
    def identical(self) -> bool:
        return bool(self.reference and self.candidate) and len(self._digests) == 1

    @property
    def _digests(self) -> set[bytes]:
        return {stored.digest for stored in (self.reference, self.candidate) if stored}

    @property
    def fits(self) -> bool:
        if self.reference is None or self.candidate is None:
            return False
        return self.reference.shape == self.candidate.shape

    def agrees(self) -> bool:
        if self.identical or self.reference is None or self.candidate is None:
            return self.identical
        candidate, reference = self.candidate.load(), self.reference.load()
        if is_float(candidate.dtype) != is_float(reference.dtype):
            return bool(np.array_equal(candidate, reference))
        return is_near(candidate, reference, limits.START_UNITS)


def paired_state(reference: Snapshot, candidate: Snapshot, pairing: Pairing) -> Iterator[Given]:
    for name, link in pairing.tensors.items():
        ref = arranged([reference.arrays.get(Entry(n)) for n in link.names], link.arrange)
        yield Given(link.names[0], ref, candidate.arrays.get(Entry(name)))


def _by_name(batch: Snapshot) -> dict[str, Stored]:
    return {entry.name: stored for entry, stored in batch.arrays.items()}


def paired_batch(reference: Snapshot, candidate: Snapshot) -> list[Given]:
    ref, cand = _by_name(reference), _by_name(candidate)
    slots = {twin: slot for slot, twin in pair_slots(cand, ref).items()}
    given = [Given(name, stored, cand.get(slots.get(name, "\0"))) for name, stored in ref.items()]
    return given + [Given(name, None, cand[name]) for name in cand if name not in slots.values()]


def align_batch(reference: Snapshot, candidate: Snapshot) -> Snapshot:
    ref = _by_name(reference)
    slots = pair_slots(_by_name(candidate), ref)
    shared = {Entry(slot): ref[twin] for slot, twin in slots.items()}
    return replace(candidate, arrays={**candidate.arrays, **shared})


def distance_between(reference: Stored | None, candidate: Stored | None) -> Distance | None:
    """Measure a distance, or give None unless both are there, in one shape, and of floats."""
    if not (
        reference and candidate and reference.shape == candidate.shape and is_float(reference.dtype)
    ):
        return None
    return distance(candidate.load(), reference.load())


def _unit_of(stored: Stored) -> float:
    return unit(stored.dtype) if is_float(stored.dtype) else 0.0


def _usual_unit(state: Snapshot, structure: ModelStructure) -> float:
    """The rounding unit of most of a model's weights. With no weights, any type is usual."""
    elements: Counter[float] = Counter()
    for name, info in structure.tensors.items():
        if info.is_weight and (weight := state.arrays.get(Entry(name))):
            elements[_unit_of(weight)] += math.prod(weight.shape)
    return max(elements, key=elements.__getitem__, default=math.inf)


def align_state(
    reference: Snapshot, candidate: Snapshot, pairing: Pairing, structure: ModelStructure
) -> Snapshot:
    """Weights and buffers are replaced outright. Other state is, if it is plainly the same."""
    slots: dict[str, list[str]] = {}
    for entry in reference.arrays:
        slots.setdefault(entry.name, []).append(entry.slot)
    arrays, usual = dict(candidate.arrays), _usual_unit(reference, structure)
    for entry, cand in candidate.arrays.items():
        if (link := pairing.link(entry.name, structure)) is None:
            continue
        # Another optimizer may keep the same state under another name.
        others = [slot for slot in slots.get(link.names[0], ()) if slot and slot != entry.slot]
        for slot in [entry.slot, *others] if entry.slot else [""]:
            parts = [reference.arrays.get(Entry(name, slot)) for name in link.names]
            fit = all(part and len(part.shape) == len(cand.shape) for part in parts)
            ref = arranged(parts, link.arrange) if fit or not entry.slot else None
            if ref is None or ref.shape != cand.shape:
                continue
            if not entry.slot and _unit_of(ref) > max(usual, _unit_of(cand), limits.FLOAT32):
                continue  # what the reference loses by keeping it so narrow has to show
            outright = not entry.slot and entry.name in pairing.tensors
            if (
                outright
                or ref.digest == cand.digest
                or is_near(cand.load(), ref.load(), limits.SAME_TENSOR_UNITS)
            ):
                arrays[entry] = ref
                break
    return replace(candidate, arrays=arrays)


def nudged(
    snapshot: Snapshot, names: Mapping[str, object], attempt: int, grain: float, by: float
) -> Snapshot:
    """Move each named float tensor a little, the same way at every read. Whole numbers stay."""

    def nudge(stored: Stored, number: int) -> Stored:
        share = max(by, limits.NUDGE_UNITS * max(unit(stored.dtype), grain))

        def move(values: Array) -> Array:
            noise = np.random.default_rng([attempt, number]).random(values.shape, np.float32)
            moved = (values * (1 + share * (2 * noise - 1))).astype(values.dtype)
            return np.where(values == np.round(values), values, moved)

        return Arranged([stored], lambda parts: move(parts[0]))

    arrays = {
        entry: nudge(stored, number)
        if entry.name in names and not entry.slot and is_float(stored.dtype)
        else stored
        for number, (entry, stored) in enumerate(snapshot.arrays.items())
    }
    return replace(snapshot, arrays=arrays)
