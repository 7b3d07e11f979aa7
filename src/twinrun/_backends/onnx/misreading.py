"""Quantized activations that are read on another grid than they were written on."""

from collections.abc import Container, Iterator
from itertools import pairwise

import numpy as np

from twinrun._backends.onnx.dequantizing import ADDED
from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._dump import Misreading
from twinrun._graph import Arrays, Node
from twinrun._judge import limits
from twinrun._judge.distance import is_float
from twinrun._side import Array

_KEEP_THE_GRID = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "MaxPool", "Split")

_Levels = tuple[float, int]  # a scale and a zero point


def _levels(scale: Array | None, zero: Array | None) -> _Levels | None:
    if scale is None or zero is None or not (scale.size == zero.size == 1):
        return None
    is_pair = is_float(scale.dtype) and zero.dtype.kind in "iu"
    return (float(scale.item()), int(zero.item())) if is_pair else None


def written_on(node: Node, constants: Arrays) -> _Levels | None:
    """Give the grid of the integers that a node makes, if it is a constant one."""
    if not (node.kind in ("QuantizeLinear", "QGemm") or node.kind.startswith("QLinear")):
        return None
    held = [constants.get(name) for name in node.inputs]
    found = [*filter(None, (_levels(*both) for both in pairwise(held)))]
    if node.kind == "QGemm" and _levels(*held[-2:]) is None:  # it gives floats
        return None
    return next(iter(found if node.kind == "QLinearConcat" else found[::-1]), None)


def _complaint(written: _Levels, read: _Levels) -> str | None:
    """A factor far from 1 may be folded in on purpose."""
    if read[1] != written[1]:
        return f"written with the zero point {written[1]}, and read with {read[1]}"
    with np.errstate(all="ignore"):
        apart = abs(np.float64(read[0]) / written[0] - 1)
    if limits.STORED_UNITS * limits.UNITS["float16"] < apart < limits.WRONG_SCALE:
        return f"written with the scale {written[0]:.6g}, and read with {read[0]:.6g}"
    return None


def misreadings(graph: OnnxGraph, shown: Container[str]) -> Iterator[Misreading]:
    """List them, each at the first tensor among `shown` that it reaches."""
    grids, pending = dict[str, _Levels](), dict[str, str]()
    for node in graph.nodes:
        text = next((pending.pop(name) for name in node.inputs if name in pending), None)
        held = [*map(graph.constants.get, node.inputs), None, None]
        for number, name in enumerate(node.inputs if node.quantizes else ()):
            read = _levels(*held[number + 1 : number + 3])
            if name in grids and read and (complaint := _complaint(grids[name], read)):
                text = f"the candidate's {name} is {complaint} by {node.name}"
        kept = grids.get(node.inputs[0]) if node.kind in _KEEP_THE_GRID else None
        grid = kept or written_on(node, graph.constants)
        grids |= dict.fromkeys(node.outputs, grid) if grid else {}
        if text:
            names = (n for name in node.outputs for n in (name, ADDED.sub("", name)) if n in shown)
            if first := next(names, None):
                yield Misreading(first, text)
            else:
                pending |= dict.fromkeys(node.outputs, text)
