"""Tensors in another layout, such as channels-last, as the contiguous arrays that hooks see.

One tensor often passes several boundaries in a row. Hashing its memory is ten times as quick as
reordering it again, and unlike a version counter it misses no change.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.torch import arrays
from twinrun._side import Array
from twinrun._trace import heap
from twinrun._trace.store import digest

_WORTH_HASHING = 1 << 15
_REMEMBERED = 3
_BAND = 1 << 16  # bytes


def _as_it_lies(value: Any) -> Array | None:
    """View the memory of a large tensor whose axes are permuted there. None for any other."""
    if not arrays.is_plain(value) or value.is_contiguous() or value.numel() < _WORTH_HASHING:
        return None
    turned = arrays.in_memory_order(value.detach())
    return arrays.to_array(turned) if value.is_cpu and turned.is_contiguous() else None


def _reordered(tensor: Tensor) -> Tensor:
    """torch reads a whole image again for each channel. A band of its rows stays in the cache."""
    if tensor.dim() < 4 or tensor.stride(1) != 1:
        return tensor
    rows = max(1, _BAND // tensor[0, :, 0].nbytes)
    result = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    heap.prefer_huge_pages(result.data_ptr(), result.nbytes)
    for into, band in zip(result.split(rows, 2), tensor.split(rows, 2), strict=True):
        into.copy_(band)
    return result


class Relaid:
    def __init__(self) -> None:
        self._known: deque[tuple[object, Array]] = deque(maxlen=_REMEMBERED)

    def read(self, value: Any) -> Array | None:
        """Read a tensor in the usual order, or give None if it needs no such help."""
        if (memory := _as_it_lies(value)) is None:
            return None
        name = value.stride(), digest(memory)
        array = next((array for other, array in self._known if other == name), None)
        if array is None:
            self._known.append((name, array := arrays.to_array(_reordered(value.detach()))))
        return array

    def made_like(self, array: Array, like: Tensor) -> Tensor:
        made = arrays.made_like(array, like)
        memory = _as_it_lies(made) if made.is_cpu and array.flags.c_contiguous else None
        if memory is not None and (memory.dtype, made.shape) == (array.dtype, array.shape):
            self._known.append(((made.stride(), digest(memory)), array))
        return made
