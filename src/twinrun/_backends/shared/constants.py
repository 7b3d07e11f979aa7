"""Numbers and tables that are known only to float32's accuracy, and stay so in float64."""

import ml_dtypes
import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import is_float
from twinrun._side import Array
from twinrun._trace.store import digest


def is_cut_short(value: float) -> bool:
    """Whether a number looks like an irrational one written, or stored, to float32's accuracy."""
    digits = len(np.format_float_scientific(abs(value)).partition("e")[0].replace(".", ""))
    if digits < limits.CONSTANT_DIGITS.start or not 1e-30 < abs(value) < 1e6:
        return False
    return digits in limits.CONSTANT_DIGITS or float(np.float32(value)) == value


def rounded_content(array: Array) -> bytes | None:
    """A name for a table's values, unless they are as simple as a mask's, and so exact."""
    if not is_float(array.dtype):
        return None
    with np.errstate(all="ignore"):
        values = array.astype(np.float32, copy=False).reshape(-1)
        simple = values.astype(ml_dtypes.bfloat16).astype(np.float32) == values
        exact = simple | ~(np.abs(values) < limits.MASK_VALUE)
    return None if exact.all() else digest(values)
