"""Which of the reference's samples a rank was dealt, where no one of its calls has just those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from twinrun._compare.ranks.pool import Pool, best_rows, other_axes
from twinrun._compare.slots import same_kind
from twinrun._side import Array, Call, Stored, rank_of
from twinrun._trace.trace import Selection, peek

# Of an input whose shape is the same on both sides, these may be the batch's axis.
_BATCH_AXES = (0, 1)


@dataclass
class Part:
    """A call that brings some of the batch."""

    call: Call
    rank: int
    twins: Sequence[Call] = ()  # the reference's calls that have its rows; none if no shape fits
    pool: Pool | None = None  # None if it has all the rows of its one twin, in their order
    slot: str = ""  # the twins' input by which the pool's rows were found
    found: bool = True  # the values bear that out
    ambiguous: bool = False  # other rows of the reference have the same inputs
    in_step: bool = False
    claimed: set[Call] = field(default_factory=set)
    drawn: set[int] = field(default_factory=set)


class _Way(NamedTuple):
    slot: str
    axis: int
    candidate: Array
    reference: list[Stored]

    def merit(self) -> tuple[bool, int, int]:
        """It has a batch's axis, that is the first, and its rows are easy to tell apart."""
        others = {(each.shape, each.digest) for each in self.reference}
        varies = len(others) > 1 or self.candidate.shape != self.reference[0].shape
        return varies, -self.axis, _distinct_rows(self.candidate, self.axis)


def _distinct_rows(array: Array, axis: int) -> int:
    return len({row.tobytes() for row in np.moveaxis(array, axis, 0)})


def _deals(rank: int, ranks: int, done: int, size: int, total: int) -> list[Array]:
    """A rank's next rows as samplers deal them: in blocks, in turns, or whole batches in turns."""
    every_row = np.arange(size)
    in_turns = rank + (done + every_row) * ranks
    return [
        rank * (total // ranks) + done + every_row,
        in_turns,
        done * ranks + rank * size + every_row,
    ]


@dataclass(frozen=True)
class SamplerShards:
    part: Part
    earlier: Sequence[Part]  # of its rank
    ranks: int
    calls: Sequence[Call]  # the reference's of the same module, rank by rank

    def find(self, inputs: Mapping[str, tuple[Array, Sequence[Stored | None]]]) -> Part:
        """`inputs` has, by the reference's name, the part's own and that of each of `calls`."""
        ways = []
        for slot, (candidate, parts) in inputs.items():
            reference = [each for each in parts if each and same_kind(candidate, each)]
            axes = other_axes(candidate.shape, [each.shape for each in reference])
            if axes is not None and len(reference) == len(parts) and candidate.size:
                ways += [
                    _Way(slot, axis, candidate, reference)
                    for axis in axes or _BATCH_AXES[: candidate.ndim]
                ]
        ways.sort(key=_Way.merit, reverse=True)
        guessed = self.part
        for way in (way for way in ways if way.slot == ways[0].slot):
            size, sizes = (
                way.candidate.shape[way.axis],
                [each.shape[way.axis] for each in way.reference],
            )
            guesses = [Selection(way.axis, rows) for rows in self._usual(size, sizes)]
            search = [way.axis] if size <= sum(sizes) else []
            if rows := best_rows(way.candidate, way.reference, guesses, search):
                found = self._with_rows(sizes, rows, way.slot)
                return replace(found, ambiguous=_is_ambiguous(way, rows, guesses))
            if not guessed.twins and any(sizes):
                guessed = replace(self._with_rows(sizes, guesses[0], way.slot), found=False)
        return guessed

    def _usual(self, size: int, sizes: list[int]) -> list[Array]:
        """The rows of the rank's call before, and those that the two sides' samplers might give."""
        part, total = self.part, max(sum(sizes), 1)
        pools = [(p, p.pool) for p in self.earlier if p.pool]
        done = sum(len(pool.samples) for p, pool in pools if p.call.path == part.call.path)
        dealt = [rows % total for rows in _deals(part.rank, self.ranks, done, size, total)]
        found = [places[rows] for places in self._places(sizes) for rows in dealt]
        for before, pool in pools[-1:]:
            if before.call.path != part.call.path and len(pool.samples) == size:
                starts = {c.number: sum(sizes[:n]) for n, c in enumerate(self.calls)}
                spans = zip(before.twins, pool.sizes, strict=True)
                rows = np.concatenate([starts.get(t.number, 0) + np.arange(n) for t, n in spans])
                found.insert(0, rows[pool.samples] % total)
        return [np.array(rows) for rows in dict.fromkeys(tuple(rows) for rows in found)]

    def _places(self, sizes: list[int]) -> list[Array]:
        """Find where each sample lies among the reference's, for each way to deal the batch."""
        ranks, total = [rank_of(call.number) for call in self.calls], max(sum(sizes), 1)
        done = [
            sum(size for r, size in zip(ranks[:n], sizes, strict=False) if r == rank)
            for n, rank in enumerate(ranks)
        ]
        each = zip(ranks, done, sizes, strict=True)
        deals = [_deals(rank, len({*ranks}), before, size, total) for rank, before, size in each]
        orders = (np.concatenate(way) for way in zip(*deals, strict=True))
        whole = [np.argsort(order) for order in orders if len({*order % total}) == total]
        return whole or [np.arange(total)]

    def _with_rows(self, sizes: list[int], rows: Selection, slot: str) -> Part:
        """Keep only the reference's calls that have some of the rows."""
        owners = np.repeat(np.arange(len(sizes)), sizes)
        used = np.unique(owners[rows.index])
        places = np.cumsum(np.isin(owners, used)) - 1
        pool = Pool(rows.axis, [sizes[number] for number in used], places[rows.index])
        return replace(self.part, twins=[self.calls[n] for n in used], pool=pool, slot=slot)


def _is_ambiguous(way: _Way, rows: Selection, guesses: Sequence[Selection]) -> bool:
    """If just one of the usual deals fits, that tells equal rows apart."""
    parts = [peek(each) for each in way.reference]
    whole = np.concatenate(parts, way.axis)
    if _distinct_rows(whole, way.axis) == whole.shape[way.axis]:
        return False
    fitting = [guess for guess in guesses if np.array_equal(guess(parts), rows(parts))]
    return len(fitting) != 1
