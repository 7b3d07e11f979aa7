"""A few random projections of a tensor, from which its distance to another can be told."""

import math
from dataclasses import dataclass

import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import blocks
from twinrun._judge.slopes import rms
from twinrun._side import Array

PROJECTIONS = 3


def _random_bytes(length: int, *seeds: int) -> Array:
    """NumPy promises the raw bits of PCG64 for good, and not the numbers that it makes of them."""
    words = np.random.PCG64(list(seeds)).random_raw(-(-length // 8))
    return np.asarray(words, "<u8").view(np.uint8)[:length]


def random_weights(length: int, *seeds: int) -> Array:
    """Between 1/2 and 3/2 in size, so that every element counts, and exact in every float type."""
    bits = _random_bytes(length, *seeds)
    return np.asarray(np.where(bits & 128, 1, -1) * (0.5 + (bits & 127) / 128))


@dataclass(frozen=True)
class Sketch:
    size: float  # the root mean square
    projections: tuple[float, ...]

    def distance(self, other: "Sketch") -> float:
        """About the root mean square of the two tensors' difference."""
        return rms(np.subtract(self.projections, other.projections))


def sketch(array: Array) -> Sketch:
    sums, size = np.zeros(PROJECTIONS), 0.0
    for number, (values,) in enumerate(blocks(array)):
        # A mask would swamp the rest, and NaN would spoil it.
        values = np.nan_to_num(values, nan=1.25, posinf=2.5, neginf=-2.5)
        far = (values < -limits.MASK_VALUE) | (values > limits.LARGEST_VALUE)
        values[far] = np.copysign(np.log(np.abs(values[far])), values[far])
        weights = random_weights(PROJECTIONS * values.size, number).reshape(PROJECTIONS, -1)
        sums += weights @ values
        size = math.hypot(size, rms(values) * math.sqrt(values.size))
    root = math.sqrt(max(array.size, 1))
    return Sketch(size / root, tuple(map(float, sums / root)))
