"""Operators whose forward pass is right, and whose backward pass has one fault each."""

import math

import torch
from torch.nn import functional as F


def with_backward(forward, backward):
    """An operator whose gradient is `backward(the right one, x, the output's gradient)`."""

    class Operator(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            x = ctx.saved_tensors[0].detach()
            with torch.enable_grad():
                (right,) = torch.autograd.grad(forward(x.requires_grad_()), x, gradient)
            return backward(right.clone(), x.detach(), gradient)

    return Operator.apply


def one_element(right, x, gradient):
    right.view(-1)[right.numel() // 3] *= 1.5
    return right


def a_thousandth(right, x, gradient):
    return right * 1.001


def _tail(right, x, gradient):
    right[..., -1] = 0
    return right


def _tanh_gelu(right, x, gradient):
    return torch.ops.aten.gelu_backward(gradient, x, approximate="tanh")


def _no_mean_term(right, x, gradient):
    return gradient * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()


def _overwrites(right, x, gradient):
    return torch.zeros_like(x).index_copy_(-1, _twice(x), gradient)


def _twice(x):
    return torch.arange(x.shape[-1]).clamp(min=1)


def _ignores_strides(right, x, gradient):
    return gradient.mT.contiguous().view(x.shape) * (1 - x.tanh() ** 2)


def _only_in_float32(right, x, gradient):
    return right * 1.002 if x.dtype == torch.float32 else right


FAULTS = {
    "a factor of 1.001": with_backward(torch.tanh, a_thousandth),
    "one element": with_backward(torch.tanh, one_element),
    "a sign": with_backward(torch.cos, lambda right, x, gradient: gradient * x.sin()),
    "another formula": with_backward(F.gelu, _tanh_gelu),
    "a dropped term": with_backward(lambda x: F.layer_norm(x, x.shape[-1:]), _no_mean_term),
    "the last column": with_backward(torch.sigmoid, _tail),
    "overwriting in place of adding": with_backward(lambda x: x[..., _twice(x)], _overwrites),
    "ignored strides": with_backward(torch.tanh, _ignores_strides),
    "the wrong side of a kink": with_backward(F.leaky_relu, lambda right, x, g: g * (x > 0)),
    "a detached branch": lambda x: x * x.sigmoid().detach(),
    "no gradient at all": lambda x: x.detach().sin(),
    "NaN from the other branch": lambda x: torch.where(x > 0, x.sqrt(), x / math.e),
    "only in float32": with_backward(torch.tanh, _only_in_float32),
    "a saved tensor overwritten": lambda x: x.sigmoid().mul_(2),
}
