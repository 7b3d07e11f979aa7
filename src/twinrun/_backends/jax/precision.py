"""A jaxpr's types in another run: upcast to float64, or rounded to a narrower type."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinrun._dtypes import named_type, rounded

FLOATS = frozenset({"float32", "float16", "bfloat16"})
_SHORT = 4  # digits; a longer number may be an irrational one that is cut short
_SHORT_IN_16_BITS = 1


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def as_written(value: Any) -> tuple[float, bool]:
    """Undo the rounding of a literal, as of 1e-5, and say whether that has surely been done."""
    number, most = float(value), _SHORT if value.dtype.itemsize > 2 else _SHORT_IN_16_BITS
    if not np.isfinite(number) or number.is_integer() or value.dtype.itemsize > 4:
        return number, True
    for digits in range(1, 9):
        if value.dtype.type(short := float(f"{number:.{digits}g}")) == value:
            return short, digits <= most
    return number, False


@dataclass(frozen=True)
class Types:
    """The types that run in float64, and the one to which each primitive's floats are rounded."""

    upcast: frozenset[str] = frozenset()
    round_to: str | None = None

    def active(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(True) if self.upcast else nullcontext()

    def wider(self, dtype: Any) -> Any:
        if self.upcast and dtype.name == "complex64":
            return np.dtype(np.complex128)
        return np.dtype(np.float64) if dtype.name in self.upcast else dtype

    def cast(self, value: Any, dtype: Any) -> Any:
        """Give a value in the type that stands for `dtype`."""
        return value if value.dtype == (wide := self.wider(dtype)) else value.astype(wide)

    def constant(self, value: Any, aval: Any) -> Any:
        if not isinstance(aval.dtype, np.dtype):
            return value
        value = np.asarray(value, aval.dtype)
        if aval.dtype.name in self.upcast and not value.ndim:
            return np.asarray(as_written(value[()])[0])
        return self.cast(value, aval.dtype)

    def settings(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {n: self.wider(v) if isinstance(v, np.dtype) else v for n, v in params.items()}

    def round(self, value: Any) -> Any:
        """Overflow is no rounding, and is left for the judge to find in the candidate."""
        if not (self.round_to and is_float(value.dtype)):
            return value
        found = rounded(value := np.asarray(value), named_type(self.round_to)).astype(value.dtype)
        return np.where(np.isfinite(found), found, value)
