"""Which of the reference's calls a rank is making, where either side has several ranks.

A call with no matched call around it brings a part of the batch. If the reference's rank of that
number has the very same part, the two are in step. Otherwise its rows are found among all.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from twinrun._drivers.pairing import Pairing
from twinrun._drivers.ranks.pool import Pool, best_rows, other_axes
from twinrun._drivers.slots import pair_slots, same_kind
from twinrun._drivers.tapped.calls import LOOKAHEAD, Calls
from twinrun._judge import limits
from twinrun._judge.distance import is_near
from twinrun._side import Array, Call, Key, Role, Shape, Site, Stored, rank_of, within_rank
from twinrun._trace.trace import Selection, Source, Trace

# Of an input whose shape is the same on both sides, these may be the batch's axis.
_BATCH_AXES = (0, 1)


@dataclass
class Part:
    call: Call
    rank: int
    twins: Sequence[Call] = ()  # the reference's calls that have its rows; none if it has no shape
    pool: Pool | None = None  # None if it has all the rows of its one twin, in their order
    slot: str = ""  # the twins' input by which the pool's rows were found
    found: bool = True  # the values bear that out
    in_step: bool = False
    claimed: set[Call] = field(default_factory=set)
    drawn: set[int] = field(default_factory=set)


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

    @property
    def in_step(self) -> bool:
        return self._sizes[0] == self._sizes[1] and all(part.in_step for part in self.parts)

    def is_whole(self, call: Call) -> bool:
        return self.part_of[call].in_step

    def home(self, site: Site) -> Site:
        alike = self._sizes[0] == self._sizes[1]
        return site if alike else site._replace(number=within_rank(site.number))

    def fits(self, own: Shape, theirs: Shape) -> bool:
        return other_axes(own, [theirs]) is not None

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
        taken = {twin for part in self.parts if part.rank == rank for twin in part.twins}
        mine = [c for c in calls if rank_of(c.number) == rank and c not in taken]
        mine = mine if self._sizes[0] == self._sizes[1] else []
        twin = self._choose(mine[:LOOKAHEAD], inputs, digests, True)
        if twin and not all(
            a.shape == b.shape for a, b in self._shared(inputs, self._inputs(twin))
        ):
            twin = None
        beside = Part(call, rank, [twin], in_step=True) if twin else None
        if beside and self._is_same(inputs, beside.twins[0]):
            return beside
        # Equal parts are shared out among the ranks, as far as a rank can tell by itself.
        first = rank * len(calls) // self._sizes[1]
        for other in sorted([*calls[first:], *calls[:first]], key=taken.__contains__):
            if self._is_same(inputs, other):
                return Part(call, rank, [other])
        part = self._look_for_rows(Part(call, rank), calls, inputs)
        same_rows = part.twins == [twin] and part.pool and _is_in_order(part.pool)
        return beside if beside and (same_rows or not (part.found and part.twins)) else part

    def _is_same(self, inputs: Mapping[str, Array], call: Call) -> bool:
        shared = self._shared(inputs, self._inputs(call))
        return (
            bool(shared or not inputs)
            and all(
                is_near(own, theirs.load(), limits.SAME_TENSOR_UNITS)
                for own, theirs in shared
                if own.ndim and own.shape == theirs.shape
            )
            and all(own.shape == theirs.shape for own, theirs in shared)
        )

    def _look_for_rows(self, part: Part, calls: list[Call], inputs: Mapping[str, Array]) -> Part:
        ways: list[tuple[bool, int, int, str, Array, list[Stored]]] = []
        for slot, other in pair_slots(inputs, self._inputs(calls[0]), self.fits).items():
            own, parts = inputs[slot], [self._inputs(call).get(other) for call in calls]
            stored = [each for each in parts if each and same_kind(own, each)]
            axes = other_axes(own.shape, [each.shape for each in stored])
            if axes is None or len(stored) < len(calls) or not own.size:
                continue
            varies = bool(axes) or len({each.digest for each in stored}) > 1
            for axis in axes or _BATCH_AXES[: own.ndim]:
                ways.append((varies, -axis, _distinct_rows(own, axis), other, own, stored))
        # The input whose rows are the easiest to tell apart comes first.
        ways.sort(key=lambda way: way[:3], reverse=True)
        guessed = part
        for _, axis, _, slot, own, stored in (w for w in ways if w[3] == ways[0][3]):
            axis, sizes = -axis, [each.shape[-axis] for each in stored]
            guesses = self._usual_rows(part, calls, axis, own.shape[axis], sizes)
            rows = best_rows(own, stored, guesses, [axis] if own.shape[axis] <= sum(sizes) else [])
            if rows:
                return _with_rows(part, calls, sizes, rows, slot, found=True)
            if not guessed.twins and any(sizes):
                guessed = _with_rows(part, calls, sizes, guesses[0], slot, found=False)
        return guessed

    def _usual_rows(
        self, part: Part, calls: list[Call], axis: int, size: int, sizes: list[int]
    ) -> list[Selection]:
        """Those of the rank's call before, or as samplers deal them: in blocks, or in turns."""
        rank, ranks, total = part.rank, self._sizes[1], max(sum(sizes), 1)
        earlier = [p for p in self.parts if p.rank == rank and p.pool]
        done = sum(len(p.pool.samples) for p in earlier if p.pool and p.call.path == part.call.path)
        own = np.arange(size)
        orders = [
            rank * (total // ranks) + done + own,
            rank + (done + own) * ranks,
            done * ranks + rank * size + own,
        ]
        before = earlier[-1] if earlier and earlier[-1].call.path != part.call.path else None
        if before and before.pool and len(before.pool.samples) == size:
            starts = dict(
                zip((call.number for call in calls), np.cumsum([0, *sizes]), strict=False)
            )
            places = zip(before.twins, before.pool.sizes, strict=True)
            rows = [starts.get(twin.number, 0) + np.arange(length) for twin, length in places]
            orders.insert(0, np.concatenate(rows)[before.pool.samples])
        return [Selection(axis, order % total) for order in orders]

    def source(self, call: Call, array: Array, key: Key, stored: Stored) -> Source | None:
        part = self.part_of[call]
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
        rows = part.pool.locate(array, parts, search=key.site.role is Role.INPUT)
        return Source(tuple(keys), rows) if rows else None


def _distinct_rows(array: Array, axis: int) -> int:
    return len({row.tobytes() for row in np.moveaxis(array, axis, 0)})


def _is_in_order(pool: Pool) -> bool:
    return bool(np.array_equal(pool.samples, np.arange(sum(pool.sizes))))


def _with_rows(
    part: Part, calls: list[Call], sizes: list[int], rows: Selection, slot: str, found: bool
) -> Part:
    """Only the reference's parts that have some of the rows are kept."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    used = np.unique(owners[rows.index])
    places = np.cumsum(np.isin(owners, used)) - 1
    pool = Pool(rows.axis, [sizes[number] for number in used], places[rows.index])
    return Part(part.call, part.rank, [calls[number] for number in used], pool, slot, found)
