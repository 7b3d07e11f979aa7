"""A Pallas kernel in interpret mode as the plain jaxpr that JAX runs for it, by a private API."""

from functools import lru_cache, partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn


def body_of(equation: JaxprEqn) -> ClosedJaxpr | None:
    if equation.primitive.name != "pallas_call" or equation.params["interpret"] is not True:
        return None
    given = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars)
    return _traced(*given, **equation.params)


@lru_cache(256)
def _traced(*given: Any, interpret: bool, **params: Any) -> ClosedJaxpr:
    from jax._src.pallas.hlo_interpreter import pallas_call_hlo_interpret

    traced: ClosedJaxpr = jax.make_jaxpr(partial(pallas_call_hlo_interpret, **params))(*given)
    return traced
