"""Digests that are taken where a tensor lies, so that a skimmed step need not copy it off a GPU."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from twinrun._frameworks.torch import arrays
from twinrun._side import Digested
from twinrun._trace.store import digest_of_bytes

_WORTH_IT = 1 << 16
_CHUNK = 1 << 22
_WORDS = {
    torch.float64: torch.int32,
    torch.float32: torch.int32,
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
}


def _is_far(tensor: Tensor) -> bool:
    return tensor.is_cuda


@cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.empty(_CHUNK, dtype=torch.int64, device="cpu")
    return (drawn.random_(-(1 << 63), None, generator=generator) | 1).to(device)


def digested(value: Any) -> Digested | None:
    """None for what is better read, or has to be: NaN and infinity are looked at on the host.

    Each word of memory is multiplied by an odd random number, and the products are added modulo
    2**64, which no order of adding changes. One changed word always shows, and several escape
    with a chance of 2**-32 at most.
    """
    if not (arrays.is_plain(value) and _is_far(value) and value.dtype in _WORDS):
        return None
    if value.numel() < _WORTH_IT or not value.isfinite().all():
        return None
    flat = value.detach().resolve_neg().contiguous().view(-1)
    factors = _factors(value.device)
    chunks = flat.view(_WORDS[value.dtype]).split(_CHUNK)
    sums = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in chunks]).tolist()
    name = digest_of_bytes(repr((value.dtype, value.shape, sums)).encode())
    return Digested.of(name, tuple(value.shape), arrays.to_array(flat[:0]).dtype)
