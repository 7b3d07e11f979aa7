"""Between Paddle's tensors and arrays."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from twinrun._backends.paddle import private
from twinrun._backends.shared.trees import Trees
from twinrun._side import Array

# Paddle's own annotations lack most of what a tensor can do.
Tensor = Any
FLOATS = ("float64", "float32", "float16", "bfloat16")
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_REAL = {"complex64": "float32", "complex128": "float64"}


def type_name(dtype: Any) -> str:
    name = str(getattr(dtype, "name", dtype)).lower()
    return {"fp32": "float32", "fp64": "float64", "fp16": "float16", "bf16": "bfloat16"}.get(
        name, name
    )


def is_plain(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and private.is_dense(value)


def is_float(value: Any) -> bool:
    return is_plain(value) and type_name(value.dtype) in FLOATS


def main_type(tensors: Iterable[Tensor]) -> str | None:
    sizes: Counter[str] = Counter()
    for tensor in filter(is_float, tensors):
        sizes[type_name(tensor.dtype)] += size(tensor)
    return sizes.most_common(1)[0][0] if sizes else None


def size(tensor: Tensor) -> int:
    return int(np.prod(tensor.shape, dtype=np.int64))


def to_array(tensor: Tensor) -> Array:
    """A complex number becomes a pair along a last axis."""
    array = np.asarray(tensor.numpy())
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    return array.view(_BFLOAT16) if type_name(tensor.dtype) == "bfloat16" else array


def _in_type(array: Array, name: str) -> Array:
    with np.errstate(over="ignore"):
        array_copy = np.asarray(array, _REAL.get(name, name), order="C")
    if name in _REAL:
        return array_copy.view(name)[..., 0]
    return array_copy.view(np.uint16) if name == "bfloat16" else array_copy


def write(array: Array, into: Tensor, dtype: str | None = None) -> Tensor:
    private.overwrite(into, _in_type(array, dtype or type_name(into.dtype)))
    return into


def made(array: Array, dtype: str) -> Tensor:
    return paddle.to_tensor(_in_type(array, dtype))


def made_like(array: Array, like: Tensor) -> Tensor:
    return made(array, type_name(like.dtype))


def _read(tensor: Tensor) -> Array | None:
    if tensor.is_sparse():
        return to_array(tensor.to_dense())
    return to_array(tensor) if private.is_dense(tensor) else None


trees = Trees(paddle.Tensor, paddle.nn.Layer, is_plain, _read)
