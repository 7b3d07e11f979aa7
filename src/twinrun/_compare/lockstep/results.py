"""The outputs of the model itself, where a loss may be on either side of the boundary.

A model that returns its loss beside its logits gets no gradient at the logits from outside. Once
the same loss is computed outside, it does, so there the two sides' gradients cannot be compared.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from twinrun._side import Array, Key, Role, Seen, Site, Stored
from twinrun._trace.trace import Trace


class Results:
    """The outputs of the model itself, by the reference's keys."""

    def __init__(self, reference: Trace) -> None:
        self._reference = reference

    def are_at(self, site: Site) -> bool:
        return site.role is Role.OUTPUT and self._reference.callers[site.call] is None

    def _get_gradients_at(self, site: Site) -> bool:
        return site.role is Role.OUTPUT_GRADIENT and self._reference.callers[site.call] is None

    def _is_loss(self, key: Key) -> bool:
        stored = self._reference.get(key) if key in self._reference.tracked else None
        return stored is not None and math.prod(stored.shape) == 1

    @cached_property
    def _may_hold_a_loss(self) -> bool:
        results = (key for key in self._reference.tracked if self.are_at(key.site))
        return {*map(self._is_loss, results)} == {True, False}

    def less_lone_loss(
        self, site: Site, seen: Seen
    ) -> tuple[Mapping[str, Array], Mapping[str, Stored | None]]:
        """Give both sides' results less a lone loss, which must not pass for the logits."""
        candidate = {slot: array for slot, array in seen.arrays.items() if array is not None}
        reference = self._reference.sites.get(site, {})
        own_losses = {
            slot for slot in candidate if slot in seen.tracked and not candidate[slot].ndim
        }
        losses = {
            s for s, t in reference.items() if self._is_loss(Key(site, s)) and t and not t.shape
        }
        if own_losses and losses:
            return candidate, reference
        return (
            {slot: array for slot, array in candidate.items() if slot not in own_losses},
            {slot: stored for slot, stored in reference.items() if slot not in losses},
        )

    def has_lone_loss(self, candidate: Iterable[Array], reference: Iterable[Key]) -> bool:
        """Given the results that only the candidate has, and those that only the reference has."""
        return any(array.size == 1 for array in candidate) or any(map(self._is_loss, reference))

    def are_used_otherwise(self, candidate: Iterable[tuple[Key, Stored | None]]) -> bool:
        """Whether the candidate's gradients come through the loss, and the reference's through the
        logits, or the other way round."""
        if not self._may_hold_a_loss:
            return False
        sites = self._reference.sites.items()
        reference = ((Key(site, slot), slots[slot]) for site, slots in sites for slot in slots)
        first, second = {*self._used(candidate)}, {*self._used(reference)}
        kinds = [{*map(self._is_loss, keys)} for keys in (first - second, second - first)]
        return all(kinds) and kinds[0] != kinds[1]

    def _used(self, gradients: Iterable[tuple[Key, Stored | None]]) -> Iterator[Key]:
        for (site, slot), stored in gradients:
            if self._get_gradients_at(site) and stored and stored.load().any():
                yield Key(Site(Role.OUTPUT, *site.call), slot)
