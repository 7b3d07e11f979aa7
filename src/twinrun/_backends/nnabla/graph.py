"""A built graph as a list of functions, in the order in which NNabla would run them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnabla import function as factories

from twinrun._backends.nnabla.arrays import typed
from twinrun._backends.nnabla.origins import Origin
from twinrun._errors import UsageError

_SUMMING = ("Sum", "Mean", "Norm", "Pool", "Softmax", "Broadcast", "Cum", "Standardization")
_PRODUCTS = ("Affine", "Convolution", "Deconvolution", "Matmul", "RNN", "LSTM", "GRU", "Einsum")


@dataclass(frozen=True)
class Node:
    """One function of a graph. `held` names the parameter behind each input that is one."""

    function: Any
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    held: Sequence[str | None]
    origin: Origin | None

    @property
    def kind(self) -> str:
        return str(self.function.name)

    @property
    def in_python(self) -> bool:
        return not hasattr(factories, self.kind)

    @property
    def settings(self) -> dict[str, object]:
        given = dict(self.function.info.args or {})
        if given.get("batch_stat") is False:
            given.pop("decay_rate", None)
        if self.origin and self.origin.draw:
            del given["seed"]  # twinrun's own
        return {name: _plain(value) for name, value in given.items() if name != "inplace"}

    @property
    def terms(self) -> tuple[int, int]:
        """Bounds on its longest sums, forward and backward."""
        sizes = [math.prod(v.shape) or 1 for v in self.inputs] or [1]
        made = math.prod(self.outputs[0].shape) or 1
        if len(sizes) > 1 and any(word in self.kind for word in _PRODUCTS):
            # Of [m, k] and [k, n], the sizes alone give k; backward sums over m and over n.
            shared = max(math.isqrt(sizes[0] * sizes[1] // made), 1)
            if "onvolution" in self.kind:
                shared = sizes[1] // self.inputs[1].shape[0]
            return shared, max(made * shared // sizes[1], made * shared // sizes[0], 1)
        spread = max(*sizes, made) // min(*sizes, made)
        if not any(word in self.kind for word in _SUMMING):
            return 1, spread
        if made == sizes[0] and "BatchNorm" not in self.kind and self.inputs[0].shape:
            row = made // self.inputs[0].shape[0]
            return row, max(row, spread)
        return spread, spread


def _plain(value: Any) -> object:
    if isinstance(value, float | int | str | None):
        return typed(value)
    return tuple(map(_plain, value)) if hasattr(value, "__iter__") else None


def nodes_of(
    results: Sequence[Any], names: Mapping[Any, str], origins: Mapping[Any, Origin]
) -> list[Node]:
    """List a graph's functions. `names` has the parameters' names by their shared `NdArray`."""
    nodes = []
    for function in _in_order(results):
        if any(backend.endswith(":half") for backend in function.context.backend[:1]):
            raise UsageError('twinrun checks NNabla in float32. Set type_config="float".')
        inputs = function.inputs
        held = [names.get(v.data) if v.parent is None else None for v in inputs]
        nodes.append(Node(function, inputs, function.outputs, held, origins.get(function)))
    return nodes


def _in_order(results: Sequence[Any]) -> Iterator[Any]:
    """Sort the functions without recursion: an unrolled loop is deeper than Python's stack."""
    seen, stack = set(), [(v.parent, False) for v in reversed(results)]
    while stack:
        function, ready = stack.pop()
        if ready:
            yield function
        elif function is not None and function not in seen:
            seen.add(function)
            stack += [(function, True), *((v.parent, False) for v in reversed(function.inputs))]
