"""A Triton kernel for gpu.py to check. Triton reads a kernel's source, so it needs a file."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _silu(source, result, size, slope, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    x = tl.load(source + at, mask=at < size)
    tl.store(result + at, x / (1 + tl.exp(-slope * x)), mask=at < size)


def silu(x, slope):
    x = x.contiguous()
    result = torch.empty_like(x)
    _silu[(triton.cdiv(x.numel(), BLOCK),)](x, result, x.numel(), slope, BLOCK)
    return result
