"""A hand-written operator whose backward pass lacks a term.

twinrun check examples/kernel.py --against finite-differences
"""

from typing import Any

import torch

import twinrun


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        (x,) = ctx.saved_tensors
        return gradient * x.sigmoid()


def swish(x: torch.Tensor) -> torch.Tensor:
    return Swish.apply(x)


case = twinrun.Case.from_function(swish, torch.linspace(-4, 4, 200).reshape(10, 20))
