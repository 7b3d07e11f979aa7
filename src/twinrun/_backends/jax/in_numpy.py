"""Primitives that NumPy runs in XLA's place, which would compile each for each shape.

These only move elements, or are rounded correctly, so no kernel could give a better result.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from twinrun._side import Array

_OF_FLOATS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply},
    **{"div": np.divide, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "square": np.square},
    **{"max": np.maximum, "min": np.minimum, "is_finite": np.isfinite},
}
_OF_ANY: dict[str, Callable[..., Any]] = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "stop_gradient": np.asarray, "copy": np.asarray},
}
# In float64 the last bits are of no account.
_IN_FLOAT64: dict[str, Callable[..., Any]] = {
    **{"exp": np.exp, "log": np.log, "log1p": np.log1p, "tanh": np.tanh, "sin": np.sin},
    **{"cos": np.cos, "rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power},
}


def _moved(name: str, params: Mapping[str, Any], x: Array, *others: Array) -> Array | None:
    match name:
        case "broadcast_in_dim":
            lengths = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
            shape = [lengths.get(axis, 1) for axis in range(len(params["shape"]))]
            return np.broadcast_to(x.reshape(shape), params["shape"])
        case "reshape" if params["dimensions"] is None:
            return x.reshape(params["new_sizes"])
        case "squeeze":
            return x.squeeze(params["dimensions"])
        case "transpose":
            return x.transpose(params["permutation"])
        case "slice":
            ends = params["start_indices"], params["limit_indices"]
            return x[tuple(map(slice, *ends, params["strides"] or [1] * x.ndim))]
        case "concatenate":
            return np.concatenate([x, *others], params["dimension"])
        case "select_n" if x.dtype == bool and len(others) == 2:
            return np.where(x, others[1], others[0])
    return None


def run(name: str, params: Mapping[str, Any], operands: Sequence[Array], made: Any) -> Array | None:
    """Give the result, in the type `made`. None leaves the primitive to XLA."""
    are_floats = all(x.dtype.kind == "f" or x.dtype.name == "bfloat16" for x in operands)
    is_wide = all(x.dtype == np.float64 for x in operands)
    with np.errstate(all="ignore"):
        if function := _OF_ANY.get(name) or (are_floats and _OF_FLOATS.get(name)):
            return np.asarray(function(*operands), made)
        if name == "convert_element_type" and (made.kind == "f" or made.name == "bfloat16"):
            return operands[0].astype(made, copy=False) if operands[0].dtype.kind != "c" else None
        if name == "reduce_max" and operands[0].size:
            return np.asarray(operands[0].max(params["axes"]))
        if is_wide and name in _IN_FLOAT64:
            return np.asarray(_IN_FLOAT64[name](*operands))
        if is_wide and name == "integer_pow" and params["y"] == 3:  # GELU's; NumPy's power is slow
            return np.asarray(np.square(operands[0]) * operands[0])
        if is_wide and name in ("reduce_sum", "integer_pow"):
            x = operands[0]
            return np.asarray(x.sum(params["axes"]) if "axes" in params else x ** params["y"])
    return _moved(name, params, *operands)
