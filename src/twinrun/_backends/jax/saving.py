"""A checkpoint: through Orbax, or by the case's own code."""

from typing import Any

import jax
import jax.numpy as jnp

from twinrun._backends.jax import models
from twinrun._backends.jax.building import Loaded
from twinrun._backends.jax.optimizers import Optax
from twinrun._backends.jax.stepping import State
from twinrun._backends.shared.saving import is_own
from twinrun._errors import CannotRun, UsageError
from twinrun._opening import Checkpoint
from twinrun._report import Phase


def _checkpointer() -> Any:
    try:
        import orbax.checkpoint
    except ImportError:
        raise CannotRun(
            "Orbax is missing; install it with `pip install orbax-checkpoint`"
        ) from None
    return orbax.checkpoint.StandardCheckpointer()


def _trees(model: models.Model, optimizer: Optax | None, state: State) -> dict[str, Any]:
    trees = {"params": models.like(model.weights, state.weights), "state": state.other}
    trees |= {"optimizer": optimizer.rebuilt(state.optimizer)} if optimizer else {}
    return dict(jax.tree.map(jnp.asarray, trees))


def _objects(model: models.Model, trees: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    held = {name: tree for name, tree in trees.items() if name == "optimizer"}
    return model.rebuilt(trees["params"], trees["state"]), held


def save(
    loaded: Loaded, model: models.Model, optimizer: Optax | None, state: State, where: Checkpoint
) -> str:
    case, trees = loaded.case, _trees(model, optimizer, state)
    if is_own(case, loaded.name, where, "orbax") and case.save:
        loaded.code.call(Phase.STATE, None, case.save, where.folder, *_objects(model, trees))
        return "the case's own save() and load()"
    with _checkpointer() as checkpointer:
        loaded.code.call(Phase.STATE, None, checkpointer.save, where.folder / "orbax", trees)
    return "Orbax"


def load(
    loaded: Loaded, model: models.Model, optimizer: Optax | None, state: State, where: Checkpoint
) -> State:
    """The case's own `load` changes its arguments, or returns new ones."""
    case, trees = loaded.case, _trees(model, optimizer, state)
    if is_own(case, loaded.name, where, "orbax") and case.load:
        given = _objects(model, trees)
        found = loaded.code.call(Phase.STATE, None, case.load, where.folder, *given) or given
        if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], dict)):
            raise UsageError(f"{loaded.name}: load() must return (model, optimizers), or nothing.")
        model = loaded.adopt(found[0])
        trees |= {"params": model.weights, "state": model.state, **found[1]}
    else:
        with _checkpointer() as checkpointer:
            restore = checkpointer.restore, where.folder / "orbax", trees
            trees = loaded.code.call(Phase.STATE, None, *restore)
    held = optimizer.by_entry(trees["optimizer"]) if optimizer else {}
    return State(models.by_name(trees["params"]), trees["state"], held)
