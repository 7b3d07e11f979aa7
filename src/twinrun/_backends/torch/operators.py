"""What twinrun knows of an ATen operator: its arguments, and how many terms it adds up."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.torch import private

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Terms = Callable[[Arguments, Any], float]
_LISTS, _ITEMS = (list, tuple), (Tensor, type(None))  # a union would be built at each use


@dataclass(frozen=True)
class Facts:
    name: str
    names: tuple[str, ...]  # of its arguments
    positional: int  # how many of them come before the keywords
    written: frozenset[str]
    computes: bool  # it is no view, copy or allocation
    seeded: bool
    terms: Terms | None

    def named(self, args: Arguments, kwargs: Keywords) -> Keywords:
        return dict(zip(self.names, args, strict=False)) | kwargs


_MOVES = re.compile(
    r"(_to_copy|copy_|clone|detach_?|lift_fresh.*|(new_)?(empty|zeros|ones|full).*|set_|resize_"
    r"|_local_scalar_dense|_unsafe_view|scalar_tensor|fill_|zero_)$"
)


@cache
def facts(operator: private.Operator) -> Facts:
    name = operator.name().partition(".")[0].removeprefix("aten::")
    arguments = private.arguments(operator)
    return Facts(
        name=name,
        names=tuple(argument for argument, _ in arguments),
        positional=private.positional(operator),
        written=frozenset(argument for argument, written in arguments if written),
        computes=not operator.is_view and not _MOVES.match(name),
        # Flash attention's backward pass lacks the tag, and draws its mask again all the same.
        seeded=torch.Tag.nondeterministic_seeded in operator.tags
        or name == "_scaled_dot_product_flash_attention_backward",
        terms=next((terms for pattern, terms in _TERMS if re.search(pattern, name)), None),
    )


def map_arguments(
    known: Facts, args: Arguments, kwargs: Keywords, change: Callable[[str, Any], Any]
) -> tuple[Arguments, Keywords]:
    """Apply `change(name, value)` to each argument, and to each item of those that are lists."""

    def each(name: str, value: Any) -> Any:
        if isinstance(value, _LISTS) and value and isinstance(value[0], _ITEMS):
            return [change(name, item) for item in value]
        return change(name, value)

    return tuple(map(each, known.names, args)), {name: each(name, v) for name, v in kwargs.items()}


def map_results(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(result, _LISTS):
        return type(result)(map_results(item, change) for item in result)
    return change(result) if isinstance(result, Tensor) else result


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _LISTS):
        for item in value:
            yield from tensors_in(item)


def first_tensor(result: Any) -> Tensor | None:
    if isinstance(result, _LISTS):
        return next((item for item in result if isinstance(item, Tensor)), None)
    return result if isinstance(result, Tensor) else None


def _per_channel(tensor: Tensor) -> float:
    return tensor.numel() / max(tensor.shape[1], 1) if tensor.ndim > 1 else tensor.numel()


def _rows(tensor: Tensor) -> float:
    return tensor.numel() / max(tensor.shape[-1], 1) if tensor.ndim > 1 else tensor.numel()


def _along(tensor: Tensor, axis: int) -> float:
    return tensor.shape[axis] if tensor.ndim else 1


def _shrinkage(args: Arguments, result: Any) -> float:
    made = first_tensor(result)
    return float(args[0].numel() / max(made.numel(), 1)) if made is not None else 1


def _longest_axis(args: Arguments, result: Any) -> float:
    return max(max(a.shape[-3:], default=1) for a in args[:3] if isinstance(a, Tensor))


# The first pattern that matches an operator's name gives the length of its longest sum.
_TERMS: list[tuple[str, Terms]] = [
    (r"^(mm|bmm|mv|v?dot|_grouped_mm|linear|mkldnn_linear)$", lambda a, _: a[0].shape[-1]),
    (r"^(addmm|baddbmm|addbmm|addmv)$", lambda a, _: a[1].shape[-1]),
    (r"^convolution$", lambda a, _: a[1].numel() / a[1].shape[1 if a[6] else 0]),
    (r"^convolution_backward$", lambda a, _: max(_per_channel(a[0]), _per_channel(a[2]))),
    (r"^native_batch_norm$", lambda a, _: _per_channel(a[0]) if a[5] else 1),
    (r"batch_norm", lambda a, _: _per_channel(a[0])),
    (r"^native_group_norm$", lambda a, _: a[0].numel() / max(a[3] * a[6], 1)),
    (r"^native_group_norm_backward$", lambda a, _: max(_per_channel(a[0]), a[6] * a[7] / a[8])),
    (r"(layer|rms)_norm$", lambda a, _: math.prod(a[1])),
    (r"(layer|rms)_norm_backward$", lambda a, _: max(_rows(a[0]), math.prod(a[2]))),
    (r"^_(log_|safe_)?softmax$|^(log)?cumsum(exp)?$", lambda a, _: _along(a[0], a[1])),
    (r"softmax_backward_data$", lambda a, _: _along(a[0], a[2])),
    (r"attention|_transformer_encoder", _longest_axis),
    (r"rnn", lambda a, _: max(_rows(a[0]), a[0].shape[-1])),
    (r"^embedding_dense_backward$", lambda a, _: _rows(a[0])),
    (r"^(index_add|scatter_add|scatter_reduce)_?$", lambda a, _: _along(a[3], a[1])),
    (r"^nll_loss(2d)?_forward$", lambda a, _: a[1].numel()),
    (
        r"^(nan)?(sum|mean)$|^(var|std)(_mean)?$|norm$|^logsumexp$|avg_pool\dd$|_loss$"
        r"|^binary_cross_entropy|^upsample.*backward$",
        lambda a, result: _shrinkage(a, result) if isinstance(a[0], Tensor) else 1,
    ),
]
