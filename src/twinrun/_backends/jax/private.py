"""All that this backend uses of JAX's private API."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
from jax._src.interpreters.partial_eval import const_fold_rules
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.extend.core.primitives import convert_element_type_p


@contextmanager
def numbers_unrounded() -> Iterator[None]:
    """Keep the cast of a number to 16 bits in the jaxpr, so that float64 can do without it."""
    fold = const_fold_rules[convert_element_type_p]

    def unless_narrow(constants: Any, params: Any, made: Any) -> Any:
        is_narrow = params["new_dtype"].name in ("bfloat16", "float16")
        return None if is_narrow else fold(constants, params, made)

    const_fold_rules[convert_element_type_p] = unless_narrow
    try:
        yield
    finally:
        const_fold_rules[convert_element_type_p] = fold


def kernel_of(equation: JaxprEqn) -> ClosedJaxpr | None:
    """Give a Pallas kernel in interpret mode as the plain jaxpr that JAX runs for it."""
    if equation.primitive.name != "pallas_call" or equation.params["interpret"] is not True:
        return None
    given = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars)
    return _traced(*given, **equation.params)


@lru_cache(256)
def _traced(*given: Any, interpret: bool, **params: Any) -> ClosedJaxpr:
    from jax._src.pallas.hlo_interpreter import pallas_call_hlo_interpret

    traced: ClosedJaxpr = jax.make_jaxpr(partial(pallas_call_hlo_interpret, **params))(*given)
    return traced
