"""Between tensors and arrays, keeping a tensor's type, device and layout."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeGuard, cast

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from twinrun._backends.torch import on_device
from twinrun._side import Array, Shape
from twinrun._trace import heap

# Types that NumPy lacks travel as integers of the same width.
_FOREIGN = {
    getattr(torch, name): (np.dtype(getattr(ml_dtypes, name)), bits)
    for name, bits in [
        ("bfloat16", torch.int16),
        ("float8_e4m3fn", torch.uint8),
        ("float8_e4m3fnuz", torch.uint8),
        ("float8_e5m2", torch.uint8),
        ("float8_e5m2fnuz", torch.uint8),
    ]
}
_USUAL = (torch.float32, torch.float64, torch.int64)
_FOREIGN_ARRAYS = {array_type: (dtype, bits) for dtype, (array_type, bits) in _FOREIGN.items()}


@cache
def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def main_type(tensors: Iterable[Tensor]) -> torch.dtype | None:
    """The float type that most of the elements have."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() > 1):
            sizes[tensor.dtype.to_real()] += tensor.numel()
    return sizes.most_common(1)[0][0] if sizes else None


def is_plain(value: Any) -> TypeGuard[Tensor]:
    """Whether it is a dense tensor in ordinary memory, which can be both read and replaced."""
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta or value.is_quantized)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def place(tensor: Tensor) -> object:
    """Equal for two tensors if they are the same view of the same memory."""
    if not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def dense(tensor: Tensor) -> Tensor | None:
    """A tensor's values as a plain one, if there is a way to get them."""
    if is_plain(tensor):
        return tensor
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_nested:
        padded: Tensor = torch.nested.to_padded_tensor(tensor, 0.0)
        return padded
    return None if tensor.layout is torch.strided else tensor.to_dense()


def to_array(tensor: Tensor) -> Array:
    """Shares memory where it can. A complex number becomes a pair along a last axis."""
    tensor = tensor.detach()
    if tensor.dtype in _USUAL and tensor.is_cpu and not tensor.is_neg():
        return _shared(tensor.contiguous())
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if on_device.stays(tensor):
        return cast(Array, on_device.TensorOnDevice(tensor, _to_host))
    return _to_host(tensor)


def _to_host(tensor: Tensor) -> Array:
    tensor = tensor.cpu().contiguous()
    array_type, bits = _FOREIGN.get(tensor.dtype, (None, None))
    return np.asarray(_shared(tensor.view(bits)).view(array_type) if bits else _shared(tensor))


def _shared(tensor: Tensor) -> Array:
    """`numpy()` alone would fix the size of the storage for good. Observers and FSDP resize."""
    if not tensor.data_ptr():  # it is empty, or zeros with no memory, as the gradient of sign()
        return np.zeros(tensor.shape, type_name(tensor.dtype))
    return from_dlpack(to_dlpack(tensor)).numpy()


def _from_array(array: Array, like: Tensor) -> Tensor:
    if isinstance(array, on_device.TensorOnDevice):
        values = array.tensor.contiguous() if like.is_complex() else array.tensor
    elif array.dtype in _FOREIGN_ARRAYS:
        dtype, bits = _FOREIGN_ARRAYS[array.dtype]
        values = torch.from_numpy(array.view(type_name(bits))).view(dtype)
    else:
        values = torch.from_numpy(array)
    return torch.view_as_complex(values) if like.is_complex() else values


def sharing(array: Array) -> list[Tensor]:
    """A tensor in the memory of an array, if that holds plain floats and can be written."""
    fits = array.dtype in (np.float16, np.float32, np.float64) and array.flags.carray
    return [torch.from_numpy(array)] if fits else []


def as_tensor(array: Array) -> Tensor:
    """Give a tensor in the array's own memory."""
    return _from_array(array, torch.empty(0))


def new_tensor(array: Array) -> Tensor:
    return as_tensor(np.array(array))


def write(array: Array, into: Tensor) -> Tensor:
    """Copy values into a tensor. A mask at the edge of one type's range goes to the other's."""
    values = _from_array(array, into)
    if values.is_floating_point() and into.is_floating_point() and values.element_size() > 1:
        target, source = _finfo(into.dtype).min, _finfo(values.dtype).min
        if target > source:
            values = values.masked_fill((values <= source / 4) & values.isfinite(), target)
    return into.copy_(values)


def fill(values: Array | Tensor, into: Tensor, scale: float = 1.0) -> None:
    """Write into any tensor. An expanded one holds one row of memory, and takes the first."""
    if 0 in into.stride():
        first = tuple(slice(1 if stride == 0 else None) for stride in into.stride())
        values, into = values[first], into[first]
    into = into.copy_(values) if isinstance(values, Tensor) else write(values, into)
    if scale != 1:
        into.mul_(scale)


# The float64 run stands in for torch.finfo, and this module needs the real one.
_finfo = torch.finfo


def made_like(array: Array, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A new tensor with the strides of `like`: a clone would make a sliced tensor contiguous."""
    return write(array, laid_out_like(like, dtype or like.dtype))


def laid_out_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty tensor that can be written to, with the strides of `like` unless they overlap."""
    if overlaps(like):
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    return empty_like(like, dtype)


def empty_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Make an empty tensor with the very same strides, gaps and overlaps included."""
    return empty_strided(like.shape, like.stride(), dtype, like.device)


def empty_strided(shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    empty = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if empty.is_cpu:
        heap.prefer_huge_pages(empty.data_ptr(), empty.nbytes)
    return empty


def in_memory_order(tensor: Tensor) -> Tensor:
    """Order a tensor's axes by falling stride. It is then contiguous, but for gaps or overlaps."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def overlaps(tensor: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                return True
            reach += stride * (size - 1)
    return False
