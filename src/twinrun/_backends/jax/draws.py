"""Random numbers that the other side can be given too, whatever keys it passes around."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from twinrun._backends.jax.interpreter import Interpreter, Values
from twinrun._backends.jax.marks import Lineage
from twinrun._backends.jax.precision import Types
from twinrun._backends.shared import draws
from twinrun._backends.shared.patching import patched
from twinrun._side import Array, Call, Draw, Hook
from twinrun._trace.store import digest

_AS_IN_PYTORCH = ("_bernoulli", "_uniform", "_normal", "_normal_real")
_LAST_STEPS = {
    ("_uniform", "bitcast_convert_type", "sub"): draws.uniform,
    ("_normal_real", "erf_inv", "mul"): draws.normal,
}


class Draws(Interpreter):
    """Runs the functions of `jax.random`, with the hook's numbers under each.

    A key stands for one seed, so one that is used twice gives the same numbers twice.

    Attributes:
        seeds: Those of this run.
        unshared: The modules that drew in a way of which another framework knows nothing.
    """

    def __init__(self, hook: Hook, takes_others: bool) -> None:
        super().__init__(Types())
        self._hook, self._takes_others = hook, takes_others
        self.seeds, self.unshared = set[int](), set[str | None]()
        self.call: Call | None = None
        self._chosen: Draw | None = None
        self._rows = np.zeros(1, int)
        self._function = self._before = ""  # the one that runs, and its latest primitive

    def draw(self, equation: JaxprEqn, operands: Values, lineage: Lineage) -> Values:
        if name := equation.params.get("name"):
            if name not in _AS_IN_PYTORCH:
                self.unshared.add(self.call and self.call.path)
            with patched(self, "_function", name):
                return self.run(equation.params["jaxpr"], operands)
        made, key = equation.outvars[0].aval, np.asarray(jax.random.key_data(operands[0]))
        seed = int.from_bytes(digest(key)[:7], "little")
        is_fresh = self._takes_others and seed not in self.seeds
        self.seeds.add(seed)
        self._chosen = self._hook.draw(self.call, Draw(seed, made.shape), is_fresh)
        rows = key.reshape(-1, key.shape[-1])
        _, firsts, groups = np.unique(rows, True, True, axis=0)
        self._rows = firsts[groups.ravel()]
        return [self._numbers(self._chosen, made, draws.bits)]

    def _numbers(self, draw: Draw, like: Any, fill: Any) -> Array:
        """Under `vmap`, the rows that have one key get the same numbers."""
        found = draws.numbers(draw, like.shape, fill).reshape(len(self._rows), -1)
        return found[self._rows].reshape(like.shape).astype(like.dtype)

    def primitive(self, equation: JaxprEqn, operands: Values) -> Values:
        """Put the shared numbers in where JAX has made its own of the bits."""
        made, before, self._before = equation.outvars[0].aval, self._before, equation.primitive.name
        fill = _LAST_STEPS.get((self._function, before, self._before))
        if not (fill and self._chosen):
            return super().primitive(equation, operands)
        return [self._numbers(self._chosen, made, fill)]
