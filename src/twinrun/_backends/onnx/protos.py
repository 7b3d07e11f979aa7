"""Small things to do with ONNX's protocol buffers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from twinrun._graph import Arrays, Axes
from twinrun._side import Array
from twinrun._trace.store import digest

_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def value_info(name: str, array: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )


def length_of(axis: onnx.TensorShapeProto.Dimension) -> int | str:
    """A fixed axis's length, which may be 0, or a free one's name. Some write -1 for free."""
    is_fixed = axis.HasField("dim_value") and axis.dim_value >= 0
    return int(axis.dim_value) if is_fixed else str(axis.dim_param)


def axes_of(model: onnx.ModelProto) -> Axes:
    """Give the axes of those inputs of a graph that declare a shape."""
    weights = {tensor.name for tensor in model.graph.initializer}
    kinds = ((v.name, v.type.tensor_type) for v in model.graph.input if v.name not in weights)
    return {n: tuple(map(length_of, kind.shape.dim)) for n, kind in kinds if kind.HasField("shape")}


def narrow_type(model: onnx.ModelProto) -> np.dtype[Any] | None:
    """The 16-bit float type of some of its weights, constants, inputs or outputs, if any."""
    nodes, ends = list(nodes_in(model.graph)), (*model.graph.input, *model.graph.output)
    graphs = (model.graph, *(body for node in nodes for body in graphs_in(node).values()))
    kinds = {tensor.data_type for graph in graphs for tensor in graph.initializer}
    kinds |= {attribute.t.data_type for node in nodes for attribute in node.attribute}
    kinds |= {value.type.tensor_type.elem_type for value in ends}
    narrow = (k for k in (onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT16) if k in kinds)
    return next(map(helper.tensor_dtype_to_np_dtype, narrow), None)


def cast(model: onnx.ModelProto, inputs: Arrays) -> Arrays:
    """The inputs in the types that the model takes."""
    kinds = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    types = {name: helper.tensor_dtype_to_np_dtype(kinds[name]) for name in inputs}
    return {name: array.astype(types[name], copy=False) for name, array in inputs.items()}


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def graphs_in(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    """Give a node's branches or its loop body, by attribute."""
    return {a.name: a.g for a in node.attribute if a.HasField("g")}


def nodes_in(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """List a graph's nodes, and those of their bodies."""
    for node in graph.node:
        yield node
        for body in graphs_in(node).values():
            yield from nodes_in(body)


def constants_of(graph: onnx.GraphProto) -> dict[str, Array]:
    found = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in (n for n in graph.node if n.op_type == "Constant" and n.attribute):
        attribute = node.attribute[0]
        if attribute.HasField("t"):
            found[node.output[0]] = numpy_helper.to_array(attribute.t)
        elif attribute.name in _LITERALS:
            value = helper.get_attribute_value(attribute)
            found[node.output[0]] = np.array(value, _LITERALS[attribute.name])
    return found


def held_by(node: onnx.NodeProto) -> Iterator[Array]:
    """The constants in its attributes and its bodies."""
    yield from (numpy_helper.to_array(a.t) for a in node.attribute if a.HasField("t"))
    for body in graphs_in(node).values():
        yield from map(numpy_helper.to_array, body.initializer)
        yield from (array for inner in body.node for array in held_by(inner))


def outline(graph: onnx.GraphProto, names: Mapping[str, object]) -> list[object]:
    """What a graph computes, without its own names. `names` stand for those from outside."""
    known = {**names, **{n: digest(array) for n, array in constants_of(graph).items()}}
    known |= {v.name: (len(names), n) for n, v in enumerate(graph.input) if v.name not in known}
    found: list[object] = []
    for node in (n for n in in_order(graph.node) if not known.keys() >= {*n.output}):
        attributes = [
            (a.name, outline(a.g, known) if a.HasField("g") else a.SerializeToString())
            for a in sorted(node.attribute, key=lambda a: a.name)
        ]
        found.append((node.domain, node.op_type, [known.get(n) for n in node.input], attributes))
        known |= {n: (len(names), len(found), place) for place, n in enumerate(node.output) if n}
    return [*found, [known.get(value.name) for value in graph.output]]


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """List a node's inputs, and the names that its branches and loop bodies take from outside."""
    yield from filter(None, node.input)
    for body in graphs_in(node).values():
        local = {v.name for v in (*body.input, *body.initializer)}
        local.update(name for inner in body.node for name in inner.output)
        yield from (name for inner in body.node for name in reads(inner) if name not in local)
        yield from (value.name for value in body.output if value.name not in local)


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Put each node after those that feed it. Passes often append theirs at the end."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output}
    order: dict[int, None] = {}
    begun: set[int] = set()
    waiting = list(reversed(range(len(nodes))))
    while waiting:
        if (number := waiting[-1]) in begun:
            order[waiting.pop()] = None
        else:
            begun.add(number)
            waiting += [
                makers[n] for n in reads(nodes[number]) if n in makers and makers[n] not in begun
            ]
    return [nodes[number] for number in order]


def model_like(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    version = max(model.ir_version, 4)  # before that, every weight had to be an input too
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=version)
