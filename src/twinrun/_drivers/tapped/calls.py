"""Which of the reference's calls, and which of its random draws, the candidate is making."""

import math
from collections import defaultdict
from collections.abc import Mapping

from twinrun._drivers.pairing import Pairing
from twinrun._drivers.slots import pair_slots, same_kind
from twinrun._drivers.tapped.rows import Split, split_axis
from twinrun._judge.distance import distance
from twinrun._side import Array, Call, Draw, Role, Shape, Site, Stored
from twinrun._trace.trace import Trace

# A module that is called in another order is looked for among this many of its next calls.
_LOOKAHEAD = 16


class Calls:
    def __init__(self, reference: Trace, candidate: Trace, pairing: Pairing) -> None:
        self._reference, self._candidate, self._pairing = reference, candidate, pairing
        self.matched: dict[Call, Call] = {}
        self.split: Split | None = None
        self.reference_is_split = False
        self._by_path: dict[str, list[Call]] = defaultdict(list)
        for call in reference.callers:
            self._by_path[call.path].append(call)
        self._claimed: set[Call] = set()
        self._drawn: set[int] = set()

    def fits(self, own: Shape, theirs: Shape) -> bool:
        return own == theirs or (self.split is not None and split_axis(own, theirs) is not None)

    def match(self, call: Call, inputs: Mapping[str, Array], digests: Mapping[str, bytes]) -> None:
        calls = self._by_path.get(self._pairing.modules.get(call.path, "\0"), [])
        outermost = self._candidate.callers[call] is None
        if outermost and calls:
            self._look_for_split(inputs, calls)
        free = [other for other in calls if other not in self._claimed][:_LOOKAHEAD]
        if not free:
            return
        best = free[0]
        if len(free) > 1 and inputs:
            same = (
                o
                for o in free
                if {s.digest for s in self._inputs(o).values()} == {*digests.values()}
            )
            best = next(same, None) or min(free, key=lambda other: self._apart(inputs, other))
        theirs = self._inputs(best)
        # A call that shares no input is no boundary: its caller answers for what it does.
        if outermost or not (inputs and theirs) or self._shared(inputs, theirs):
            self.matched[call] = best
            self._claimed.add(best)

    def _inputs(self, call: Call) -> dict[str, Stored]:
        seen = self._reference.sites.get(Site(Role.INPUT, *call), {})
        return {slot: stored for slot, stored in seen.items() if stored}

    def _shared(
        self, inputs: Mapping[str, Array], theirs: Mapping[str, Stored]
    ) -> list[tuple[Array, Stored]]:
        pairs = [(inputs[a], theirs[b]) for a, b in pair_slots(inputs, theirs, self.fits).items()]
        return [(a, b) for a, b in pairs if same_kind(a, b) and self.fits(a.shape, b.shape)]

    def _apart(self, inputs: Mapping[str, Array], call: Call) -> float:
        total, shared = 0.0, self._shared(inputs, self._inputs(call))
        for own, stored in shared:
            theirs = stored.load()
            if self.split and own.shape != theirs.shape:
                rows = self.split.locate(own, theirs)
                total += 0 if rows and rows.found else 1
            else:
                # Calls that are all far off keep their order.
                total += min(distance(own, theirs).relative, 0.5)
        return total if shared else math.inf

    def _look_for_split(self, inputs: Mapping[str, Array], calls: list[Call]) -> None:
        twin = next((call for call in calls if call not in self._claimed), calls[0])
        theirs = self._inputs(twin)
        for slot, other in pair_slots(inputs, theirs, lambda a, b: len(a) == len(b)).items():
            own, whole = inputs[slot], theirs[other]
            if (axis := split_axis(own.shape, whole.shape)) is not None:
                if twin in self._claimed:
                    self._claimed.clear()
                    self._drawn.clear()
                self.split = self.split or Split()
                self.split.begin_part(own, whole.load(), axis)
                self.reference_is_split |= len(calls) > 1
                return
            if split_axis(whole.shape, own.shape) is not None and len(calls) > 1:
                self.reference_is_split = True

    def draw(self, call: Call | None, own: Draw) -> Draw:
        """The reference's next draw of this size in the same module's code."""
        lineage = (self.matched[c] for c in self._candidate.lineage(call) if c in self.matched)
        twin = next(lineage, None)
        paired = set(self._pairing.modules.values())
        found = []
        for number, (maker, draw) in enumerate(self._reference.draws):
            makers: list[Call | None] = [*self._reference.lineage(maker), None]
            if number in self._drawn or twin not in makers:
                continue
            if part := self._part_of(draw, own.shape):
                in_child = any(c and c.path in paired for c in makers[: makers.index(twin)])
                found.append((in_child, number, part))
                if not in_child:
                    break
        if not found:
            return own
        _, number, part = min(found)
        self._drawn.add(number)
        return part

    def _part_of(self, draw: Draw, shape: Shape) -> Draw | None:
        if math.prod(shape) == math.prod(draw.shape):
            return Draw(draw.seed, shape)
        if self.split and (axis := split_axis(shape, draw.shape)) is not None:
            for index in self.split.guesses(shape[axis], draw.shape[axis])[:1]:
                return Draw(draw.seed, draw.shape, axis, tuple(index.tolist()))
        return None
