"""Whether two arrays have anything to do with each other."""

import numpy as np

from twinrun._judge import limits
from twinrun._side import Array

_SAMPLE = 1 << 16


def resembles(first: Array, second: Array) -> bool:
    """Whether one is much like the other scaled and shifted, as two random draws are not."""
    size = min(first.size, second.size, _SAMPLE)
    a, b = (np.nan_to_num(array.flat[:size].astype(np.float64)) for array in (first, second))
    if size < 2 or not (a.std() and b.std()):
        return bool(np.array_equal(a, b)) or size < 2
    return bool(abs(np.corrcoef(a, b)[0, 1]) > limits.RESEMBLANCE)
