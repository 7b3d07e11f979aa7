"""What drives a function's backward pass: seeded random numbers at each of its results."""

import math
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.torch import private, trees
from twinrun._judge import limits
from twinrun._judge.sketch import random_weights


def _cotangent(like: Tensor, seed: int, number: int) -> Tensor:
    shape = (*like.shape, 2) if like.is_complex() else like.shape
    values = random_weights(math.prod(shape), seed, number)
    made = torch.from_numpy(values).reshape(shape).to(like.dtype.to_real())
    made = (torch.view_as_complex(made) if like.is_complex() else made).to(like.device)
    # A mask among the outputs does not follow the inputs, and no loss would read it.
    lowest = max(torch.finfo(like.dtype).min, -limits.LARGEST_VALUE)
    return made.masked_fill(~like.isfinite() | (like.real <= lowest), 0)


class _Pull(torch.autograd.Function):
    """Pulls gradients back. Its value is zero: a sum of results would round, or overflow."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, seed: int, *results: Tensor) -> Tensor:
        with private.unobserved():
            ctx.cotangents = [
                _cotangent(result, seed, number) if result.requires_grad else None
                for number, result in enumerate(results)
            ]
        return anchor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.cotangents


def pulled(output: Any, seed: int) -> Tensor:
    """A function's loss. Its backward pass runs even if no result has a gradient."""
    leaves = sorted(trees.leaves(output), key=lambda leaf: leaf.slot)
    with private.unobserved():
        anchor = torch.zeros((), requires_grad=True)
    loss: Tensor = _Pull.apply(anchor, seed, *(leaf.value for leaf in leaves if leaf.replaceable))
    return loss
