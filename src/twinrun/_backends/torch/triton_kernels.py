"""Triton's kernels in a float64 run. They choose their own types inside, and often float32."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import private
from twinrun._side import OperatorStats


@contextmanager
def launches_watched(own_type: torch.dtype, stats: Callable[[], OperatorStats]) -> Iterator[None]:
    """Mark the modules that launch a kernel. One that refuses float64 gets narrower tensors."""
    if (triton := sys.modules.get("triton")) is None:
        yield
        return
    plain = triton.JITFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        stats().compiled = True
        try:
            return plain(kernel, *args, **kwargs)
        except triton.TritonError:
            for dtype in (own_type, torch.float32):
                with suppress(triton.TritonError), _narrowed(dtype) as narrow:
                    named = {name: narrow(value) for name, value in kwargs.items()}
                    return plain(kernel, *map(narrow, args), **named)
            raise

    with patched(triton.JITFunction, "run", run):
        yield


@contextmanager
def _narrowed(dtype: torch.dtype) -> Iterator[Callable[[Any], Any]]:
    """Convert whole storages, since a kernel finds its elements by strides of its own."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def narrow(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype == torch.float64):
            return value
        storage = value.untyped_storage()
        if storage.data_ptr() not in copies:
            whole = value.new_empty(0).set_(storage)
            copies[storage.data_ptr()] = whole, whole.to(dtype)
        copy = copies[storage.data_ptr()][1]
        return copy.as_strided(value.shape, value.stride(), value.storage_offset())

    with private.unobserved(), torch.no_grad():
        yield narrow
        for whole, copy in copies.values():
            whole.copy_(torch.where(copy == whole.to(dtype), whole, copy))
