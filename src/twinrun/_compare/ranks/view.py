"""A trace as one rank sees it: every rank's calls, and of the weights only its own shards."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from twinrun._compare.pairing import Model, pair
from twinrun._compare.ranks.joined import Joined, numbered
from twinrun._compare.ranks.stages import Held, Names, names_in, names_of_stages
from twinrun._compare.recorded.lineup import weights_digest
from twinrun._errors import Unavailable
from twinrun._judge.verdict import nothing_compared
from twinrun._script import Script
from twinrun._side import Array, Entry, ModelStructure, Role, Shape, Shard, Site, Snapshot, Stored
from twinrun._trace import pieces
from twinrun._trace.codec import Step
from twinrun._trace.folder import Reader
from twinrun._trace.store import glance

_NO_PART = nothing_compared(
    "each rank of the script holds other weights, as in pipeline or expert parallelism, and "
    "neither their values nor their names place them in the trace's model\n"
    "Start from the trace's weights, or keep the names that they have in the whole model."
)


def joined_step(trace: Reader, number: int, **more: Any) -> Joined:
    steps = [part.step(number) for part in trace.parts]
    return Joined(steps, [part.header.structure for part in trace.parts], **more)


def held_by_ranks(trace: Reader, number: int) -> list[Held]:
    return [Held(part.header.structure, part.step(number).state) for part in trace.parts]


def stages_of(trace: Reader) -> list[Names] | None:
    """Name the stages of a trace, if it is of a pipeline."""
    first = trace.numbers[0]
    losses = {Site(Role.TOTAL_LOSS) in part.step(first).trace.sites for part in trace.parts}
    return names_of_stages(held_by_ranks(trace, first), some_lack_a_loss=len(losses) > 1)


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


def _differs_by_rank(script: Script, state: Snapshot) -> bool:
    digest = weights_digest(state, script.structure)
    is_sharded = any(info.shard for info in script.structure.tensors.values())
    return script.team.first_offer("weights", digest) != digest and not is_sharded


class View:
    def __init__(self, trace: Reader, script: Script, mapping: Mapping[str, str]) -> None:
        stages, self.numbers = stages_of(trace), trace.numbers
        self.joined = lru_cache(1)(partial(joined_step, trace, names=stages))
        self.final = trace.final
        alike = len(trace.parts) == script.team.size
        self._twin = script.team.rank if alike else 0
        header, state = trace.parts[self._twin].header, script.state(glance)
        structure, start = (first := self.joined(self.numbers[0])).structure, first.state
        whole, own = Held(structure, start), Held(script.structure, state)
        names = names_in(whole, own) if script.team.size > 1 else None
        self.pairing = (
            names.pairing()
            if names
            else pair(
                Model(structure, start, list),
                Model(script.structure, in_outline(state, script.structure), list),
                mapping,
            )
        )
        self.is_stage = names is not None
        if not names and own.size < whole.size and _differs_by_rank(script, state):
            raise Unavailable(_NO_PART)
        changed, kept = script.stepped()
        self._shards: dict[str, Shard | None] = {}
        self.others: set[str] = set()  # weights that only other ranks' steps change
        self._not_kept: set[str] = set()
        for name, link in self.pairing.tensors.items():
            self._shards[link.names[0]] = script.structure.tensors[name].shard
            if script.structure.tensors[name].is_weight and script.team.size > 1:
                self.others.update(() if name in changed else link.names)
                self._not_kept.update(() if name in kept else link.names)
        self.header = replace(header, structure=structure)
        shards = ((self._shards.get(name), t.shard) for name, t in header.structure.tensors.items())
        if names or stages or any(own != recorded for own, recorded in shards):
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
