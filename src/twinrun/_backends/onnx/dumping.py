"""An ONNX model as an engine that shows every tensor, and what it says of its quantization."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from twinrun._backends.onnx import saturation
from twinrun._backends.onnx.dequantizing import ADDED, PACKED, weights
from twinrun._backends.onnx.files import read_model
from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._backends.onnx.misreading import misreadings, written_on
from twinrun._backends.onnx.protos import narrow_type
from twinrun._backends.onnx.runtime import Runtime
from twinrun._backends.onnx.settings import RuntimeSettings
from twinrun._backends.onnx.side import OnnxSide
from twinrun._backends.shared.inputs import for_engine
from twinrun._dump import FLOAT8_BITS, Dump, Grid, Quantization
from twinrun._graph import Arrays, Node
from twinrun._judge.distance import is_float
from twinrun._side import Array
from twinrun._trace.store import glance

_INTEGERS = re.compile(r"u?int(2|4|8|16)")
_STATIC = re.compile(r"QuantizeLinear|QLinear.*|QGemm")
_DYNAMIC = re.compile(r"DynamicQuantize.*|.*Integer.*|QAttention")


def quantizes(model: onnx.ModelProto) -> bool:
    return any(Node("", node.op_type, (), ()).quantizes for node in model.graph.node)


def of_file(path: Path, settings: RuntimeSettings | None) -> "OnnxDumper":
    runtime = Runtime.of(settings) if settings else Runtime()
    return OnnxDumper(OnnxSide(read_model(path), runtime), str(path))


class OnnxDumper:
    def __init__(self, side: OnnxSide, label: str) -> None:
        self._side, self._label = side, label
        self._graph = OnnxGraph(side.model(), Runtime(provider=side.runtime.provider))
        self._readers: dict[str, set[str]] = defaultdict(set)
        for node in self._graph.nodes:
            for name in node.inputs:
                self._readers[name].add(node.kind)
        self._quantization = found = _quantization(self._graph)
        in_integers = found and found.activations
        self._suspects = (
            saturation.advice(self._graph, side.runtime.provider) if in_integers else ()
        )

    def __call__(self, step: int, inputs: Mapping[str, Array]) -> Dump:
        graph = self._graph
        given = graph.cast(for_engine(graph.inputs, inputs, self._label))
        untouched, made = self._side.run(given), graph.run(given)
        outputs = tuple(name for name in graph.outputs if name in made)
        shown = {ADDED.sub("", name): array for name, array in self._shown(made)}
        shown = {n: a for n, a in shown.items() if n not in outputs} | {n: made[n] for n in outputs}
        narrow = narrow_type(graph.model)
        return Dump(
            self._label,
            {name: glance(array) for name, array in shown.items()},
            precision=None if narrow is None else narrow.name,
            quantization=self._quantization,
            outputs=outputs,
            untouched={name: glance(array) for name, array in untouched.items()},
            is_complete=True,
            weights=partial(weights, graph, made),
            misreadings=tuple(misreadings(graph, shown)),
            listing=partial(graph.listing, {**given, **made}),
            suspects=self._suspects,
        )

    def _shown(self, made: Arrays) -> Iterator[tuple[str, Array]]:
        """Give the activations as the next nodes get them, with integers dequantized."""
        varying, constants = {*self._graph.inputs}, self._graph.constants
        for node in (node for node in self._graph.nodes if varying.intersection(node.inputs)):
            varying.update(node.outputs)
            for name in filter(made.__contains__, node.outputs):
                if is_float(made[name].dtype):
                    yield from [(name, made[name])] * (self._readers[name] != {"QuantizeLinear"})
                elif "DequantizeLinear" not in self._readers[name] and (
                    grid := written_on(node, constants)
                ):
                    yield name, (made[name].astype(np.float32) - grid[1]) * grid[0]


def _quantization(graph: OnnxGraph) -> Quantization | None:
    if not quantizes(graph.model):
        return None
    constants, kinds = graph.constants, {node.kind for node in graph.nodes}
    grids = tuple(grid for node in graph.nodes for grid in _grids(node, constants))
    is_static = any(_STATIC.fullmatch(n.kind) and n.inputs[0] not in constants for n in graph.nodes)
    is_dynamic = any(map(_DYNAMIC.fullmatch, kinds))
    is_dynamic |= any(node.settings.get("accuracy_level") == 4 for node in graph.nodes)  # in int8
    return Quantization(grids, Grid(8) if is_static or is_dynamic else None, is_static)


def _grids(node: Node, constants: Arrays) -> Iterator[tuple[int, Grid]]:
    """Give each quantized weight's size and grid. Its scales or zero points follow each."""
    if node.kind in PACKED:
        rows, columns, bits, block = (
            int(str(node.settings.get(name, 4))) for name in ("K", "N", "bits", "block_size")
        )
        yield rows * columns, Grid(bits, block)
        return
    held = [constants[name] for name in node.inputs if name in constants]
    if node.kind == "QuantizeLinear" and node.inputs[0] in constants and held[2:]:
        held[0] = np.empty(held[0].shape, held[2].dtype)  # it is quantized as the model loads
    for number, array in enumerate(held):
        found = _INTEGERS.fullmatch(array.dtype.name)
        is_zero_point = number > 0 and held[number - 1].shape == array.shape
        if array.ndim < 2 or is_zero_point or not (found or "float8" in array.dtype.name):
            continue
        bits = int(found[1]) if found else FLOAT8_BITS
        if bits == 8 and node.kind != "QuantizeLinear" and np.ptp(array.astype(np.int16)) <= 128:
            bits = 7  # reduce_range
        scales = held[number + 1].size if node.quantizes and held[number + 1 :] else 1
        yield array.size, Grid(bits, None if scales == 1 else max(array.size // scales, 1))
