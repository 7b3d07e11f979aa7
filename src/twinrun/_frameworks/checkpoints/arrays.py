"""The formats that need no framework: safetensors, NumPy's and HDF5."""

import json
import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from twinrun._errors import UsageError
from twinrun._side import Array
from twinrun._trace.shards import TYPES
from twinrun._weights import Weights

_TYPES: dict[str, Any] = {
    **TYPES,
    "F8_E8M0": np.uint8,  # powers of two, which have no rounding to allow for
    "C64": "<c8",
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")[:300]
        raise UsageError(
            f"{path} is damaged, cut short, or holds what twinrun does not read ({cause}). "
            "Save or copy it again, with plain tensors."
        ) from None


def lazily(path: Path, load: Callable[..., Any], *args: Any) -> Callable[[], Array]:
    def read() -> Array:
        with reading(path):
            return np.asarray(load(*args))

    return read


def open_safetensors(path: Path) -> Weights:
    """The library checks the file. Its NumPy side copies each tensor and lacks the 8-bit types."""
    from safetensors import safe_open

    with safe_open(path, "numpy"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    places = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    return Weights({name: lazily(path, _mapped, path, 8 + length, entry) for name, entry in places})


def _mapped(path: Path, data: int, entry: dict[str, Any]) -> Array:
    dtype, shape = np.dtype(_TYPES[entry["dtype"]]), entry["shape"]
    if not math.prod(shape):
        return np.empty(shape, dtype)
    start, end = (data + offset for offset in entry["data_offsets"])
    first = start - start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), end - first, access=mmap.ACCESS_READ, offset=first)
    return np.frombuffer(content, dtype, math.prod(shape), start - first).reshape(shape)


def open_npy(path: Path) -> Weights:
    return Weights(
        {"array": lazily(path, partial(np.load, path, mmap_mode="r", allow_pickle=False))}
    )


def open_npz(path: Path, stack: ExitStack) -> Weights:
    archive = stack.enter_context(np.load(path, allow_pickle=False))
    return Weights({name: lazily(path, archive.__getitem__, name) for name in archive.files})


def open_hdf5(path: Path, stack: ExitStack) -> Weights:
    import h5py

    file, found = stack.enter_context(h5py.File(path, "r")), Weights({})

    def visit(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset) or item.shape is None:
            return
        if item.external or item.is_virtual:
            raise UsageError(f"{path} keeps {name} in another file. Save it as one file.")
        is_text = h5py.check_string_dtype(item.dtype) is not None
        load = (lambda: np.array(item.asstr()[()], str)) if is_text else (lambda: item[()])
        found.tensors[name] = lazily(path, load)
        found.holders[name] = name.partition("/")[0] if "/" in name else ""

    file.visititems(visit)
    return found
