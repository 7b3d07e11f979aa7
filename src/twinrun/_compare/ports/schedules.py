"""Where the learning rates of a model and its port part, after the steps that were run."""

from collections.abc import Iterable

import numpy as np

from twinrun._judge import limits


def parting(
    reference: Iterable[float], candidate: Iterable[float]
) -> tuple[int, float, float] | None:
    """Give the first step at which they differ, with both rates.

    Past its end, a schedule stays in one framework and rises again in another. That is no parting.
    """
    pairs = np.array([*zip(reference, candidate, strict=False)]).reshape(-1, 2)
    line = limits.SAME_RATE * np.abs(pairs).max(initial=0)
    if not (apart := np.flatnonzero(np.abs(pairs[:, 0] - pairs[:, 1]) > line)).size:
        return None
    step, rates = int(apart[0]), pairs[apart[0]]
    lower = pairs[:, rates.argmin()]
    has_ended = np.ptp(lower[step:]) <= line and lower[step] < lower[:step].max(initial=0) - line
    rises = step > 0 and rates.max() > pairs[step - 1].max()
    return None if has_ended and rises else (step, float(rates[0]), float(rates[1]))
