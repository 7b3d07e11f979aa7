"""An ONNX graph as plain nodes, run with every tensor exposed and no optimization."""

import ast
import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from twinrun._backends.onnx import wide
from twinrun._backends.onnx.bodies import Reach, is_taken, laid_out, only_moves
from twinrun._backends.onnx.flow import FLOWS
from twinrun._backends.onnx.listing import fill
from twinrun._backends.onnx.protos import (
    cast,
    constants_of,
    graphs_in,
    held_by,
    in_order,
    model_like,
    name_of,
    outline,
    reads,
    value_info,
)
from twinrun._backends.onnx.runtime import Runtime, Session
from twinrun._graph import Arrays, Body, Node, Wide
from twinrun._judge.distance import is_float
from twinrun._listing import Listing
from twinrun._side import Array
from twinrun._trace.store import digest_of_bytes

_MADE = "/made by this graph"
_REDUCES = ("Reduce", "GlobalAveragePool", "AveragePool", "GlobalLpPool")


class OnnxGraph:
    def __init__(
        self, model: onnx.ModelProto, runtime: Runtime, stored_type: np.dtype[Any] | None = None
    ) -> None:
        self.stored_type = stored_type
        self.model, self._runtime = model, Runtime(provider=runtime.provider)
        self.outputs = [value.name for value in model.graph.output]
        self.inputs = [
            value.name for value in model.graph.input if value.name not in self.constants
        ]
        self.protos: dict[str, onnx.NodeProto] = {}
        for proto in in_order(model.graph.node):
            if not self.constants.keys() & {*proto.output} or {*proto.output} & {*self.outputs}:
                name = name_of(proto)
                while name in self.protos:
                    name += "'"
                self.protos[name] = proto
        self.nodes = [self._describe(name, proto) for name, proto in self.protos.items()]
        self._sessions: dict[object, Session] = {}
        self._has_bodies = any(map(graphs_in, self.protos.values()))

    @cached_property
    def constants(self) -> dict[str, Array]:
        return constants_of(self.model.graph)

    def floats(self) -> Iterator[tuple[str, Array]]:
        """Give the constants that are floats, as a model's weights are unless it is quantized."""
        return ((name, array) for name, array in self.constants.items() if is_float(array.dtype))

    def _describe(self, name: str, proto: onnx.NodeProto) -> Node:
        settings = {}
        for attribute in (*self._defaults(proto), *proto.attribute):
            if (value := _plain(helper.get_attribute_value(attribute))) is not None:
                settings[attribute.name] = value
        outputs = tuple(filter(None, proto.output))
        inputs, held = tuple(reads(proto)), tuple(held_by(proto))
        return Node(name, proto.op_type, inputs, outputs, settings, _module(proto), held)

    def _defaults(self, proto: onnx.NodeProto) -> list[onnx.AttributeProto]:
        version = next((o.version for o in self.model.opset_import if o.domain == proto.domain), 1)
        with suppress(onnx.defs.SchemaError):
            known = onnx.defs.get_schema(proto.op_type, version, proto.domain).attributes.values()
            return [a.default_value for a in known if a.default_value.name]
        return []

    def cast(self, inputs: Arrays) -> Arrays:
        return cast(self.model, inputs)

    def run(self, given: Arrays) -> Arrays:
        made = [name for node in self.nodes for name in node.outputs]
        cut = {name: given[name] for name in made if name in given}
        key = tuple((name, array.shape, array.dtype) for name, array in cut.items())
        if key not in self._sessions:
            self._sessions = {k: session for k, session in self._sessions.items() if not k}
            self._sessions[key] = self._runtime.session(self._exposed(made, cut))
        ends = {name + _MADE if name in cut else name for name in self.outputs}
        found = self._sessions[key].run(given, ends)
        return {name.removesuffix(_MADE): array for name, array in found.items()}

    def _exposed(self, made: list[str], cut: Arrays) -> onnx.ModelProto:
        """A tensor in `cut` becomes an input, and what its node makes goes by another name."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graph = model.graph
        for node in graph.node:
            node.output[:] = [name + _MADE if name in cut else name for name in node.output]
        graph.input.extend(self._input(name, array) for name, array in cut.items())
        graph.ClearField("value_info")
        graph.ClearField("output")
        names = dict.fromkeys([*made, *self.outputs])
        graph.output.extend(onnx.ValueInfoProto(name=n + _MADE if n in cut else n) for n in names)
        return model

    def _input(self, name: str, array: Array) -> onnx.ValueInfoProto:
        """The runtime infers the shapes in every branch, also one that cannot take this tensor."""
        value = value_info(name, array)
        if self._has_bodies:
            value.type.tensor_type.ClearField("shape")
        return value

    def run_wide(self, given: Arrays, nodes: Collection[Node], real: Arrays) -> Wide:
        names = {node.name for node in nodes}
        protos = {name: proto for name, proto in self.protos.items() if name in names}
        return wide.evaluate(self.model, protos, self.constants, given, real)

    def listing(self, tensors: Arrays) -> Listing:
        fill(found := Listing(), self, tensors)
        return found

    def bodies(self, node: Node, tensors: Arrays) -> list[Body]:
        proto, found = self.protos[node.name], []
        for attribute, body in graphs_in(proto).items() if node.kind in FLOWS else ():
            known = ChainMap(dict(tensors), self.constants)
            taken = is_taken(proto, attribute, known)
            reachable = taken or self._reach.may_run(proto, body)
            found.append(Body(node, attribute, taken, reachable, not only_moves(body)))
        return found

    @cached_property
    def _reach(self) -> Reach:
        return Reach(self.model, self.constants)

    def opened(
        self, body: Body, nodes: Collection[Node], tensors: Arrays, outputs: Sequence[str] = ()
    ) -> "OnnxGraph":
        proto = self.protos[body.node.name]
        flat = laid_out(proto, graphs_in(proto)[body.attribute], f"{body.name}/")
        for node in (node for node in nodes if node.name != body.node.name):
            flat.node.append(self.protos[node.name])
            flat.node[-1].name = node.name
        outputs = outputs or [value.name for value in flat.output]
        return OnnxGraph(self._closed(flat, tensors, outputs), self._runtime, self.stored_type)

    def outline(self, names: Mapping[str, str]) -> bytes:
        known = {name: names.get(name, name) for name in self.inputs}
        return digest_of_bytes(repr(outline(self.model.graph, known)).encode())

    def terms(self, node: Node, tensors: Arrays) -> int:
        shapes: list[tuple[int, ...]] = [
            a.shape if (a := tensors.get(name, self.constants.get(name))) is not None else ()
            for name in (*node.inputs[:2], *node.outputs[:1])
        ]
        if not all(shapes[:1]) or len(shapes) < 2:
            return 1
        first, second, made, kind = shapes[0], shapes[1], shapes[-1], node.kind
        if "Conv" in kind:
            return (
                math.prod(second) // max(second[1 if "Transpose" in kind else 0], 1)
                if second
                else 1
            )
        if "Gemm" in kind:
            return first[0 if node.settings.get("transA") else -1]
        if kind.startswith(_REDUCES):
            return math.prod(first) // max(math.prod(made), 1)
        if kind in ("InstanceNormalization", "GroupNormalization"):
            return math.prod(first[2:])
        long = ("MatMul", "Softmax", "LayerNorm", "RMSNorm", "Attention", "Einsum", "LSTM", "GRU")
        return first[-1] if any(word in kind for word in long) else 1

    def part(self, nodes: Collection[Node], tensors: Arrays, output: str) -> onnx.ModelProto:
        """A model of just these nodes, which takes whatever they read from the others."""
        protos = [self.protos[node.name] for node in nodes]
        return self._closed(helper.make_graph(protos, "part", [], []), tensors, [output])

    def _closed(
        self, graph: onnx.GraphProto, tensors: Arrays, outputs: Sequence[str]
    ) -> onnx.ModelProto:
        """A model of some of this graph's nodes, with the inputs and constants that they read."""
        made = {name for node in graph.node for name in node.output}
        made.update(tensor.name for tensor in graph.initializer)
        needed = dict.fromkeys(n for node in graph.node for n in reads(node) if n not in made)
        held = [name for name in needed if name in self.constants]
        graph = helper.make_graph(
            in_order(graph.node),
            "part",
            [self._input(name, tensors[name]) for name in needed if name not in self.constants],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [*graph.initializer, *(numpy_helper.from_array(self.constants[n], n) for n in held)],
        )
        return model_like(self.model, graph)


def _plain(value: Any) -> object:
    if isinstance(value, list):
        items = tuple(map(_plain, value))
        return None if None in items else items
    if isinstance(value, float):
        return float(f"{value:.7g}")  # it was stored in float32
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int) else None


def _module(proto: onnx.NodeProto) -> str | None:
    """PyTorch's exporter lists the modules around each node, and last the node's own name."""
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes" and len(entry.value) < 10_000:
            with suppress(ValueError, SyntaxError, TypeError, IndexError, KeyError):
                return str(ast.literal_eval(entry.value)[-2])
    return None
