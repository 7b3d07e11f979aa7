"""Runs of the reference in which each module gets the candidate's own input."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from twinrun._compare import paths
from twinrun._compare.dumps.boundaries import Boundaries
from twinrun._compare.dumps.matching import Match
from twinrun._compare.lockstep.hooks import Feeder, Listener, Recorder
from twinrun._compare.lockstep.runner import Recording, Runner
from twinrun._compare.sides import require_sound
from twinrun._dtypes import rounded
from twinrun._dump import PRECISIONS, Grid, Quantization
from twinrun._judge.distance import is_float
from twinrun._judge.quantized import grids_of, on_grid, weight_on_grid
from twinrun._side import Array, Key, Plan, Role, Seen, Site, Snapshot, Stored
from twinrun._trace.store import Store
from twinrun._trace.trace import Arranged, Source, Trace

FORWARD = Plan(update=False, backward=False, tf32=False)
_IN_FLOAT64 = replace(FORWARD, upcast=frozenset(PRECISIONS))


@dataclass(frozen=True)
class Reference:
    """The reference at one step, with a free run's tensors."""

    step: int
    runner: Runner
    boundaries: Boundaries
    store: Store  # holds its weights already
    precision: str

    def run(self, plan: Plan, hook: Listener, state: Snapshot | None = None) -> Recording:
        side, batch = self.runner.side, self.runner.batch
        return Recording(
            hook.trace, side.run(self.step, state or self.runner.state, batch, plan, hook)
        )


def run_freely(step: int, runner: Runner, store: Store) -> Reference:
    """Run the reference with nothing replaced. Raises `Stop` if it cannot serve as one."""
    hook = Recorder(Store())
    run = runner.side.run(step, runner.state, runner.batch, FORWARD, hook)
    require_sound(step, run.failure, Recording(hook.trace, run))
    is_graph = all(info.operator for info in runner.side.structure.modules.values())
    boundaries = Boundaries(hook.trace, is_graph)
    return Reference(step, runner, boundaries, store, run.precision)


class _Rounding(Feeder):
    """Also rounds some tensors, as a narrower or a quantized engine must."""

    rounds: Mapping[Key, Callable[[Array], Array]]

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        def rounding(arrays: Mapping[str, Array | None]) -> dict[str, Array]:
            return {
                slot: round_(array)
                for slot, array in arrays.items()
                if array is not None and (round_ := self.rounds.get(Key(site, slot)))
            }

        arrays = rounding(seen.arrays)
        fed = super()._answer(site, replace(seen, arrays={**seen.arrays, **arrays}), digests)
        return {**arrays, **fed, **(rounding(fed) if site.role is Role.INPUT else {})}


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

    def by_operator(self, keys: Collection[Key], narrow: np.dtype[Any]) -> Recording:
        """Make them with each operator's result rounded. Tables of positions stay as they are."""
        boundaries, tensors = (
            self._reference.boundaries,
            self._reference.runner.side.structure.tensors,
        )
        learn = {p for n, info in tensors.items() if info.is_weight for p in paths.outwards(n)}
        tables = Trace()
        for key, stored in boundaries.stored.items():
            if key.site.role is Role.OUTPUT and key.site.path not in learn and not key.site.number:
                given = boundaries.trace.inputs(key.site.call).items()
                if any("pos" in slot and not is_float(each.dtype) for slot, each in given):
                    tables.put(key, stored)
        for key in self._sources:
            tables.put(key, self._dump.get(key))
        fed = {
            Key(s, slot): Source((Key(s, slot),)) for s in tables.sites for slot in tables.sites[s]
        }
        hook = Feeder(tables, fed, keys, Store(), recalls=False)
        return self._reference.run(replace(FORWARD, round_to=narrow.name), hook)

    def modelled(
        self, keys: Collection[Key], narrow: np.dtype[Any], quantization: Quantization | None
    ) -> Recording:
        """Make them with the least that a sound engine loses: of weights, inputs and outputs."""
        runner, boundaries = self._reference.runner, self._reference.boundaries
        tensors, state = runner.side.structure.tensors, runner.state
        floats = {entry: s for entry, s in state.arrays.items() if is_float(s.dtype)}
        shapes = {e.name: s.shape for e, s in floats.items() if e.name in tensors and not e.slot}
        shapes = {name: shape for name, shape in shapes.items() if tensors[name].is_weight}
        grids = grids_of(shapes, quantization) if quantization else {}

        def held(array: Array, grid: Grid | None = None) -> Array:
            array = rounded(array, narrow).astype(array.dtype) if narrow.itemsize < 4 else array
            return on_grid(array, grid) if grid else array

        def weight(grid: Grid | None, parts: Sequence[Array]) -> Array:
            return weight_on_grid(held(parts[0]), grid) if grid else held(parts[0])

        hook = self._feeder(keys, _Rounding)
        hook.rounds = dict.fromkeys(
            [*boundaries.first.values(), *keys] * (narrow.itemsize < 4), held
        )
        if activations := quantization and quantization.activations:
            matrices = (name for name in grids if len(shapes[name]) > 1)
            layers = {paths.parent(alias) for name in matrices for alias in tensors[name].names}
            given = (
                k for k in boundaries.stored if k.site.role is Role.INPUT and k.site.path in layers
            )
            hook.rounds |= dict.fromkeys(given, partial(held, grid=activations))
        arrays = {e: Arranged([s], partial(weight, grids.get(e.name))) for e, s in floats.items()}
        return self._reference.run(FORWARD, hook, replace(state, arrays={**state.arrays, **arrays}))
