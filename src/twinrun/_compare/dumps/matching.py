"""Which of the reference's tensors each one of a dump is: by its name, or else by its values."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, islice, permutations, takewhile
from operator import mul

import numpy as np

from twinrun._compare.dumps.boundaries import Boundaries
from twinrun._judge import limits
from twinrun._side import Array, Key, Shape, Stored
from twinrun._trace.store import digest
from twinrun._trace.trace import Trace

_MOST_AXES = 5  # that are tried in every order
_GUESSES, _NEAREST = 12, 3


@dataclass(frozen=True)
class Match:
    """A dump's tensor, and the reference's that it stands for."""

    name: str
    key: Key
    axes: tuple[int, ...]  # the order of its axes, less those of length 1
    is_named: bool = False
    apart: float = field(default=math.inf, compare=False)

    def arrange(self, array: Array, shape: Shape) -> Array:
        return array.squeeze().transpose(self.axes).reshape(shape)


@cache
def _orders(given: Shape, wanted: Shape) -> list[tuple[int, ...]]:
    """List the orders of axes that give a shape, once some axes are split or some are joined."""
    lengths = [length for length in given if length != 1]
    if math.prod(given) != math.prod(wanted):
        return []
    ends, plain = {1, *accumulate(wanted, mul)}, tuple(range(len(lengths)))
    return [
        axes
        for axes in (permutations(plain) if len(plain) <= _MOST_AXES else [plain])
        if (own := {1, *accumulate((lengths[axis] for axis in axes), mul)}) <= ends or own >= ends
    ]


def _apart(values: Array, others: Array) -> Array:
    """Measure each row of `others`, from 0 for equal values to about 0.7 for unrelated ones.

    Each element counts alike, since a few huge ones are much the same in every layer.
    """
    with np.errstate(all="ignore"):
        sizes = np.abs(values) + np.abs(others)
        gaps = np.where(values == others, 0, np.nan_to_num(np.abs(values - others) / sizes, nan=1))
        found: Array = np.nan_to_num(gaps.sum(-1) / np.count_nonzero(sizes, -1), nan=0)
    return found


class Matcher:
    """Matches a dump's floats with a run's.

    Args:
        boundaries: The reference's tensors.
        tensors: The dump's, in the order in which they were written.
        names: The name of each that may be a module's path, in the reference's naming.
        results: Those that are known to be the model's results. Their axes keep their order.
        unit: The rounding unit of the coarser side.
    """

    def __init__(
        self,
        boundaries: Boundaries,
        tensors: Mapping[str, Stored],
        names: Mapping[str, str],
        results: Mapping[str, Key],
        unit: float,
    ) -> None:
        self._boundaries, self._tensors = boundaries, tensors
        self._near = max(limits.SAME_TENSOR_UNITS * unit / 2, limits.ACCURATE_SHARE)
        by_name = defaultdict(list)
        for key in boundaries.stored:
            for name in {*boundaries.names(key)}:
                by_name[name].append(key)
        self._results = {name: key for name, key in results.items() if name in tensors}
        self.named = {own: by_name[name] for own, name in names.items() if name in by_name}
        self.named |= {name: [key] for name, key in self._results.items()}
        self._distinct = [*dict.fromkeys(boundaries.first.values())]
        ends = {*map(boundaries.first.get, boundaries.results)}
        self._ends = {key for key, first in boundaries.first.items() if first in ends}
        self._sampled = cache(self._sample)
        self._unnamed = [name for name in tensors if name not in self.named]
        if boundaries.is_graph and self._unnamed:
            # Where a bias is fused into a product, their sum could pass for the product too.
            flat = {name: digest(tensor.load().ravel()) for name, tensor in tensors.items()}
            of_named = {flat[name] for name in self.named}
            self._unnamed = [name for name in self._unnamed if flat[name] not in of_named]

    @property
    def keys(self) -> set[Key]:
        """The tensors of a run that matching reads."""
        return {*self._distinct, *(key for keys in self.named.values() for key in keys)}

    def needs(self, matches: Collection[Match]) -> set[Key]:
        """Those that it reads of a run that follows these. Sure names leave nothing to look for."""
        if self.left_over(matches) or not all(m.is_named and self.is_sure(m) for m in matches):
            return self.keys
        return {match.key for match in matches}.union(*self.named.values())

    def _sample(self, name: str, axes: tuple[int, ...], shape: Shape) -> Array:
        turned = self._tensors[name].load().squeeze().transpose(axes)
        return np.asarray(turned.flat[self._boundaries.sample(shape)], np.float64)

    def _sample_of(self, stored: Stored) -> Array:
        return np.asarray(stored.load().flat[self._boundaries.sample(stored.shape)], np.float64)

    def _samples_of(self, trace: Trace) -> dict[Key, Array]:
        found = ((key, trace.get(key), self._boundaries.stored[key].shape) for key in self.keys)
        return {
            key: self._sample_of(stored)
            for key, stored, shape in found
            if stored and stored.shape == shape
        }

    def _has_shape(self, name: str, shape: Shape) -> bool:
        return [n for n in self._tensors[name].shape if n > 1] == [n for n in shape if n > 1]

    def _ranked(self, name: str, keys: Iterable[Key], samples: Mapping[Key, Array]) -> list[Match]:
        """Try a tensor against each of these that it fits, and give the nearest first."""
        by_shape, found = defaultdict(list), []
        for key in filter(samples.__contains__, keys):
            by_shape[self._boundaries.stored[key].shape].append(key)
        for shape, alike in by_shape.items():
            orders = _orders(self._tensors[name].shape, shape)
            if orders := [o for o in orders if name not in self._results or [*o] == sorted(o)]:
                others = np.stack([samples[key] for key in alike])
                gaps = np.stack([_apart(self._sampled(name, o, shape), others) for o in orders], 1)
                for key, row in zip(alike, gaps, strict=True):
                    # A square result that is transposed is a fault, and no other layout.
                    may_turn = not (key in self._ends and self._has_shape(name, shape))
                    is_turned = may_turn and row.min() < limits.TURNED_SHARE * row[0]
                    best = int(row.argmin()) if is_turned else 0
                    found.append(Match(name, key, orders[best], name in self.named, row[best]))
        return sorted(found, key=lambda match: match.apart)

    def match(
        self, trace: Trace, fed: Collection[Match] = (), guesses: Collection[Match] = ()
    ) -> list[Match]:
        """Match the dump with one run's tensors, and give the matches in that run's order.

        Args:
            trace: The run.
            fed: The matches that it followed. What it made of a tensor is no match for that one.
            guesses: Matches that stand whatever their values.
        """
        order, ends = self._boundaries.order, {m.name: self._boundaries.order(m.key) for m in fed}
        samples, first = self._samples_of(trace), self._boundaries.first
        named = (self._by_name(name, samples) for name in self.named)
        found = [*filter(None, named), *guesses]
        taken = {first[match.key] for match in found}
        free = [key for key in self._distinct if key not in taken]
        nearest = (
            self._ranked(name, (k for k in free if order(k) <= ends.get(name, math.inf)), samples)[
                :1
            ]
            for name in self.left_over(found)
        )
        for match in sorted((m for best in nearest for m in best), key=lambda m: m.apart):
            # Zeros and masks are alike in many places, and show nothing.
            is_varied = len(np.unique(samples[match.key])) > 2 or samples[match.key].size == 1
            is_varied |= match.key in self._ends
            if match.apart < limits.RELATED and match.key not in taken and is_varied:
                found.append(match)
                taken.add(match.key)
        return sorted(found, key=lambda match: order(match.key))

    def _by_name(self, name: str, samples: Mapping[Key, Array]) -> Match | None:
        """Take a later tensor if the values are that one's, as where layers are fused."""
        best = next(iter(self._ranked(name, self.named[name], samples)), None)
        if best is None or self.is_sure(best) or name in self._results:
            return best
        order = self._boundaries.order
        later = (key for key in self._distinct if order(key) > order(best.key))
        other = next(iter(self._ranked(name, later, samples)), best)
        return other if self.is_sure(other) and 2 * other.apart < best.apart else best

    def left_over(self, matches: Iterable[Match]) -> list[str]:
        """List the tensors that have no module's name, no match, and no copy that has one."""
        seen = {self._tensors[match.name].digest for match in matches}
        return [name for name in self._unnamed if self._tensors[name].digest not in seen]

    def guesses(self, trace: Trace, matches: Sequence[Match]) -> list[Match]:
        """Offer places for the first tensors after those that agree. One may be grossly wrong."""
        sure = [*takewhile(self.is_sure, matches)]
        names, order = [*self._tensors], self._boundaries.order
        start = names.index(sure[-1].name) if sure else -1
        after = order(sure[-1].key) if sure else 0
        before = order(matches[len(sure)].key) if matches[len(sure) :] else math.inf
        taken = {self._boundaries.first[match.key] for match in matches}
        keys = [key for key in self._distinct if after < order(key) < before and key not in taken]
        samples, left = self._samples_of(trace), self.left_over(matches)
        ranked = (self._ranked(name, keys, samples) for name in left if names.index(name) > start)
        offers = []
        for turn, found in enumerate(islice(filter(None, ranked), _GUESSES)):
            related = [match for match in found if match.apart < limits.FAINTLY_RELATED]
            by_order = sorted(found, key=lambda match: order(match.key))
            places = dict.fromkeys([*related[:_NEAREST], *by_order])
            offers += [(turn + rank, match) for rank, match in enumerate(places)]
        return [match for _, match in sorted(offers, key=lambda offer: offer[0])][:_GUESSES]

    def runner_up(self, match: Match, following: Match, trace: Trace) -> Match | None:
        """Offer the last tensor before the following one's that is about as near as `match`."""
        names, stored = [*self._tensors], trace.get(match.key)
        if match.is_named or not stored:
            return None
        samples = {match.key: self._sample_of(stored)}
        between = names[names.index(match.name) + 1 : names.index(following.name)]
        ranked = (m for name in between[::-1] for m in self._ranked(name, [match.key], samples))
        return next((m for m in ranked if m.apart * limits.TURNED_SHARE <= match.apart), None)

    def is_sure(self, match: Match) -> bool:
        return match.apart <= self._near

    def like_results(self, matches: Collection[Match]) -> list[str]:
        """List the leftovers that may be wrong results: the last, and those of a telling size."""
        shapes = {key: stored.shape for key, stored in self._boundaries.stored.items()}
        inner = {math.prod(shape) for key, shape in shapes.items() if key not in self._ends}
        return [
            name
            for name in self.left_over(matches)
            if any(_orders(self._tensors[name].shape, shapes[key]) for key in self._ends)
            if name == [*self._tensors][-1] or math.prod(self._tensors[name].shape) not in inner
        ]

    def last_as_result(self, trace: Trace, matches: Collection[Match], key: Key) -> Match | None:
        """Take the dump's last tensor for a result of the model, if it has that shape."""
        last = [*self._tensors][-1]
        is_free = last in self.left_over(matches)
        found = self._ranked(last, [self._boundaries.first[key]], self._samples_of(trace))
        return found[0] if found and is_free else None
