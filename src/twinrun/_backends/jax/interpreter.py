"""Run a jaxpr one primitive at a time, into its calls and loops, in its own types or in others."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from twinrun._backends.jax import in_numpy, private
from twinrun._backends.jax.marks import MARKS, Lineage, lineage_of
from twinrun._backends.jax.precision import Types

Values = Sequence[Any]
Environment = dict[Any, Any]

CALLS = {"jit", "closed_call", "core_call", "remat2", "custom_jvp_call", "custom_vjp_call"}
FLOWS = {"scan", "while", "cond"}
# Each holds a small jaxpr in its operands' type, and so is made anew for another.
_SCATTERS = {
    f"scatter-{how}": getattr(lax, f"scatter_{how}") for how in ("add", "mul", "min", "max")
}
_OF_ONE_TYPE = {"bitcast_convert_type", "nextafter", "pure_callback", "io_callback", "ffi_call"}
_last_uses: WeakKeyDictionary[Jaxpr, list[list[Any]]] = WeakKeyDictionary()


def inside(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Give all the equations within one."""
    for jaxpr in jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from inside(inner)


def draws(equation: JaxprEqn) -> bool:
    """Whether it is one of the functions of `jax.random`."""
    if equation.primitive.name != "jit":
        return bool(equation.primitive.name == "random_bits")
    is_private = equation.params["name"].startswith("_") and "random" in _file_of(equation)
    return is_private and any(inner.primitive.name == "random_bits" for inner in inside(equation))


def _file_of(equation: JaxprEqn) -> str:
    return str(equation.params["jaxpr"].jaxpr.debug_info.func_filename)


def is_users_jit(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "jit":
        return False
    return not _file_of(equation).startswith(("None", jax.__path__[0]))


def keeps_its_types(equation: JaxprEqn) -> bool:
    """Whether it cannot be upcast: a compiled kernel, a callback, or work on a float's bits."""
    name = equation.primitive.name
    holds_code = any(True for _ in jaxprs_in_params(equation.params))
    return name in _OF_ONE_TYPE or (holds_code and name not in (*CALLS, *FLOWS, *_SCATTERS))


def bind(equation: JaxprEqn, operands: Values, params: Any = None) -> list[Any]:
    primitive, params = equation.primitive, equation.params if params is None else params
    with equation.ctx.manager:
        made = primitive.bind(*operands, **primitive.get_bind_params(params))
    return [*made] if primitive.multiple_results else [made]


def _dying(jaxpr: Jaxpr) -> list[list[Any]]:
    """List, for each equation, the variables that nothing reads after it."""
    if jaxpr not in _last_uses:
        last = {
            variable: number
            for number, equation in enumerate(jaxpr.eqns)
            for variable in (*equation.invars, *equation.outvars)
            if not isinstance(variable, Literal)
        }
        kept = {variable for variable in jaxpr.outvars if not isinstance(variable, Literal)}
        _last_uses[jaxpr] = [[] for _ in jaxpr.eqns]
        for variable in last.keys() - kept:
            _last_uses[jaxpr][last[variable]].append(variable)
    return _last_uses[jaxpr]


class Interpreter:
    """A subclass may stand in for the marks and the draws, and may watch the other primitives."""

    def __init__(self, types: Types) -> None:
        self.types, self._is_on_cpu = types, jax.default_backend() == "cpu"

    def mark(self, equation: JaxprEqn, operands: Values) -> Values:
        return operands

    def draw(self, equation: JaxprEqn, operands: Values, lineage: Lineage) -> Values:
        """Draw in the traced types, so that float64 has the same masks."""
        if not (body := equation.params.get("jaxpr")):
            return bind(equation, operands)
        return self.in_own_types(equation, operands, partial(Interpreter(Types()).run, body))

    def watch(self, equation: JaxprEqn, operands: Values, made: Values, lineage: Lineage) -> None:
        pass

    def start(self, closed: ClosedJaxpr | Jaxpr, operands: Values) -> Environment:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        held = zip(jaxpr.constvars, consts, strict=True)
        given = dict(zip(jaxpr.invars, operands, strict=True))
        return {v: self.types.constant(value, v.aval) for v, value in held} | given

    def read(self, environment: Environment, variables: Collection[Any]) -> list[Any]:
        return [
            self.types.constant(v.val, v.aval) if isinstance(v, Literal) else environment[v]
            for v in variables
        ]

    def run(self, closed: ClosedJaxpr | Jaxpr, operands: Values, outer: Lineage = ()) -> list[Any]:
        jaxpr, environment = getattr(closed, "jaxpr", closed), self.start(closed, operands)
        for equation, dying in zip(jaxpr.eqns, _dying(jaxpr), strict=True):
            self.step(equation, environment, outer)
            for variable in dying:
                del environment[variable]
        return self.read(environment, jaxpr.outvars)

    def step(self, equation: JaxprEqn, environment: Environment, outer: Lineage = ()) -> None:
        name, operands = equation.primitive.name, self.read(environment, equation.invars)
        lineage = lineage_of(equation, outer)
        if equation.primitive in MARKS:
            made = self.mark(equation, operands)
        elif draws(equation):
            made = self.draw(equation, operands, lineage)
        elif name in CALLS:
            body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            made = self.run(body, operands, lineage)
        elif self.types != Types() and (kernel := private.kernel_of(equation)):
            made = self.run(kernel, operands, lineage)
        elif name in FLOWS:
            made = getattr(self, f"_{name}")(operands, lineage, **equation.params)
        else:
            made = self.primitive(equation, [*map(self.types.round, operands)])
            made = [*map(self.types.round, made)]
            self.watch(equation, operands, made, lineage)
        environment.update(zip(equation.outvars, made, strict=True))

    def in_own_types(
        self, equation: JaxprEqn, operands: Values, run: Callable[[Values], Values]
    ) -> Values:
        if not self.types.upcast:
            return run(operands)
        pairs = zip(operands, equation.invars, strict=True)
        given = [Types().cast(value, variable.aval.dtype) for value, variable in pairs]
        return [self.types.cast(value, value.dtype) for value in run(given)]

    def primitive(self, equation: JaxprEqn, operands: Values) -> Values:
        name, params = equation.primitive.name, equation.params
        if self._is_on_cpu and operands and len(equation.outvars) == 1 and _are_plain(operands):
            dtype = self.types.wider(equation.outvars[0].aval.dtype)
            if (
                made := in_numpy.run(name, params, [*map(np.asarray, operands)], dtype)
            ) is not None:
                return [made]
        if not self.types.upcast:
            return bind(equation, operands)
        if keeps_its_types(equation):
            return self.in_own_types(equation, operands, lambda given: bind(equation, given))
        if name == "reduce_precision":  # jax.checkpoint rounds what it keeps to its own type
            own = jnp.finfo(equation.invars[0].aval.dtype)
            return operands if params["mantissa_bits"] >= own.nmant else bind(equation, operands)
        if name in _SCATTERS:
            options = {n: params[n] for n in ("indices_are_sorted", "unique_indices", "mode")}
            return [_SCATTERS[name](*operands, params["dimension_numbers"], **options)]
        return bind(equation, operands, self.types.settings(params))

    def _scan(self, operands: Values, lineage: Lineage, **params: Any) -> Values:
        body, kept = params["jaxpr"], params["num_carry"]
        consts, carry, rows = _split(operands, params["num_consts"], kept)
        order, made = range(params["length"])[:: -1 if params["reverse"] else 1], {}
        for index in order:
            given = [*consts, *carry, *(_plain(stacked)[index, ...] for stacked in rows)]
            carry, made[index] = _split(self.run(body, given, lineage), kept)
        columns = zip(*(made[index] for index in sorted(made)), strict=True)
        stacks = [(np if _are_plain(column) else jnp).stack(column) for column in columns]
        empty = (np.zeros((0, *a.shape), self.types.wider(a.dtype)) for a in body.out_avals[kept:])
        return [*carry, *(stacks if made else empty)]

    def _while(self, operands: Values, lineage: Lineage, **params: Any) -> Values:
        tested, consts, carry = _split(operands, params["cond_nconsts"], params["body_nconsts"])

        def goes_on(carry: Values) -> Any:
            return self.run(params["cond_jaxpr"], [*tested, *carry], lineage)[0]

        def body(carry: Values) -> Values:
            return self.run(params["body_jaxpr"], [*consts, *carry], lineage)

        if any(isinstance(value, jax.core.Tracer) for value in operands):
            return [*lax.while_loop(goes_on, body, [*carry])]
        while (going := np.asarray(goes_on(carry))).any():
            # Under vmap, each row goes on for as long as its own test holds.
            pairs = zip(body(carry), carry, strict=True)
            carry = [
                jnp.where(going.T, new.T, old.T).T if going.ndim else new for new, old in pairs
            ]
        return carry

    def _cond(self, operands: Values, lineage: Lineage, **params: Any) -> Values:
        index, *given = operands
        branches = [lambda *x, b=branch: self.run(b, x, lineage) for branch in params["branches"]]
        if isinstance(index, jax.core.Tracer):
            return [*lax.switch(index, branches, *given)]
        return [*branches[int(index)](*given)]


def _split(values: Values, *lengths: int) -> list[Values]:
    ends = [0, *np.cumsum(lengths), len(values)]
    return [values[start:end] for start, end in pairwise(ends)]


def _are_plain(values: Values) -> bool:
    """Whether NumPy can take them: they are no tracers, keys or references."""
    return all(
        isinstance(value, np.ndarray | np.generic)
        or (
            isinstance(value, jax.Array)
            and not isinstance(value, jax.core.Tracer)
            and isinstance(value.dtype, np.dtype)
        )
        for value in values
    )


def _plain(value: Any) -> Any:
    return np.asarray(value) if _are_plain([value]) else value
