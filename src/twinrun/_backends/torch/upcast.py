"""Run the same function in float64, whatever types the model asks for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.shared import constants
from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import arrays, flags, private, versions
from twinrun._backends.torch.operators import Arguments, Facts, Keywords, map_arguments, map_results
from twinrun._backends.torch.triton_kernels import launches_watched
from twinrun._side import OperatorStats

# Counters and scales that fused kernels insist on having in float32, which holds them exactly.
_BOOKKEEPING = frozenset({"state_steps", "inv_scale", "found_inf", "grad_scale"})
# Where softplus becomes the identity to within the rounding of float32, and of float64.
_SOFTPLUS_CUTS = 20, 40


class Upcast:
    """Runs `types` in float64. A cast to any other type is part of the function, and stays."""

    def __init__(self, types: frozenset[str], own_type: torch.dtype) -> None:
        names = types & {"float32", "float16", "bfloat16"}
        self._wider = {getattr(torch, name): torch.float64 for name in names}
        self._wider[torch.complex64] = torch.complex128
        self._own_type = own_type
        self._tables: dict[int, tuple[Tensor, bytes]] = {}

    def wider(self, dtype: torch.dtype, always: bool = False) -> torch.dtype:
        if always and dtype in (torch.float16, torch.bfloat16):
            return torch.float64
        return self._wider.get(dtype, dtype)

    def add_table(self, tensor: Tensor) -> None:
        if rounded := _rounded_content(tensor):
            self._tables[tensor.untyped_storage().data_ptr()] = tensor.data, rounded

    @contextmanager
    def same_function(self, stats: Callable[[], OperatorStats]) -> Iterator[None]:
        """Constants that follow the type keep the values that they have in the real run."""
        finfo, rms_norm, own = torch.finfo, torch.rms_norm, self._own_type
        default_eps = versions.rms_norm_eps(own)

        def own_finfo(dtype: torch.dtype = torch.float64) -> torch.finfo:
            return finfo(own if dtype == torch.float64 else dtype)

        def own_rms_norm(
            input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
        ) -> Tensor:
            return rms_norm(input, normalized_shape, weight, default_eps if eps is None else eps)

        with (
            flags.using({"default_dtype": torch.float64, "math_sdp": True}),
            private.math_attention_kept_on(),
            patched(torch, "finfo", own_finfo),
            patched(torch, "rms_norm", own_rms_norm),
            launches_watched(own, stats),
        ):
            yield

    def __call__(
        self,
        run: Callable[..., Any],
        operator: private.Operator,
        known: Facts,
        args: Arguments,
        kwargs: Keywords,
        stats: OperatorStats,
    ) -> Any:
        if operator.is_view and known.name != "lift_fresh":
            return operator(*args, **kwargs)
        narrowed: list[tuple[Tensor, Tensor]] = []

        def upcast(name: str, value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return self.wider(value)
            if isinstance(value, float) and constants.is_cut_short(value):
                stats.constants.add(value)
            if not arrays.is_plain(value):
                return value
            if name in _BOOKKEEPING:
                return _narrow(value, narrowed if name in known.written else [])
            if value.dtype in self._wider:
                stats.constants.update(filter(None, [_rounded_content(value)]))
                return value if name in known.written else value.to(self._wider[value.dtype])
            if self._tables and (table := self._tables.get(value.untyped_storage().data_ptr())):
                stats.constants.add(table[1])
            return value

        args, kwargs = map_arguments(known, args, kwargs, upcast)
        try:
            result = _STAND_INS.get(known.name, run)(*args, **kwargs)
        except (RuntimeError, TypeError):
            result = self._in_float32(run, known, args, kwargs, stats)
        for original, copy in narrowed:
            original.copy_(copy)
        if operator.namespace != "aten":
            map_results(result, lambda tensor: self._check_width(tensor, known, stats))
        named = known.named(args, kwargs) if known.written else {}
        written = {id(tensor) for name in known.written for tensor in _listed(named.get(name))}
        return map_results(
            result, lambda tensor: tensor if id(tensor) in written else self._upcast_result(tensor)
        )

    def _upcast_result(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.wider(tensor.dtype)) if arrays.is_plain(tensor) else tensor

    def _check_width(self, tensor: Tensor, known: Facts, stats: OperatorStats) -> Tensor:
        """A custom operator's insides are out of sight, and may work in float32."""
        if arrays.is_plain(tensor) and _rounded_content(tensor) and tensor.float().eq(tensor).all():
            stats.not_upcasted.add(known.name)
        return tensor

    def _in_float32(
        self,
        run: Callable[..., Any],
        known: Facts,
        args: Arguments,
        kwargs: Keywords,
        stats: OperatorStats,
    ) -> Any:
        written: list[tuple[Tensor, Tensor]] = []

        def narrow(name: str, value: Any) -> Any:
            if value is torch.float64:
                return torch.float32
            if not arrays.is_plain(value):
                return value
            if value.numel() > 1 and value.dtype == torch.float64:
                stats.not_upcasted.add(known.name)
            return _narrow(value, written if name in known.written else [])

        narrow_args, narrow_kwargs = map_arguments(known, args, kwargs, narrow)
        result = run(*narrow_args, **narrow_kwargs)
        originals = {id(copy): original.copy_(copy) for original, copy in written}
        return map_results(result, lambda tensor: originals.get(id(tensor), tensor))


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _narrow(tensor: Tensor, written: list[tuple[Tensor, Tensor]]) -> Tensor:
    if tensor.dtype != torch.float64:
        return tensor
    written.append((tensor, tensor.float()))
    return written[-1][1]


def _rounded_content(tensor: Tensor) -> bytes | None:
    return (
        constants.rounded_content(arrays.to_array(tensor)) if tensor.is_floating_point() else None
    )


def _grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: Any = None,
) -> Tensor:
    """Multiply by groups, which `offs` ends along the axis that two-dimensional operands share."""
    if bias is not None:
        raise TypeError("no stand-in for a grouped product with a bias")
    if offs is None:
        return a @ b
    ends = offs.tolist()
    groups = list(enumerate(map(slice, [0, *ends], ends)))
    if a.ndim == b.ndim == 2:
        return torch.stack([a[:, group] @ b[group] for _, group in groups])
    result = a.new_zeros(a.shape[-2], b.shape[-1])
    for number, group in groups:
        if a.ndim == 2:
            result[group] = a[group] @ b[number]
        else:
            result[:, group] = a[number] @ b[:, group]
    return result


def _softplus(x: Tensor, beta: float = 1, threshold: float = _SOFTPLUS_CUTS[0]) -> Tensor:
    threshold = _SOFTPLUS_CUTS[1] if threshold == _SOFTPLUS_CUTS[0] else threshold
    result: Tensor = torch.ops.aten.softplus(x, beta, threshold)
    return result


def _softplus_backward(gradient: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    threshold = _SOFTPLUS_CUTS[1] if threshold == _SOFTPLUS_CUTS[0] else threshold
    result: Tensor = torch.ops.aten.softplus_backward(gradient, x, beta, threshold)
    return result


# Operators whose float64 kernel is missing, or only as accurate as float32.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_mm,
    "hardsigmoid_backward": lambda gradient, x: gradient * (x.abs() < 3) / 6,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
}
