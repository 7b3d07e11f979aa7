"""From a case to a model and an optimizer: call its functions, and check what they return."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from twinrun._backends.jax import models, tracing
from twinrun._backends.jax.functions import OneFunction
from twinrun._backends.jax.optimizers import Optax
from twinrun._backends.shared import cases
from twinrun._backends.shared.functions import CaseFunctions
from twinrun._case import function_of
from twinrun._errors import UsageError
from twinrun._opening import Opening
from twinrun._report import Phase

_INSTEAD = {
    "step": "Give loss(output, target) and optimizer(params), and put clipping in optax.chain",
    "optimizers": "Give optimizer(params), and join several with optax.partition",
    "scheduler": "Give the optimizer a schedule of Optax's as its learning rate",
}


class Loaded:
    """A case, with the settings that it gives `jax.config`, which must not reach the other side."""

    def __init__(self, opening: Opening) -> None:
        self.opening, self._config = opening, dict[str, Any](jax_traceback_filtering="off")
        self.name = str(opening.source) if isinstance(opening.source, Path) else opening.role
        with self.configured():
            self.code = CaseFunctions(opening, "jax", hidden=tracing.FOLDER)
        self.case = case = self.code.case
        for name in (name for name in _INSTEAD if getattr(case, name)):
            raise UsageError(f"{self.name}: a JAX case has no {name}(). {_INSTEAD[name]}.")
        self.training = case.mode == "train" if case.mode else case.loss is not None

    @contextmanager
    def configured(self) -> Iterator[None]:
        before = dict(jax.config.values)
        for name, value in self._config.items():
            jax.config.update(name, value)
        try:
            yield
        finally:
            after = jax.config.values.items()
            changed = {name: value for name, value in after if before.get(name, value) != value}
            # What JAX has started its devices with cannot be put back.
            self._config = {
                n: v for n, v in changed.items() if "device" not in n and "platf" not in n
            }
            for name in self._config:
                jax.config.update(name, before[name])

    def model(self) -> models.Model:
        with self.configured():
            return self.code.model(self.adopt)

    def adopt(self, made: Any) -> models.Model:
        """Take a model as the case's `model()` gives it."""
        if function := function_of(self.case):
            return OneFunction(function)
        module, more = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        mode = self.training, self.case.mode is not None
        if models.is_of(made, "flax.nnx"):
            from twinrun._backends.jax.nnx import Nnx

            return Nnx(made, *mode)
        if models.is_of(module, "flax.linen") and isinstance(more, Mapping):
            from twinrun._backends.jax.linen import Linen

            return Linen(module, more, *mode)
        if models.is_of(module, "equinox"):
            from twinrun._backends.jax.equinox import Equinox

            return Equinox(module, more, *mode)
        raise UsageError(
            f"{self.name}: model() returned {cases.describe(made)}. Return a Flax NNX or Equinox "
            "module, or (module, variables) for Flax linen, or (module, state) for Equinox."
        )

    def optimizer(self, model: models.Model) -> Optax | None:
        if not self.case.optimizer:
            return None
        with self.configured(), self.code.running(0):
            made = self.code.call(Phase.STATE, None, self.case.optimizer, model.weights)
            made = getattr(made, "gradient_transformation", lambda: made)()  # as of MultiSteps
            if not (isinstance(made, tuple) and hasattr(made, "init") and hasattr(made, "update")):
                raise UsageError(
                    f"{self.name}: optimizer(params) returned {cases.describe(made)}. Return a "
                    "transformation of Optax's, such as optax.adamw(1e-3)."
                )
            return Optax(made, model.weights, self.opening.ported)
