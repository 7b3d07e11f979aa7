"""A Flax linen module with its variables."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import jax
from flax import linen
from flax.core import DenyList

from twinrun._backends.jax import models
from twinrun._backends.jax.marks import Marker
from twinrun._backends.jax.models import Arguments, Tree
from twinrun._backends.shared.patching import patched

_PLAIN = "batch_stats"  # the collection whose variables go by their paths alone


def _named(collections: Mapping[str, Tree]) -> dict[str, dict[str, str]]:
    """Name each collection's variables by their modules, as `attention.cached_key[cache]`."""
    return {
        collection: {
            n: n if collection == _PLAIN else f"{n}[{collection}]" for n in models.by_name(t)
        }
        for collection, t in collections.items()
    }


def _state(collections: Mapping[str, Tree]) -> dict[str, Any]:
    names = _named(collections)
    return {names[c][n]: x for c, t in collections.items() for n, x in models.by_name(t).items()}


class Linen:
    library, kinds = "Flax linen", (linen.Module,)

    def __init__(
        self, module: Any, variables: Mapping[str, Tree], training: bool, is_chosen: bool
    ) -> None:
        self._module, self._mode, self.modules = module, (training, is_chosen), {"": module}
        self._streams: list[str] = []
        self._rest = {name: tree for name, tree in variables.items() if name != "params"}
        self.weights, self.state = variables.get("params", {}), _state(self._rest)

    def rebuilt(self, weights: Tree, state: dict[str, Any]) -> Any:
        rest = {
            collection: models.like(self._rest[collection], {n: state[k] for n, k in names.items()})
            for collection, names in _named(self._rest).items()
        }
        return self._module, {"params": weights, **rest}

    def apply(
        self, weights: Tree, state: dict[str, Any], key: Any, marker: Marker, inputs: Arguments
    ) -> tuple[Any, Tree, dict[str, Any]]:
        module, variables = self.rebuilt(weights, state)
        flags = models.modes(module, inputs, *self._mode)

        def run(streams: Iterable[str]) -> Any:
            rngs = {name: jax.random.fold_in(key, zlib.crc32(name.encode())) for name in streams}
            more = {"rngs": rngs, **flags, **inputs[1]}
            return module.apply(variables, *inputs[0], **more, mutable=DenyList("params"))

        def intercept(run: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            inner = context.module
            if context.method_name != "__call__" or inner.scope is None or not inner.path:
                return run(*args, **kwargs)
            return marker.call(".".join(inner.path), inner, run, args, kwargs)

        self._streams = self._streams or _streams_of(run)
        with linen.intercept_methods(intercept):
            output, after = run(self._streams)
        return output, weights, _state(after)


def _streams_of(run: Callable[[Iterable[str]], Any]) -> list[str]:
    """Find the streams that a model draws from. One that is not given falls back on "params"."""
    found, plain = {"params"}, linen.Module.make_rng

    def make_rng(module: Any, name: str = "params") -> Any:
        found.add(name)
        return plain(module, name)

    with patched(linen.Module, "make_rng", make_rng), suppress(Exception):  # the real run tells
        jax.eval_shape(lambda: run(["params", "dropout"]) and None)
    return sorted(found)
