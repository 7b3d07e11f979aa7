"""Run a traced step, show its marks to the hook, and go on with what the hook gives back."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from twinrun._backends.jax import marks
from twinrun._backends.jax.draws import Draws
from twinrun._backends.jax.interpreter import Interpreter, Values
from twinrun._backends.jax.listing import Lister
from twinrun._backends.jax.marks import Lineage, Mark
from twinrun._backends.jax.precision import Types, is_float
from twinrun._backends.shared.context import StepContext
from twinrun._report import Phase
from twinrun._side import Array, Call, Key, Role, Seen, Site
from twinrun._trace.store import digest


def shown(value: Any) -> Array:
    return np.asarray(value, order="C")


def given(answer: Mapping[str, Array | None], slots: tuple[str, ...], value: Any) -> Any:
    """Give the hook's replacement for a value. In place of a gradient, None stands for zeros."""
    for slot in (slot for slot in slots if slot in answer):
        array = answer[slot]
        return np.zeros_like(value) if array is None else np.asarray(array, value.dtype)
    return value


class Hooked(Interpreter):
    """Runs the model on one batch, or on one part of it.

    Args:
        context: The step's.
        types: In which to run.
        draws: Without it, JAX draws for itself.
        recomputes: Backward runs a part of the forward pass again, which needs its replacements.

    Attributes:
        sizes: The number of elements in each module's first input.
    """

    def __init__(
        self, context: StepContext, types: Types, draws: Draws | None, recomputes: bool
    ) -> None:
        super().__init__(types)
        self._context, self._draws, self._recomputes = context, draws, recomputes
        self._lister = Lister(context.plan.listing) if context.plan.listing else None
        self._open: dict[str, Call] = {}
        self._latest: dict[str, Call] = {}
        self._waiting: dict[tuple[int, Role, str], list[Call]] = defaultdict(list)
        self._replaced: dict[tuple[int, Role, tuple[bytes, ...]], Values] = {}
        self._constants: dict[int, Any] = {}  # keys that follow from no input
        self.sizes: dict[str, int] = {}
        self.is_fixed = False  # the tensors have been made already
        context.phase = Phase.FORWARD

    def _visible(self, lineage: Lineage) -> Lineage:
        depth = self._context.plan.depth
        return lineage if depth is None else lineage[: depth + 1]

    def _begin(self, lineage: Lineage) -> Call:
        caller = self._current(lineage[:-1]) if lineage[1:] else None
        call = Call(lineage[-1], self._context.count(lineage[-1]))
        self._context.callers[call] = caller
        self._open[call.path] = self._latest[call.path] = call
        return call

    def _current(self, lineage: Lineage) -> Call:
        """A call has no first mark if it takes no tensor, or if a loop has hoisted that."""
        if lineage[-1] not in self._open:
            call = self._begin(lineage)
            self._context.hook.see(Site(Role.INPUT, *call), Seen({}, self._context.callers[call]))
        return self._open[lineage[-1]]

    def mark(self, equation: JaxprEqn, operands: Values) -> Values:
        mark, context = equation.params["mark"], self._context
        if mark.role is Role.LOSS:
            loss = Seen({"": shown(operands[0])})
            context.hook.see(Site(Role.LOSS, number=context.passes), loss)
            context.passes, context.phase = context.passes + 1, Phase.BACKWARD
            return operands
        if mark.role is Role.INPUT and equation.primitive is marks.VALUES:
            self.sizes.setdefault(mark.lineage[-1], operands[0].size)
        if self._visible(mark.lineage) != mark.lineage:
            return operands
        if equation.primitive is not marks.VALUES:
            is_ours = equation.primitive is marks.GRADIENT and context.in_backward
            return [self._gradient(mark, operands[0], equation.params)] if is_ours else operands
        if context.in_backward:
            return self._replaced.get(_identity(mark, operands), operands)
        passed = self._values(mark, operands)
        if self._recomputes:
            self._replaced[_identity(mark, operands)] = passed
        return passed

    def _values(self, mark: Mark, operands: Values) -> Values:
        call = (self._begin if mark.role is Role.INPUT else self._current)(mark.lineage)
        pairs = [*zip(mark.slots, operands, strict=True)]
        arrays = {slot: array for slots, x in pairs for array in [shown(x)] for slot in slots}
        seen = Seen(
            arrays,
            self._context.callers[call],
            twins={slot: slots[0] for slots in mark.slots for slot in slots[1:]},
            tracked=mark.tracked,
            fixed=frozenset(arrays) if self.is_fixed else mark.fixed,
        )
        answer = self._context.hook.see(Site(mark.role, *call), seen)
        for slot in mark.tracked:
            self._waiting[mark.number, mark.role, slot].append(call)
        if mark.role is Role.OUTPUT:
            del self._open[call.path]
        return [given(answer, slots, value) for slots, value in pairs]

    def _gradient(self, mark: Mark, gradient: Any, params: Mapping[str, Any]) -> Any:
        """Backward visits the calls of a loop in reverse."""
        slot = mark.slots[0][0]
        if not (waiting := self._waiting[mark.number, mark.role, slot]):
            return gradient
        site = self._context.pass_gradient(Key(Site(mark.role, *waiting.pop()), slot))
        arrays = {slot: None if params["is_absent"] else shown(gradient)}
        seen = Seen(arrays, fixed=frozenset(arrays if self.is_fixed else ()))
        return given(self._context.hook.see(site, seen), (slot,), gradient)

    def draw(self, equation: JaxprEqn, operands: Values, lineage: Lineage) -> Values:
        """What a constant key gives is a part of the function, and is not shared."""
        keys = [value for value in operands if marks.is_key(value)]
        if not (draws := self._draws) or all(map(self._is_constant, keys)):
            return super().draw(equation, operands, lineage)
        paths = self._visible(lineage)[::-1]
        draws.call = next(filter(None, map(self._latest.get, paths)), None)
        return self.in_own_types(equation, operands, lambda x: draws.draw(equation, x, lineage))

    def _is_constant(self, value: Any) -> bool:
        return id(value) in self._constants

    def start(self, closed: Any, operands: Values) -> dict[Any, Any]:
        environment = super().start(closed, operands)
        held = (environment[v] for v in getattr(closed, "jaxpr", closed).constvars)
        self._constants.update((id(value), value) for value in held if not is_float(value.dtype))
        return environment

    def watch(self, equation: JaxprEqn, operands: Values, made: Values, lineage: Lineage) -> None:
        if self._lister:
            self._lister.add(equation, operands, made, lineage)
        if self._draws and any(map(marks.is_key, made)):
            pairs = zip(equation.invars, operands, strict=True)
            if all(hasattr(v, "val") or self._is_constant(value) for v, value in pairs):
                self._constants.update((id(value), value) for value in made)


def _identity(mark: Mark, operands: Values) -> tuple[int, Role, tuple[bytes, ...]]:
    return mark.number, mark.role, tuple(digest(shown(value)) for value in operands)
