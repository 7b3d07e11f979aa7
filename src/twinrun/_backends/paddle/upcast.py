"""Run the same function in float64. Many of Paddle's kernels keep a constant in float32."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from twinrun._backends.paddle import arrays, operators, private
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.paddle.operators import Operation
from twinrun._backends.shared import constants
from twinrun._backends.shared.patching import patched
from twinrun._side import OperatorStats

WIDE = "float64"
# These take their numbers in double precision. Any other is taken to round them.
_EXACT = {"scale", "scale_", "full", "full_", "full_like", "clip", "group_norm", "leaky_relu"}
_EXACT |= {"elu", "celu", "softshrink", "hardshrink", "softplus", "dropout", "dropout_"}
_ROUNDING_METHODS = ("__pow__",)
# These round something to float32 inside, forward or backward.
_ROUGH = {"cross_entropy_with_softmax", "mean_all", "pool2d", "pool3d", "p_norm"}
_ROUGH |= {f"{kind}_interp" for kind in ("linear", "bilinear", "trilinear", "bicubic")}
_EPSILON_AT = {"layer_norm": 3, "instance_norm": 3, "batch_norm": 7, "batch_norm_": 7}


class Upcast:
    """Runs `types` in float64. A cast to any other type is part of the function, and stays."""

    def __init__(self, types: frozenset[str], own_type: str) -> None:
        self._types, self._own_type = types - {WIDE}, own_type
        self._tables: dict[int, tuple[Tensor, bytes]] = {}

    def wider(self, name: str, always: bool = False) -> str:
        if name in self._types or (always and name in ("float16", "bfloat16")):
            return WIDE
        return "complex128" if name == "complex64" else name

    def add_table(self, tensor: Tensor) -> None:
        if rounded := constants.rounded_content(arrays.to_array(tensor)):
            self._tables[id(tensor)] = tensor, rounded

    @contextmanager
    def same_function(self) -> Iterator[None]:
        """Constants that follow the type keep the values that they have in the real run."""
        finfo, before = paddle.finfo, paddle.get_default_dtype()

        def own_finfo(dtype: Any) -> Any:
            return finfo(self._own_type if arrays.type_name(dtype) == WIDE else dtype)

        paddle.set_default_dtype(WIDE)
        try:
            with patched(paddle, "finfo", own_finfo):
                yield
        finally:
            paddle.set_default_dtype(before)

    def __call__(
        self, run: Callable[[Operation], Any], operation: Operation, stats: OperatorStats
    ) -> Any:
        name, written = operation.name, operation.args[0] if operation.writes else None
        exact = name in _EXACT or name in _EPSILON_AT
        exact |= name.startswith(("__", "_set")) and name not in _ROUNDING_METHODS
        if name in _ROUGH and not (name.startswith("pool") and "max" in operation.args[1:]):
            stats.constants.add(name)

        def upcast(value: Any) -> Any:
            if isinstance(value, (*private.DTYPES, str)) or value is np.float32:
                name = np.dtype(value).name if isinstance(value, type) else arrays.type_name(value)
                return paddle.float64 if name in self._types else value
            if isinstance(value, float) and math.isfinite(value) and abs(value) < 1e30:
                rounded = not exact and float(np.float32(value)) != value
                stats.constants.update([value] if rounded or constants.is_cut_short(value) else [])
            if table := self._tables.get(id(value)):
                stats.constants.add(table[1])
            if value is written or not arrays.is_float(value):
                return value
            if arrays.type_name(value.dtype) in self._types:
                found = constants.rounded_content(arrays.to_array(value))
                stats.constants.update(filter(None, [found]))
            return self._upcasted(value)

        wide = operation.mapped(upcast)
        try:
            result = run(wide)
        except (RuntimeError, NotImplementedError):
            if operation.writes:
                raise
            stats.not_upcasted.add(name)
            result = run(wide.mapped(_narrowed))
        return result if operation.writes else operators.mapped(result, self._upcasted)

    def _upcasted(self, value: Any) -> Any:
        is_narrow = arrays.is_plain(value) and arrays.type_name(value.dtype) in self._types
        return value.astype(WIDE) if is_narrow else value


def _narrowed(value: Any) -> Any:
    if arrays.is_plain(value) and arrays.type_name(value.dtype) == WIDE:
        return value.astype("float32")
    return paddle.float32 if value is paddle.float64 else value


def stretch_for_epsilon(operation: Operation) -> float:
    """A norm of its input times this, with epsilon in float32, has the epsilon that was meant."""
    at = _EPSILON_AT.get(operation.name, len(operation.args))
    if at >= len(operation.args) or arrays.type_name(operation.args[0].dtype) != WIDE:
        return 1.0
    epsilon = operation.args[at]
    return math.sqrt(float(np.float32(epsilon)) / epsilon) if epsilon > 1e-30 else 1.0
