"""PyTorch's own files. No class that a file names is ever imported or called."""

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinrun._errors import UsageError
from twinrun._frameworks.checkpoints.arrays import lazily
from twinrun._frameworks.torch import arrays
from twinrun._frameworks.torch.trees import MAX_NESTING
from twinrun._side import Array
from twinrun._weights import Weights

_MOST_ENTRIES = 1_000_000
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class _Inert:
    """Stands for any other class, and only holds what it is given."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Inert":
        made = super().__new__(cls)
        vars(made)["arguments"] = args
        return made

    def __setstate__(self, state: Any) -> None:
        vars(self)["state"] = state


def _numpy_globals() -> list[Any]:
    """Enough for arrays of numbers, such as a generator's state, and not for arrays of objects."""
    makers = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.int8().__reduce__()[0]}
    named = [
        (f, f"numpy.{core}.multiarray.{n}") for n, f in makers.items() for core in ("core", "_core")
    ]
    return [np.ndarray, np.dtype, *named, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFD"}]


def open_pickle(path: Path, zipped: bool) -> Weights:
    serialization = torch.serialization
    with warnings.catch_warnings(), serialization.safe_globals(_numpy_globals()):
        warnings.simplefilter("ignore")
        names = serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        try:
            with serialization.safe_globals([(_Inert, name) for name in names]):
                # By name, a file that ends in .safetensors would be taken for one.
                source: Any = str(path) if zipped and path.suffix != ".safetensors" else None
                with path.open("rb") as file:
                    content = torch.load(
                        source or file, "cpu", weights_only=True, mmap=bool(source)
                    )
        except pickle.UnpicklingError as error:
            cause = re.search(
                r"WeightsUnpickler error:\s*([^<\n]{1,200})|Trying to load .{1,200}", str(error)
            )
            raise UsageError(
                f"{path} is damaged, or cannot be opened without running code that it names"
                f"{f' ({cause[1] or cause[0]})' if cause else ''}. "
                "Save a state_dict of plain tensors."
            ) from None
    found = Weights({})
    for keys, value in list(_leaves(path, content)):
        name = ".".join(keys) or "array"
        while name in found.tensors:
            name += "'"
        if isinstance(value, Tensor | np.ndarray | np.generic | str | bytes | int | float | list):
            found.tensors[name] = lazily(path, _as_array, value)
            found.holders[name] = keys[0] if len(keys) > 1 else ""
        else:
            found.unread.append(name)
    return found


def _as_array(value: Any) -> Array:
    if not isinstance(value, Tensor):
        array = np.array(value)
        return array.astype(str) if array.dtype == object else array
    if (plain := arrays.dense(value.detach())) is None:
        raise ValueError("a tensor has no values")
    return arrays.to_array(plain)


def _leaves(path: Path, content: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    waiting: list[tuple[tuple[str, ...], tuple[int, ...], Any]] = [((), (), content)]
    entries = 0
    while entries <= _MOST_ENTRIES:
        if not waiting:
            return
        keys, outer, value = waiting.pop()
        if len(outer) > MAX_NESTING:
            break
        if value is None or id(value) in outer:
            continue
        if (children := _children(value)) is None:
            yield keys, value
        else:
            around, entries = (*outer, id(value)), entries + len(children)
            waiting += [((*keys, str(key)), around, child) for key, child in reversed(children)]
    raise UsageError(
        f"{path} is nested over {MAX_NESTING} deep, or has over {_MOST_ENTRIES:,} entries. "
        "Save the part that you want to compare by itself."
    )


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, _Inert):
        state = vars(value).get("state")
        if not isinstance(state, dict):
            return list(enumerate(vars(value)["arguments"])) or None
        if all(isinstance(state.get(part), Mapping) for part in _MODULE_PARTS):
            return [pair for part in _MODULE_PARTS for pair in state[part].items()]
        return list(state.items())
    if isinstance(value, Mapping):
        return list(value.items())
    is_numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
    return list(enumerate(value)) if isinstance(value, list | tuple) and not is_numbers else None
