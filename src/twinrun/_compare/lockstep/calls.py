"""Which of the reference's calls, and which of its random draws, the candidate is making."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from twinrun._compare.lockstep.rows import Split, split_axis
from twinrun._compare.pairing import Pairing
from twinrun._compare.slots import pair_slots, same_kind
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_near
from twinrun._side import Array, Call, Draw, Key, Role, Shape, Site, Stored
from twinrun._trace.trace import Arrange, Source, Trace

# A module that is called in another order is looked for among this many of its next calls.
LOOKAHEAD = 16


class Calls:
    on_ranks = False  # a side is several processes, and its weights' gradients are seen only once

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
        self._paired = set(pairing.modules.values())

    @property
    def in_step(self) -> bool:
        """Whether the two sides have so far taken the same rows in each call."""
        return self.split is None and not self.reference_is_split

    def is_whole(self, call: Call) -> bool:
        """Whether this call has the rows of its twin."""
        return self.split is None

    def home(self, site: Site) -> Site:
        """Find the site at which the reference has a weight or buffer."""
        return site

    def on_every_rank(self, key: Key) -> list[Key]:
        """List the reference's tensors that must be fed along with this one."""
        return [key]

    def source(self, call: Call, array: Array, key: Key, stored: Stored) -> Source | None:
        """What stands for one of a call's tensors, given its twin's."""
        if self.split is None:
            return Source((key,)) if array.shape == stored.shape else None
        if array.shape != stored.shape:
            rows = self.split.locate(array, stored.load(), search=key.site.role is Role.INPUT)
            return None if rows is None else Source((key,), lambda parts: rows.take(parts[0]))
        # With no batch axis it is either the same for every part, or a statistic of the part.
        same = array.size > 1 and is_near(array, stored.load(), limits.SAME_TENSOR_UNITS)
        return Source((key,)) if same else None

    def layout_of(self, value: Source) -> Arrange | None:
        """Give what lays out the reference's gradient of a tensor as the candidate has it."""
        return None

    def fits(self, candidate: Shape, reference: Shape) -> bool:
        return candidate == reference or (
            self.split is not None and split_axis(candidate, reference) is not None
        )

    def match(self, call: Call, inputs: Mapping[str, Array], digests: Mapping[str, bytes]) -> None:
        calls = self._by_path.get(self._pairing.modules.get(call.path, "\0"), [])
        outermost = self._candidate.callers[call] is None
        if outermost and calls:
            self._look_for_split(inputs, calls)
        free = [other for other in calls if other not in self._claimed]
        if best := self._choose(free[:LOOKAHEAD], inputs, digests, outermost):
            self.matched[call] = best
            self._claimed.add(best)

    def _choose(
        self,
        free: list[Call],
        inputs: Mapping[str, Array],
        digests: Mapping[str, bytes],
        outermost: bool,
    ) -> Call | None:
        if not free:
            return None
        best = free[0]
        if len(free) > 1 and inputs:
            same = (
                o
                for o in free
                if {s.digest for s in self._reference.inputs(o).values()} == {*digests.values()}
            )
            best = next(same, None) or min(free, key=lambda other: self._apart(inputs, other))
        reference = self._reference.inputs(best)
        # A call that shares no input is no boundary: its caller answers for what it does.
        shares = outermost or not (inputs and reference) or self._shared(inputs, reference)
        return best if shares else None

    def _shared(
        self, inputs: Mapping[str, Array], reference: Mapping[str, Stored]
    ) -> list[tuple[Array, Stored]]:
        pairs = [
            (inputs[a], reference[b]) for a, b in pair_slots(inputs, reference, self.fits).items()
        ]
        return [(a, b) for a, b in pairs if same_kind(a, b) and self.fits(a.shape, b.shape)]

    def _apart(self, inputs: Mapping[str, Array], call: Call) -> float:
        total, shared = 0.0, self._shared(inputs, self._reference.inputs(call))
        for candidate, stored in shared:
            reference = stored.load()
            if self.split and candidate.shape != reference.shape:
                rows = self.split.locate(candidate, reference)
                total += 0 if rows and rows.found else 1
            elif candidate.shape != reference.shape:
                total += 1
            else:
                # Calls that are all far off keep their order.
                total += min(distance(candidate, reference).relative, 0.5)
        return total if shared else math.inf

    def _look_for_split(self, inputs: Mapping[str, Array], calls: list[Call]) -> None:
        twin = next((call for call in calls if call not in self._claimed), calls[0])
        reference = self._reference.inputs(twin)
        for slot, other in pair_slots(inputs, reference, lambda a, b: len(a) == len(b)).items():
            candidate, whole = inputs[slot], reference[other]
            if (axis := split_axis(candidate.shape, whole.shape)) is not None:
                if twin in self._claimed:
                    self._claimed.clear()
                    self._drawn.clear()
                self.split = self.split or Split()
                self.split.begin_part(candidate, whole.load(), axis)
                self.reference_is_split |= len(calls) > 1
                return
            if split_axis(whole.shape, candidate.shape) is not None and len(calls) > 1:
                self.reference_is_split = True

    def draw(self, call: Call | None, requested: Draw) -> Draw:
        """The reference's next draw of this size in the same module's code."""
        around = self._matched_around(call)
        twin = self.matched[around] if around else None
        draws = enumerate(self._reference.draws)
        found = self._next_draw(
            draws, twin, lambda draw: bool(self._part_of(draw, requested.shape))
        )
        return (found and self._part_of(found, requested.shape)) or requested

    def _matched_around(self, call: Call | None) -> Call | None:
        return next((c for c in self._candidate.lineage(call) if c in self.matched), None)

    def _next_draw(
        self,
        draws: Iterable[tuple[int, tuple[Call | None, Draw]]],
        twin: Call | None,
        fits: Callable[[Draw], bool],
    ) -> Draw | None:
        paired, found = self._paired, []
        for number, (maker, draw) in (draw for draw in draws if draw[0] not in self._drawn):
            makers: list[Call | None] = [*self._reference.lineage(maker), None]
            if twin in makers and fits(draw):
                in_child = any(c and c.path in paired for c in makers[: makers.index(twin)])
                found.append((in_child, number, draw))
                if not in_child:
                    break
        if not found:
            return None
        _, number, draw = min(found)
        self._drawn.add(number)
        return draw

    def _part_of(self, draw: Draw, shape: Shape) -> Draw | None:
        if math.prod(shape) == math.prod(draw.shape):
            return Draw(draw.seed, shape)
        if self.split and (axis := split_axis(shape, draw.shape)) is not None:
            for index in self.split.guesses(shape[axis], draw.shape[axis])[:1]:
                return Draw(draw.seed, draw.shape, axis, tuple(index.tolist()))
        return None


MakeCalls = Callable[[Trace, Trace, Pairing], Calls]
