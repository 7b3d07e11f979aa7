"""Hypothesis strategies for PyTorch. `twinrun.strategies` makes them public."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from hypothesis import note
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from torch import Tensor

from twinrun._backends.onnx.settings import missing
from twinrun._backends.torch import variants as known
from twinrun._backends.torch import versions
from twinrun._backends.torch.engines import choice
from twinrun._errors import Unavailable
from twinrun._spec import parse

T = TypeVar("T")
Shape = tuple[int, ...]

_LAYOUTS = ("contiguous", "transposed", "channels-last", "strided", "offset", "expanded")
_KINDS = {
    "float": (torch.float32, torch.float64, torch.bfloat16, torch.float16),
    "complex": (torch.complex64, torch.complex128),
    "integer": (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
    "bool": (torch.bool,),
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Those that take a fraction of a second, and can apply to an operator.
_QUICK = (
    *("repeat", "float64", "finite-differences", "bfloat16", "float16", "autocast"),
    *("channels-last", "no-onednn", "threads:1", "forward-only", "recompute"),
)
_SPECIAL = (0.0, 1.0, -1.0, 0.5, 2.0)
_MOST_SPECIAL = 4
_INTEGER_REACH = 9


def shapes(
    *, min_dims: int = 0, max_dims: int = 4, min_side: int = 0, max_side: int = 17
) -> st.SearchStrategy[Shape]:
    """Shapes, with sides of one among them, and now and then of zero."""
    if not (0 <= min_dims <= max_dims and 0 <= min_side <= max_side):
        raise InvalidArgument(
            f"shapes() needs 0 <= min_dims <= max_dims and 0 <= min_side <= max_side, and got "
            f"dims {min_dims} to {max_dims}, sides {min_side} to {max_side}."
        )
    least = min(max(min_side, 1), max_side)
    full = st.lists(st.integers(least, max_side), min_size=min_dims, max_size=max_dims)

    def emptied(sides: list[int], axis: int) -> Shape:
        # An empty tensor tests little, so it is rare, and nothing shrinks to it needlessly.
        return tuple(0 if n + 1 == axis and not min_side else side for n, side in enumerate(sides))

    return st.builds(
        emptied, full, st.sampled_from([0] * (3 * max_dims + 1) + [*range(1, max_dims + 1)])
    )


def dtypes(*kinds: str) -> st.SearchStrategy[torch.dtype]:
    """Types of these kinds: "float" (the default), "complex", "integer" and "bool"."""
    _check("kind", kinds, [*_KINDS])
    return st.sampled_from([dtype for kind in kinds or ["float"] for dtype in _KINDS[kind]])


def layouts(*names: str) -> st.SearchStrategy[str]:
    """Layouts for `tensors`: these, or by default all."""
    _check("layout", names, _LAYOUTS)
    return st.sampled_from(names or _LAYOUTS)


def devices() -> st.SearchStrategy[str]:
    """The devices of this machine, the CPU first."""
    return st.sampled_from(["cpu", *_accelerators()])


def variants(*names: str) -> st.SearchStrategy[str]:
    """Those of these variants that this machine can run. By default the quick ones, and devices."""
    wanted = names or (*_QUICK, *(f"device:{device}" for device in _accelerators()))
    reasons = {name: _why_not(name) for name in wanted}
    if all(reasons.values()):
        raise InvalidArgument("; ".join(f"{name}: {why}" for name, why in reasons.items()))
    return st.sampled_from([name for name in wanted if not reasons[name]])


def tensors(
    shape: Sequence[int] | st.SearchStrategy[Shape] | None = None,
    *,
    dtype: torch.dtype | st.SearchStrategy[torch.dtype] = torch.float32,
    layout: str | st.SearchStrategy[str] | None = None,
    device: str | torch.device | st.SearchStrategy[str] = "cpu",
    low: float | None = None,
    high: float | None = None,
) -> st.SearchStrategy[Tensor]:
    """Random values with a few exact zeros, ones and ties among them, in any layout by default.

    Floats are normal, or lie between `low` and `high`. Integers lie between -9 and 9, or between
    those bounds, both included.
    """
    if low is not None and high is not None and not low <= high:
        raise InvalidArgument(f"tensors() needs low <= high, and got {low} and {high}.")
    if isinstance(layout, str):
        _check("layout", [layout], _LAYOUTS)
    return _tensors(
        shapes() if shape is None else _drawn(shape),
        _drawn(dtype),
        layouts() if layout is None else _drawn(layout),
        _drawn(device),
        (-math.inf if low is None else low, math.inf if high is None else high),
    )


@st.composite
def _tensors(
    draw: st.DrawFn,
    shape: st.SearchStrategy[Sequence[int]],
    dtype: st.SearchStrategy[torch.dtype],
    layout: st.SearchStrategy[str],
    device: st.SearchStrategy[str | torch.device],
    bounds: tuple[float, float],
) -> Tensor:
    sides, kind = draw(shape), draw(dtype)
    sides = (sides,) if isinstance(sides, int) else tuple(sides)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    values = _values(math.prod(sides), kind, bounds, generator)
    inexact = kind.is_floating_point or kind.is_complex
    special = [value for value in _SPECIAL if inexact and bounds[0] <= value <= bounds[1]]
    if special and values.numel():
        places = st.tuples(st.integers(0, values.numel() - 1), st.sampled_from(special))
        for place, value in draw(st.lists(places, max_size=_MOST_SPECIAL)):
            values[place] = value
    name = draw(layout)
    _check("layout", [name], _LAYOUTS)
    made = _laid_out(values.reshape(sides).to(draw(device)), name)
    if not made.is_contiguous() or made.storage_offset():
        where = f"strides {made.stride()}, offset {made.storage_offset()}"
        note(f"the tensor of shape {list(sides)} is {name}: {where}")
    return made


def _values(
    length: int, dtype: torch.dtype, bounds: tuple[float, float], generator: torch.Generator
) -> Tensor:
    low, high = bounds
    if dtype.is_complex:
        parts = _values(2 * length, dtype.to_real(), bounds, generator)
        return torch.view_as_complex(parts.reshape(length, 2))
    if not dtype.is_floating_point:
        info = None if dtype is torch.bool else torch.iinfo(dtype)
        least, most = (info.min, info.max) if info else (0, 1)
        low = min(-_INTEGER_REACH, high - _INTEGER_REACH) if low == -math.inf else low
        high = max(_INTEGER_REACH, low + _INTEGER_REACH) if high == math.inf else high
        first, last = max(math.ceil(low), least), min(math.floor(high), most)
        if first > last:
            raise InvalidArgument(f"No value of {dtype} lies between {low} and {high}.")
        return torch.randint(first, last + 1, (length,), generator=generator).to(dtype)
    if math.isfinite(low) and math.isfinite(high):
        values = low + (high - low) * torch.rand(length, generator=generator, dtype=torch.float64)
    else:
        values = torch.randn(length, generator=generator, dtype=torch.float64)
        values = low + values.abs() if math.isfinite(low) else values
        values = high - values.abs() if math.isfinite(high) else values
    # Rounding to the type must not cross a bound.
    made = values.to(dtype)
    made = torch.where(made.double() < low, made.nextafter(made.new_tensor(math.inf)), made)
    return torch.where(made.double() > high, made.nextafter(made.new_tensor(-math.inf)), made)


def _laid_out(values: Tensor, layout: str) -> Tensor:
    """A layout that needs more axes than there are leaves the tensor contiguous."""
    if layout == "transposed" and values.ndim > 1:
        return values.mT.contiguous().mT
    if layout == "channels-last" and values.ndim in _CHANNELS_LAST:
        return values.contiguous(memory_format=_CHANNELS_LAST[values.ndim])
    if layout == "strided" and values.ndim:
        return values.new_zeros(*values.shape[:-1], 2 * values.shape[-1])[..., ::2].copy_(values)
    if layout == "offset":
        return values.new_zeros(values.numel() + 1)[1:].view(values.shape).copy_(values)
    if layout == "expanded" and values.ndim:
        return values[:1].clone().expand(values.shape)
    return values


def _drawn(given: T | st.SearchStrategy[T]) -> st.SearchStrategy[T]:
    return given if isinstance(given, st.SearchStrategy) else st.just(given)


def _check(what: str, given: Sequence[str], choices: Sequence[str]) -> None:
    for name in given:
        if name not in choices:
            raise InvalidArgument(f"There is no {what} {name!r}. Choose from {', '.join(choices)}.")


def _accelerators() -> list[str]:
    kind = versions.accelerator()
    return [f"{kind}:{n}" for n in range(torch.accelerator.device_count())] if kind else []


def _why_not(name: str) -> str | None:
    for spec in parse(name)[1]:
        if spec.name in choice.NAMES:
            choice.check([spec])
            if spec.name == "onnxruntime" and (fix := missing("onnx", "onnxruntime", "onnxscript")):
                return fix
            continue
        try:
            known.make(spec).check_machine()
        except Unavailable as error:
            return str(error)
    return None
