"""One training step: each part of the batch forward and back, and then the update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from twinrun._backends.jax.draws import Draws
from twinrun._backends.jax.engine import Xla
from twinrun._backends.jax.hooking import Hooked, given, shown
from twinrun._backends.jax.interpreter import Interpreter
from twinrun._backends.jax.marks import is_key
from twinrun._backends.jax.optimizers import Optax
from twinrun._backends.jax.precision import Types
from twinrun._backends.jax.tracing import Given, Program
from twinrun._backends.jax.variants import RECOMPUTED
from twinrun._backends.shared.context import StepContext
from twinrun._compare import paths
from twinrun._report import Phase
from twinrun._side import Entry, Optimizer, Role, Seen, Site


@dataclass
class State:
    """All that a step may change. `other` is the model's, beside its weights."""

    weights: dict[str, Any]
    other: dict[str, Any]
    optimizer: dict[Entry, Any]


@dataclass(frozen=True)
class Part:
    program: Program
    batch: dict[str, Any]
    key: Any


@dataclass
class Step:
    """Takes a step from `state`, and leaves the new one there.

    Attributes:
        buffers: The names in the model's state that are compared. The others are random keys.
        biased: For a port: the momentum of each BatchNorm, by its variance's name.
    """

    context: StepContext
    types: Types
    state: State
    optimizer: Optax | None
    buffers: Sequence[str]
    biased: Mapping[str, float]
    draws: Draws | None
    engine: Xla | None

    def _show(self, site: Site, values: Mapping[str, Any], by: Optimizer | None = None) -> Any:
        arrays = {slot: None if value is None else shown(value) for slot, value in values.items()}
        return self.context.hook.see(site, Seen(arrays, optimizer=by))

    def take(self, parts: Sequence[Part]) -> None:
        state, plan, losses = self.state, self.context.plan, []
        gradients: dict[str, Any] = {}
        for number, part in enumerate(parts):
            for name, weight in state.weights.items() if plan.shows_weights else ():
                self._show(Site(Role.WEIGHT, name, number), {"": weight})
            found = self._forward_and_back(part)
            sown = {
                n: x for n, x in found["state"].items() if n not in state.other and not is_key(x)
            }
            losses += [shown(found["loss"])] if "loss" in found else []
            for name, weight in state.weights.items() if "gradients" in found else ():
                is_idle = name in part.program.without_gradient
                is_idle |= bool(self.optimizer and name in self.optimizer.frozen)
                total = gradients.get(name)
                if not is_idle:
                    made = shown(found["gradients"][name])
                    total = made if total is None else total + made
                gradients[name] = self._gradient(Site(Role.GRADIENT, name, number), total, weight)
        loss = sum(losses[1:], losses[0]) if losses else None
        if losses:
            self._show(Site(Role.TOTAL_LOSS), {"": loss})
        if gradients:
            self._update(gradients, np.asarray(loss, self.types.wider(np.dtype(np.float32))))
        weights = state.weights if plan.update or not self.optimizer else {}
        buffers = {name: state.other[name] for name in self.buffers}
        for name, tensor in (weights | buffers | (sown if len(parts) == 1 else {})).items():
            self._show(Site(Role.FINAL, name), {"": tensor})

    def _gradient(self, site: Site, gradient: Any, weight: Any) -> Any:
        found = self._show(site, {"": gradient}).get("", gradient)
        return None if found is None else np.asarray(found, weight.dtype)

    def _forward_and_back(self, part: Part) -> dict[str, Any]:
        state, plan = self.state, self.context.plan
        program = part.program if plan.backward else part.program.forward
        recomputes = RECOMPUTED in program.survey.observed
        hooked = Hooked(self.context, self.types, self.draws, recomputes)
        operands = jax.tree.leaves(Given(state.weights, state.other, part.batch, part.key).tree)
        if self.engine and not plan.listing:
            hooked.is_fixed = True
            made = self.engine.run(program, operands, self.types, hooked.mark, part.batch.values())
        else:
            made = hooked.run(program.closed, operands)
        found: dict[str, Any] = program.result(made)
        for name, momentum in self.biased.items():
            if (path := paths.parent(name)) in hooked.sizes:
                old, new = shown(state.other[name]), shown(found["state"][name])
                found["state"][name] = _unbiased(old, new, momentum, hooked.sizes[path])
        state.weights |= {n: w.astype(state.weights[n].dtype) for n, w in found["weights"].items()}
        state.other |= {name: x for name, x in found["state"].items() if name in state.other}
        return found

    def _run(self, program: Program, *arguments: Any) -> Any:
        operands = jax.tree.leaves(arguments)
        if self.engine:
            return program.result(self.engine.run(program, operands, self.types))
        return program.result(Interpreter(self.types).run(program.closed, operands))

    def _update(self, gradients: dict[str, Any], loss: Any) -> None:
        state, optimizer, self.context.phase = self.state, self.optimizer, Phase.UPDATE

        def arguments() -> tuple[Any, ...]:
            named = gradients.items()
            filled = {n: np.zeros_like(state.weights[n]) if g is None else g for n, g in named}
            return filled, state.weights, state.optimizer, loss

        if optimizer and optimizer.clipping:
            clipped = self._run(optimizer.clipping, *arguments())
            gradients = {name: g if g is None else clipped[name] for name, g in gradients.items()}
        for name, weight in state.weights.items():
            site = Site(Role.APPLIED_GRADIENT, name)
            gradients[name] = self._gradient(site, gradients[name], weight)
        if not (optimizer and self.context.plan.update):
            return
        described = optimizer.described(state.optimizer)
        self._show_weights(Role.BEFORE_UPDATE, described)
        weights, state.optimizer = self._run(optimizer.update, *arguments())
        state.weights = {name: weights[name] for name in state.weights}
        self._show_weights(Role.AFTER_UPDATE, described)

    def _show_weights(self, role: Role, described: Optimizer) -> None:
        state = self.state
        held = {name: {"": weight} for name, weight in state.weights.items()}
        for (name, slot), value in state.optimizer.items():
            held[name][slot] = value
        for name, values in held.items():
            answer = self._show(Site(role, name), values, described)
            state.weights[name] = given(answer, ("",), values.pop(""))
            state.optimizer |= {Entry(name, s): given(answer, (s,), v) for s, v in values.items()}


def _unbiased(old: Any, new: Any, momentum: float, size: int) -> Any:
    """Flax averages the biased variance, and PyTorch the unbiased one. No port can change that."""
    if (rows := size // new.shape[-1]) < 2 or np.array_equal(old, new):
        return new
    return (new + (new - momentum * old.astype(np.float64)) / (rows - 1)).astype(new.dtype)
