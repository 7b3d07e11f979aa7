"""A model of any library, as a pure function of its weights and its other state."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Protocol

import jax

from twinrun._backends.jax.marks import Marker
from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.trees import Trees

Tree = Any
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Model(Protocol):
    """A built model.

    Attributes:
        weights: As the optimizer gets them.
        state: Statistics, random keys and all else that a call may read or change, by name.
        modules: Those that are known before it runs, by path.
    """

    library: str
    weights: Tree
    state: dict[str, Any]
    modules: dict[str, Any]

    @property
    def kinds(self) -> tuple[type, ...]:
        """Its library's classes, whose tensors are no inputs when one is an argument."""

    def apply(
        self, weights: Tree, state: dict[str, Any], key: Any, marker: Marker, inputs: Arguments
    ) -> tuple[Any, Tree, dict[str, Any]]:
        """Give the output, and the weights and the state as the call leaves them."""

    def rebuilt(self, weights: Tree, state: dict[str, Any]) -> Any:
        """Give it as the case's `model()` does."""


def name_of(path: Iterable[Any]) -> str:
    """Name a leaf by its attribute path. A box around it is no part of that."""
    keys = [*path]
    keys = keys[:-1] if keys and getattr(keys[-1], "name", None) == "value" else keys
    return str(jax.tree_util.keystr(tuple(keys), simple=True, separator="."))


def by_name(tree: Tree) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def like(tree: Tree, leaves: Mapping[str, Any]) -> Tree:
    """Give a tree of the same structure, with these leaves."""
    return jax.tree.map_with_path(lambda path, _: leaves[name_of(path)], tree)


def trees_for(kinds: tuple[type, ...]) -> Trees:
    return Trees(jax.Array, kinds, lambda _: True, lambda array: array, method="__call__")


def arguments(inputs: Any) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return inputs if type(inputs) is tuple else (inputs,), {}


def unfilled(module: Any, inputs: Arguments) -> dict[str, inspect.Parameter]:
    """Give the parameters of a model's `__call__` for which the batch has no value."""
    args, kwargs = inputs
    parameters = [*inspect.signature(type(module).__call__).parameters.values()][1:]
    given = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(args)]
    return {p.name: p for p in parameters if p.name not in (*given, *kwargs)}


def modes(module: Any, inputs: Arguments, training: bool, is_chosen: bool) -> dict[str, bool]:
    """Fill the usual flags for training. A default stands, unless the case has chosen a mode."""
    flags = {"train": training, "training": training, "is_training": training}
    flags |= {"deterministic": not training, "inference": not training}
    wanted = (p for p in unfilled(module, inputs).values() if is_chosen or p.default is p.empty)
    return {p.name: flags[p.name] for p in wanted if p.name in flags}


@contextmanager
def marking(
    modules: Iterable[Any], path_of: Callable[[Any], str | None], marker: Marker
) -> Iterator[None]:
    """Stand in for each class's `__call__`. A transformation clones a module, with its path."""

    def around(plain: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(plain)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = plain.__get__(module, type(module))
            if not (path := path_of(module)):
                return run(*args, **kwargs)
            return marker.call(path, module, run, args, kwargs)

        return call

    calls = {type(m): inspect.getattr_static(type(m), "__call__") for m in modules if callable(m)}
    with ExitStack() as stack:
        for kind, plain in calls.items():
            stack.enter_context(patched(kind, "__call__", around(plain)))
        yield


def is_of(value: Any, library: str) -> bool:
    """Whether a value is a module of a library, which is not imported to find out."""
    return library in sys.modules and isinstance(value, sys.modules[library].Module)
