"""A Flax NNX model."""

from typing import Any

from flax import nnx

from twinrun._backends.jax import models
from twinrun._backends.jax.marks import Marker
from twinrun._backends.jax.models import Arguments, Tree

_PATH = "_twinrun_path"


def _modules(model: Any) -> dict[str, Any]:
    found = sorted(nnx.iter_modules(model), key=lambda item: len(item[0]))
    return {".".join(map(str, path)): module for path, module in found}


class Nnx:
    library, kinds = "Flax NNX", (nnx.Module, nnx.Rngs, nnx.Variable)

    def __init__(self, model: Any, training: bool, is_chosen: bool) -> None:
        model, self._mode = nnx.clone(model), (training, is_chosen)
        if is_chosen or not training:
            model.train() if training else model.eval()
        self._graph, self._boxes, self._rest = nnx.split(model, nnx.Param, ...)
        self.weights, self.state = nnx.as_pure(self._boxes), models.by_name(self._rest)
        self.modules = _modules(model)

    def rebuilt(self, weights: Tree, state: dict[str, Any]) -> Any:
        boxes = models.like(self._boxes, models.by_name(weights))
        return nnx.merge(self._graph, boxes, models.like(self._rest, state))

    def apply(
        self, weights: Tree, state: dict[str, Any], key: Any, marker: Marker, inputs: Arguments
    ) -> tuple[Any, Tree, dict[str, Any]]:
        model, (args, kwargs) = self.rebuilt(weights, state), inputs
        modules, more = _modules(model), dict[str, Any](models.modes(model, inputs, *self._mode))
        for path, module in () if marker.is_shallow else modules.items():
            setattr(module, _PATH, path)
        for table in (m for m in modules.values() if isinstance(m, nnx.Embed)):
            # With no dtype given it takes its weight's once, and the other layers at each call.
            table.dtype = table.embedding.dtype if table.dtype == table.param_dtype else table.dtype
        if (rngs := models.unfilled(model, inputs).get("rngs")) and rngs.default is rngs.empty:
            more["rngs"] = nnx.Rngs(key)
        with models.marking(modules.values(), lambda m: getattr(m, _PATH, None), marker):
            output = model(*args, **kwargs, **more)
        boxes, rest = nnx.state(model, nnx.Param, ...)
        return output, models.like(weights, models.by_name(boxes)), models.by_name(rest)
