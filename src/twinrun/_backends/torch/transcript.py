"""A digest of the operators that a run called, with every argument but their tensors' values."""

import re
from collections import Counter
from enum import Enum
from typing import Any

import torch
import xxhash
from torch import Tensor

from twinrun._backends.torch import arrays, private
from twinrun._backends.torch.operators import Arguments, Facts, Keywords
from twinrun._side import Transcript
from twinrun._trace.store import digest, digest_of_bytes

_IN_SIGHT = ("aten", "prims", "profiler")
_SETTING = int, float, str
_LITERAL = int, float, complex, str, Enum, torch.dtype, torch.device, torch.memory_format
# Sums, products and powers that agree at one random point agree at any scale. An operator that is
# not listed may have a threshold, an eps or a range that a step's values did not reach.
_SCALE_FREE = re.compile(
    r"(add|r?sub|mul|div|neg|pow|r?sqrt|reciprocal|lerp|addc(mul|div)|sum|mean|(var|std)(_mean)?"
    r"|cumsum|logsumexp|(add|b|baddb)?mm|mv|dot|(mkldnn_)?linear|convolution|_(log_)?softmax"
    r"|_scaled_dot_product_.*|(_adaptive_)?avg_pool\dd|cat|stack|slice|select|repeat|flip|roll"
    r"|as_strided|constant_pad_nd|embedding(_dense)?|index_select|gather|nll_loss(_forward)?)"
    r"(_backward(_data)?)?_?"
)
_ADDS = re.compile(r"(add|r?sub)_?")


def _adds_a_number(known: Facts, args: Arguments) -> bool:
    sizes = [argument.numel() if isinstance(argument, Tensor) else 1 for argument in args[:2]]
    return bool(_ADDS.fullmatch(known.name)) and min(sizes) == 1 < max(sizes)


def _may_have_pieces(known: Facts, args: Arguments) -> bool:
    if not known.computes or (
        _SCALE_FREE.fullmatch(known.name) and not _adds_a_number(known, args)
    ):
        return False
    floats = [
        argument
        for argument in args
        if isinstance(argument, Tensor) and argument.is_floating_point()
    ]
    # To choose between two numbers is only to write a mask down.
    return any(argument.ndim for argument in floats) if known.name == "where" else bool(floats)


def _outline(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.dtype, None if value.is_nested else value.shape
    if isinstance(value, list | tuple):
        return [*map(_outline, value)]
    return value if isinstance(value, _LITERAL) else type(value)


class Scribe:
    def __init__(self) -> None:
        self._hashed = xxhash.xxh3_128()
        self._piecewise: Counter[str] = Counter()
        self._is_whole = True

    def add(
        self, operator: private.Operator, known: Facts, args: Arguments, kwargs: Keywords
    ) -> None:
        self._is_whole &= operator.namespace in _IN_SIGHT
        outline = operator.name(), _outline(args), _outline([*kwargs.items()])
        self._hashed.update(repr(outline).encode())
        if _may_have_pieces(known, args):
            numbers = [
                argument for argument in (*args, *kwargs.values()) if isinstance(argument, _SETTING)
            ]
            self._piecewise[repr((known.name.rstrip("_"), numbers))] += 1
        # A tensor that is made of Python's or NumPy's numbers is a constant like any other.
        if known.name.startswith("lift_fresh") and arrays.is_plain(args[0]):
            self._hashed.update(made := digest(arrays.to_array(args[0])))
            if args[0].is_floating_point() and args[0].numel() == 1:
                self._piecewise[made.hex()] += 1

    def transcript(self) -> Transcript | None:
        """None if a custom operator ran, whose insides may change unseen."""
        piecewise = digest_of_bytes(repr(sorted(self._piecewise.items())).encode())
        return Transcript(self._hashed.digest(), piecewise) if self._is_whole else None
