"""The hooks of a script's step. Each also marks the tape, so that a later run can stop there."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from twinrun._backends.torch import arrays, private, sharding, trees, versions
from twinrun._backends.torch.boundaries import Boundaries
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.script import aliases
from twinrun._backends.torch.script.sums import Sums, nodes_behind
from twinrun._backends.torch.script.tape import Tape
from twinrun._backends.torch.training import Training, with_state
from twinrun._script import Guide
from twinrun._side import Array, Call, Key, Optimizer, Role, Seen, Site

# The tensors that a call was handed, each with its caller's.
_Inputs = list[tuple[Tensor, trees.Leaf]]


class Gaps:
    """Boundaries that the reference's gradient passes and the script's would not.

    Backward is made to visit them, so that the modules behind a lost gradient are spared.
    """

    def __init__(self, guide: Guide | None) -> None:
        self._guide = guide
        self._edges: dict[Key, tuple[GradientEdge, object, Tensor]] = {}
        self._spent: set[Any] = set()  # nodes whose saved tensors an earlier pass may have freed
        self.bridged: set[Key] = set()

    def is_cut_off(self, key: Key, seen: Seen) -> bool:
        loose = seen.gradients_on and key.slot not in seen.tracked
        if self._guide and loose and not seen.again and self._guide.expects_gradient(key, None):
            self.bridged.add(key)
        return loose and key in self.bridged

    def add(self, key: Key, passed: Tensor) -> None:
        if self._guide and not private.in_backward():
            zeros = passed.new_zeros(()).expand(passed.shape)
            self._edges[key] = *versions.gradient_edge(passed), zeros

    def forget(self, keys: Iterable[Key] | None = None) -> None:
        """An edge holds its graph, in a cycle that the garbage collector cannot see."""
        for key in [*self._edges] if keys is None else keys:
            self._edges.pop(key, None)
        if keys is None:
            self._spent.clear()

    def bridges(self, roots: Sequence[Tensor], in_pass: int) -> list[tuple[Any, Tensor]]:
        if self._guide is None:
            return []
        reached = nodes_behind(roots)
        spent = self._spent - reached
        self._spent |= {node for node in reached if node.next_functions}
        keys = [
            key
            for key, (edge, _, _) in self._edges.items()
            if edge.node not in reached and self._guide.expects_gradient(key, in_pass)
            if not (spent and spent & nodes_behind([edge]))
        ]
        self.bridged.update(keys)
        return [(edge, zeros) for edge, _, zeros in (self._edges[key] for key in keys)]


class MarkedBoundaries(Boundaries):
    keeps_identity = True

    def __init__(self, job: Job, context: RunContext, tape: Tape, sums: Sums, gaps: Gaps) -> None:
        super().__init__(job, context)
        self._tape, self._sums, self._gaps = tape, sums, gaps
        self.given: set[Key] = set()
        self.muted: set[Key] = set()
        self._over = False
        self._versions: dict[int, int] = {}  # of the tensors that calls were handed
        self._handed: dict[Call, _Inputs] = {}
        self._gathered: Counter[torch.dtype | None] = Counter()
        sharded = any(map(sharding.is_sharded, job.model.parameters()))
        self._sharded = dict(job.model.named_modules()) if sharded else {}

    def _begin(self, path: str) -> Call:
        for weight in self._sharded[path].parameters(recurse=False) if self._sharded else ():
            if arrays.is_plain(weight) and weight.is_floating_point():
                self._gathered[weight.dtype] += 1
        return super()._begin(path)

    @property
    def cast(self) -> torch.dtype | None:
        """The type of an autocast, or the type in which FSDP gathered the weights."""
        return self._context.cast or max(
            self._gathered, key=self._gathered.__getitem__, default=None
        )

    def forget(self) -> None:
        """The step is over, though a later backward pass may yet come through its graph."""
        self._handed.clear()
        self._over = True

    def _is_bridged(self, key: Key, seen: Seen) -> bool:
        return self._gaps.is_cut_off(key, seen)

    def _note_identity(self, key: Key, passed: Tensor, bridged: bool) -> None:
        self._gaps.add(key, passed)

    def _hook(
        self, site: Site, leaves: list[trees.Leaf], values: Mapping[str, Array], again: bool
    ) -> dict[int, Tensor]:
        found, tape = super()._hook(site, leaves, values, again), self._tape
        inputs, returned = self._handed.pop(site.call, []), dict[int, Tensor]()
        if site.role is Role.OUTPUT:
            returned = self._returned(site, leaves, found, inputs)
            found = {key: tensor for key, tensor in found.items() if key not in returned}
            found |= self._true_views(site, leaves, found, inputs)
        enters = site.role is Role.INPUT and self._context.callers[site.call] is None
        with self._context.aside():
            slots, passed = {}, {}
            for slot, value, replaceable in (leaf for leaf in leaves if leaf.slot in values):
                live = isinstance(value, Tensor) and tape.is_live(value)
                self.given |= {Key(site, slot)} if enters and not live else set()
                before = tape.shown(value if isinstance(value, Tensor) else values[slot])
                # Data and integers keep their identity: they have no rounding for a hook to remove.
                rounds = replaceable and live and value.is_floating_point()
                rounds &= id(value) not in returned
                if rounds and id(value) not in found and type(value) is Tensor:
                    found[id(value)] = value.data
                    found[id(value)].__dict__ = value.__dict__
                if replaceable and id(value) in found and id(value) not in passed:
                    passed[id(value)] = tape.passed(found[id(value)])
                slots[slot] = [before, passed.get(id(value)) if replaceable else None]
            tape.mark(site, slots, {"again": True} if again else {})
        if site.role is Role.INPUT:
            self._versions |= {id(tensor): private.version(tensor) for tensor in found.values()}
            swapped = (leaf for leaf in leaves if id(leaf.value) in found)
            self._handed[site.call] = [(found[id(leaf.value)], leaf) for leaf in swapped]
        return found | returned

    def _returned(
        self, site: Site, leaves: list[trees.Leaf], found: Mapping[int, Tensor], inputs: _Inputs
    ) -> dict[int, Tensor]:
        """The caller's own tensors, for those outputs that are the module's inputs as they came."""
        handed, returned = {id(tensor): leaf for tensor, leaf in inputs}, {}
        for slot, value, _ in (leaf for leaf in leaves if id(leaf.value) in handed):
            original, passed = handed[id(value)].value, found.get(id(value), value)
            with self._context.aside():
                is_as_it_came = private.version(value) == self._versions[id(value)]
                is_as_it_came = is_as_it_came and aliases.is_as_it_came(value, passed, original)
            if is_as_it_came:
                returned[id(value)] = original
                self._mute(site, slot, inputs, id(value))
        return returned

    def _mute(self, site: Site, slot: str, inputs: _Inputs, source: int) -> None:
        """Let no gradient pass this output, nor the input that it is made of."""
        entry = Site(Role.INPUT, *site.call)
        keys = {Key(entry, leaf.slot) for tensor, leaf in inputs if id(tensor) == source}
        self.muted |= keys | {Key(site, slot)}
        self._gaps.forget(keys | {Key(site, slot)})

    def _true_views(
        self, site: Site, leaves: list[trees.Leaf], found: Mapping[int, Tensor], inputs: _Inputs
    ) -> dict[int, Tensor]:
        views = {}
        handed = {id(tensor): (tensor, leaf.value) for tensor, leaf in inputs}
        for slot, value, _ in (leaf for leaf in leaves if id(leaf.value) in found):
            replaced = found[id(value)].untyped_storage() is not value.untyped_storage()
            if made := not replaced and aliases.true_view(value, handed, self._sums):
                views[id(value)] = made[0]
                self._mute(site, slot, inputs, made[1])
        return views

    def _on_gradient(self, key: Key, gradient: Tensor) -> Tensor | None:
        if self._over:
            return gradient
        if key not in self.muted:
            return super()._on_gradient(key, gradient)
        with self._context.aside():
            self._sums.leaving(gradient, replaced=False)
        return gradient

    def _see_gradient(self, site: Site, slot: str, gradient: Tensor) -> Tensor | None:
        result, tape = super()._see_gradient(site, slot, gradient), self._tape
        replaced = result is not gradient
        if result is not None and not replaced:
            with private.unobserved():
                result = gradient.view_as(gradient) if gradient.requires_grad else gradient.data
        with self._context.aside():
            views = [tape.shown(gradient), None if result is None else tape.passed(result)]
            tape.mark(site, {slot: views}, _scaled(self._context.loss_scale))
            self._sums.leaving(result, replaced)
        return result


class MarkedTraining(Training):
    def __init__(self, job: Job, context: RunContext, tape: Tape, gaps: Gaps) -> None:
        super().__init__(job, context, lambda: None)
        self._tape, self._gaps = tape, gaps
        self._pending: list[tuple[Site, Optimizer]] = []

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._pending = self._begin_update(optimizer, with_gradients=True)
        for site, described in self._pending:
            super()._see_update(site._replace(role=Role.BEFORE_UPDATE), optimizer, described)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        for site, described in self._pending:
            self._see_update(site._replace(role=Role.AFTER_UPDATE), optimizer, described)
        self._pending = []

    def _reckoning(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def _bridges(self, roots: Sequence[Tensor]) -> list[tuple[Any, Tensor]]:
        self._tape.late = True
        return self._gaps.bridges(roots, self._context.passes)

    def _show(self, site: Site, tensors: Mapping[str, Tensor]) -> None:
        super()._show(site, tensors)
        with self._context.aside():
            slots = {slot: [self._tape.shown(tensor), None] for slot, tensor in tensors.items()}
            self._tape.mark(site, slots, {})

    def _see_gradient(self, site: Site, scale: float) -> None:
        weight, tape = self._weights[site.path], self._tape
        with self._context.aside():
            gradient = sharding.local(weight.grad)
            if site.role is Role.CARRIED_GRADIENT:
                tape.hold_gradient(gradient)
            before = tape.shown(gradient)
        super()._see_gradient(site, scale)
        with self._context.aside():
            after = None
            if arrays.is_plain(now := sharding.local(weight.grad)):
                after = before if now is gradient else tape.made(now)
            tape.mark(site, {"": [before, after]}, _scaled(scale))

    def _see_update(
        self, site: Site, optimizer: torch.optim.Optimizer | None, described: Optimizer
    ) -> None:
        with self._context.aside():
            tensors = with_state(self._weights[site.path], optimizer)
            views = {slot: [self._tape.shown(tensor)] * 2 for slot, tensor in tensors.items()}
            self._tape.mark(site, views, {})
        super()._see_update(site, optimizer, described)


def _scaled(scale: float) -> dict[str, float]:
    return {} if scale == 1 else {"scale": scale}
