"""Types of elements that NumPy lacks, and arrays made of stored bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from twinrun._dtypes import named_type
from twinrun._side import Array


def of_bytes(raw: Array, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """A view of bytes that are exactly one contiguous array's."""
    if dtype.hasobject:
        raise TypeError("bytes stand where objects should")
    return (raw.view(dtype) if raw.size else np.zeros(shape, dtype)).reshape(shape)


def unpacked_float4(pairs: Array) -> Array:
    """Unpack bytes that hold two neighbours along the last axis, the first in the low bits."""
    pairs = np.atleast_1d(pairs)
    both: Array = np.stack([pairs & 15, pairs >> 4], -1).view(named_type("float4_e2m1fn"))
    return both.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def with_lost_type(array: Array) -> Array:
    """NumPy's files and HDF5 keep bfloat16 as two opaque bytes, as they do no other type."""
    return array.view(named_type("bfloat16")) if array.dtype == np.dtype("V2") else array
