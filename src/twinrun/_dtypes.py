"""Types of elements by name. ml_dtypes takes half a second to import, so it waits until needed."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray


@cache
def named_type(name: str) -> np.dtype[Any]:
    """A type of NumPy's or of ml_dtypes', by its name. Raises `TypeError` for any other."""
    try:
        dtype = np.dtype(name)
    except TypeError:
        import ml_dtypes

        dtype = np.dtype(getattr(ml_dtypes, name) if name in ml_dtypes.__all__ else name)
    if dtype.hasobject:  # a file's bytes would be taken for pointers
        raise TypeError(f"{name} is no type of stored elements")
    return dtype


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out anew each time


@cache
def finfo(dtype: np.dtype[Any]) -> Any:
    """Give a float type's limits, as NumPy does, for the types of ml_dtypes too."""
    if dtype.type.__module__ == "numpy":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def rounded(array: NDArray[Any], narrow: np.dtype[Any]) -> NDArray[Any]:
    """Give a float array in a narrower type. A mask stays finite, as converters keep it."""
    if "float" not in name_of(array.dtype):
        return array
    largest = float(finfo(narrow).max)
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(array), array.clip(-largest, largest), array).astype(narrow)
