"""An Equinox model, with its `State` if it has one."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax

from twinrun._backends.jax import models
from twinrun._backends.jax.marks import Marker
from twinrun._backends.jax.models import Arguments, Tree
from twinrun._compare import paths

# Equinox keeps only its fields and a function's usual attributes when it rebuilds a module.
_PATH, _MARK = "__qualname__", "twinrun:"


def _walk(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, module
    if isinstance(module, eqx.nn.StateIndex):
        return
    inside = jax.tree.leaves_with_path(module, lambda x: x is not module and _is_module(x))
    for keys, child in inside:
        yield from _walk(child, paths.join(path, models.name_of(keys))) if _is_module(child) else ()


def _is_module(value: Any) -> bool:
    return isinstance(value, eqx.Module)


def _path_of(module: Any) -> str | None:
    name = vars(module).get(_PATH, "")
    return name.removeprefix(_MARK) if name.startswith(_MARK) else None


class Equinox:
    library, kinds = "Equinox", (eqx.Module, eqx.nn.State)

    def __init__(self, model: Any, state: Any, training: bool, is_chosen: bool) -> None:
        model = eqx.nn.inference_mode(model, not training) if is_chosen or not training else model
        self._mode, self._start, found = (training, is_chosen), state, dict(_walk(model))
        self._indices = {p: m for p, m in found.items() if isinstance(m, eqx.nn.StateIndex)}
        self.modules = {path: m for path, m in found.items() if path not in self._indices}
        self.weights, rest = eqx.partition(model, eqx.is_inexact_array)
        self._tables, self._static = eqx.partition(rest, eqx.is_array)
        self.state = models.by_name(self._tables) | self._held(state)

    def _held(self, state: Any) -> dict[str, Any]:
        """Name a state's tensors by their layers, as `norm.batch_state_index[0]`."""
        return {
            path + jax.tree_util.keystr(keys).replace(".", ":"): leaf
            for path, index in (() if state is None else self._indices.items())
            for keys, leaf in jax.tree.leaves_with_path(state.get(index))
        }

    def rebuilt(self, weights: Tree, state: dict[str, Any]) -> Any:
        model = eqx.combine(weights, models.like(self._tables, state), self._static)
        if self._start is None:
            return model
        held = jax.tree.map(lambda leaf: leaf, self._start)  # a State is spent once it is set
        values = map(state.__getitem__, self._held(self._start))
        for index in self._indices.values():
            held = held.set(index, jax.tree.map(lambda _: next(values), held.get(index)))
        return model, held

    def apply(
        self, weights: Tree, state: dict[str, Any], key: Any, marker: Marker, inputs: Arguments
    ) -> tuple[Any, Tree, dict[str, Any]]:
        eqx.clear_caches()  # its rotary tables are cached by their size, whatever their base
        made, (args, kwargs) = self.rebuilt(weights, state), inputs
        model, held = (made, None) if self._start is None else made
        modules = {path: module for path, module in _walk(model) if path in self.modules}
        for path, module in () if marker.is_shallow else modules.items():
            object.__setattr__(module, _PATH, _MARK + path)
        more = dict[str, Any](models.modes(model, inputs, *self._mode))
        more |= {"key": key} if "key" in models.unfilled(model, inputs) else {}
        with models.marking(modules.values(), _path_of, marker):
            if held is None:
                return model(*args, **kwargs, **more), weights, state
            output, held = model(*args, **kwargs, **more, state=held)
        return output, weights, state | self._held(held)
