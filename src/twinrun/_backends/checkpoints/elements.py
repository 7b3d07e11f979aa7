"""Types of elements that NumPy lacks, and arrays made of stored bytes."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from twinrun._side import Array


def named_type(name: str) -> np.dtype[Any]:
    """A type of NumPy's or of ml_dtypes', by its name. Raises `TypeError` for any other."""
    dtype = np.dtype(getattr(ml_dtypes, name) if name in ml_dtypes.__all__ else name)
    if dtype.hasobject:  # a file's bytes would be taken for pointers
        raise TypeError(f"{name} is no type of stored elements")
    return dtype


def of_bytes(raw: Array, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """A view of bytes that are exactly one contiguous array's."""
    if dtype.hasobject:
        raise TypeError("bytes stand where objects should")
    return (raw.view(dtype) if raw.size else np.zeros(shape, dtype)).reshape(shape)


def unpacked_float4(pairs: Array) -> Array:
    """Each byte holds two neighbours along the last axis, the first in its low bits."""
    pairs = np.atleast_1d(pairs)
    both: Array = np.stack([pairs & 15, pairs >> 4], -1).view(ml_dtypes.float4_e2m1fn)
    return both.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def with_lost_type(array: Array) -> Array:
    """NumPy's files and HDF5 keep bfloat16 as two opaque bytes, as they do no other type."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array
