"""Model a narrower type on the reference: round what goes into and comes out of each operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.torch import arrays
from twinrun._backends.torch.operators import Arguments, Facts, Keywords, map_arguments, map_results

_TF32_STEPS = 2.0**11


class Narrow:
    def __init__(self, precision: str) -> None:
        self._dtype: torch.dtype | None = getattr(torch, precision, None)

    def _round(self, tensor: Tensor) -> Tensor:
        if not (arrays.is_plain(tensor) and tensor.is_floating_point()):
            return tensor
        # Attention insists on the padded strides of its mask, which may also be broadcast.
        whole, tensor = tensor, tensor[tuple(slice(None if s else 1) for s in tensor.stride())]
        if self._dtype is None:
            fraction, exponent = torch.frexp(tensor)
            rounded = torch.ldexp((fraction * _TF32_STEPS).round() / _TF32_STEPS, exponent)
        else:
            rounded = tensor.to(self._dtype).to(tensor.dtype)
        into = arrays.laid_out_like(tensor, tensor.dtype)
        # Overflow is no rounding, and is left for the judge to find in the candidate.
        torch.where(rounded.isfinite(), rounded, tensor, out=into)
        return into if into.shape == whole.shape else into.expand(whole.shape)

    def __call__(
        self, run: Callable[..., Any], known: Facts, args: Arguments, kwargs: Keywords
    ) -> Any:
        if not known.computes:
            return run(*args, **kwargs)
        written = []

        def prepare(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            # Batch norm writes its running statistics without declaring it.
            if name in known.written or name.startswith("running_"):
                written.append(value)
                return value.copy_(self._round(value))
            return self._round(value)

        args, kwargs = map_arguments(known, args, kwargs, prepare)
        result = run(*args, **kwargs)
        for tensor in written:
            tensor.copy_(self._round(tensor))
        return result if known.written else map_results(result, self._round)
