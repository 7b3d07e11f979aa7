"""Paddle 3 has moved some of its functions to C++, where they cannot write the older programs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from paddle.base.framework import Variable
from paddle.base.layer_helper import LayerHelper

from twinrun._backends.paddle.operators import Operation, intercepted
from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.users import is_users_file

_UNARY = {"abs", "acos", "asin", "atan", "ceil", "cos", "cosh", "erf", "exp", "expm1", "floor"}
_UNARY |= {"log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sigmoid", "sign", "sin", "sinh"}
_UNARY |= {"sqrt", "square", "tan", "tanh"}
# For each function: its operator, its tensors' slots, and its settings with their defaults.
_OTHERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "matmul": ("matmul_v2", "XY", {"transpose_x": False, "transpose_y": False}),
    "bmm": ("bmm", "XY", {}),
    "dot": ("dot", "XY", {}),
    "multiply": ("elementwise_mul", "XY", {}),
    "maximum": ("elementwise_max", "XY", {}),
    "minimum": ("elementwise_min", "XY", {}),
    "gelu": ("gelu", "X", {"approximate": False}),
    "softplus": ("softplus", "X", {"beta": 1.0, "threshold": 20.0}),
    "triu": ("tril_triu", "X", {"diagonal": 0}),
    "tril": ("tril_triu", "X", {"diagonal": 0}),
    "sum": ("reduce_sum", "X", {"axis": None, "dtype": None, "keepdim": False}),
    "amax": ("reduce_amax", "X", {"axis": None, "keepdim": False}),
    "amin": ("reduce_amin", "X", {"axis": None, "keepdim": False}),
}
_ATTRIBUTES = {"transpose_x": "trans_x", "transpose_y": "trans_y", "keepdim": "keep_dim"}


@contextmanager
def lowering() -> Iterator[None]:
    def method(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: _lowered(Operation(name, _lowered, args, kwargs))

    def refuse(variable: Any) -> bool:
        """Paddle would take any variable for true, and capture the wrong branch."""
        if is_users_file(sys._getframe(1).f_code.co_filename):
            raise NotImplementedError("the model branches on the value of a tensor")
        return True

    with intercepted(_lowered), patched(Variable, "__bool__", refuse), ExitStack() as stack:
        for name in (*_UNARY, *_OTHERS):
            stack.enter_context(patched(Variable, name, method(name)))
        yield


def _lowered(operation: Operation) -> Any:
    """Appends the operator that the function stood for in Paddle 2."""
    name = operation.name
    if name not in _UNARY and name not in _OTHERS:
        raise NotImplementedError(f"Paddle 3 cannot write {name} into a program of the older form")
    kind, slots, defaults = _OTHERS.get(name, (name, "X", {}))
    given = defaults | dict(zip([*slots.lower(), *defaults], operation.args, strict=False))
    given |= {
        key: value for key, value in operation.kwargs.items() if key != "name" and value is not None
    }
    if (unknown := given.keys() - {*slots.lower(), *defaults}) or given.pop("dtype", None):
        raise NotImplementedError(f"{name} with {', '.join(unknown) or 'dtype'} has no older form")
    inputs = {slot: given.pop(slot.lower()) for slot in slots}
    settings = {_ATTRIBUTES.get(key, key): value for key, value in given.items()}
    if "axis" in settings:
        axis = settings.pop("axis")
        axes = [] if axis is None else [axis] if isinstance(axis, int) else [*axis]
        settings |= {"dim": axes, "reduce_all": not axes}
    settings |= {"lower": name == "tril"} if kind == "tril_triu" else {}
    settings |= {"approximate": settings["approximate"] in (True, "tanh")} if name == "gelu" else {}
    helper = LayerHelper(kind)
    result = helper.create_variable_for_type_inference(inputs["X"].dtype)
    helper.append_op(type=kind, inputs=inputs, outputs={"Out": result}, attrs=settings)
    return result
