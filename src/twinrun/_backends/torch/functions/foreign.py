"""Call a function that is written in NumPy."""

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinrun._backends.shared.users import is_users_file, package_of
from twinrun._backends.torch import arrays, private, trees
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.functions.inputs import as_tensor, can_learn, mapped
from twinrun._judge import limits
from twinrun._side import Array

# Far under float32's rounding, and far over float64's.
_FAINT = 2.0**-36
_ARRAY_PACKAGES = ("numpy", "scipy", "numba")
_WIDE = (torch.float64, torch.complex128)


class Foreign:
    """A function whose operators cannot be seen, so that its precision is found by shaking it."""

    def __init__(self, function: Callable[..., Any], takes_tensors: bool) -> None:
        self._function, self._takes_tensors = function, takes_tensors

    def __call__(self, args: tuple[Any, ...], context: RunContext | None) -> Any:
        rounds = context and context.plan.round_to
        with private.unobserved():
            result = self._call(_shaken(args, limits.UNITS[rounds]) if rounds else args)
            if context and context.plan.upcast and self._is_narrow(args, result):
                name = getattr(self._function, "__name__", "the function")
                context.current_stats().constants.add(name)
                context.current_stats().not_upcasted.add(name)
        return result

    def _call(self, args: tuple[Any, ...]) -> Any:
        if self._takes_tensors:
            return mapped(self._function(*args), _as_result)
        made = {id(leaf.value): _as_array(leaf.value) for leaf in trees.leaves(args)}
        with np.errstate(all="ignore"):
            result = self._function(*mapped(args, lambda value: made.get(id(value), value)))
        originals: dict[int, Tensor] = {}
        for tensor in (leaf.value for leaf in trees.leaves(args) if leaf.replaceable):
            array = made[id(tensor)]
            if array.tobytes() != _as_array(tensor).tobytes():
                originals[id(array)] = tensor.copy_(as_tensor(array))
        return mapped(
            result,
            lambda value: originals[id(value)] if id(value) in originals else _as_result(value),
        )

    def _is_narrow(self, args: tuple[Any, ...], result: Any) -> bool:
        """Whether it rounds to float32 inside, where a faint change of its inputs is then lost."""
        try:
            first, second = (self._call(_shaken(args, share)) for share in (0, _FAINT))
        except Exception:
            return False
        pairs = zip(trees.tensors(first), trees.tensors(second), strict=False)
        return any(
            a.dtype not in _WIDE
            or a.shape != b.shape
            or 2 * ((a == b) & (a != 0)).sum() > a.numel()
            for a, b in pairs
            if can_learn(a)
        )


def is_meant_for_arrays(function: Callable[..., Any], error: BaseException) -> bool:
    """Given its error on tensors. `x[::-1]` runs on arrays too, but may be PyTorch with a bug."""
    if isinstance(error, AttributeError) and hasattr(np.ndarray, error.name or ""):
        return True
    frames = [f for f, _ in traceback.walk_tb(error.__traceback__)]
    frames = [frame for frame in frames if is_users_file(frame.f_code.co_filename)]
    used = [
        frame.f_locals.get(name, frame.f_globals.get(name))
        for frame in frames
        for name in (*frame.f_code.co_names, *frame.f_code.co_freevars, *frame.f_code.co_varnames)
    ]
    homes = {package_of(thing) for thing in (function, *used)}
    return not frames or not homes.isdisjoint(_ARRAY_PACKAGES)


def _as_array(tensor: Tensor) -> Array:
    """A copy. NumPy has no bfloat16, and a plain reference should not add in float16."""
    dense = arrays.dense(tensor.detach())
    assert dense is not None
    dense = dense.float() if dense.is_floating_point() and dense.element_size() < 4 else dense
    return np.array(dense.numpy(force=True))


def _as_result(value: Any) -> Any:
    if isinstance(value, float | complex):
        return torch.from_numpy(np.array(value))
    return as_tensor(np.asarray(value) if isinstance(value, np.generic) else value)


def _shaken(args: tuple[Any, ...], share: float) -> tuple[Any, ...]:
    """Copies, with each float moved by that share, or by its type's rounding if that is more."""
    generator = torch.Generator().manual_seed(0)

    def shake(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not (share and can_learn(value)):
            return value.clone()
        observed = torch.randint(2, value.shape, generator=generator).to(value.device) * 2 - 1
        moved = value + value * observed * max(
            share, torch.finfo(value.dtype).eps * (share > _FAINT)
        )
        return moved if share == _FAINT else torch.where(value == value.real.round(), value, moved)

    shaken: tuple[Any, ...] = mapped(args, shake)
    return shaken
