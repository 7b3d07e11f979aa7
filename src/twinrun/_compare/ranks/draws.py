"""The random numbers that a rank is handed: its own rows of those that the reference drew."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from twinrun._compare.pairing import Pairing
from twinrun._compare.ranks.calls import RankCalls
from twinrun._compare.ranks.joined import Joined
from twinrun._compare.ranks.pool import Pool, other_axes
from twinrun._compare.ranks.sampler_shards import Part
from twinrun._script import PERMUTATION, Drawn
from twinrun._side import Call, Draw, Shape, on_rank, rank_of, within_rank
from twinrun._trace.trace import Arranged, Trace

_BEYOND_SEEDS = 1 << 62


class SharedDraws(RankCalls):
    """Each seed that `draw` gives has its numbers in `handed`."""

    def __init__(
        self,
        reference: Trace,
        candidate: Trace,
        pairing: Pairing,
        joined: Joined,
        ranks: int,
        rank: int,
        handed: dict[int, Drawn],
    ) -> None:
        super().__init__(reference, candidate, pairing, (len(joined.steps), ranks), rank)
        self._steps, self._handed, self._own = joined.steps, handed, rank
        self._makers = [rank for rank, step in enumerate(joined.steps) for _ in step.trace.draws]
        self._outside: set[int] = set()
        if len(joined.steps) == ranks:
            handed.update(joined.steps[rank].program.draws)

    def draw(self, call: Call | None, requested: Draw) -> Draw:
        lineage = self._candidate.lineage(call)
        if (around := next((c for c in lineage if c in self.part_of), None)) is None:
            return self._draw_outside(requested)
        part = self.part_of[around]
        self._drawn = part.drawn
        twins = [(rank_of(twin.number), twin) for twin in self._siblings[around]]
        return self._hand(requested, twins, part.pool) if twins else self._unshared(requested)

    def _draw_outside(self, requested: Draw) -> Draw:
        """Before the model, or in the loss."""
        self._drawn = self._outside
        batches = [part for part in self.parts if part.call.path == self.parts[0].call.path]
        part = batches[-1] if batches else self._before_any_call(requested)
        ranks = [rank_of(twin.number) for twin in part.twins]
        later = not part.in_step and any(within_rank(twin.number) for twin in part.twins)
        if later or not ranks:
            return self._unshared(requested)
        every = {n for n, rank in enumerate(self._makers) if rank == ranks[0]}
        spent = all(n in self._outside or self._reference.draws[n][0] for n in every)
        if spent and not part.in_step:
            self._outside.clear()  # the next part takes other rows of the same draws
        return self._hand(requested, [(rank, None) for rank in ranks], part.pool)

    def _before_any_call(self, candidate: Draw) -> Part:
        """No rows have been seen yet, so the ranks are taken to have a block each."""
        part, (reference, ranks) = Part(Call("", 0), self._own), self._sizes
        twins = [Call("", on_rank(0, rank)) for rank in range(reference)]
        if reference == ranks:
            return replace(part, twins=[twins[self._own]], in_step=True)
        size = candidate.shape[0] if candidate.shape else 1
        if size * ranks % reference:
            return replace(part, twins=twins[:1])
        pool = Pool(0, [size * ranks // reference] * reference, self._own * size + np.arange(size))
        return replace(part, twins=twins, pool=pool)

    def _hand(
        self, requested: Draw, twins: Sequence[tuple[int, Call | None]], pool: Pool | None
    ) -> Draw:
        def fits(draw: Draw) -> bool:
            same_size = math.prod(draw.shape) == math.prod(requested.shape)
            return same_size or (pool is not None and self.fits(requested.shape, draw.shape))

        found = []
        for rank, twin in twins:
            draws = (d for d in enumerate(self._reference.draws) if self._makers[d[0]] == rank)
            if (draw := self._next_draw(draws, twin, fits)) is None:
                return requested
            found.append((draw, self._steps[rank].program.draws.get(draw.seed)))
        (draw, drawn), shapes = found[0], [draw.shape for draw, _ in found]
        if drawn is None:
            return requested
        if pool is None:
            self._handed[draw.seed] = drawn
            return Draw(draw.seed, requested.shape)
        values = [each.values for _, each in found if each and each.values]
        guesses = pool.guesses(requested.shape, shapes)
        ordered = drawn.kind == PERMUTATION and not _is_same(requested.shape, shapes)
        if (
            ordered
            or len(values) < len(found)
            or not (guesses or _is_same(requested.shape, shapes))
        ):
            return self._unshared(requested)
        rows = Arranged(values, guesses[0]) if guesses else values[0]
        self._handed[seed := requested.seed + _BEYOND_SEEDS] = replace(drawn, values=rows)
        return Draw(seed, requested.shape)

    def _unshared(self, requested: Draw) -> Draw:
        self._handed[seed := requested.seed + _BEYOND_SEEDS] = Drawn("", (), None)
        return Draw(seed, requested.shape)


def _is_same(shape: Shape, shapes: Sequence[Shape]) -> bool:
    return other_axes(shape, shapes) == []
