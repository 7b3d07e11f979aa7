"""Kernels as people write them: they work in float32, whatever they are given."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rms_norm(source, gains, result, width, eps, block: tl.constexpr):
    columns = tl.arange(0, block)
    at, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(source + at, mask=inside, other=0).to(tl.float32)
    gain = tl.load(gains + columns, mask=inside)
    tl.store(result + at, x * tl.rsqrt(tl.sum(x * x) / width + eps) * gain, mask=inside)


def rms_norm(x, gains, eps):
    result, width = torch.empty_like(x), x.shape[-1]
    _rms_norm[(len(x),)](x, gains, result, width, eps, triton.next_power_of_2(width))
    return result


@triton.jit
def _product(a, b, result, depth: tl.constexpr, size: tl.constexpr):
    i, total = tl.arange(0, size), tl.zeros((size, size), tl.float32)
    for start in range(0, depth, size):
        left = tl.load(a + i[:, None] * depth + start + i[None, :])
        right = tl.load(b + (start + i[:, None]) * size + i[None, :])
        total += tl.dot(left, right, input_precision="ieee")
    tl.store(result + i[:, None] * size + i[None, :], total)


def product(a, b, short=0):
    """Multiply into a square. It does not compile in float64, and may stop `short` of the end."""
    result = a.new_empty(len(a), len(a))
    _product[(1,)](a[:, : a.shape[1] - short].contiguous(), b, result, a.shape[1] - short, len(a))
    return result


@triton.jit
def _silu(source, slopes, result, size, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    x = tl.load(source + at, mask=at < size).to(tl.float32)
    sigmoid = tl.sigmoid(x)
    tl.store(result + at, x * sigmoid, mask=at < size)
    tl.store(slopes + at, sigmoid * (1 + x * (1 - sigmoid)), mask=at < size)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.slopes, ctx.factor, result = torch.empty_like(x), factor, torch.empty_like(x)
        _silu[(triton.cdiv(x.numel(), 1024),)](x, ctx.slopes, result, x.numel(), 1024)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slopes * ctx.factor, None
