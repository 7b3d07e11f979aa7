"""Two ways to run the graph of one call of the model: whole, or one function at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import nnabla as nn
import nnabla.functions as F
import numpy as np

from twinrun._backends.nnabla import arrays
from twinrun._backends.nnabla.context import RunContext
from twinrun._backends.nnabla.graph import Node
from twinrun._report import Phase
from twinrun._side import Array, Call, Key, OperatorStats, Role, Seen, Site

Gradients = Sequence[Array | None]


@dataclass(frozen=True)
class Built:
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    nodes: Sequence[Node]
    paths: Sequence[str]
    weights: Mapping[str, Any]  # every parameter of the model


class Runner(Protocol):
    def forward(self, root: Call) -> list[Array]:
        """Run the forward pass from the values that are in the graph's inputs."""

    def backward(self, given: Gradients) -> tuple[Gradients, Mapping[str, Array | None]]:
        """Give the gradients of the inputs, and those of the weights by name."""


def zeros_like(variable: Any) -> Array:
    return np.broadcast_to(np.float32(0), variable.shape)


def _stats(node: Node) -> OperatorStats:
    return OperatorStats(*node.terms, types={"float32"})


class Whole:
    """NNabla's own engine, on the graph as the case built it."""

    def __init__(self, built: Built, context: RunContext) -> None:
        self._built = built
        for node in built.nodes:
            context.stats[""].add(_stats(node))
        # An output that also feeds another function must get the sum of both gradients.
        self._ends = [F.identity(output) for output in built.outputs]

    def forward(self, root: Call) -> list[Array]:
        nn.forward_all(self._ends)
        return [arrays.read(end.data) for end in self._ends]

    def backward(self, given: Gradients) -> tuple[Gradients, Mapping[str, Array | None]]:
        built = self._built
        ends = [(end, g) for end, g in zip(self._ends, given, strict=True) if g is not None]
        carried = [(w, arrays.gradient(w)) for w in built.weights.values()]
        for leaf in (*built.inputs, *built.weights.values()):
            leaf.grad.zero()
        if ends:
            sink = F.sink(*(end for end, _ in ends), one_input_grad=False)
            for end, values in ends:
                arrays.set_gradient(end, values)
            sink.backward()
        found = {name: arrays.gradient(weight) for name, weight in built.weights.items()}
        for weight, before in carried:
            arrays.set_gradient(weight, before)
        return [arrays.gradient(variable) for variable in built.inputs], found


@dataclass(frozen=True)
class _Ran:
    node: Node
    call: Call
    function: Any
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    slots: Sequence[str | None]  # None for a parameter


class _Sums(dict[Any, Array]):
    """Adds gradients in float64, so that the order of the functions leaves no mark on the bits."""

    def add(self, key: Any, values: Array | None) -> None:
        if values is not None:
            self[key] = np.add(self[key], values, dtype=np.float64) if key in self else values

    def take(self, key: Any) -> Array | None:
        return np.asarray(self.pop(key), np.float32) if key in self else None


class Stepwise:
    """Runs each function on variables of its own, so that the hook can replace what it takes.

    NNabla's hooks see only the sum of a variable's gradients, and not one function's share in it.
    """

    def __init__(self, built: Built, context: RunContext) -> None:
        self._built, self._context = built, context
        self._ran: list[_Ran] = []
        self._values: dict[Any, Any] = {}  # this run's NdArray, by the graph's
        self._statistics: set[Any] = set()

    def forward(self, root: Call) -> list[Array]:
        self._ran, self._values = [], {}
        for node, path in zip(self._built.nodes, self._built.paths, strict=True):
            with self._context.at(Phase.FORWARD, path):
                self._forward(node, path, root)
        return [arrays.read(self._value(output)) for output in self._built.outputs]

    def _value(self, variable: Any) -> Any:
        return self._values.get(variable.data, variable.data)

    def _slots(self, node: Node) -> list[str | None]:
        """A variable that is passed twice has one slot, and one gradient."""
        names: dict[Any, str] = {}
        return [
            None
            if held or variable.data in self._statistics
            else names.setdefault(variable, f"x{len(names) or ''}")
            for variable, held in zip(node.inputs, node.held, strict=True)
        ]

    def _forward(self, node: Node, path: str, root: Call) -> None:
        context, slots, function = self._context, self._slots(node), node.function
        call = context.begin(path)
        context.stats[path].add(_stats(node))
        inputs = [
            nn.Variable(variable.shape, need_grad=variable.need_grad) for variable in node.inputs
        ]
        for made, variable in zip(inputs, node.inputs, strict=True):
            made.data = self._value(variable)
        inputs = self._show(Site(Role.INPUT, *call), root, inputs, slots, node.inputs)
        if node.origin and node.origin.draw and node.origin.reseed:
            function = node.origin.reseed(context.draw(call, node.origin.draw).seed)
        outputs = [nn.Variable(need_grad=variable.need_grad) for variable in node.outputs]
        function.setup(inputs, outputs)
        function.forward(inputs, outputs)
        # BatchNorm writes to its statistics through such a view, which a replacement would cut.
        is_view = node.kind == "Reshape" and slots == [None] and not node.inputs[0].need_grad
        self._statistics.update([node.outputs[0].data] if is_view else [])
        shown: Sequence[str | None] = [None] if is_view else _output_slots(node)
        passed = self._show(Site(Role.OUTPUT, *call), root, outputs, shown, node.outputs)
        self._values.update(
            (variable.data, new.data) for variable, new in zip(node.outputs, passed, strict=True)
        )
        self._ran.append(_Ran(node, call, function, inputs, outputs, slots))

    def _show(
        self,
        site: Site,
        root: Call,
        variables: list[Any],
        slots: Sequence[str | None],
        originals: Sequence[Any],
    ) -> list[Any]:
        named = {slot: i for i, slot in enumerate(slots) if slot is not None}
        values = {slot: arrays.read(variables[i].data) for slot, i in named.items()}
        tracked = frozenset(slot for slot, i in named.items() if originals[i].need_grad)
        answer = self._context.see(site, Seen(values, caller=root, tracked=tracked))
        variables = [*variables]
        for i, slot in enumerate(slots):
            if slot is not None and (new := answer.get(slot)) is not None:
                variables[i] = arrays.variable(new.astype(values[slot].dtype), slot in tracked)
        return variables

    def backward(self, given: Gradients) -> tuple[Gradients, Mapping[str, Array | None]]:
        built, sums = self._built, _Sums()
        for output, values in zip(built.outputs, given, strict=True):
            sums.add(output, values)
        for ran in reversed(self._ran):
            with self._context.at(Phase.BACKWARD, ran.call.path):
                self._backward(ran, sums)
        return [sums.take(variable) for variable in built.inputs], {
            n: sums.take(n) for n in built.weights
        }

    def _backward(self, ran: _Ran, sums: _Sums) -> None:
        node, context, reached = ran.node, self._context, False
        for slot, variable, output in zip(
            _output_slots(node), node.outputs, ran.outputs, strict=True
        ):
            key = Key(Site(Role.OUTPUT, *ran.call), slot)
            values = context.see_gradient(
                key, Role.OUTPUT_GRADIENT, sums.take(variable), zeros_like(variable)
            )
            arrays.set_gradient(output, values)
            reached |= values is not None
        self._pass_back(ran, self._shares(ran, sums) if reached else _Sums(), sums)

    def _shares(self, ran: _Ran, sums: _Sums) -> _Sums:
        """The gradients of its inputs, by slot. Those of its weights go to `sums`."""
        shares = _Sums()
        if any(variable.need_grad for variable in ran.inputs):
            for variable in ran.inputs:
                variable.grad.zero()
            ran.function.backward(ran.inputs, ran.outputs, [True] * len(ran.inputs))
            for variable, slot, held in zip(ran.inputs, ran.slots, ran.node.held, strict=True):
                if variable.need_grad:
                    (sums if held else shares).add(held or slot, arrays.read(variable.grad))
        return shares

    def _pass_back(self, ran: _Ran, shares: _Sums, sums: _Sums) -> None:
        for slot, variable in dict(zip(ran.slots, ran.node.inputs, strict=True)).items():
            if slot is not None:
                key, share = Key(Site(Role.INPUT, *ran.call), slot), shares.take(slot)
                sums.add(
                    variable,
                    self._context.see_gradient(
                        key, Role.INPUT_GRADIENT, share, zeros_like(variable)
                    ),
                )


def _output_slots(node: Node) -> list[str]:
    return [str(number or "") for number in range(len(node.outputs))]
