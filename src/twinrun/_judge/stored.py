"""The ruling on two stored tensors. With no run to repeat, only their types' rounding is known."""

import ml_dtypes
import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import blocks, is_float, unit
from twinrun._judge.spreading import BLOCK, loops_for, spread
from twinrun._side import Array


def same_bits(own: Array, theirs: Array) -> bool:
    if own.dtype != theirs.dtype or own.shape != theirs.shape:
        return False
    word = np.uint8 if own.nbytes % 8 else np.uint64
    a, b = (
        np.ascontiguousarray(array).reshape(-1).view(np.uint8).view(word) for array in (own, theirs)
    )
    pieces = (slice(at, at + 4 * BLOCK) for at in range(0, a.size, 4 * BLOCK))
    return all((a[piece] == b[piece]).all() for piece in pieces)


def beyond_rounding(own: Array, theirs: Array) -> int:
    """How many elements differ by more than storing them in the narrower type explains."""
    if not (is_float(own.dtype) and is_float(theirs.dtype)):
        return int(np.count_nonzero(own != theirs))
    narrow = max(own.dtype, theirs.dtype, key=unit)
    share = limits.STORED_UNITS * unit(narrow)
    least = max(float(ml_dtypes.finfo(a.dtype).smallest_subnormal) for a in (own, theirs))
    if fused := loops_for(own.size):
        return int(sum(spread(lambda *both: fused.count_apart(*both, share, least), own, theirs)))
    wrong = 0
    with np.errstate(all="ignore"):
        for a, b in blocks(own, theirs):
            near = np.isfinite(b) & (np.abs(a - b) <= np.maximum(share * np.abs(b), least))
            wrong += int(np.count_nonzero(~(near | (a == b) | (np.isnan(a) & np.isnan(b)))))
    return wrong
