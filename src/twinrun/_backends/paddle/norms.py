"""Norms with the very constants that were asked for, and statistics as PyTorch keeps them."""

from typing import Any

import numpy as np

from twinrun._backends.paddle import arrays
from twinrun._backends.paddle.operators import Operation

BATCH_NORMS = ("batch_norm", "batch_norm_")


def stretched(operation: Operation, stretch: float) -> Any:
    return operation.with_args(_0=operation.args[0] * stretch)() if stretch != 1 else operation()


def batch_norm(operation: Operation, stretch: float, unbiased: bool) -> Any:
    """The kernel takes its momentum in float32, and averages the biased variance."""
    x, mean, variance, _, _, is_test, momentum, _, _, is_frozen, always_learns = operation.args
    scales = stretch, stretch**2
    if is_frozen or (is_test and not always_learns):
        changed = operation.with_args(_1=mean * scales[0], _2=variance * scales[1])
        return stretched(changed, stretch)
    before = [arrays.to_array(statistic).astype(np.float64) for statistic in (mean, variance)]
    result, rounded = stretched(operation, stretch), float(np.float32(momentum))
    terms = arrays.size(x) // max(arrays.size(mean), 1)
    factors = 1, terms / (terms - 1) if unbiased and terms > 1 else 1
    for statistic, old, scale, factor in zip(
        (mean, variance), before, scales, factors, strict=True
    ):
        if rounded != 1:
            batch = (arrays.to_array(statistic) - old * rounded) / (1 - rounded) / scale
            arrays.write(old * momentum + batch * factor * (1 - momentum), statistic)
    return result
