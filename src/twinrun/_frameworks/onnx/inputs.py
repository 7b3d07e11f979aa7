"""A model file's inputs: read from the user's arrays, or drawn from its signature."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import onnx
from onnx import helper

from twinrun._errors import UsageError, suggest
from twinrun._frameworks.onnx.graph import OnnxGraph
from twinrun._graph import Arrays
from twinrun._judge.distance import is_float
from twinrun._report import some
from twinrun._side import Array

# The sizes of free axes: the first, a picture's sides, and any other.
_BATCH, _SIDE, _LENGTH = 2, 64, 16
_LARGEST_DRAWN = 1 << 28
_INDEXES = ("Gather", "Scatter", "OneHot", "Embed", "Loss", "Loop", "If", "Scan")
_KEEPS_VALUES = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


@dataclass(frozen=True)
class Slot:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None  # a free axis goes by its name


def signature(model: onnx.ModelProto, file: str) -> list[Slot]:
    constants = {tensor.name for tensor in model.graph.initializer}
    slots = []
    for value in (v for v in model.graph.input if v.name not in constants):
        kind = value.type.tensor_type
        if kind.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
            raise UsageError(
                f"{file}: its input {value.name!r} is no tensor of numbers, which is all that "
                "twinrun can feed. Check the part after it, cut out with onnx.utils.extract_model."
            )
        axes = tuple(d.dim_value if d.dim_value > 0 else d.dim_param for d in kind.shape.dim)
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        slots.append(Slot(value.name, dtype, axes if kind.HasField("shape") else None))
    return slots


def _show(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(str(axis) or '?' for axis in shape)}]"


def describe(batch: Arrays) -> str:
    return some(f"{name} {_show(array.shape)}" for name, array in batch.items())


def draw(graph: OnnxGraph, slots: list[Slot], seed: int, step: int) -> Arrays:
    random, sizes = np.random.default_rng([seed, step]), dict[str, int]()
    batch = {}
    for slot in slots:
        if slot.shape is None:
            raise UsageError(f"The input {slot.name!r} has no shape. Pass it with --inputs.")
        shape = []
        for number, axis in enumerate(slot.shape):
            is_picture = len(slot.shape) == 4 and number > 1 and slot.shape[1] in (1, 3, 4)
            free = _BATCH if number == 0 else _SIDE if is_picture else _LENGTH
            shape.append(
                axis if isinstance(axis, int) else sizes.setdefault(axis, free) if axis else free
            )
        if np.prod(shape, dtype=float) > _LARGEST_DRAWN:
            raise UsageError(
                f"The input {slot.name!r} has shape {shape}, and twinrun draws at most "
                f"{_LARGEST_DRAWN:,} elements. Pass it with --inputs."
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


def read(path: Path) -> Arrays:
    """By content, not by the name's ending."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith((b"PK", b"\x93NUMPY")):
            found = np.load(path, allow_pickle=False)
            if isinstance(found, np.ndarray):
                return {"arr_0": found}
            with found:
                arrays = dict(found)
            if all(isinstance(array, np.ndarray) for array in arrays.values()):
                return arrays
        elif start[8:] == b"{":
            from safetensors import SafetensorError, numpy

            try:
                return numpy.load_file(path)
            except SafetensorError as error:
                raise ValueError(error) from None
        why = "it is none of those"
    except OSError as error:
        why = error.strerror or str(error)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        why = str(error).rstrip(".")
    raise UsageError(
        f"{path} cannot be read as .npz, .npy or .safetensors: {why}. "
        "Save the inputs by name, as with numpy.savez(file, x=x)."
    )


def fit(given: Mapping[str, Any], slots: list[Slot], source: str) -> Arrays:
    """The arrays in the types that the model takes."""
    names = [slot.name for slot in slots]
    unnamed = [f"arr_{number}" for number in range(len(slots))]
    if set(given) == set(unnamed) != set(names):
        given = {name: given[old] for name, old in zip(names, unnamed, strict=True)}
    batch = {}
    for slot in slots:
        if slot.name not in given:
            raise UsageError(
                f"{source} has no {slot.name!r}.{suggest(slot.name, given)} "
                f"The model takes {some(names)}; it holds {some(given) or 'nothing'}."
            )
        array = np.asarray(given[slot.name])
        if slot.shape is not None and not _has_shape(array, slot.shape):
            raise UsageError(
                f"{source}: {slot.name} has shape {_show(array.shape)}, and the model takes "
                f"{_show(slot.shape)}. Save it in that shape."
            )
        batch[slot.name] = _as_type(array, slot, source)
    return batch


def _has_shape(array: Array, shape: tuple[int | str, ...]) -> bool:
    pairs = zip(shape, array.shape, strict=False)
    return len(shape) == array.ndim and all(isinstance(a, str) or a == b for a, b in pairs)


def _as_type(array: Array, slot: Slot, source: str) -> Array:
    if array.dtype.kind in "biu" or is_float(array.dtype):
        with np.errstate(all="ignore"):
            made = np.array(array, slot.dtype, order="C")
        rounded = is_float(slot.dtype) and (np.isfinite(made) == np.isfinite(array)).all()
        if rounded or np.array_equal(made, array):
            return made
    raise UsageError(
        f"{source}: {slot.name} is {array.dtype.name}, with values that do not fit the model's "
        f"{slot.dtype.name}. Save it in that type."
    )
