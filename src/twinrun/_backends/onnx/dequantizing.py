"""A quantized ONNX model's weights, as the floats that they stand for."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._backends.onnx.runtime import Runtime
from twinrun._graph import Arrays, Node
from twinrun._judge.distance import is_float
from twinrun._side import Array

PACKED = ("MatMulNBits", "MatMulBnb4")
# What ONNX Runtime's quantizer adds to the name of the tensor that it replaces.
ADDED = re.compile(r"(_DequantizeLinear_Output|_quantized)$")
_SUMS = ("MatMulInteger", "ConvInteger")  # whose scales are applied by later nodes
_TO_SCALE = 3  # nodes, at most, from such a sum to its scale: a cast and two products


def weights(graph: OnnxGraph, made: Arrays) -> Iterator[tuple[str, Array]]:
    """Give the weights by their old names. `made` is every tensor of one run."""
    readers = defaultdict[str, list[Node]](list)
    varying = {*graph.inputs}
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
        varying.update(node.outputs if varying.intersection(node.inputs) else ())
    for node in graph.nodes:
        if node.kind in PACKED:
            yield node.inputs[1], _probed(graph, node, made)
        elif node.kind == "DequantizeLinear" and node.inputs[0] not in varying:
            yield ADDED.sub("", node.inputs[0]), made[node.outputs[0]]
        elif node.kind not in ("QuantizeLinear", "DequantizeLinear"):
            for name, array in _integers(graph, node, readers):
                yield ADDED.sub("", name), array
    for name, array in graph.floats():
        if {node.kind for node in readers[name]} - {"QuantizeLinear"}:
            yield name, array


def _probed(graph: OnnxGraph, node: Node, made: Arrays) -> Array:
    """Let the operator unpack its own matrix, by giving it zeros and then the unit vectors."""
    width, given = int(str(node.settings["K"])), node.inputs[0]
    units = np.eye(width + 1, width, -1, made[node.outputs[0]].dtype)
    alone = graph.part([node], {given: units}, node.outputs[0])
    rows = Runtime().session(alone).run({given: units}, node.outputs)[node.outputs[0]]
    return np.asarray(rows[1:] - rows[0])


def _integers(
    graph: OnnxGraph, node: Node, readers: dict[str, list[Node]]
) -> Iterator[tuple[str, Array]]:
    """Dequantize the weights of an integer operator, or the table that a node gathers from."""
    names = [*graph.protos[node.name].input]
    held = [*map(graph.constants.get, names), None, None]
    for number, (name, array) in enumerate(zip(names, held, strict=False)):
        if array is None or array.dtype.name not in ("int8", "uint8", "int32") or not array.ndim:
            continue
        scale, zero = held[number + 1 : number + 3]
        if node.kind in _SUMS and number == 1:
            scale = _later_scale(graph, node, readers)
        elif node.kind == "QAttention" and number == 1:
            scale, zero = held[4], [*held, None][7]
        elif node.kind == "Gather" and number == 0:
            after = (n for n in readers[node.outputs[0]] if n.kind == "DequantizeLinear")
            given = [graph.constants.get(name) for n in after for name in n.inputs[1:]]
            scale, zero, *_ = *given, None, None
        elif node.kind in ("QLinearConv", "QGemm") and array.dtype == np.int32:
            scale, zero = None if held[1] is None or held[4] is None else held[1] * held[4], None
        elif not node.quantizes or (number and _is_scale(held[number - 1], array)):
            continue
        if scale is not None and is_float(scale.dtype):
            is_by_row = "Conv" in node.kind or bool(node.settings.get("transB"))
            if (found := _scaled(array, scale, zero, 0 if is_by_row else -1)) is not None:
                yield name, found


def _is_scale(scale: Array | None, zero: Array) -> bool:
    return scale is not None and is_float(scale.dtype) and scale.shape == zero.shape


def _later_scale(graph: OnnxGraph, node: Node, readers: dict[str, list[Node]]) -> Array | None:
    """Find the constant in the product that scales a sum of integers."""
    for _ in range(_TO_SCALE):
        if not readers[node.outputs[0]]:
            break
        if (node := readers[node.outputs[0]][0]).kind == "Mul":
            makers = (n for n in graph.nodes if n.kind == "Mul" and n.outputs[0] in node.inputs)
            names = (name for each in (node, *makers) for name in each.inputs)
            return next((graph.constants[n] for n in names if n in graph.constants), None)
    return None


def _scaled(array: Array, scale: Array, zero: Array | None, axis: int) -> Array | None:
    zero = np.zeros(()) if zero is None or is_float(zero.dtype) else zero
    if not {scale.size, zero.size} <= {1, array.shape[axis]}:
        return None
    values = np.moveaxis(array, axis, -1).astype(np.float32)
    return np.moveaxis((values - zero.ravel().astype(np.float32)) * scale.ravel(), -1, axis)
