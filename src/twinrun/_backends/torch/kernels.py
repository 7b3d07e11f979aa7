"""The one dispatch mode of a run: it shares draws, upcasts or narrows, and notes what ran."""

import re
import weakref
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.torch import arrays, devices, private, versions
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.draws import Draws
from twinrun._backends.torch.functions.declared import Declared
from twinrun._backends.torch.narrow import Narrow
from twinrun._backends.torch.operators import Arguments, Facts, Keywords, facts, first_tensor
from twinrun._backends.torch.precision import TF32
from twinrun._backends.torch.upcast import Upcast
from twinrun._judge import limits
from twinrun._report import Phase
from twinrun._side import OperatorStats

# ATen splits elementwise work between threads from this many elements on.
_THREAD_GRAIN = 32768
_TILED = ("nnpack", "winograd", "cudnn", "miopen")
_ADDS = re.compile(r"(add|sub|addcmul|addcdiv|addmm|baddbmm|index_add|scatter_add|lerp)_?")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Kernels(versions.DispatchMode):
    def __init__(
        self,
        context: RunContext,
        observed: set[str],
        draws: Draws,
        upcast: Upcast | None,
        narrow: Narrow | None,
        declared: Declared | None = None,
    ) -> None:
        super().__init__()
        self._context, self._notes, self._draws = context, Notes(observed), draws
        self._upcast, self._narrow, self._declared = upcast, narrow, declared

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        context = self._context
        known, stats, kwargs = facts(func), context.current_stats(), kwargs or {}
        if devices.is_capturing():
            stats.drew_unshared |= known.seeded
            context.dataflow = None
            return func(*args, **kwargs)
        run = partial(self._draw, func, known, stats) if known.seeded else func
        if self._upcast:
            run = partial(self._upcasted, run, func, known, stats)
        if context.dataflow:
            if context.phase is not Phase.UPDATE:
                context.dataflow.operators.append(func)
            result = context.dataflow.run(run, func, known, args, kwargs)
        else:
            result = (
                self._narrow(run, known, args, kwargs) if self._narrow else run(*args, **kwargs)
            )
        if self._declared:
            self._declared.add(func, known, args, kwargs, result)
        if known.computes or known.name == "_to_copy":
            self._notes.add(known, args, result, stats)
        return result

    def _upcasted(
        self, run: Any, func: Any, known: Facts, stats: OperatorStats, /, *args: Any, **kwargs: Any
    ) -> Any:
        assert self._upcast
        return self._upcast(run, func, known, args, kwargs, stats)

    def _draw(
        self, func: Any, known: Facts, stats: OperatorStats, /, *args: Any, **kwargs: Any
    ) -> Any:
        return self._draws(func, known, args, kwargs, stats)


class Notes:
    """What an operator says of its module's work, and of the variants in effect."""

    def __init__(self, observed: set[str]) -> None:
        self._observed = observed
        # By a result's identity.
        self._sums: dict[int, tuple[weakref.ref[Tensor], OperatorStats, int]] = {}

    def add(self, known: Facts, args: Arguments, result: Any, stats: OperatorStats) -> None:
        observed, made = self._observed, first_tensor(result)
        observed.add(known.name)
        if made is None or made.is_nested:
            return
        if made.is_floating_point():
            stats.types.add(arrays.type_name(made.dtype))
        if not known.computes:
            return
        if made.element_size() == 2 and _ADDS.fullmatch(known.name) and not private.in_backward():
            self._extend_sum(args, made, stats)
        observed.update(_kind_of(made.device, made.dtype))
        if devices.uses_tf32(known, made):
            observed.add(TF32)
            stats.types.add(TF32)
        backend = private.convolution_backend(args) if known.name == "convolution" else ""
        terms = 1
        if known.terms and not any(
            isinstance(a, Tensor) and (a.is_nested or not a.numel()) for a in args[:2]
        ):
            terms = int(known.terms(args, result))
            if any(name in backend for name in _TILED) and args[1].shape[2:].numel() > 1:
                terms = max(terms, args[1].shape[1] * limits.CONVOLUTION_TILE)
            if known.name.startswith("_cudnn_rnn"):
                terms = max(terms, limits.CUDNN_RNN_TERMS)
            if private.in_backward():
                stats.backward_terms = max(stats.backward_terms, terms)
            else:
                stats.forward_terms = max(stats.forward_terms, terms)
        if made.device.type == "cpu" and made.numel() * terms >= _THREAD_GRAIN:
            observed.add(f"threads:{torch.get_num_threads()}")
        if any(_is_channels_last(a) for a in args[:2]):
            observed.add("channels-last")
        if "mkldnn" in backend or known.name.startswith("mkldnn_"):
            observed.add("onednn")

    def _extend_sum(self, args: Arguments, made: Tensor, stats: OperatorStats) -> None:
        earlier = (
            (argument, *self._sums[id(argument)]) for argument in args if id(argument) in self._sums
        )
        lengths = (
            length for argument, alive, by, length in earlier if alive() is argument and by is stats
        )
        self._sums[id(made)] = weakref.ref(made), stats, (length := 1 + max(lengths, default=0))
        stats.running_sum = max(stats.running_sum, length)


@cache
def _kind_of(device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    return f"device:{device}", f"type:{arrays.type_name(dtype.to_real())}"


def _is_channels_last(value: Any) -> bool:
    if not arrays.is_plain(value) or value.ndim not in _CHANNELS_LAST or value.is_contiguous():
        return False
    return value.is_contiguous(memory_format=_CHANNELS_LAST[value.ndim])
