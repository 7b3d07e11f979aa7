"""A solver's state as arrays, and its update under a hook."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrun._backends.nnabla import arrays
from twinrun._backends.nnabla.context import RunContext
from twinrun._report import Phase
from twinrun._side import Array, Optimizer, Role, Seen, Site

_COUNT = "t"


def state_of(solver: Any, names: Mapping[Any, str]) -> dict[str, dict[str, Array]]:
    """Give a solver's state by weight and slot. A weight that was never updated has none."""
    weights = solver.get_parameters()
    found = {}
    for key, state in solver.get_states().items():
        slots = {slot: arrays.read(state.pstate[slot].data) for slot in sorted(state.pstate)}
        if state.t or any(values.any() for values in slots.values()):
            found[names[weights[key].data]] = slots | {_COUNT: np.array(state.t, np.int64)}
    return found


def set_state(
    solver: Any, names: Mapping[Any, str], given: Mapping[str, Mapping[str, Array]]
) -> None:
    weights, states = solver.get_parameters(), solver.get_states()
    for key, state in states.items():
        slots = given.get(names[weights[key].data], {})
        state.t = int(slots.get(_COUNT, 0))
        for slot, variable in state.pstate.items():
            if slot in slots:
                arrays.write(variable.data, slots[slot].astype(np.float32))
            else:
                variable.data.zero()
    if states:
        solver.set_states(states)


class HookedSolver:
    """Stands in for a solver in a step."""

    def __init__(
        self, solver: Any, names: Mapping[Any, str], context: RunContext, own_step: bool
    ) -> None:
        self._solver, self._names, self._context, self._own_step = solver, names, context, own_step
        self._decay: tuple[float, Any, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._solver, name)

    def weight_decay(self, decay_rate: float, pre_hook: Any = None, post_hook: Any = None) -> None:
        if self._solver.weight_decay_is_fused():
            # The solver would keep it for its next update, which may be another run's.
            self._decay = decay_rate, pre_hook, post_hook
        else:
            self._solver.weight_decay(decay_rate, pre_hook, post_hook)

    def update(self, *args: Any, **kwargs: Any) -> None:
        solver, context = self._solver, self._context
        weights = {self._names[w.data]: w for w in solver.get_parameters().values()}
        numbers = {name: context.count((name, Role.AFTER_UPDATE)) for name in weights}
        for name, weight in weights.items():
            see_applied(context, Site(Role.APPLIED_GRADIENT, name, numbers[name]), weight)
        if not (context.plan.update or self._own_step):
            return
        described = self._described()
        self._show(Role.BEFORE_UPDATE, weights, numbers, described)
        with context.at(Phase.UPDATE, None):
            if self._decay:
                solver.weight_decay(*self._decay)
            self._decay = None
            solver.update(*args, **kwargs)
        self._show(Role.AFTER_UPDATE, weights, numbers, described)

    def _described(self) -> Optimizer:
        solver = self._solver
        settings = {k: v for k, v in solver.info.items() if k not in ("lr", "alpha")}
        settings["learning rate"] = solver.learning_rate()
        if self._decay:
            settings["weight decay"] = float(self._decay[0])
        settings = {name: arrays.typed(value) for name, value in settings.items()}
        return Optimizer(solver.name, solver.name, solver.name, settings)

    def _show(
        self, role: Role, weights: Mapping[str, Any], numbers: Mapping[str, int], said: Optimizer
    ) -> None:
        state, changed = state_of(self._solver, self._names), False
        for name, weight in weights.items():
            values = {"": arrays.read(weight.data), **state.get(name, {})}
            answer = self._context.see(
                Site(role, name, numbers[name]), Seen(values, optimizer=said)
            )
            for slot, new in answer.items():
                if new is not None and slot:
                    state[name][slot], changed = new, True
                elif new is not None:
                    arrays.write(weight.data, new.astype(np.float32))
        if changed:
            set_state(self._solver, self._names, state)


def see_applied(context: RunContext, site: Site, weight: Any) -> None:
    answer = context.see(site, Seen({"": arrays.gradient(weight)}))
    if "" in answer:
        arrays.set_gradient(weight, answer[""])
