"""Less memory for a run in float64.

Most of what it saves for backward was fed from the real run, and fits in float32 without loss.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinrun._backends.torch import arrays
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.job import Job

_WORTH_HALVING = 1 << 16
_SAMPLES = 64


class _Halved(NamedTuple):
    values: Tensor


def _halved(tensor: Tensor) -> Tensor | None:
    """With the same strides, which backward may depend on."""
    if not (turned := arrays.in_memory_order(tensor)).is_contiguous():
        return None
    sample = turned.view(-1)[:: (tensor.numel() // _SAMPLES) | 1]
    if not torch.equal(sample.float(), sample):
        return None
    halved = arrays.empty_like(tensor, torch.float32).copy_(tensor)
    flat = arrays.in_memory_order(halved).view(-1), turned.view(-1)
    pieces = (part.split(4 * _WORTH_HALVING) for part in flat)
    return halved if all(map(torch.equal, *pieces)) else None


def halving_what_is_saved(job: Job, context: RunContext) -> AbstractContextManager[Any]:
    lasting = {w.untyped_storage().data_ptr() for w in job.weights().values() if arrays.is_plain(w)}

    def pack(tensor: Tensor) -> Tensor | _Halved:
        with context.aside():
            detached = tensor.detach()
            fits = arrays.is_plain(detached) and detached.dtype == torch.float64
            fits = fits and detached.numel() >= _WORTH_HALVING
            fits = fits and detached.untyped_storage().data_ptr() not in lasting
            return (
                _Halved(halved) if fits and (halved := _halved(detached)) is not None else detached
            )

    def unpack(saved: Tensor | _Halved) -> Tensor:
        if not isinstance(saved, _Halved):
            return saved
        with context.aside():
            return arrays.empty_like(saved.values, torch.float64).copy_(saved.values)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
