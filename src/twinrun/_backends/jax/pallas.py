"""A Pallas kernel in interpret mode as the plain jaxpr that JAX runs for it, by a private API."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

_bodies: WeakKeyDictionary[Any, ClosedJaxpr] = WeakKeyDictionary()  # by an equation's first result


def body_of(equation: JaxprEqn) -> ClosedJaxpr | None:
    if equation.primitive.name != "pallas_call" or equation.params["interpret"] is not True:
        return None
    from jax._src.pallas.hlo_interpreter import pallas_call_hlo_interpret

    params = {name: value for name, value in equation.params.items() if name != "interpret"}
    if (key := equation.outvars[0]) not in _bodies:
        given = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
        _bodies[key] = jax.make_jaxpr(partial(pallas_call_hlo_interpret, **params))(*given)
    return _bodies[key]
