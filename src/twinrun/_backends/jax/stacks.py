"""Layers whose weights are stacked for a scan, shown one by one as a port has them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from twinrun._backends.jax.interpreter import inside
from twinrun._backends.jax.marks import VALUES
from twinrun._compare import paths
from twinrun._opening import Convention
from twinrun._side import (
    GRADIENT_OF,
    VALUE_OF,
    Array,
    Call,
    Draw,
    Entry,
    Hook,
    Keep,
    ModelStructure,
    ModuleInfo,
    Plan,
    Role,
    Run,
    Seen,
    Shape,
    Site,
    Snapshot,
)
from twinrun._trace.trace import Arranged


@dataclass(frozen=True)
class Stack:
    path: str
    length: int
    calls: Mapping[str, int]  # of each module, in one layer

    def layer(self, name: str, index: int) -> str:
        return f"{self.path}.{index}{name.removeprefix(self.path)}"


def stacks_in(closed: ClosedJaxpr, weights: Mapping[str, Shape]) -> Iterator[Stack]:
    """Find the modules of whose every weight a scan takes one row at a time."""
    every = (each for outer in closed.jaxpr.eqns for each in (outer, *inside(outer)))
    found = set[str]()
    for scan in (equation for equation in every if equation.primitive.name == "scan"):
        marks = (each.params["mark"] for each in inside(scan) if each.primitive is VALUES)
        calls = Counter(mark.lineage[-1] for mark in marks if mark.role is Role.OUTPUT)
        path = paths.common([*calls]) if calls else ""
        held = Counter(shape for name, shape in weights.items() if paths.is_inside(name, path))
        rows = scan.invars[scan.params["num_consts"] + scan.params["num_carry"] :]
        is_scanned = held and held <= Counter(variable.aval.shape for variable in rows)
        if path and is_scanned and found.isdisjoint(paths.outwards(path)):
            found.add(path)
            yield Stack(path, scan.params["length"], calls)


@dataclass(frozen=True)
class _Names:
    stacks: tuple[Stack, ...]

    def stack_of(self, name: str) -> Stack | None:
        return next((stack for stack in self.stacks if stack.path in paths.outwards(name)), None)

    def layers(self, name: str) -> list[str]:
        stack = self.stack_of(name)
        return [stack.layer(name, index) for index in range(stack.length)] if stack else [name]

    def rows(self, name: str, shape: Shape) -> list[tuple[str, int | None]]:
        """Name a tensor's rows. One that is not stacked, such as a count, goes with the first."""
        names = self.layers(name)
        if self.stack_of(name) and shape[:1] == (len(names),):
            return [(layer, index) for index, layer in enumerate(names)]
        return [(names[0], None)]

    def call(self, call: Call) -> Call:
        if not ((stack := self.stack_of(call.path)) and (each := stack.calls.get(call.path))):
            return call
        turn, within = divmod(call.number, each)
        rounds, index = divmod(turn, stack.length)
        return Call(stack.layer(call.path, index), rounds * each + within)


@dataclass(frozen=True)
class _ByLayer:
    hook: Hook
    names: _Names

    def recall(self, path: str, inputs: Mapping[str, Array]) -> Call | None:
        return None

    def draw(self, call: Call | None, requested: Draw, fresh: bool) -> Draw:
        return self.hook.draw(call and self.names.call(call), requested, fresh)

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        if site.role in (*GRADIENT_OF, *VALUE_OF):
            path, number = self.names.call(site.call)
            seen = replace(seen, caller=seen.caller and self.names.call(seen.caller))
            return self.hook.see(site._replace(path=path, number=number), seen)
        if not self.names.stack_of(site.path):
            return self.hook.see(site, seen)
        found: dict[str, Array] = {}
        for index, layer in enumerate(layers := self.names.layers(site.path)):
            cut = {
                s: a for s, a in seen.arrays.items() if a is None or a.shape[:1] == (len(layers),)
            }
            arrays = {slot: a if a is None else a[index, ...] for slot, a in cut.items()}
            answer = self.hook.see(site._replace(path=layer), replace(seen, arrays=arrays))
            for slot, array in answer.items():
                if (whole := cut[slot]) is not None:
                    found[slot] = found[slot] if slot in found else whole.copy()
                    found[slot][index] = 0 if array is None else array
        return found


class Unstacked:
    """A side whose `blocks.norm`, with L rows of weights, is `blocks.0.norm` and so on."""

    def __init__(self, side: Any) -> None:
        """`side` is a `JaxSide`, whose module imports this one."""
        self._side, self._names = side, _Names(side.stacks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._side, name)

    @cached_property
    def structure(self) -> ModelStructure:
        own: ModelStructure = self._side.structure
        names = self._names

        def in_order(found: Mapping[str, Any]) -> dict[str, Any]:
            """Give all of one layer before the next."""
            order, placed = dict[object, int](), []
            for name, info in found.items():
                stack = names.stack_of(name)
                first = order.setdefault(stack.path if stack else name, len(order))
                placed += [(first, index, n, info) for index, n in enumerate(names.layers(name))]
            return {name: info for *_, name, info in sorted(placed, key=lambda item: item[:2])}

        lists = {stack.path: ModuleInfo("list", None, {}) for stack in names.stacks}
        tensors = {
            name: replace(info, names=(name,)) for name, info in in_order(own.tensors).items()
        }
        return replace(own, modules=in_order(own.modules) | lists, tensors=tensors)

    @property
    def conventions(self) -> Mapping[str, Convention]:
        own = self._side.conventions.items()
        return {layer: convention for name, convention in own for layer in self._names.layers(name)}

    def _cut(self, state: Snapshot) -> Snapshot:
        arrays = {
            Entry(name, entry.slot): stored
            if row is None
            else Arranged([stored], lambda parts, row=row: parts[0][row, ...])  # type: ignore[misc]
            for entry, stored in state.arrays.items()
            for name, row in self._names.rows(entry.name, stored.shape)
        }
        return Snapshot(arrays, state)

    def _joined(self, state: Snapshot) -> Snapshot:
        arrays = {}
        for entry, stored in state.private.arrays.items():
            rows = self._names.rows(entry.name, stored.shape)
            parts = [state.arrays[Entry(name, entry.slot)] for name, _ in rows]
            arrays[entry] = parts[0] if rows[0][1] is None else Arranged(parts, np.stack)
        return Snapshot(arrays, state.private.private)

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        return self._cut(self._side.start(keep, anew))

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        names, own = self._names, self._side.structure.modules
        stacked = {layer: path for path in own for layer in names.layers(path)}
        sites = ((key, stacked.get(key.site.path, key.site.path)) for key in plan.bridged)
        bridged = frozenset(key._replace(site=key.site._replace(path=path)) for key, path in sites)
        given = self._joined(state), batch, replace(plan, bridged=bridged), _ByLayer(hook, names)
        run: Run = self._side.run(step, *given)
        stats = dict(run.stats)
        stats.update((layer, s) for p, s in run.stats.items() if p for layer in names.layers(p))
        failure = run.failure
        if failure and failure.path:
            failure = replace(failure, path=names.layers(failure.path)[0])
        after = run.after and self._cut(run.after)
        return replace(run, stats=stats, failure=failure, after=after)
