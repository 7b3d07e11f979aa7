"""NumPy's arrays, from the calls that a pickle records for them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from twinrun._backends.checkpoints.elements import of_bytes
from twinrun._backends.checkpoints.failures import lazily
from twinrun._backends.checkpoints.tree import Node
from twinrun._backends.checkpoints.unpickling import Call, Global, as_span
from twinrun._dtypes import named_type
from twinrun._side import Array
from twinrun._weights import Entry

# What Paddle's files hold as uint16 is bfloat16, since Paddle has no uint16.
Retyped = dict[np.dtype[Any], np.dtype[Any]]


def maker(name: str) -> Callable[[Path, Call, Retyped], Any] | None:
    """What explains a call of this function, if it makes an array or a scalar."""
    return _MAKERS.get(name.replace("numpy.core.", "numpy._core."))


def _dtype(call: Call) -> np.dtype[Any]:
    """Made of its parts, since `dtype.__setstate__` trusts its input."""
    if call.name != "numpy.dtype":
        return np.dtype(object)  # text of any length, which is pickled as a list
    code, (_, order, block, names, fields, size, *rest) = call.args[0], call.state
    if block:
        return np.dtype((_dtype(block[0]), block[1]))
    if names:
        formats, offsets = [_dtype(fields[n][0]) for n in names], [fields[n][1] for n in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if isinstance(code, Global):
        return named_type(code.short)
    if code in ("M8", "m8"):
        unit, count, *_ = rest[-1][1]
        code += f"[{count}{as_span(Path(), unit).head(16).decode()}]".replace("[1generic]", "")
    return np.dtype(object if code.startswith("O") else code).newbyteorder(order)


def _reconstructed(path: Path, call: Call, retyped: Retyped) -> Any:
    if not isinstance(call.state, tuple) or len(call.state) != 5:
        return Node(children=[("state", call.state)])  # a subclass with a state of its own
    _, shape, kind, is_fortran, content = call.state
    if not isinstance(content, list):
        dtype, order = _dtype(kind), "F" if is_fortran else "C"
        return Entry(lazily(path, _array, path, content, retyped.get(dtype, dtype), shape, order))
    if shape == ():
        return content[0]
    if all(isinstance(item, str) for item in content):
        return Entry(lazily(path, lambda: np.array(content, object).reshape(shape)))
    return Node(content, [("shape", shape)] if len(shape) > 1 else ())


def _from_buffer(path: Path, call: Call, retyped: Retyped) -> Entry:
    content, kind, *layout = call.args
    dtype = _dtype(kind)
    return Entry(lazily(path, _array, path, content, retyped.get(dtype, dtype), *layout))


def _array(
    path: Path, content: Any, dtype: np.dtype[Any], shape: Any, order: str, axes: Any = None
) -> Array:
    raw = as_span(path, content).array()
    if order == "F":
        return of_bytes(raw, dtype, shape[::-1]).T
    array = of_bytes(raw, dtype, shape)
    return array if axes is None else array.transpose(axes)


def _scalar(path: Path, call: Call, retyped: Retyped) -> Any:
    kind, content = call.args
    dtype = _dtype(kind)
    return content if dtype.hasobject else _array(path, content, dtype, (), "C")[()]


def _of_jax(path: Path, call: Call, retyped: Retyped) -> Call:
    callee, args, state, _ = call.args
    return Call(callee, args, state)


_MAKERS = {
    "numpy._core.multiarray._reconstruct": _reconstructed,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "numpy._core.multiarray.scalar": _scalar,
    "jax._src.array._reconstruct_array": _of_jax,
}
