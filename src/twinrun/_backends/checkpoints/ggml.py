"""GGUF files, whose quantized tensors are compared by their dequantized values."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from twinrun._backends.checkpoints.failures import lazily
from twinrun._backends.checkpoints.spans import Span
from twinrun._backends.checkpoints.tree import Label, Node, add_tree, plain
from twinrun._dtypes import named_type
from twinrun._side import Array
from twinrun._weights import Entry, Quantized, Unsupported, Weights

# The model's card, and how the file was split and quantized, which its tensors show.
_LABELS = re.compile(r"(GGUF|split|quantize)\..*|general\.(?!architecture|type|sampling).*")


class _Reader(gguf.GGUFReader):
    data: Any

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """The library reads on past the end, and with a damaged count it would never stop."""
        if offset + np.dtype(dtype).itemsize * int(count) > self.data.size:
            raise EOFError("it ends too early")
        self.data = np.asarray(self.data)  # a slice of a memmap costs ten of an array
        return super()._get(offset, dtype, count, override_order)


def open_gguf(path: Path) -> Weights:
    try:
        reader = _Reader(path)
    except ValueError as error:
        if "GGMLQuantizationType" not in str(error) and "version" not in str(error):
            raise
        raise Unsupported(
            f"{path} is in a form of GGUF that the package gguf does not know ({error}). "
            "Try `pip install --upgrade gguf`."
        ) from None
    weights, whole = Weights(layout="GGUF"), Span.whole(path)
    for tensor in reader.tensors:
        span = whole.part(tensor.data_offset, tensor.n_bytes)
        weights.add(tensor.name, _entry(span, tensor))
    fields = [
        (name, Label(value) if _LABELS.fullmatch(name) else value)
        for name, field in reader.fields.items()
        for value in [_field(path, field)]
    ]
    add_tree(weights, path, Node(settings=fields, family="GGUF"))
    return weights


def _field(path: Path, field: Any) -> Any:
    if field.types[-1] != gguf.GGUFValueType.STRING:
        values = [field.parts[at][0] for at in field.data]  # each in its stored type
    else:  # a token need not be UTF-8
        values = [field.parts[at].tobytes().decode(errors="surrogateescape") for at in field.data]
    return Entry(plain(path, values)) if field.types[0] == gguf.GGUFValueType.ARRAY else values[0]


def _entry(span: Span, tensor: Any) -> Entry:
    kind, dtype, shape = tensor.tensor_type, tensor.data.dtype, tensor.data.shape

    def stored() -> Array:
        array: Array = span.array().view(dtype).reshape(shape)
        return (
            array.view(named_type("bfloat16")) if kind == gguf.GGMLQuantizationType.BF16 else array
        )

    read = lazily(span.path, stored)
    if gguf.GGML_QUANT_SIZES[kind][0] == 1:
        return Entry(read)
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return Entry(read, unread=f"it is {kind.name}, which the package gguf cannot dequantize")
    values = lazily(span.path, lambda: gguf.dequantize(stored(), kind))
    return Entry(values, quantized=Quantized(kind.name, read))
