"""Runs of the reference in which each module gets the candidate's own input."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from twinrun._compare.dumps.boundaries import Boundaries
from twinrun._compare.dumps.matching import Match
from twinrun._compare.lockstep.hooks import Feeder
from twinrun._compare.lockstep.runner import Recording, Runner
from twinrun._dtypes import rounded
from twinrun._judge.distance import is_float
from twinrun._side import Array, Key, Plan, Seen, Site, Snapshot, Stored
from twinrun._trace.store import Store
from twinrun._trace.trace import Arranged, Source, Trace

FORWARD = Plan(update=False, backward=False, tf32=False)
_IN_FLOAT64 = replace(FORWARD, upcast=frozenset({"float32", "float16", "bfloat16"}))


@dataclass(frozen=True)
class Reference:
    """The reference at one step, with a free run's tensors."""

    step: int
    runner: Runner
    boundaries: Boundaries
    store: Store  # holds its weights already

    def run(self, plan: Plan, hook: Feeder, state: Snapshot | None = None) -> Recording:
        side, batch = self.runner.side, self.runner.batch
        return Recording(
            hook.trace, side.run(self.step, state or self.runner.state, batch, plan, hook)
        )


class _Rounding(Feeder):
    """Also rounds each other tensor to a narrow type, as it first leaves or enters a module."""

    narrow: np.dtype[Any]
    rounds: Collection[Key]

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        arrays = {
            slot: rounded(array, self.narrow).astype(array.dtype)
            for slot, array in seen.arrays.items()
            if array is not None and Key(site, slot) in self.rounds
        }
        fed = super()._answer(site, replace(seen, arrays={**seen.arrays, **arrays}), digests)
        return {**arrays, **fed}


class Following:
    """The reference, which goes on from the dump's tensors. So each error is a local one.

    Args:
        reference: What runs.
        tensors: The dump's.
        fed: The matches that replace the reference's tensors.
        wanted: The tensors to keep, as they were before that.
    """

    def __init__(
        self,
        reference: Reference,
        tensors: Mapping[str, Stored],
        fed: Sequence[Match],
        wanted: Collection[Key],
    ) -> None:
        self._reference, self._tensors, self._dump = reference, tensors, Trace()
        for match in fed:
            self._dump.put(match.key, self.candidate(match))
        self._sources = {match.key: Source((match.key,)) for match in fed}
        self._wanted = wanted

    def candidate(self, match: Match) -> Stored:
        """Give a dump's tensor in the reference's shape, and with the reference's padding."""
        own = self._reference.boundaries.stored[match.key]
        placement = self._reference.boundaries.real_tokens(own.shape)

        def arrange(parts: Sequence[Array]) -> Array:
            array = match.arrange(parts[0], own.shape)
            if placement is None:
                return np.array(array, order="C")
            return placement.put(own.load().astype(array.dtype), placement.take(array))

        return Arranged([self._tensors[match.name]], arrange)

    def _feeder(self, wanted: Collection[Key], kind: type[Feeder] = Feeder) -> Any:
        return kind(self._dump, self._sources, wanted, Store(), recalls=False)

    @cached_property
    def plain(self) -> Recording:
        """The run in the reference's own type."""
        plan = replace(FORWARD, keep=self._reference.store.keep)
        return self._reference.run(plan, self._feeder(self._wanted))

    def exact(self, keys: Collection[Key]) -> Recording:
        """Make these tensors in float64, with one operator's weights in memory at a time."""
        run, hook = self.plain.run, self._feeder(keys)
        if run.segments and run.segments.evaluate(keys, self._sources, {}, _IN_FLOAT64, hook):
            return Recording(hook.trace, run)
        return self._reference.run(_IN_FLOAT64, self._feeder(keys))

    def modelled(self, keys: Collection[Key], narrow: np.dtype[Any]) -> Recording:
        """Make them with the least loss of a narrow type: of weights, inputs and outputs."""
        hook, state = self._feeder(keys, _Rounding), self._reference.runner.state
        hook.narrow, hook.rounds = narrow, {*self._reference.boundaries.first.values(), *keys}

        def held(parts: Sequence[Array]) -> Array:
            return rounded(parts[0], narrow).astype(parts[0].dtype)

        arrays = {
            entry: Arranged([stored], held) if is_float(stored.dtype) else stored
            for entry, stored in state.arrays.items()
        }
        return self._reference.run(FORWARD, hook, replace(state, arrays=arrays))
