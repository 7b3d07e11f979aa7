"""The one dispatch mode of a run: it shares draws, widens or narrows, and notes what ran."""

import re
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twinrun._frameworks.torch import arrays, devices, private, versions
from twinrun._frameworks.torch.draws import Draws
from twinrun._frameworks.torch.functions.declared import Declared
from twinrun._frameworks.torch.narrow import Narrow
from twinrun._frameworks.torch.operators import Arguments, Facts, Keywords, facts, first_tensor
from twinrun._frameworks.torch.precision import TF32
from twinrun._frameworks.torch.watch import Watch
from twinrun._frameworks.torch.widen import Widen
from twinrun._judge import limits
from twinrun._report import Phase
from twinrun._side import Work

# ATen splits elementwise work between threads from this many elements on.
_THREAD_GRAIN = 32768
_TILED = ("nnpack", "winograd", "cudnn", "miopen")
_ADDS = re.compile(r"(add|sub|addcmul|addcdiv|addmm|baddbmm|index_add|scatter_add|lerp)_?")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Kernels(versions.DispatchMode):
    def __init__(
        self,
        watch: Watch,
        signs: set[str],
        draws: Draws,
        widen: Widen | None,
        narrow: Narrow | None,
        declared: Declared | None = None,
    ) -> None:
        super().__init__()
        self._watch, self._notes, self._draws = watch, Notes(signs), draws
        self._widen, self._narrow, self._declared = widen, narrow, declared

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        watch = self._watch
        known, work, kwargs = facts(func), watch.current_work(), kwargs or {}
        if devices.is_capturing():
            work.drew_unshared |= known.seeded
            return func(*args, **kwargs)
        if watch.plan.transcribed and watch.phase is not Phase.UPDATE:
            with watch.aside():
                watch.scribe.add(func, known, args, kwargs)
        run = partial(self._draw, func, known, work) if known.seeded else func
        if self._widen:
            run = partial(self._widened, run, func, known, work)
        result = self._narrow(run, known, args, kwargs) if self._narrow else run(*args, **kwargs)
        if self._declared:
            self._declared.add(func, known, args, kwargs, result)
        if known.computes or known.name == "_to_copy":
            self._notes.add(known, args, result, work)
        return result

    def _widened(
        self, run: Any, func: Any, known: Facts, work: Work, /, *args: Any, **kwargs: Any
    ) -> Any:
        assert self._widen
        return self._widen(run, func, known, args, kwargs, work)

    def _draw(self, func: Any, known: Facts, work: Work, /, *args: Any, **kwargs: Any) -> Any:
        return self._draws(func, known, args, kwargs, work)


class Notes:
    """What an operator says of its module's work, and of the variants in effect."""

    def __init__(self, signs: set[str]) -> None:
        self._signs = signs
        self._sums: dict[int, tuple[weakref.ref[Tensor], Work, int]] = {}  # by a result's identity

    def add(self, known: Facts, args: Arguments, result: Any, work: Work) -> None:
        signs, made = self._signs, first_tensor(result)
        signs.add(known.name)
        if made is None or made.is_nested:
            return
        if made.is_floating_point():
            work.types.add(arrays.type_name(made.dtype))
        if not known.computes:
            return
        if made.element_size() == 2 and _ADDS.fullmatch(known.name) and not private.in_backward():
            self._extend_sum(args, made, work)
        real = made.dtype.to_real() if made.is_complex() else made.dtype
        signs.update((f"device:{made.device}", f"type:{arrays.type_name(real)}"))
        if devices.uses_tf32(known, made):
            signs.add(TF32)
            work.types.add(TF32)
        backend = private.convolution_backend(args) if known.name == "convolution" else ""
        terms = 1
        if known.terms and not any(
            isinstance(a, Tensor) and (a.is_nested or not a.numel()) for a in args[:2]
        ):
            terms = int(known.terms(args, result))
            if any(name in backend for name in _TILED) and args[1].shape[2:].numel() > 1:
                terms = max(terms, args[1].shape[1] * limits.CONVOLUTION_TILE)
            if private.in_backward():
                work.backward_terms = max(work.backward_terms, terms)
            else:
                work.forward_terms = max(work.forward_terms, terms)
        if made.device.type == "cpu" and made.numel() * terms >= _THREAD_GRAIN:
            signs.add(f"threads:{torch.get_num_threads()}")
        if any(_is_channels_last(a) for a in args[:2]):
            signs.add("channels-last")
        if "mkldnn" in backend or known.name.startswith("mkldnn_"):
            signs.add("onednn")

    def _extend_sum(self, args: Arguments, made: Tensor, work: Work) -> None:
        earlier = ((own, *self._sums[id(own)]) for own in args if id(own) in self._sums)
        lengths = (length for own, alive, by, length in earlier if alive() is own and by is work)
        self._sums[id(made)] = weakref.ref(made), work, (length := 1 + max(lengths, default=0))
        work.running_sum = max(work.running_sum, length)


def _is_channels_last(value: Any) -> bool:
    if not arrays.is_plain(value) or value.ndim not in _CHANNELS_LAST or value.is_contiguous():
        return False
    return value.is_contiguous(memory_format=_CHANNELS_LAST[value.ndim])
