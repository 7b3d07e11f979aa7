"""The formats that hold bare arrays: safetensors and NumPy's."""

import ast
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.lib import format as npy

from twinrun._backends.checkpoints import settings
from twinrun._backends.checkpoints.elements import of_bytes, unpacked_float4, with_lost_type
from twinrun._backends.checkpoints.failures import lazily
from twinrun._backends.checkpoints.pickles import meanings_for
from twinrun._backends.checkpoints.spans import Span
from twinrun._backends.checkpoints.tree import Label, Node, add_tree
from twinrun._backends.checkpoints.unpickling import unpickle
from twinrun._dtypes import named_type
from twinrun._side import Array
from twinrun._trace.shards import TYPES
from twinrun._weights import Entry, Role, Weights

_TYPES = {**TYPES, "F8_E8M0": "float8_e8m0fnu", "C64": "complex64"}
_METADATA = "__metadata__"
_LONGEST_HEADER = 1 << 20  # of a .npy; NumPy's own limit is a hundredth of this


def is_safetensors(start: bytes) -> bool:
    """Such a file begins with its header's length, whose last bytes are zeros."""
    return start[5:9] == b"\0\0\0{"


def open_safetensors(path: Path) -> Weights:
    """The library checks the file. Its NumPy side copies each tensor and lacks the 8-bit types."""
    from safetensors import safe_open

    with safe_open(path, "numpy"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    metadata, data = header.pop(_METADATA, None) or {}, Span.whole(path).part(8 + length)
    weights = Weights()
    for name, facts in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (start, end), kind = facts["data_offsets"], facts["dtype"]
        span = data.part(start, end - start)
        if kind in _TYPES or kind == "F4":
            weights.add(name, Entry(lazily(path, _tensor, span, kind, facts["shape"])))
        else:
            why = f"it is of the type {kind}, whose packing safetensors leaves open"
            weights.add(name, Entry(lazily(path, span.array), unread=why))
    # The format is the framework that wrote the file.
    said = {k: Label(v) if k == "format" else settings.of_text(v) for k, v in metadata.items()}
    add_tree(weights, path, Node(settings=[(_METADATA, said)], family="safetensors"))
    if not weights.names(Role.SETTING):
        weights.families.clear()  # many tools drop the metadata
    return weights


def _tensor(span: Span, kind: str, shape: list[int]) -> Array:
    if kind == "F4":
        return unpacked_float4(span.array()).reshape(shape)
    return of_bytes(span.array(), named_type(_TYPES[kind]), shape)


def open_npy(path: Path) -> Weights:
    weights, span = Weights(), Span.whole(path)
    add_tree(weights, path, npy_content(span, lambda: span), meanings_for(span))
    return weights


def npy_content(start: Span, whole: Callable[[], Span]) -> Any:
    """What a `.npy` holds, for `add_tree`.

    `numpy.load` would run the pickle in an array of objects, and refuses a float8_e5m2 that
    `numpy.save` wrote, so the header is read here.

    Args:
        start: Its first bytes, with the header.
        whole: Gives the span of all of it.
    """
    with start.open() as file:
        major, _ = npy.read_magic(file)
        length = min(int.from_bytes(file.read(2 if major == 1 else 4), "little"), _LONGEST_HEADER)
        header = ast.literal_eval(file.read(length).decode("utf8" if major > 2 else "latin1"))
        data = file.tell()
    kind, shape = header["descr"], header["shape"]
    dtype = named_type("float8_e5m2") if kind == "<f1" else npy.descr_to_dtype(kind)
    if dtype.hasobject:
        return unpickle(whole().part(data)).content

    def read() -> Array:
        raw, is_fortran = whole().part(data).array(), header["fortran_order"]
        array = of_bytes(raw, dtype, shape[::-1]).T if is_fortran else of_bytes(raw, dtype, shape)
        return with_lost_type(array)

    return Entry(lazily(start.path, read)) if shape else read()[()]
