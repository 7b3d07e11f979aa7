"""The random numbers of a seed, as PyTorch's side makes them, so that a port gets the same."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import RandomState

from twinrun._side import Array, Draw, Shape

_BITS = 24  # of a uniform number in float32


def bits(random: RandomState, shape: Shape) -> Array:
    return np.asarray(random.randint(2**32, size=shape, dtype=np.uint32))


def uniform(random: RandomState, shape: Shape) -> Array:
    return np.asarray((bits(random, shape) % 2**_BITS).astype(np.float32) / 2**_BITS)


def normal(random: RandomState, shape: Shape) -> Array:
    return np.asarray(random.standard_normal(shape), np.float32)


def numbers(draw: Draw, shape: Shape, fill: Callable[[RandomState, Shape], Array]) -> Array:
    """Give a draw's numbers in this shape. If there are not as many, only its seed counts."""
    size = math.prod(draw.shape)
    size = size if draw.rows is None else size // draw.shape[draw.axis] * len(draw.rows)
    draw = draw if size == math.prod(shape) else Draw(draw.seed, shape)
    values = fill(RandomState(draw.seed % 2**32), draw.shape)
    return np.reshape(values if draw.rows is None else values.take(draw.rows, draw.axis), shape)
