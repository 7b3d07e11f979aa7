"""Whether the ranks' parts, taken together, are the reference's batch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinrun._compare.ranks.sampler_shards import Part
from twinrun._report import Finding, Phase, count, on_ranks, rank_names
from twinrun._side import Call, Key, Role, Site
from twinrun._trace.trace import Trace

_SAMPLER = (
    "give each rank its own rows, as DistributedSampler does, with one seed for all ranks, and "
    "call set_epoch()"
)
_MIXES = "the step mixes the rows before it calls the model, so they depend on the split"
_NOISE = (
    "noise that is drawn before the model is called is part of the batch: seed it by the sample"
)


@dataclass(frozen=True)
class Batch:
    """The rows of each rank and of the reference, each known by its values."""

    candidate: dict[int, list[object]]
    reference: Counter[object]
    noun: str
    strangers: Sequence[int]  # ranks with rows that the reference lacks
    shapeless: bool  # some inputs have no shape in common with the reference's
    ambiguous: bool  # some may have been taken for equal ones with other targets

    @property
    def total(self) -> Counter[object]:
        return Counter(row for rows in self.candidate.values() for row in rows)

    @property
    def times(self) -> float:
        return self.total.total() / max(self.reference.total(), 1)

    def sizes(self) -> str:
        ranks: dict[int, list[int]] = {}
        for rank, rows in self.candidate.items():
            ranks.setdefault(len(rows), []).append(rank)
        return ", ".join(f"{count(n, self.noun)} on {rank_names(r)}" for n, r in ranks.items())

    @property
    def is_uneven(self) -> bool:
        return len({*map(len, self.candidate.values())}) > 1 and not self.shapeless


def batch_of(parts: Sequence[Part], reference: Trace, path: str) -> Batch:
    """`parts` are the calls of the first module that the candidate calls, which is `path`."""
    pooled = next((part for part in parts if part.pool), None)

    def rows_of(call: Call) -> list[object]:
        site = Site(Role.INPUT, *call)
        if pooled and pooled.pool and (stored := reference.get(Key(site, pooled.slot))):
            return [hash(row.tobytes()) for row in np.moveaxis(stored.load(), pooled.pool.axis, 0)]
        return [tuple(s.digest for s in reference.sites.get(site, {}).values() if s)]

    rows = {call: rows_of(call) for call in reference.callers if call.path == path}
    by_rank: dict[int, list[object]] = {}
    for part in parts:
        found = [row for twin in part.twins for row in rows[twin]]
        by_rank.setdefault(part.rank, []).extend(
            [found[index % len(found)] for index in part.pool.samples] if part.pool else found
        )
    return Batch(
        dict(sorted(by_rank.items())),
        Counter(row for found in rows.values() for row in found),
        "row" if pooled else "part",
        [part.rank for part in parts if not part.found],
        any(not part.twins for part in parts),
        any(part.ambiguous for part in parts),
    )


def wrong_batch(step: int, batch: Batch, has_sampler: bool) -> Finding | None:
    advice = [_SAMPLER, _NOISE] if has_sampler else [_MIXES]
    candidate, reference, noun = batch.total, batch.reference, batch.noun
    size = count(candidate.total(), noun)
    totals = f"the step has {size} in all, and the reference's {reference.total():,}"
    sizes = [] if batch.times == 1 else [f"{totals}: is the batch size given for one rank?"]
    if batch.strangers:
        if max(reference.values()) > 1 and len({*reference.values()}) == 1:
            sizes = ["in the reference every row comes more than once: have its ranks one shard?"]
        details = "it has rows that the reference's batch does not", *(sizes or advice)
        return _finding(step, batch.strangers, *details)
    if batch.shapeless or all(
        candidate[r] * reference.total() == n * candidate.total() for r, n in reference.items()
    ):
        return None
    seen: Counter[object] = Counter()
    repeats = []
    for rank, rows in batch.candidate.items():
        seen.update(rows)
        repeats += [rank] if any(seen[row] > reference[row] for row in rows) else []
    missing = (reference - candidate).total()
    lost = [f"{missing:,} of the reference's {count(reference.total(), noun)} are on no rank"]
    if not repeats:
        return _finding(step, batch.candidate, *lost, *sizes)
    shard = Counter(batch.candidate[repeats[0]])
    if (
        len(same := [rank for rank, other in batch.candidate.items() if Counter(other) == shard])
        > 1
    ):
        text = f"{rank_names(same)} have the same shard of the batch"
        return _finding(step, repeats, text, *lost[: bool(missing)], advice[0])
    text = f"{count((candidate - reference).total(), noun)} came more often than in the reference"
    padding = "DistributedSampler repeats rows to fill the ranks, unless it has drop_last=True"
    return _finding(step, repeats, text, *(lost if missing else [padding]))


def _finding(step: int, ranks: Sequence[int] | dict[int, list[object]], *details: str) -> Finding:
    return on_ranks(Finding(step=step, phase=Phase.DATA, where=None, details=details), ranks)
