"""Small things to do with ONNX's protocol buffers."""

from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

from twinrun._graph import Arrays
from twinrun._side import Array


def value_info(name: str, array: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )


def cast(model: onnx.ModelProto, inputs: Arrays) -> Arrays:
    """The inputs in the types that the model takes."""
    kinds = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    types = {name: helper.tensor_dtype_to_np_dtype(kinds[name]) for name in inputs}
    return {name: array.astype(types[name], copy=False) for name, array in inputs.items()}


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and the names that its branches and loop bodies take from outside."""
    yield from filter(None, node.input)
    for body in (a.g for a in node.attribute if a.HasField("g")):
        own = {v.name for v in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        yield from (name for inner in body.node for name in reads(inner) if name not in own)


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Each node after those that feed it. Passes often append theirs at the end."""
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
