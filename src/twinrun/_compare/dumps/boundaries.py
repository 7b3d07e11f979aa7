"""The reference's tensors that a dump may hold, and what lies between them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from twinrun._compare import paths
from twinrun._compare.tokens.kinds import CACHE
from twinrun._compare.tokens.placement import ABSENT, Grid, Placement
from twinrun._judge.distance import is_float
from twinrun._side import GRADIENT_OF, Array, Call, Key, Role, Shape, Site
from twinrun._trace.trace import Trace

_SAMPLE = 1024  # elements, by which two tensors are told apart


class Boundaries:
    """The floats that enter and leave the modules in one free run of the reference.

    Attributes:
        stored: Each tensor, in the order of the run.
        first: For each, the first key under which the same tensor was seen.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._order = {site: number for number, site in enumerate(trace.sites)}
        self.stored = {
            Key(site, slot): stored
            for site, slots in trace.sites.items()
            for slot, stored in slots.items()
            if site.role in GRADIENT_OF and stored
            if is_float(stored.dtype) and all(stored.shape)
        }
        self._same: dict[bytes, list[Key]] = defaultdict(list)
        for key, stored in self.stored.items():
            self._same[stored.digest].append(key)
        self.first = {key: self._same[stored.digest][0] for key, stored in self.stored.items()}
        self._grid = self._padded_grid()
        self.sample = cache(self._sample)

    def order(self, key: Key) -> int:
        return self._order[key.site]

    def is_outer(self, key: Key) -> bool:
        return self.trace.callers[key.site.call] is None

    def names(self, key: Key) -> Iterator[str]:
        """Give the names that a tensor may have in a dump."""
        path = key.site.path or "output"
        if key.site.role is Role.OUTPUT:
            yield from {path, paths.join(path, key.slot)}
        if self.is_outer(key) and key.slot.isidentifier():
            yield key.slot

    def results(self) -> list[Key]:
        """List the floats that the model returns, other than its loss and its cache."""
        return [
            key
            for key, stored in self.stored.items()
            if key.site.role is Role.OUTPUT and self.is_outer(key) and not CACHE.search(key.slot)
            if stored.shape or key.slot != "loss"
        ]

    def _padded_grid(self) -> Grid | None:
        calls = (call for call, by in self.trace.callers.items() if by is None)
        mask = next((self.trace.inputs(call).get("attention_mask") for call in calls), None)
        if not mask or len(mask.shape) != 2 or np.all(real := np.asarray(mask.load()) != 0):
            return None
        return Grid(np.where(real, np.arange(real.size).reshape(real.shape), ABSENT), None)

    def real_tokens(self, shape: Shape) -> Placement | None:
        """Place a tensor's real tokens, if it has padding."""
        return self._grid.place(shape, by_token=True) if self._grid else None

    def less_padding(self, array: Array) -> Array:
        placement = self.real_tokens(array.shape)
        return placement.take(array) if placement else array

    def _sample(self, shape: Shape) -> Array:
        """Choose some elements of a tensor, by their flat indices."""
        size = math.prod(shape)
        pool = self.less_padding(np.arange(size).reshape(shape)).ravel() if self._grid else size
        return np.sort(np.random.default_rng(0).choice(pool, _SAMPLE))

    def calls_between(self, earlier: Key | None, key: Key) -> list[Call]:
        """List the calls that run, in whole or in part, between two tensors."""
        start, end = -1 if earlier is None else self.order(earlier), self.order(key)
        sites = [*self._order][start + 1 : end + 1]
        found = (
            site.call if site.role is Role.OUTPUT else self.trace.callers[site.call]
            for site in sites
            if site.role in GRADIENT_OF
        )
        return [*dict.fromkeys(filter(None, found))]

    def owner(self, earlier: Key | None, key: Key) -> str | None:
        """Name the outermost module that gives a tensor, and began after the one before it."""
        if key.site.role is Role.INPUT:
            caller = self.trace.callers[key.site.call]
            return caller.path if caller else None
        start = -1 if earlier is None else self.order(earlier)
        whole: Sequence[str] = [
            same.site.path
            for same in self._same[self.stored[key].digest]
            if same.site.role is Role.OUTPUT and same.site.call in self.trace.lineage(key.site.call)
            if self._order[Site(Role.INPUT, *same.site.call)] > start
        ]
        return whole[-1] if whole else key.site.path
