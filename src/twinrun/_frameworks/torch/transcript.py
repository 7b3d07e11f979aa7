"""A digest of the operators that a run called, with every argument but their tensors' values."""

from enum import Enum
from typing import Any

import torch
import xxhash
from torch import Tensor

from twinrun._frameworks.torch import arrays, private
from twinrun._frameworks.torch.operators import Arguments, Facts, Keywords
from twinrun._trace.store import digest

_IN_SIGHT = ("aten", "prims", "profiler")
_LITERAL = int, float, complex, str, Enum, torch.dtype, torch.device, torch.memory_format


def _outline(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.dtype, None if value.is_nested else value.shape
    if isinstance(value, list | tuple):
        return [*map(_outline, value)]
    return value if isinstance(value, _LITERAL) else type(value)


class Transcript:
    def __init__(self) -> None:
        self._hashed = xxhash.xxh3_128()
        self._is_whole = True

    def add(
        self, operator: private.Operator, known: Facts, args: Arguments, kwargs: Keywords
    ) -> None:
        self._is_whole &= operator.namespace in _IN_SIGHT
        outline = operator.name(), _outline(args), _outline([*kwargs.items()])
        self._hashed.update(repr(outline).encode())
        # A tensor that is made of Python's or NumPy's numbers is a constant like any other.
        if known.name.startswith("lift_fresh") and arrays.is_plain(args[0]):
            self._hashed.update(digest(arrays.to_array(args[0])))

    def digest(self) -> bytes | None:
        """None if a custom operator ran, whose insides may change unseen."""
        return self._hashed.digest() if self._is_whole else None
