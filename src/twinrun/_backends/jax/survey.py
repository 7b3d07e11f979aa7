"""What each module's own primitives do, as far as that can be read off a jaxpr."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from twinrun._backends.jax import interpreter, private
from twinrun._backends.jax.marks import MARKS, Lineage, lineage_of
from twinrun._backends.jax.precision import as_written, is_float
from twinrun._backends.jax.variants import RECOMPUTED
from twinrun._backends.shared.constants import rounded_content
from twinrun._side import OperatorStats

_PRODUCTS = ("dot_general", "conv_general_dilated")
_SUMS = ("reduce_sum", "reduce_window_sum", "scatter-add", "cumsum")
# A type in which a module does none of these is one that it only casts to, on purpose.
_ARITHMETIC = {*_PRODUCTS, *_SUMS, "add", "sub", "mul", "div", "exp", "tanh", "logistic", "max"}


@dataclass
class Survey:
    """The stats by lineage, the float types of the products, and what else was seen."""

    stats: dict[Lineage, OperatorStats] = field(default_factory=lambda: defaultdict(OperatorStats))
    products: set[str] = field(default_factory=set)
    observed: set[str] = field(default_factory=set)
    compiles: bool = False  # the case calls jax.jit itself

    def by_module(self, depth: int | None) -> dict[str | None, OperatorStats]:
        """Give the stats by path. A module answers for those that are nested too deep to show."""
        found: dict[str | None, OperatorStats] = defaultdict(OperatorStats)
        for lineage, stats in self.stats.items():
            shown = lineage if depth is None else lineage[: depth + 1]
            found[shown[-1] if shown else None].add(stats)
        return found

    def add(self, closed: ClosedJaxpr) -> "Survey":
        self._add(closed.jaxpr, _tables(closed), (), False)
        return self

    def _add(self, jaxpr: Jaxpr, tables: dict[Any, object], outer: Lineage, back: bool) -> None:
        for equation in (each for each in jaxpr.eqns if each.primitive not in MARKS):
            name, lineage = equation.primitive.name, lineage_of(equation, outer)
            stats, names = self.stats[lineage], equation.source_info.name_stack.stack
            is_backward = back or any(entry.name == "transpose" for entry in names)
            stats.constants.update(filter(None, (_constant(v, tables) for v in equation.invars)))
            self.compiles |= interpreter.is_users_jit(equation)
            self.observed.update([RECOMPUTED] * bool(equation.params.get("differentiated")))
            if interpreter.draws(equation):
                stats.drew = True
            elif kernel := private.kernel_of(equation):
                self._add(kernel.jaxpr, _tables(kernel), lineage, is_backward)
            elif name in (*interpreter.CALLS, *interpreter.FLOWS):
                closed = [*equation.params.values(), *equation.params.get("branches", ())]
                held = {v: c for each in closed for v, c in _tables(each).items()}
                for body in jaxprs_in_params(equation.params):
                    self._add(body, held, lineage, is_backward)
            else:
                for each in (equation, *interpreter.inside(equation)):
                    self._note(each, stats, is_backward)
                if interpreter.keeps_its_types(equation) and _floats(equation):
                    stats.not_upcasted.add(name)

    def _note(self, equation: JaxprEqn, stats: OperatorStats, is_backward: bool) -> None:
        name = equation.primitive.name
        stats.types.update(_floats(equation) if name in _ARITHMETIC else ())
        self.products.update(_floats(equation) if name in _PRODUCTS else ())
        if is_backward:
            stats.backward_terms = max(stats.backward_terms, _terms(equation))
        else:
            stats.forward_terms = max(stats.forward_terms, _terms(equation))


def _floats(equation: JaxprEqn) -> set[str]:
    types = (getattr(variable.aval, "dtype", np.dtype(int)) for variable in equation.invars)
    return {dtype.name for dtype in types if is_float(dtype)}


def _tables(closed: Any) -> dict[Any, object]:
    if not isinstance(closed, ClosedJaxpr):
        return {}
    held = zip(closed.jaxpr.constvars, closed.consts, strict=True)
    return {v: rounded_content(np.asarray(value)) for v, value in held if is_float(v.aval.dtype)}


def _constant(variable: Any, tables: dict[Any, object]) -> object:
    """Name a number or a table that is known only to its type's accuracy."""
    if not isinstance(variable, Literal):
        return tables.get(variable)
    if not is_float(variable.aval.dtype):
        return None
    value = np.asarray(variable.val, variable.aval.dtype)
    if value.ndim:
        return rounded_content(value)
    number, is_exact = as_written(value[()])
    return None if is_exact else number if value.itemsize > 2 else (value.dtype.name, number)


def _terms(equation: JaxprEqn) -> int:
    """Count the terms of a primitive's longest sum."""
    name, params = equation.primitive.name, equation.params
    if name not in (*_PRODUCTS, *_SUMS):
        return 1
    shapes = [variable.aval.shape for variable in equation.invars]
    match name:
        case "dot_general":
            return math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
        case "conv_general_dilated":
            made = params["dimension_numbers"].rhs_spec[0]
            return math.prod(n for axis, n in enumerate(shapes[1]) if axis != made)
        case "reduce_window_sum":
            return int(math.prod(params["window_dimensions"]))
        case "scatter-add":
            return int(math.prod(shapes[1][:-1]))
    return math.prod(shapes[0][axis] for axis in params.get("axes", [params.get("axis")]))
