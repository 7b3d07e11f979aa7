"""The arrays that a user gives for a model file's inputs."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np

from twinrun._compare.graphs.names import pair_names
from twinrun._errors import UsageError, suggest
from twinrun._graph import Arrays
from twinrun._judge.distance import is_float
from twinrun._report import some
from twinrun._side import Array

LARGEST_DRAWN = 1 << 28


@dataclass(frozen=True)
class Slot:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None  # a free axis goes by its name


def _show(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(str(axis) or '?' for axis in shape)}]"


def describe(batch: Arrays) -> str:
    return some(f"{name} {_show(array.shape)}" for name, array in batch.items())


def read(path: Path) -> Arrays:
    """Read a file of inputs by its content, not by its name's ending."""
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


def implied(given: Mapping[str, Array]) -> dict[str, Array]:
    """Give the inputs that a model of transformers assumes, and that its exports ask for."""
    if (ids := given.get("input_ids")) is None or ids.ndim != 2:
        return {}
    positions = np.broadcast_to(np.arange(ids.shape[1], dtype=ids.dtype), ids.shape)
    found = {
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
        "position_ids": positions.copy(),
    }
    return {name: array for name, array in found.items() if name not in given}


def for_engine(wanted: Sequence[str], given: Mapping[str, Array], label: str) -> dict[str, Array]:
    """Give an engine's inputs from the reference's: by name, and the rest in order."""
    given = {**given, **{name: a for name, a in implied(given).items() if name in wanted}}
    names = pair_names(wanted, sorted(given, key=lambda name: not given[name].ndim))
    if len(names) < len(wanted):
        raise UsageError(
            f"{label} takes {', '.join(wanted)}, and the batch holds {', '.join(given)}. "
            "Give the inputs as a dict with those names."
        )
    return {name: given[names[name]] for name in wanted}
