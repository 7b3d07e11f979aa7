"""Random numbers that are the same in any type, for any split of a batch, and in PyTorch."""

import sys
from typing import Any

import numpy as np
import paddle

from twinrun._backends.paddle import arrays, private
from twinrun._backends.paddle.context import RunContext
from twinrun._backends.paddle.operators import Handler, Operation
from twinrun._backends.shared import draws
from twinrun._side import Array, Draw

DROPOUTS = ("dropout", "dropout_")
SHARED = (*DROPOUTS, "uniform", "gaussian", "bernoulli")
OTHERS = {"randint", "randperm", "multinomial", "poisson", "binomial", "standard_gamma", "rrelu"}
OTHERS |= {"uniform_inplace_", "gaussian_inplace_", "exponential_", "gumbel_softmax", "dirichlet"}
OTHERS |= {"truncated_gaussian_random", "fused_dropout_add", "class_center_sample"}


def draws_numbers(operation: Operation) -> bool:
    name, args = operation.name, operation.args
    if name in DROPOUTS:
        return not args[3] and float(args[2]) > 0
    return name in SHARED or name in OTHERS or (name == "rnn" and args[5] > 0 and not args[-1])


def dropped(operation: Operation, keep: Array, before: Any = None) -> Any:
    """What a dropout gives under this mask. `before` is an input that has been overwritten."""
    x, _, rate, _, mode = operation.args[:5]
    scale = 1 / (1 - float(rate)) if mode == "upscale_in_train" and float(rate) < 1 else 1.0
    result = (x if before is None else before) * arrays.made_like(keep * scale, x)
    return paddle.assign(result, x) if operation.writes else result


def keep_all(draw: Handler | None) -> Handler:
    def handle(operation: Operation) -> Any:
        if operation.name in DROPOUTS:
            return operation.with_args(_3=True)()
        return draw(operation) if draw else operation()

    return handle


class Draws:
    def __init__(self, context: RunContext, seed: int) -> None:
        self._context, self._seed = context, seed

    def __call__(self, operation: Operation) -> Any:
        name, args, stats = operation.name, operation.args, self._context.current_stats()
        fixed = (name in DROPOUTS and args[6]) or (name == "uniform" and args[4])
        if name not in SHARED or fixed:
            stats.drew_unshared = True
            return operation()
        stats.drew = True
        if name in DROPOUTS:
            return dropped(operation, self._numbers(args[0].shape) < np.float32(1 - float(args[2])))
        with paddle.no_grad():
            like = operation()  # it checks the arguments, and gives the shape and type
        if name == "bernoulli":
            return arrays.made_like(self._numbers(like.shape) < arrays.to_array(args[0]), like)
        if name == "gaussian":
            return arrays.made_like(self._numbers(like.shape, True), like) * args[2] + args[1]
        numbers = self._numbers(like.shape)
        # A dropout of whole channels keeps the large numbers, and all others keep the small.
        numbers = 1 - numbers if _is_for_dropout() else numbers
        return arrays.made_like(numbers, like) * (args[3] - args[2]) + args[2]

    def _numbers(self, shape: list[int], normal: bool = False) -> Array:
        """One seed comes from Paddle's generator, so code that restores it behaves as ever."""
        context = self._context
        own = Draw(int(paddle.randint(0, 2**31 - 1, [])), tuple(shape))
        fresh = not context.in_backward and private.generator_seed() == self._seed
        with context.aside():
            draw = context.hook.draw(context.call, own, fresh)
        return draws.numbers(draw, own.shape, draws.normal if normal else draws.uniform)


def _is_for_dropout() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(private.FOLDER):
        frame = frame.f_back
    while frame and frame.f_code.co_filename.startswith(private.FOLDER):
        if frame.f_code.co_name == "dropout":
            return True
        frame = frame.f_back
    return False
