"""An operator's arguments other than tensors, to JSON and back."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from twinrun._backends.paddle import arrays, private


class Untaped(Exception):
    """The tape lacks something that the step did, so it cannot be played."""


def written(value: Any, tensor: Callable[[Any], Any]) -> Any:
    """`tensor` writes tensors and arrays."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, private.DTYPES) or (isinstance(value, type) and value in _NUMPY):
        return {"type": arrays.type_name(np.dtype(value) if isinstance(value, type) else value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, paddle.Tensor | np.ndarray):
        return tensor(value)
    if isinstance(value, tuple | list):
        items = [written(item, tensor) for item in value]
        return {"tuple": items} if type(value) is tuple else items
    if isinstance(value, slice):
        return {"slice": [written(end, tensor) for end in (value.start, value.stop, value.step)]}
    if value is Ellipsis or type(value).__name__.endswith("Place"):
        return {"word": "..." if value is Ellipsis else "place"}
    raise Untaped(f"an argument that is a {type(value).__name__}")


_NUMPY = (np.float16, np.float32, np.float64, np.int32, np.int64, np.bool_)
_TYPES = {*arrays.FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64"}
_TYPES |= {"complex64", "complex128", "undefined"}


def read(value: Any, tensor: Callable[[dict[str, Any]], Any]) -> Any:
    if isinstance(value, list):
        return [read(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    if "float" in value:
        return float(value["float"])
    if value.get("type") in _TYPES:
        return getattr(private.DTYPES[0], value["type"].upper())
    if "tuple" in value:
        return tuple(read(value["tuple"], tensor))
    if "slice" in value:
        return slice(*read(value["slice"], tensor))
    if "word" in value:
        return Ellipsis if value["word"] == "..." else private.current_place()
    return tensor(value)
