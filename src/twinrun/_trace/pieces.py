"""A weight that lies in shards, read as a whole or as another rank's shard of it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from twinrun._side import Array, Shape, Shard, Stored
from twinrun._trace.store import digest
from twinrun._trace.trace import peek


class Block:
    """One block of a tensor, put together from the shards that overlap it. No other is read."""

    def __init__(self, shards: Mapping[Shard, Stored], block: Shard) -> None:
        self.shards, self._block = shards, block

    def load(self) -> Array:
        block, made = self._block, np.zeros(self.shape, self.dtype)
        for shard, stored in self.shards.items():
            spans = [
                (max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(shard.index, block.index, strict=True)
            ]
            if all(start < stop for start, stop in spans):
                made[_within(spans, block)] = peek(stored)[_within(spans, shard)]
        return made

    @cached_property
    def digest(self) -> bytes:
        return digest(self.load())

    @property
    def shape(self) -> Shape:
        return self._block.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return next(iter(self.shards.values())).dtype


def _within(spans: list[tuple[int, int]], shard: Shard) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(spans, shard.start, strict=True))


def all_of(shape: Shape) -> Shard:
    return Shard(shape, (0,) * len(shape), shape)


def put_together(shards: Mapping[Shard, Stored]) -> Stored:
    whole = all_of(next(iter(shards)).whole)
    return shards.get(whole) or Block(shards, whole)


def cut(stored: Stored, shard: Shard | None) -> Stored:
    """What has another shape than the weight, such as a count of steps, is left whole."""
    if shard is None or stored.shape != shard.whole:
        return stored
    shards = stored.shards if isinstance(stored, Block) else {all_of(stored.shape): stored}
    return shards.get(shard) or Block(shards, shard)
