"""An ONNX model's inputs: its signature, and arrays drawn from that."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._backends.onnx.protos import axes_of
from twinrun._backends.shared.inputs import LARGEST_DRAWN, Slot
from twinrun._compare.sizes import derived
from twinrun._errors import UsageError
from twinrun._graph import Arrays
from twinrun._judge.distance import is_float

# The sizes of free axes: the first, a picture's sides, and any other.
_BATCH, _SIDE, _LENGTH = 2, 64, 16
_INDEXES = ("Gather", "Scatter", "OneHot", "Embed", "Loss", "Loop", "If", "Scan")
_KEEPS_VALUES = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def signature(model: onnx.ModelProto, file: str) -> list[Slot]:
    constants = {tensor.name for tensor in model.graph.initializer}
    slots, axes = [], axes_of(model)
    for value in (v for v in model.graph.input if v.name not in constants):
        kind = value.type.tensor_type
        if kind.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
            raise UsageError(
                f"{file}: its input {value.name!r} is no tensor of numbers, which is all that "
                "twinrun can feed. Check the part after it, cut out with onnx.utils.extract_model."
            )
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        slots.append(Slot(value.name, dtype, axes.get(value.name)))
    return slots


def _lengths(slots: list[Slot]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for shape in (slot.shape or () for slot in slots):
        for number, axis in enumerate(shape):
            is_picture = len(shape) == 4 and number > 1 and shape[1] in (1, 3, 4)
            if isinstance(axis, str):
                lengths.setdefault(
                    axis, _BATCH if number == 0 else _SIDE if is_picture else _LENGTH
                )
    return {axis: max(derived(axis, lengths) or length, 0) for axis, length in lengths.items()}


def draw(graph: OnnxGraph, slots: list[Slot], seed: int, step: int) -> Arrays:
    """One batch. Each free axis of `slots` must have a name."""
    random, lengths = np.random.default_rng([seed, step]), _lengths(slots)
    batch = {}
    for slot in slots:
        if slot.shape is None:
            raise UsageError(f"The input {slot.name!r} has no shape. Pass it with --inputs.")
        shape = [axis if isinstance(axis, int) else lengths[axis] for axis in slot.shape]
        if np.prod(shape, dtype=float) > LARGEST_DRAWN:
            raise UsageError(
                f"The input {slot.name!r} has shape {shape}, and twinrun draws at most "
                f"{LARGEST_DRAWN:,} elements. Pass it with --inputs."
            )
        batch[slot.name] = np.array(
            _values(graph, slot, tuple(shape), random, step), slot.dtype, order="C"
        )
    return batch


def _values(
    graph: OnnxGraph, slot: Slot, shape: tuple[int, ...], random: np.random.Generator, step: int
) -> Any:
    name = slot.name.lower()
    if "mask" in name:
        mask = np.ones(shape)
        if step and shape:
            mask[..., shape[-1] - shape[-1] // 4 :] = 0  # padding
        return mask
    if is_float(slot.dtype):
        return random.standard_normal(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    # It may reach a table by a road that is not followed, and every table has rows 0 and 1.
    may_index = any(word in node.kind for node in graph.nodes for word in _INDEXES)
    most = 256 if slot.dtype == np.uint8 else 2 if may_index or slot.dtype == bool else 10
    return random.integers(0, min(_table_sizes(graph, slot.name), default=most), shape)


def _table_sizes(graph: OnnxGraph, name: str) -> list[int]:
    """The lengths of the tables that an integer input picks rows from."""
    names, sizes = {name}, []
    for node in graph.nodes:
        if node.kind in _KEEPS_VALUES and node.inputs[0] in names:
            names.update(node.outputs)
        elif (
            node.kind == "Gather" and node.inputs[1] in names and node.inputs[0] in graph.constants
        ):
            sizes.append(
                graph.constants[node.inputs[0]].shape[int(str(node.settings.get("axis", 0)))]
            )
    return sizes
