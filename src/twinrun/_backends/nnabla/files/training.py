"""How a file's network is trained: by its own optimizer, or only differentiated."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import nnabla.functions as F
import numpy as np

from twinrun._backends.nnabla import arrays, private
from twinrun._backends.nnabla.files.reading import Flaw

EVERY_STEP = {"update_interval": 1, "start_iter": 0, "end_iter": 0}


def intervals(entry: Any) -> dict[str, object]:
    return {name: getattr(entry, name) or usual for name, usual in EVERY_STEP.items()}


def total(output: Mapping[str, Any], target: None = None) -> Any:
    """Add up the losses as NNabla's trainer does, which starts backward with ones at each."""
    first, *rest = (F.sum(variable) if variable.shape else variable for variable in output.values())
    return sum(rest, first)


def with_cotangent(seed: int) -> Callable[[Mapping[str, Any], None], Any]:
    def loss(output: Mapping[str, Any], target: None) -> Any:
        weighted = {}
        for number, (name, variable) in enumerate(output.items()):
            cotangent = np.random.default_rng([seed, number]).standard_normal(
                variable.shape, np.float32
            )
            weighted[name] = variable * arrays.variable(np.asarray(cotangent))
        return total(weighted)

    return loss


def of_optimizer(entry: Any) -> dict[str, Any]:
    """The parts of a case."""
    try:
        scheduler = private.optimizer_of(entry).scheduler
    except (ValueError, NotImplementedError, AttributeError) as error:
        why = str(error).rstrip(".") or "a custom scheduler"
        raise Flaw(f"NNabla cannot build its optimizer ({why}). Mend it, or remove it.") from None
    still = {
        parameter.variable_name
        for parameter in entry.parameter_variable
        if parameter.learning_rate_multiplier <= 0
    }
    listed = {parameter.variable_name for parameter in entry.parameter_variable}

    def optimizer(parameters: Mapping[str, Any]) -> Any:
        solver = private.optimizer_of(entry).solver
        learning = {n: variable for n, variable in parameters.items() if _learns(n, listed, still)}
        solver.set_parameters(learning)
        return solver

    def step(model: Any, batch: Any, solvers: Mapping[str, Any]) -> Any:
        solver, loss = solvers["optimizer"], total(model(**batch[0]))
        solver.zero_grad()
        loss.forward()
        loss.backward()
        if entry.solver.weight_decay > 0:
            solver.weight_decay(entry.solver.weight_decay)
        solver.update()
        return loss

    return {"optimizer": optimizer, "scheduler": lambda solver: scheduler, "step": step}


def _learns(name: str, listed: set[str], still: set[str]) -> bool:
    """Say whether a weight learns. In a loop, `w{loop}` stands for every `w[i]`."""
    known = {_without_turns(name) for name in listed - still}
    return not listed or (name not in still and _without_turns(name) in known)


def _without_turns(name: str) -> str:
    return re.sub(r"\{[^}]*\}|\[\d+\]", "[]", name)
