"""The msgpack files of `flax.serialization`."""

from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from twinrun._backends.checkpoints.elements import of_bytes
from twinrun._backends.checkpoints.failures import lazily
from twinrun._backends.checkpoints.spans import Span
from twinrun._backends.checkpoints.tree import DEEPEST, add_tree
from twinrun._dtypes import named_type
from twinrun._side import Array
from twinrun._weights import Entry, Unsupported, Weights

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's codes for its types
_CHUNKED = "__msgpack_chunked_array__"
_MAPS = (*range(0x80, 0x90), 0xDE, 0xDF)


def open_flax(path: Path) -> Weights:
    span, weights = Span.whole(path), Weights(layout="Flax")
    with path.open("rb") as file:
        unpacker = msgpack.Unpacker(file, max_buffer_size=span.size, strict_map_key=False)
        content = _next(span, unpacker, 0)
        if unpacker.tell() < span.size:
            raise Unsupported(f"{path} holds more than one msgpack object. Save one to a file.")
    add_tree(weights, path, content, lambda value: _extension(path, value))
    return weights


def _next(span: Span, unpacker: Any, depth: int) -> Any:
    """Maps are read a value at a time, so that no array stays in memory."""
    start = unpacker.tell()
    if depth > DEEPEST or span.part(start, 1).head(1)[0] not in _MAPS:
        value = unpacker.unpack()
        if not isinstance(value, msgpack.ExtType):
            return value
        if value.code != _ARRAY:
            return _extension(span.path, value)
        data = span.part(unpacker.tell() - len(value.data), len(value.data))
        return Entry(lazily(span.path, lambda: _array(data.array().data)))
    found = {}
    for _ in range(unpacker.read_map_header()):
        key = unpacker.unpack()
        found[key] = _next(span, unpacker, depth + 1)
    return Entry(lazily(span.path, _joined, found)) if _CHUNKED in found else found


def _extension(path: Path, value: Any) -> Any:
    if isinstance(value, msgpack.Timestamp):
        return value.to_datetime().isoformat()
    if value.code == _COMPLEX:
        return complex(*msgpack.unpackb(value.data))
    if value.code == _SCALAR:
        return _array(value.data)[()]
    why = f"it is of msgpack's extension type {value.code}, which is not Flax's"
    return Entry(lazily(path, np.frombuffer, value.data, np.uint8), unread=why)


def _array(data: Any) -> Array:
    shape, kind, content = msgpack.unpackb(data)
    return of_bytes(np.frombuffer(content, np.uint8), named_type(kind), shape)


def _joined(parts: dict[str, Any]) -> Array:
    chunks = [chunk.read() for chunk in parts["chunks"].values()]
    return np.concatenate(chunks).reshape([*parts["shape"].values()])
