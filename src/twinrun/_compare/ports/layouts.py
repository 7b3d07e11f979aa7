"""A port's tensors in another layout: channels last, or with the heads on an axis of their own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from twinrun._compare.lockstep.calls import Calls
from twinrun._compare.slots import pair_slots
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._side import Array, Call, Entry, Hook, Key, Plan, Run, Shape, Side, Snapshot, Stored
from twinrun._trace.trace import Arrange, Arranged, Source


@dataclass(frozen=True)
class Layout:
    """Makes one side's tensor of the other's: it moves one axis, and then splits or joins some."""

    shape: Shape
    move: tuple[int, int] | None = None

    def __call__(self, parts: Sequence[Array]) -> Array:
        return _moved(self.move, parts).reshape(self.shape)


def _moved(move: tuple[int, int] | None, parts: Sequence[Array]) -> Array:
    return np.moveaxis(parts[0], *move) if move else parts[0]


def _layouts(given: Shape, wanted: Shape) -> Iterator[Layout]:
    """List the ways from one shape to another, the plainest first."""
    least = min(len(given), len(wanted)) - 1
    has_heads = abs(len(given) - len(wanted)) == 1 and given[:least] == wanted[:least] and least > 0
    if given == wanted or (has_heads and math.prod(given) == math.prod(wanted)):
        yield Layout(wanted)
    if len(given) > 2 and wanted == (given[0], *given[2:], given[1]):
        yield Layout(wanted, (1, -1))
    if len(given) > 3 and wanted == (given[0], given[-1], *given[1:-1]):
        yield Layout(wanted, (-1, 1))


def _fits(candidate: Shape, reference: Shape) -> bool:
    return any(_layouts(reference, candidate))


def _nearest(reference: Stored, candidate: Array, usual: object = None) -> Layout | None:
    """Choose a layout by the values. Where they are all wrong, the `usual` move is taken."""
    layouts = [*_layouts(reference.shape, candidate.shape)]
    if len(layouts) < 2 or not is_float(candidate.dtype):
        return next(iter(layouts), None)
    errors = {each: distance(candidate, each([reference.load()])).relative for each in layouts}
    return min(layouts, key=lambda x: (min(errors[x], limits.LARGEST_EXCUSE), x.move != usual))


class PortCalls(Calls):
    """Matches the calls of a port, whose tensors may have their channels at the other end."""

    _move: object = None

    def fits(self, candidate: Shape, reference: Shape) -> bool:
        return super().fits(candidate, reference) or _fits(candidate, reference)

    def layout_of(self, value: Source) -> Arrange | None:
        return value.arrange

    def source(self, call: Call, array: Array, key: Key, stored: Stored) -> Source | None:
        if self.split or not (layout := _nearest(stored, array, self._move)):
            return super().source(call, array, key, stored)
        self._move = layout.move if array.ndim > 2 else self._move
        return Source((key,), None if layout == Layout(stored.shape) else layout)


class WithBatchLayout:
    """A port whose batches are shown in the reference's layout, and run in its own."""

    def __init__(self, side: Side) -> None:
        self._side, self._moves = side, dict[Entry, tuple[int, int]]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._side, name)

    def like(self, reference: Snapshot, batch: Snapshot) -> Snapshot:
        own, others = ({e.name: s for e, s in each.arrays.items()} for each in (batch, reference))
        arrays = dict(batch.arrays)
        for slot, twin in pair_slots(own, others, _fits).items():
            layout = _nearest(others[twin], own[slot].load())
            if layout and layout.move:
                self._moves[Entry(slot)] = layout.move
                back = Layout(others[twin].shape, (layout.move[1], layout.move[0]))
                arrays[Entry(slot)] = Arranged([own[slot]], back)
        return replace(batch, arrays=arrays, private=_Relaid(batch.private))

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        if isinstance(batch.private, _Relaid):
            moved = {
                entry: Arranged([batch.arrays[entry]], partial(_moved, move))
                for entry, move in self._moves.items()
            }
            batch = Snapshot({**batch.arrays, **moved}, batch.private.private)
        return self._side.run(step, state, batch, plan, hook)


@dataclass(frozen=True)
class _Relaid:
    private: Any
