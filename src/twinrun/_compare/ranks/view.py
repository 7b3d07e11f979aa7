"""A trace as one rank sees it: every rank's calls, and of the weights only its own shards."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from twinrun._compare.pairing import Model, pair
from twinrun._compare.ranks.joined import Joined, numbered, whole_structure
from twinrun._compare.recorded.lineup import weights_digest
from twinrun._script import Script
from twinrun._side import Array, Entry, ModelStructure, Role, Shape, Shard, Site, Snapshot, Stored
from twinrun._trace import pieces
from twinrun._trace.codec import Step
from twinrun._trace.folder import Reader
from twinrun._trace.store import glance


def joined_step(trace: Reader, number: int, **more: Any) -> Joined:
    steps = [part.step(number) for part in trace.parts]
    return Joined(steps, [part.header.structure for part in trace.parts], **more)


@dataclass(frozen=True)
class _Unread:
    shape: Shape
    dtype: np.dtype[Any]
    digest: bytes

    def load(self) -> Array:
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


def in_outline(state: Snapshot, structure: ModelStructure) -> Snapshot:
    """No rank has the values of a sharded weight, so it is paired by its name, order and shape."""
    arrays = dict(state.arrays)
    for name, info in structure.tensors.items():
        if info.shard:
            arrays[Entry(name)] = _Unread(
                info.shard.whole, arrays[Entry(name)].dtype, name.encode()
            )
    return Snapshot(arrays)


class View:
    def __init__(self, trace: Reader, script: Script, mapping: Mapping[str, str]) -> None:
        self.numbers, self.joined = trace.numbers, lru_cache(1)(lambda n: joined_step(trace, n))
        self.final = trace.final
        alike = len(trace.parts) == script.team.size
        self._twin = script.team.rank if alike else 0
        header, state = trace.parts[self._twin].header, script.state(glance)
        structure = whole_structure(header.structure)
        models = (
            Model(structure, self.joined(self.numbers[0]).state, list),
            Model(script.structure, in_outline(state, script.structure), list),
        )
        changed, kept = script.stepped()
        self._shards: dict[str, Shard | None] = {}
        self.others: set[str] = set()  # weights that only other ranks' steps change
        self._not_kept: set[str] = set()
        for name, link in pair(*models, mapping).tensors.items():
            self._shards[link.names[0]] = script.structure.tensors[name].shard
            if script.structure.tensors[name].is_weight and script.team.size > 1:
                self.others.update(() if name in changed else link.names)
                self._not_kept.update(() if name in kept else link.names)
        self.header = replace(header, structure=structure)
        if any(self._shards.get(name) != t.shard for name, t in header.structure.tensors.items()):
            # The first weights were hashed in other shards. A wrong guess shows in the state.
            origin = weights_digest(state, script.structure) if self.numbers[0] else header.origin
            self.header = replace(self.header, origin=origin)

    def _own(self, name: str, slots: Mapping[str, Stored | None]) -> dict[str, Stored | None]:
        return {
            slot: stored and pieces.cut(stored, self._shards.get(name))
            for slot, stored in slots.items()
            if not (slot and name in self._not_kept)
        }

    def step(self, number: int) -> Step:
        joined = self.joined(number)
        twin, arrays = joined.steps[self._twin], {}
        for entry, stored in joined.state.arrays.items():
            if not joined.is_weight(entry.name):
                arrays[entry] = twin.state.arrays.get(entry, stored)
            elif part := self._own(entry.name, {entry.slot: stored}).get(entry.slot):
                arrays[entry] = part
        sites: dict[Site, dict[str, Stored | None]] = {}
        for site, slots in joined.trace.sites.items():
            if site in joined.parties:
                sites[site] = self._own(site.path, slots)
            elif site.role is not Role.FINAL:
                sites[site] = slots
            elif site == numbered(plain := Site(Role.FINAL, site.path), self._twin):
                sites[plain] = slots
        return replace(twin, state=Snapshot(arrays), trace=replace(joined.trace, sites=sites))
