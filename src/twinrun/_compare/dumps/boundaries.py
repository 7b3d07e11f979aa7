"""The reference's tensors that a dump may hold, and what lies between them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np

from twinrun._compare import paths
from twinrun._compare.tokens.kinds import CACHE, LOSS
from twinrun._compare.tokens.placement import ABSENT, Grid, Placement
from twinrun._judge.distance import is_float
from twinrun._side import GRADIENT_OF, Array, Call, Key, Role, Shape, Site
from twinrun._trace.trace import Trace

_SAMPLE = 512  # elements, by which two tensors are told apart
_RESULTS = ("logits", "out", "outputs", "result")  # what people call a model's only result


def tensor_name(key: Key) -> str:
    side = "input" if key.site.role is Role.INPUT else "output"
    return paths.join(paths.join(key.site.path, side), key.slot)


class Boundaries:
    """The floats that enter and leave the modules in one free run of the reference.

    Attributes:
        stored: Each tensor, in the order of the run.
        first: For each, the first key under which the same tensor was seen.
        results: What the model returns, integers too, other than its loss and its cache.
    """

    def __init__(self, trace: Trace, is_graph: bool = False) -> None:
        """`is_graph` says that the modules are nodes, whose tensors have names of their own."""
        self.trace, self.is_graph = trace, is_graph
        self._sites = [*trace.sites]
        self._order = {site: number for number, site in enumerate(self._sites)}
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
        self.results = {
            Key(site, slot): stored
            for site, slots in trace.sites.items()
            for slot, stored in slots.items()
            if site.role is Role.OUTPUT and trace.callers[site.call] is None and stored
            if all(stored.shape) and not (CACHE.search(slot) or slot == LOSS)
        }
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
            yield from [key.slot] if self.is_graph else {path, paths.join(path, key.slot)}
        if key.site.path and not self.is_graph:
            yield tensor_name(key._replace(slot=""))
        if [*self.results] == [key] and not self.is_graph:
            yield from _RESULTS
        if self.is_outer(key) and key.slot.isidentifier():
            yield key.slot

    def inputs(self) -> dict[str, Array]:
        """Give what the model was called with, by the names of its arguments."""
        calls = [call for call, by in self.trace.callers.items() if by is None]
        given = self.trace.inputs(calls[0]) if calls else {}
        return {slot: np.asarray(stored.load()) for slot, stored in given.items()}

    def _padded_grid(self) -> Grid | None:
        mask = self.inputs().get("attention_mask")
        if mask is None or mask.ndim != 2 or np.all(real := mask != 0):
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
        sites = self._sites[start + 1 : end + 1]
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
        whole = [
            same.site.path
            for same in self._same[self.stored[key].digest]
            if same.site.role is Role.OUTPUT and same.site.call in self.trace.lineage(key.site.call)
            if self._order[Site(Role.INPUT, *same.site.call)] > start
        ]
        return whole[-1] if whole else key.site.path
