"""The primitives of a forward pass, in the terms in which constants are compared."""

import weakref
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from twinrun._backends.jax.interpreter import Values
from twinrun._backends.jax.marks import Lineage
from twinrun._backends.jax.precision import as_written, is_float
from twinrun._listing import Listing, Op, Term, needs_sizes, size_of

_SAME = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "copy", "stop_gradient")
_OPS = {
    **dict.fromkeys(_SAME, Op.SAME),
    **{"add": Op.ADD, "max": Op.MAX, "mul": Op.MUL, "div": Op.DIV, "pow": Op.POW, "log": Op.LOG},
    **{"sqrt": Op.ROOT, "rsqrt": Op.ROOT, "erf": Op.ERF, "tanh": Op.TANH, "logistic": Op.SIGMOID},
}
_PICKS = ("argmax", "argmin", "top_k", "lt", "le", "gt", "ge")


class Lister:
    def __init__(self, listing: Listing) -> None:
        self._listing, self._terms = listing, dict[int, tuple[Any, Term]]()

    def _term(self, value: Any) -> Term:
        known, term = self._terms.get(id(value), (None, None))
        if term and known and known() is value:
            return term
        is_number = is_float(value.dtype) and isinstance(value, np.ndarray) and not value.ndim
        number = as_written(value[()])[0] if is_number else None
        return self._noted(value, Term(is_float=is_float(value.dtype), number=number))

    def _noted(self, value: Any, term: Term) -> Term:
        self._terms[id(value)] = weakref.ref(value), term
        self._listing.types.update([value.dtype] if term.is_float else ())
        if self._listing.keeps_values and isinstance(value.dtype, np.dtype):
            term.values = np.asarray(value)
        return term

    def add(self, equation: JaxprEqn, operands: Values, made: Values, lineage: Lineage) -> None:
        if not lineage:
            return  # the loss
        name, place, add = equation.primitive.name, lineage[-1], self._listing.add
        op, terms = _OPS.get(name, Op.OTHER), [*map(self._term, operands)]
        if name in ("neg", "erfc"):  # erfc(x) is 1 + erf(-x), and gates jax.nn.gelu
            op, terms = Op.MUL, [*terms, Term(number=-1)]
        elif name in ("integer_pow", "square"):
            op, terms = Op.POW, [*terms, Term(number=equation.params.get("y", 2))]
        for term, value in zip(terms, operands, strict=False) if needs_sizes(op, terms) else ():
            term.size = size_of(np.asarray(value)) if term.is_float else None
        for value in made:
            is_pick = name in _PICKS and not is_float(value.dtype)
            term = add(Op.PICK if is_pick else op, terms, place)
            term = add(Op.ERF, [term], place) if name == "erfc" else term
            term.is_float = is_float(value.dtype)
            self._noted(value, term)
