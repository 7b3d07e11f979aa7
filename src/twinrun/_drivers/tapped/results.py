"""The outputs of the model itself, where a loss may be on either side of the boundary.

A model that returns its loss beside its logits gets no gradient at the logits from outside. Once
the same loss is computed outside, it does, so there the two sides' gradients cannot be compared.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from twinrun._side import Array, Key, Role, Site, Stored
from twinrun._trace.trace import Trace


class Results:
    """All keys are the reference's."""

    def __init__(self, reference: Trace) -> None:
        self._reference = reference

    def are_at(self, site: Site) -> bool:
        return site.role is Role.OUTPUT and self._reference.callers[site.call] is None

    def get_gradients_at(self, site: Site) -> bool:
        return site.role is Role.OUTPUT_GRADIENT and self._reference.callers[site.call] is None

    def _is_loss(self, key: Key) -> bool:
        stored = self._reference.get(key) if key in self._reference.tracked else None
        return stored is not None and math.prod(stored.shape) == 1

    @cached_property
    def may_hold_a_loss(self) -> bool:
        results = (key for key in self._reference.tracked if self.are_at(key.site))
        return {*map(self._is_loss, results)} == {True, False}

    def has_lone_loss(self, own: Iterable[Array], theirs: Iterable[Key]) -> bool:
        """Given the results that only the candidate has, and those that only the reference has."""
        return any(array.size == 1 for array in own) or any(map(self._is_loss, theirs))

    def are_used_otherwise(self, own: Iterable[tuple[Key, Stored | None]]) -> bool:
        """Whether the candidate's gradients come through the loss, and the reference's through the
        logits, or the other way round."""
        if not self.may_hold_a_loss:
            return False
        sites = self._reference.sites.items()
        theirs = ((Key(site, slot), slots[slot]) for site, slots in sites for slot in slots)
        first, second = {*self._used(own)}, {*self._used(theirs)}
        kinds = [{*map(self._is_loss, keys)} for keys in (first - second, second - first)]
        return all(kinds) and kinds[0] != kinds[1]

    def _used(self, gradients: Iterable[tuple[Key, Stored | None]]) -> Iterator[Key]:
        for (site, slot), stored in gradients:
            if self.get_gradients_at(site) and stored and np.any(stored.load()):
                yield Key(Site(Role.OUTPUT, *site.call), slot)
