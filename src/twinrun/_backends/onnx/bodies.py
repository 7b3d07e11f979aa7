"""The graphs inside If, Loop and Scan: who can reach them, and their nodes laid out flat."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper

from twinrun._backends.onnx.protos import graphs_in, length_of, name_of, nodes_in, reads
from twinrun._graph import Arrays

# Operators that only move elements about. Exporters guard a Squeeze with an If of nothing else.
_MOVES = frozenset(
    {"Cast", "Concat", "Constant", "Equal", "Expand", "Gather", "Identity", "If", "Reshape"}
    | {"Shape", "Size", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)


def is_taken(node: onnx.NodeProto, body: str, tensors: Arrays) -> bool:
    """Whether a body ran, by the tensors that its node read."""
    given = [tensors.get(name) for name in node.input]
    if node.op_type == "If":
        return given[0] is not None and bool(given[0].all()) == (body == "then_branch")
    if node.op_type == "Loop":
        return all(limit is None or bool((limit > 0).all()) for limit in given[:2])
    return given[-1] is None or bool(given[-1].size)


def only_moves(body: onnx.GraphProto) -> bool:
    return all(node.op_type in _MOVES for node in nodes_in(body))


class Reach:
    """Tells the bodies that some input may run from those that none can."""

    def __init__(self, model: onnx.ModelProto, constants: Arrays) -> None:
        self._model, self._constants = model, constants
        self._makers = {name: node for node in model.graph.node for name in node.output}

    def may_run(self, node: onnx.NodeProto, body: onnx.GraphProto) -> bool:
        """Whether other inputs could run a body that these did not."""
        waiting, seen = [*filter(None, node.input[:2])], set[str]()
        by_shape = False
        while waiting:
            if (name := waiting.pop()) in seen or name in self._constants:
                continue
            seen.add(name)
            if (maker := self._makers.get(name)) is None or "Random" in maker.op_type:
                return True
            if (lengths := self._lengths_in(maker)) is None:
                waiting += reads(maker)
            else:
                by_shape |= not all(lengths)
        return by_shape and not only_moves(body)

    def _lengths_in(self, node: onnx.NodeProto) -> list[bool] | None:
        """Whether each length that a node takes from a shape is fixed. None if it takes values."""
        if node.op_type == "Shape":
            settings = {a.name: a.i for a in node.attribute}
            fixed = self._fixed.get(node.input[0])
            return [False] if fixed is None else fixed[settings.get("start") : settings.get("end")]
        source = self._makers.get(node.input[0]) if node.input else None
        is_shape = source is not None and source.op_type == "Shape"
        if node.op_type == "Size":
            return [] if is_shape else self._fixed.get(node.input[0], [False])
        if source and is_shape and node.op_type == "Gather" and node.input[1] in self._constants:
            lengths = self._lengths_in(source) or [False]
            return [lengths[i % len(lengths)] for i in self._constants[node.input[1]].flat]
        return None

    @cached_property
    def _fixed(self) -> dict[str, list[bool]]:
        graph = onnx.shape_inference.infer_shapes(self._model).graph
        kinds = ((v.name, v.type.tensor_type) for v in (*graph.input, *graph.value_info))
        return {
            name: [isinstance(length_of(axis), int) for axis in kind.shape.dim]
            for name, kind in kinds
            if kind.HasField("shape")
        }


def laid_out(node: onnx.NodeProto, body: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    """A body as nodes of the graph around it, with `prefix` before its own names.

    A branch makes the outputs of its If. A loop's body runs once, on the loop's first values.
    """
    flat = onnx.GraphProto()
    flat.CopyFrom(body)
    made = [name for inner in body.node for name in inner.output if name]
    names = {n: prefix + n for n in (*made, *(v.name for v in (*body.input, *body.initializer)))}
    results = [value.name for value in body.output]
    ends = list(node.output) if node.op_type == "If" else [prefix + name for name in results]
    names |= {name: end for name, end in zip(results, ends, strict=True) if name in made and end}
    for inner in flat.node:
        inner.name = prefix + name_of(inner)
    _rename(flat, names)
    for tensor in flat.initializer:
        tensor.name = names[tensor.name]
    flat.node.extend(_first_values(node, body, prefix))
    flat.node.extend(
        helper.make_node("Identity", [names.get(name, name)], [end], f"{prefix}{name}'")
        for name, end in dict.fromkeys(zip(results, ends, strict=True))
        if end and names.get(name) != end
    )
    del flat.input[:], flat.output[:]
    flat.output.extend(onnx.ValueInfoProto(name=end) for end in ends if end)
    return flat


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in graph.output:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for own in (node.input, node.output):
            own[:] = [names.get(name, name) for name in own]
        for inner in graphs_in(node).values():
            hidden = {value.name for value in (*inner.input, *inner.initializer)}
            _rename(inner, {old: new for old, new in names.items() if old not in hidden})


def _first_values(
    node: onnx.NodeProto, body: onnx.GraphProto, prefix: str
) -> Iterator[onnx.NodeProto]:
    """Nodes that make a loop body's inputs for its first round."""

    def constant(name: str, value: object) -> onnx.NodeProto:
        return helper.make_node(
            "Constant", [], [name], name, value=numpy_helper.from_array(np.asarray(value))
        )

    names, states = [prefix + value.name for value in body.input], list(node.input)
    if node.op_type == "Loop":
        yield from (constant(names[0], np.int64(0)), constant(names[1], True))
        names, states = names[2:], states[2:]
    elif node.op_type == "Scan":
        settings = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        scanned = settings["num_scan_inputs"]
        axes, ways = (
            settings.get(f"scan_input_{n}", [0] * scanned) for n in ("axes", "directions")
        )
        for name, source, axis, way in zip(
            names[-scanned:], states[-scanned:], axes, ways, strict=True
        ):
            yield constant(f"{name}/index", np.int64(-way))
            yield helper.make_node("Gather", [source, f"{name}/index"], [name], name, axis=axis)
        names = names[:-scanned]
    for name, source in zip(names, states, strict=False):
        yield helper.make_node("Identity", [source], [name], name)
