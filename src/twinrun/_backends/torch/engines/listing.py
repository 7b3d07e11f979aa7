"""List the ATen operators of a forward pass as they run, whoever calls them."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from twinrun._backends.torch import arrays, devices, private, trees, versions
from twinrun._backends.torch.operators import Arguments, Facts, Keywords, facts
from twinrun._listing import KEEPS_ORDER, Gelu, Listing, Op, Term, needs_sizes, size_of, variance
from twinrun._side import Array
from twinrun._trace.store import digest

if TYPE_CHECKING:
    from twinrun._backends.torch.engines.base import TorchEngine

_NAMES = {
    Op.SAME: (
        "_to_copy _unsafe_view alias broadcast_in_dim clone convert_element_type detach expand "
        "lift_fresh lift_fresh_copy permute reshape select slice squeeze t to transpose unsqueeze "
        "view"
    ),
    Op.ADD: "add",
    Op.MAX: "clamp clamp_min maximum",
    Op.MUL: "mul",
    Op.DIV: "div reciprocal",
    Op.POW: "pow",
    Op.ROOT: "rsqrt sqrt",
    Op.LOG: "log",
    Op.MEAN: "mean var var_mean",
    Op.ERF: "erf",
    Op.TANH: "tanh",
    Op.SIGMOID: "sigmoid",
    Op.ORDER: "_log_softmax _softmax ceil floor log_softmax neg round softmax",
}
_OPS = {name: op for op, names in _NAMES.items() for name in names.split()}
PICKS = frozenset(
    {"argmax", "argmin", "argsort", "bucketize", "kthvalue", "max", "median", "min", "multinomial"}
    | {"sort", "topk", "ge", "gt", "le", "lt", "_to_copy", "convert_element_type", "to"}
)
_BINARY = (Op.ADD, Op.MAX, Op.MUL, Op.DIV, Op.POW)
# As it tunes a kernel, Inductor flushes the GPU's cache with these, thousands of times.
_BLANKS = ("empty", "zero_")
_ENCODER = "_transformer_encoder_layer_fwd"  # two norms and an activation in one kernel


def add_operator(
    listing: Listing, name: str, given: Sequence[Term], alpha: object, place: str | None
) -> Term:
    """List one ATen operator that makes a float. `given` are its arguments, in order."""
    op = _OPS.get(name.rstrip("_"), Op.OTHER)
    operands = [Term(number=1.0), *given] if name.startswith("reciprocal") else list(given)
    if len(operands) < 1 + (op in _BINARY) or alpha != 1:
        op = Op.OTHER
    operands = operands if op is Op.OTHER else operands[: 1 + (op in _BINARY)]
    return listing.add(op, operands, place)


@contextmanager
def listed(listing: Listing, model: nn.Module, engine: "TorchEngine | None") -> Iterator[None]:
    """Fill a listing while a step runs. An engine adds what it runs out of ATen's sight."""
    with ExitStack() as stack:
        if engine:
            stack.enter_context(engine.listed(listing))
        stack.enter_context(_Lister(listing, model))
        yield


class _Known(NamedTuple):
    term: Term
    source: Tensor | None = None  # an earlier tensor of the same order, kept for its values


class _Lister(versions.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, listing: Listing, model: nn.Module) -> None:
        super().__init__()
        self._listing, self._known = listing, WeakIdKeyDictionary()
        self._paths = {id(module): path for path, module in model.named_modules()}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            not isinstance(func, private.Operator)
            or private.in_backward()
            or devices.is_capturing()
        ):
            return func(*args, **kwargs)
        known, place = facts(func), running_module(self._paths)
        name = known.name.rpartition("::")[2]
        with private.unobserved():
            # It may work in place, so its arguments are read first.
            values = [*args, *(v for v in kwargs.values() if isinstance(v, Tensor))]
            for value in values if name in PICKS else ():
                self._forget_if_changed(value)
            given = [self._term(value) for value in values]
            is_sized = needs_sizes(_OPS.get(name.rstrip("_")), given)
            for value, term in zip(values, given, strict=True) if is_sized else ():
                if term.is_float and term.size is None:
                    term.size = size_of(_array(value))
            lists = (v for v in values if isinstance(v, list | tuple))
            given += [self._term(t) for items in lists for t in items if isinstance(t, Tensor)]
            self._add_fused(name, known.named(args, kwargs), place)
        result = func(*args, **kwargs)
        with private.unobserved():
            for leaf in trees.leaves(result):
                self._note(leaf.value, name, known, values, given, kwargs.get("alpha", 1), place)
        return result

    def _term(self, value: Any) -> Term:
        if not isinstance(value, Tensor):
            is_number = isinstance(value, int | float)
            return Term(number=float(value) if is_number else None, is_float=False)
        if value not in self._known:
            given = Term(is_float=value.is_floating_point(), number=_number(value))
            self._known[value] = _Known(given)
        term: Term = self._known[value].term
        return term

    def _forget_if_changed(self, value: Any) -> None:
        """Generated code writes into one buffer again and again, out of sight."""
        known = self._known.get(value) if isinstance(value, Tensor) else None
        kept = known.term.values if known else None
        if kept is not None and (now := _array(value)) is not None and digest(now) != digest(kept):
            del self._known[value]

    def _note(
        self,
        made: Tensor,
        name: str,
        known: Facts,
        values: Sequence[Any],
        given: Sequence[Term],
        alpha: object,
        place: str | None,
    ) -> None:
        listing, tensors = self._listing, [v for v in values if isinstance(v, Tensor)]
        if not known.written and any(made is tensor for tensor in tensors):
            return  # a cast to the type that it has
        if made.is_floating_point():
            term = add_operator(listing, name, given, alpha, place)
            listing.types |= {_TYPES[made.dtype]} if made.dtype in _TYPES else set()
        else:
            picks = name in PICKS and any(tensor.is_floating_point() for tensor in tensors)
            term = listing.add(Op.PICK if picks else Op.OTHER, given, place)
            term.is_float = False
            if name not in _BLANKS:
                self._keep(made, term)
            for tensor in tensors if picks else ():
                self._keep_origins(tensor)
        if not known.seeded and all(self._term(t).number is not None for t in tensors):
            term.number = _number(made)
        is_kept = listing.keeps_values and term.op in KEEPS_ORDER and not known.written
        self._known[made] = _Known(term, tensors[0] if is_kept and tensors else None)
        if known.written and (base := private.base_of(made)) is not None:
            # As when each token is written into its column.
            whole = listing.add(Op.OTHER, [self._term(base), term], place)
            whole.is_float, self._known[base] = term.is_float, _Known(whole)
            if not whole.is_float:
                self._keep(base, whole)

    def _keep(self, tensor: Tensor, term: Term) -> None:
        if self._listing.keeps_values and term.values is None:
            term.values = None if (array := _array(tensor)) is None else array.copy()

    def _keep_origins(self, tensor: Tensor | None) -> None:
        for term in self._term(tensor).origins():
            if tensor is None or self._known[tensor].term is not term:  # it has been overwritten
                break
            self._keep(tensor, term)
            tensor = self._known[tensor].source

    def _add_fused(self, name: str, named: Keywords, place: str | None) -> None:
        listing, eps = self._listing, named.get("eps", named.get("epsilon"))
        x = next(iter(named.values()), None)
        if name in ("gelu", "gelu_"):
            form = Gelu.TANH if named.get("approximate") == "tanh" else Gelu.ERF
            listing.add_gelu(form, _array(x), place)
        elif name == _ENCODER:
            for _ in range(2):
                listing.add_norm(named["eps"], None, place)
            if named["use_gelu"]:
                listing.add_gelu(Gelu.ERF, None, place)
        elif "norm" in name and isinstance(eps, float):
            listing.add_norm(eps, _variance(name, _array(x), named), place)


_TYPES = {
    dtype: arrays.to_array(torch.empty(0, dtype=dtype, device="cpu")).dtype
    for dtype in (torch.float16, torch.bfloat16, torch.float32)
}


def running_module(paths: Mapping[int, str], stop: object = None) -> str | None:
    """The path of the innermost of these modules that is being called, up to the code `stop`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not stop:
        if frame.f_code.co_name == "_call_impl" and id(frame.f_locals.get("self")) in paths:
            return paths[id(frame.f_locals["self"])]
        frame = frame.f_back
    return None


def _array(value: Any) -> Array | None:
    is_readable = arrays.is_plain(value) and (
        value.dtype in (*_TYPES, torch.float64) or not value.is_floating_point()
    )
    return arrays.to_array(value) if is_readable and not value.is_complex() else None


def _number(tensor: Tensor) -> float | None:
    array = _array(tensor) if arrays.is_plain(tensor) and tensor.numel() == 1 else None
    return None if array is None else float(array.item())


def _variance(name: str, x: Array | None, named: Keywords) -> Array | None:
    """What a fused norm adds its eps to."""
    if x is None:
        return None
    if "normalized_shape" in named:
        return variance(x, math.prod(named["normalized_shape"]), centred="rms" not in name)
    if groups := named.get("group", named.get("num_groups")):
        return variance(x, math.prod(x.shape[1:]) // groups)
    if "batch_norm" not in name or x.ndim < 2:
        return None
    if named.get("training", "with_update" in name or "functional" in name):
        return variance(x.swapaxes(0, 1), x.size // max(x.shape[1], 1))
    return _array(named.get("running_var"))
