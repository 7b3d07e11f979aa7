"""What happens to each operator of a run: draws are shared, types upcast, and work noted."""

from collections.abc import Callable
from typing import Any

from twinrun._backends.paddle import arrays, draws, norms, operators, private
from twinrun._backends.paddle.context import RunContext
from twinrun._backends.paddle.operators import Operation
from twinrun._backends.paddle.upcast import WIDE, Upcast, stretch_for_epsilon
from twinrun._side import OperatorStats

_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "linear", "linear_v2", "bmm", "mv", "addmm"}
_LAST_AXIS = {"layer_norm", "softmax", "log_softmax", "cross_entropy_with_softmax", "rms_norm"}
_SUMMING = {"sum", "mean", "mean_all", "nansum", "logsumexp", "p_norm", "frobenius_norm", "dot"}
_SUMMING |= {"pool2d", "pool3d", "squared_l2_norm", "nll_loss", "var", "std", "einsum"}


class Kernels:
    """Runs a step's operators. Without `draw`, random ones draw for themselves, as in a program."""

    def __init__(
        self,
        context: RunContext,
        draw: Callable[[Operation], Any] | None,
        upcast: Upcast | None,
        unbiased: bool = False,
    ) -> None:
        self._context, self._draw, self._upcast, self._unbiased = context, draw, upcast, unbiased
        self._threads = f"threads:{private.threads() or 'an unknown number of'}"

    def __call__(self, operation: Operation) -> Any:
        stats = self._context.current_stats()
        result = self._upcast(self._run, operation, stats) if self._upcast else self._run(operation)
        self._note(operation, result, stats)
        return result

    def _run(self, operation: Operation) -> Any:
        if draws.draws_numbers(operation):
            return self._draw(operation) if self._draw else self._drawn_natively(operation)
        stretch = stretch_for_epsilon(operation) if self._upcast else 1.0
        if operation.name in norms.BATCH_NORMS and (self._upcast or self._unbiased):
            return norms.batch_norm(operation, stretch, self._unbiased)
        return norms.stretched(operation, stretch)

    def _drawn_natively(self, operation: Operation) -> Any:
        self._context.current_stats().drew = True
        if not self._upcast or operation.tensors:
            return operation()

        def narrow(value: Any) -> Any:
            is_wide = isinstance(value, private.DTYPES) and arrays.type_name(value) == WIDE
            return type(value).FLOAT32 if is_wide else value

        return operation.mapped(narrow)()

    def _note(self, operation: Operation, result: Any, stats: OperatorStats) -> None:
        made = next(iter(operators.tensors_in(result)), None)
        if made is None or not arrays.is_float(made):
            return
        stats.types.add(arrays.type_name(made.dtype))
        name, given = operation.name, [t for t in operation.tensors if arrays.is_float(t)]
        if name in _PRODUCTS or "conv" in name or name == "rnn":
            self._context.observed.add(self._threads)
        sizes = [max(arrays.size(tensor), 1) for tensor in (made, *given)]
        stats.forward_terms = max(stats.forward_terms, _terms(operation, given, sizes))
        # An input's gradient is a sum over all that each of its elements went into.
        learning = [max(arrays.size(tensor), 1) for tensor in given if not tensor.stop_gradient]
        spread = sizes[0] * _terms(operation, given, sizes) if _multiplies(name) else sizes[0]
        backward = max((spread // size for size in learning), default=1)
        if name == "embedding":
            backward = arrays.size(operation.tensors[0])
        stats.backward_terms = max(stats.backward_terms, backward)


def _multiplies(name: str) -> bool:
    return name in _PRODUCTS or "conv" in name


def _terms(operation: Operation, given: list[Any], sizes: list[int]) -> int:
    """Count the terms of an operator's longest sum. `sizes` has the result's first."""
    name = operation.name
    if not given or not given[0].shape:
        return 1
    if name in _PRODUCTS:
        turned = operation.kwargs.get("transpose_x") or any(a is True for a in operation.args[2:3])
        return int(max(given[0].shape[-2:]) if turned else given[0].shape[-1])
    if "conv" in name and len(given) > 1:
        return int(sizes[2] // max(given[1].shape["transpose" in name], 1))
    if name in _LAST_AXIS or name == "rnn":
        return int(given[0].shape[-1])
    if name in norms.BATCH_NORMS:
        return sizes[1] // sizes[2]
    if name in ("group_norm", "instance_norm", "cumsum"):
        return int(sizes[1] // max(given[0].shape[0], 1))
    return max(sizes[1] // sizes[0], 1) if name in _SUMMING else 1
