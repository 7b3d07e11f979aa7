"""One function as a model, with a seeded cotangent in place of a loss."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from twinrun._backends.jax import models
from twinrun._backends.jax.marks import Marker
from twinrun._backends.jax.models import Arguments, Tree
from twinrun._errors import UsageError
from twinrun._function import Function
from twinrun._judge import limits
from twinrun._judge.sketch import random_weights


class OneFunction:
    library, kinds = "", tuple[type, ...]()

    def __init__(self, function: Function) -> None:
        self._function, self.modules = function, dict[str, Any]({"": function.function})
        self.weights, self.state = dict[str, Any](), dict[str, Any]()

    def rebuilt(self, weights: Tree, state: dict[str, Any]) -> Any:
        return self._function

    def apply(
        self, weights: Tree, state: dict[str, Any], key: Any, marker: Marker, inputs: Arguments
    ) -> tuple[Any, Tree, dict[str, Any]]:
        return self._chosen(*inputs[0]), weights, state

    def _chosen(self, *inputs: Any) -> Any:
        output, wanted = self._function.function(*inputs), self._function.outputs
        if wanted is None:
            return output
        named: dict[Any, Any] = {0: output}
        if isinstance(output, Mapping | tuple | list):
            named = dict(enumerate(output.values() if isinstance(output, Mapping) else output))
            named |= output if isinstance(output, Mapping) else getattr(output, "_asdict", dict)()
        if missing := [name for name in wanted if name not in named]:
            raise UsageError(f"The function has no output {missing[0]!r}. It has {[*named]}.")
        return {str(name): named[name] for name in wanted}


def pulled(output: Any, seed: int) -> Any:
    """Give a function's loss: the product of its results with seeded random numbers."""
    leaves = sorted(models.trees_for(()).leaves(output), key=lambda leaf: leaf.slot)
    total = jnp.zeros(())
    for number, (_, result, _) in enumerate(leaves):
        if jnp.issubdtype(result.dtype, jnp.inexact):
            drawn = random_weights(math.prod(result.shape), seed, number).reshape(result.shape)
            # A mask among the outputs does not follow the inputs, and no loss would read it.
            is_plain = jnp.isfinite(result) & (result.real > -limits.LARGEST_VALUE)
            total += (jnp.where(is_plain, result, 0) * drawn).real.sum()
    return total
