"""An ONNX file as named tensors, for `diff`. Its graph is compared by a hash, and never run."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import AttributeProto, external_data_helper, helper, numpy_helper

from twinrun._backends.checkpoints import settings
from twinrun._backends.checkpoints.elements import of_bytes
from twinrun._backends.checkpoints.failures import lazily
from twinrun._backends.checkpoints.spans import Span, inside
from twinrun._backends.checkpoints.tree import Node, add_tree, plain
from twinrun._side import Array
from twinrun._weights import Entry, Read, Role, Weights

_FAMILY = "ONNX"
_GRAPH = "graph"
_GRAPH_DIFFERS = "the operators or their wiring differ; `twinrun check` can run both models"
# What exporters call a constant, or a weight that they have transposed or folded.
_NUMBERED = re.compile(r"onnx::.*|/.*|(val|_v|const|init\w*)?_?\d+")


def open_onnx(path: Path) -> Weights:
    model = onnx.load_model_from_string(path.read_bytes())
    if not model.HasField("graph") or not model.opset_import:
        raise ValueError("it has no graph, or no operator set")
    walk = _Walk(path)
    walk.note(sorted((opset.domain, opset.version) for opset in model.opset_import))
    walk.graph(model.graph, {})
    for function in model.functions:
        walk.function(function)
    for training in model.training_info:
        walk.note(training.SerializeToString(deterministic=True))
    weights, digest = walk.weights, walk.digest.hexdigest()
    read = plain(path, digest)
    weights.add(_GRAPH, Entry(read, Role.SETTING, family=_FAMILY, unread=_GRAPH_DIFFERS))
    said = {entry.key: settings.of_text(entry.value) for entry in model.metadata_props}
    add_tree(weights, path, Node(settings=[("metadata_props", said)], family=_FAMILY))
    weights.layout = f"{_FAMILY} {digest}"
    return weights


class _Walk:
    """Collects a model's tensors, and hashes the rest less the names of nodes and their results."""

    def __init__(self, path: Path) -> None:
        self._path, self._nodes, self._results = path, Counter[str](), itertools.count()
        self.weights, self.digest = Weights(), xxhash.xxh3_128()

    def note(self, *facts: Any) -> None:
        self.digest.update(repr(facts).encode())

    def graph(self, graph: onnx.GraphProto, outer: dict[str, int]) -> None:
        stored = {tensor.name: tensor for tensor in graph.initializer}
        # An exporter keeps one of several equal weights, and makes the others by Identity.
        nodes = []
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in stored:
                stored[node.output[0]] = stored[node.input[0]]
            else:
                nodes.append(node)
        for name, tensor in stored.items():
            self._add(name, self._tensor(tensor), is_weight=not _NUMBERED.fullmatch(name))
        for sparse in graph.sparse_initializer:
            self._add_sparse(sparse.values.name, sparse, is_weight=True)
        self.note([_signature(value) for value in graph.input if value.name not in stored])
        numbers = {name: number for name, number in outer.items() if name not in stored}
        self._all(nodes, numbers)
        self.note([(_signature(value), numbers.get(value.name)) for value in graph.output])

    def function(self, function: onnx.FunctionProto) -> None:
        self.note(function.domain, function.name, function.overload, [*function.input])
        for default in function.attribute_proto:
            self._attribute(default, f"{_GRAPH}.{function.name}.{default.name}", {})
        numbers: dict[str, int] = {}
        self._all(function.node, numbers)
        self.note([numbers.get(name, name) for name in function.output])

    def _all(self, nodes: Iterable[onnx.NodeProto], numbers: dict[str, int]) -> None:
        for node in nodes:
            place = f"{_GRAPH}.{node.op_type}_{self._nodes[node.op_type]}"
            self._nodes[node.op_type] += 1
            inputs = [numbers.get(name, name) for name in node.input]
            self.note(node.domain, node.op_type, node.overload, inputs, [*map(bool, node.output)])
            is_constant = node.op_type == "Constant"
            for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
                name = node.output[0] if is_constant else f"{place}.{attribute.name}"
                self._attribute(attribute, name, numbers)
            for name in () if is_constant else filter(None, node.output):
                numbers[name] = next(self._results)

    def _attribute(self, attribute: AttributeProto, name: str, numbers: dict[str, int]) -> None:
        self.note(attribute.name, attribute.type, attribute.ref_attr_name)
        if attribute.ref_attr_name:
            return
        value = helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            self._add(name, lazily(self._path, np.array, value, np.float32))
            return
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, onnx.GraphProto):
                self.graph(item, numbers)
            elif isinstance(item, onnx.TensorProto):
                self._add(name, self._tensor(item))
            elif isinstance(item, onnx.SparseTensorProto):
                self._add_sparse(name, item)
            else:
                self.note(item)

    def _add(self, name: str, read: Read, is_weight: bool = False) -> None:
        role = Role.VALUE if is_weight else Role.SETTING
        self.weights.add(name, Entry(read, role, family=_FAMILY))

    def _add_sparse(self, name: str, sparse: Any, is_weight: bool = False) -> None:
        values, indices, shape = (
            self._tensor(sparse.values),
            self._tensor(sparse.indices),
            [*sparse.dims],
        )

        def dense() -> Array:
            elements, places = values(), indices()
            whole = np.zeros(math.prod(shape), elements.dtype)
            whole[places if places.ndim == 1 else np.ravel_multi_index(places.T, shape)] = elements
            return whole.reshape(shape)

        self._add(name, lazily(self._path, dense), is_weight)

    def _tensor(self, tensor: onnx.TensorProto) -> Read:
        if not external_data_helper.uses_external_data(tensor):
            return lazily(self._path, numpy_helper.to_array, tensor)
        # The library would copy the bytes, and refuses the links that a hub's cache is made of.
        place = external_data_helper.ExternalDataInfo(tensor)
        self.weights.companions.add(file := inside(self._path, place.location))
        span = Span.whole(file).part(place.offset or 0, place.length)
        return lazily(self._path, _external, tensor, span)


def _external(tensor: onnx.TensorProto, span: Span) -> Array:
    dtype, raw = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type)), span.array()
    size = math.prod(tensor.dims) * dtype.itemsize
    if dtype.itemsize > 1:
        return of_bytes(raw[:size], dtype, [*tensor.dims])
    packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type)
    packed.raw_data = raw[:size].tobytes()
    return numpy_helper.to_array(packed)


def _signature(value: onnx.ValueInfoProto) -> tuple[Any, ...]:
    """An input or an output, less the names of its free axes."""
    if not value.type.HasField("tensor_type"):
        return value.name, value.type.SerializeToString(deterministic=True)
    kind = value.type.tensor_type
    axes = [axis.dim_value if axis.HasField("dim_value") else None for axis in kind.shape.dim]
    return value.name, kind.elem_type, axes
