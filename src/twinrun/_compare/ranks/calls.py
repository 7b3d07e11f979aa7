"""Which of the reference's calls a rank is making, where either side has several ranks.

A call with no matched call around it brings a part of the batch. If the reference's rank of that
number has the very same part, the two are in step. Otherwise its rows are found among all.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from twinrun._compare.lockstep.calls import LOOKAHEAD, Calls
from twinrun._compare.lockstep.repacked import Unmatched
from twinrun._compare.pairing import Pairing
from twinrun._compare.ranks.pool import other_axes
from twinrun._compare.ranks.sampler_shards import Part, SamplerShards
from twinrun._compare.slots import pair_slots, same_kind
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float, is_near
from twinrun._side import (
    GRADIENT_OF,
    Array,
    Call,
    Key,
    Role,
    Shape,
    Site,
    Stored,
    on_rank,
    rank_of,
    within_rank,
)
from twinrun._trace.trace import Selection, Source, Trace, peek


class RankCalls(Calls):
    on_ranks = True

    def __init__(
        self,
        reference: Trace,
        candidate: Trace,
        pairing: Pairing,
        sizes: tuple[int, int],
        rank: int | None = None,
    ) -> None:
        """`sizes` are the two sides' counts of ranks. With `rank`, the candidate is only that."""
        super().__init__(reference, candidate, pairing)
        self._sizes, self._rank = sizes, rank
        self.parts: list[Part] = []
        self.part_of: dict[Call, Part] = {}
        self._siblings: dict[Call, Sequence[Call]] = {}  # its twin in each of the part's twins
        self._blocks: dict[tuple[int, int], int] = {}  # a rank's shard, by the count of shards

    @property
    def has_shards(self) -> bool:
        """Whether some activation is split among the ranks, as in tensor parallelism."""
        return bool(self._blocks)

    @property
    def in_step(self) -> bool:
        return self._sizes[0] == self._sizes[1] and all(part.in_step for part in self.parts)

    def is_whole(self, call: Call) -> bool:
        return self.part_of[call].in_step

    def home(self, site: Site) -> Site:
        alike = self._sizes[0] == self._sizes[1]
        return site if alike else site._replace(number=within_rank(site.number))

    def on_every_rank(self, key: Key) -> list[Key]:
        """A row-parallel layer adds up what all ranks have made of their copies of one input."""
        ranks = range(self._sizes[0]) if key.site.role in GRADIENT_OF else ()
        numbers = (on_rank(within_rank(key.site.number), rank) for rank in ranks)
        copies = (key._replace(site=key.site._replace(number=number)) for number in numbers)
        own = self._reference.get(key)
        return [
            key,
            *(
                c
                for c in copies
                if own and (s := self._reference.get(c)) and s.digest == own.digest
            ),
        ]

    def fits(self, candidate: Shape, reference: Shape) -> bool:
        shapes = (wide for _, wide in _widened(candidate, reference))
        return any(other_axes(shape, [reference]) is not None for shape in (candidate, *shapes))

    @cached_property
    def _inside(self) -> Mapping[tuple[Call, str], list[Call]]:
        found = defaultdict(list)
        for call in self._reference.callers:
            for outer in self._reference.lineage(call)[1:]:
                found[outer, call.path].append(call)
        return dict(found)

    def match(self, call: Call, inputs: Mapping[str, Array], digests: Mapping[str, bytes]) -> None:
        path = self._pairing.modules.get(call.path, "\0")
        around = (self.part_of.get(outer) for outer in self._candidate.lineage(call))
        if (part := next(filter(None, around), None)) is None:
            if calls := self._by_path.get(path):
                self.parts.append(part := self._enter(call, calls, inputs, digests))
                self._pair(call, part, part.twins)
            return
        lists = [self._inside.get((twin, path), []) for twin in part.twins]
        if not lists or len({*map(len, lists)}) > 1:
            return
        free = [other for other in lists[0] if other not in part.claimed]
        if best := self._choose(free[: 1 if part.pool else LOOKAHEAD], inputs, digests, False):
            part.claimed.add(best)
            self._pair(call, part, [calls[lists[0].index(best)] for calls in lists])

    def _pair(self, call: Call, part: Part, twins: Sequence[Call]) -> None:
        self.part_of[call], self._siblings[call] = part, twins
        if twins:
            self.matched[call] = twins[0]

    def _enter(
        self,
        call: Call,
        calls: list[Call],
        inputs: Mapping[str, Array],
        digests: Mapping[str, bytes],
    ) -> Part:
        rank = rank_of(call.number) if self._rank is None else self._rank
        earlier = [part for part in self.parts if part.rank == rank]
        taken = {twin for part in earlier for twin in part.twins}
        mine = [c for c in calls if rank_of(c.number) == rank and c not in taken]
        mine = mine if self._sizes[0] == self._sizes[1] else []
        twin = self._choose(mine[:LOOKAHEAD], inputs, digests, True)
        shaped = twin and self._have_same_shapes(inputs, twin)
        beside = Part(call, rank, [twin], in_step=True) if twin and shaped else None
        if beside and self._is_same(inputs, beside.twins[0]):
            return beside
        # A module that each batch goes through several times may get the same rows twice.
        turn = sum(part.call.path == call.path for part in earlier)
        alike = [other for other in calls if within_rank(other.number) == turn]
        part = Part(call, rank)
        if 0 < len(alike) < len(calls):
            others = [each for each in earlier if each.call.path != call.path]
            part = self._deal(part, others, alike, inputs, taken)
        if not (part.twins and part.found):
            among_all = self._deal(Part(call, rank), earlier, calls, inputs, taken)
            part = among_all if among_all.found or not part.twins else part
        same_rows = part.twins == [twin] and part.pool and part.pool.is_in_order()
        return beside if beside and (same_rows or not (part.found and part.twins)) else part

    def _deal(
        self,
        part: Part,
        earlier: Sequence[Part],
        calls: Sequence[Call],
        inputs: Mapping[str, Array],
        taken: set[Call],
    ) -> Part:
        # Equal parts are shared out among the ranks, as far as a rank can tell by itself.
        first = part.rank * len(calls) // self._sizes[1]
        turned = sorted([*calls[first:], *calls[:first]], key=taken.__contains__)
        if same := [other for other in turned if self._is_same(inputs, other)]:
            return replace(part, twins=same[:1], ambiguous=len(same) > 1)
        pairs = {
            other: (inputs[slot], [self._reference.inputs(each).get(other) for each in calls])
            for slot, other in pair_slots(
                inputs, self._reference.inputs(calls[0]), self.fits
            ).items()
        }
        return SamplerShards(part, earlier, self._sizes[1], calls).find(pairs)

    def _have_same_shapes(self, inputs: Mapping[str, Array], call: Call) -> bool:
        reference = self._reference.inputs(call)
        slots = pair_slots(inputs, reference, self.fits).items()
        alike = [
            inputs[a].shape == reference[b].shape
            for a, b in slots
            if same_kind(inputs[a], reference[b])
        ]
        return all(alike) and bool(alike or not inputs)

    def _is_same(self, inputs: Mapping[str, Array], call: Call) -> bool:
        return self._have_same_shapes(inputs, call) and all(
            is_near(candidate, reference.load(), limits.SAME_TENSOR_UNITS)
            for candidate, reference in self._shared(inputs, self._reference.inputs(call))
            if candidate.ndim
        )

    def source(self, call: Call, array: Array, key: Key, stored: Stored) -> Source | None:
        part = self.part_of[call]
        if array.shape != stored.shape and (shard := self._shard(call, array, key, stored)):
            return shard
        if part.pool is None:
            # A loss that the model returns may be scaled for another count of parts.
            alike = array.shape == stored.shape and (part.in_step or array.size > 1)
            return Source((key,)) if alike else None
        keys = [Key(Site(key.site.role, *twin), key.slot) for twin in self._siblings[call]]
        parts = [each for each in map(self._reference.get, keys) if each]
        if len(parts) < len(keys) or not array.size:
            return None
        same = array.shape == stored.shape and all(each.digest == stored.digest for each in parts)
        if same and array.size > 1 and is_near(array, stored.load(), limits.SAME_TENSOR_UNITS):
            return Source((key,))
        # Inside the model, rows may be gathered in another order, as for an expert.
        guesses = part.pool.guesses(array.shape, [each.shape for each in parts])
        search = call != part.call and (key.site.role is Role.INPUT or not guesses)
        # Indices may count a part's own rows, as in a packed sequence.
        counts = array.dtype.kind in "iu" and np.array_equal(
            np.sort(array, None), range(array.size)
        )
        rows = None if counts and call != part.call else part.pool.locate(array, parts, search)
        return Source(tuple(keys), rows) if rows else None

    def _shard(self, call: Call, array: Array, key: Key, stored: Stored) -> Source | None:
        """Find a rank's block of features or heads: the nearest, or else the one it had before."""
        part, pool = self.part_of[call], self.part_of[call].pool
        keys = tuple(Key(Site(key.site.role, *twin), key.slot) for twin in self._siblings[call])
        parts = [each for each in map(self._reference.get, keys) if each]
        shapes = [each.shape for each in parts]
        if len(parts) < len(keys) or not is_float(array.dtype):
            return None
        if pool and pool.guesses(array.shape, shapes):
            return None
        for axis, wide in _widened(array.shape, stored.shape):
            rows = next(iter(pool.guesses(wide, shapes)), None) if pool else None
            if not (rows if pool else wide == stored.shape):
                continue
            count = wide[axis] // array.shape[axis]
            blocks = np.split(_block(rows, axis, 0, 1, [peek(each) for each in parts]), count, axis)
            apart = [distance(array, np.ascontiguousarray(block)).relative for block in blocks]
            if min(apart) <= limits.SAME_SHARD:
                self._blocks[part.rank, count] = apart.index(min(apart))
            if (number := self._blocks.get((part.rank, count))) is not None:
                return Source(keys, partial(_block, rows, axis, number, count))
        return None


def _widened(shard: Shape, whole: Shape) -> Iterator[tuple[int, Shape]]:
    """Give each axis but the batch's along which a tensor may be a shard, and its whole shape."""
    for axis in reversed(range(1, len(shard))) if len(shard) == len(whole) else ():
        if 0 < shard[axis] < whole[axis] and whole[axis] % shard[axis] == 0:
            yield axis, (*shard[:axis], whole[axis], *shard[axis + 1 :])


def _block(
    rows: Selection | None, axis: int, number: int, count: int, parts: Sequence[Array]
) -> Array:
    return np.split(np.asarray(rows(parts) if rows else parts[0]), count, axis)[number]


class NoCalls(Unmatched, RankCalls):
    """The ranks run freely from the batch to the weights' gradients."""
