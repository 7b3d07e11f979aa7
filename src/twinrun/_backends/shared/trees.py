"""Tensors inside tuples, lists, dicts, dataclasses, model outputs and registered pytrees."""

import copy
import dataclasses
import inspect
import types
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from twinrun._errors import UsageError
from twinrun._side import Array

MAX_NESTING = 32
# How far to look into objects of unknown classes, such as a key-value cache or a distribution.
_OBJECT_NESTING = 3

_ATOMS = (str, bytes, bool, int, float, type(None), np.ndarray, np.generic)
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType)

Undo = list[tuple[Any, Any, Any, Any]]


class Leaf(NamedTuple):
    slot: str
    value: Any
    replaceable: bool


@dataclasses.dataclass(frozen=True)
class Trees:
    """Walks one framework's nested tensors. `to_array` gives None for one that cannot be read."""

    tensor: type | tuple[type, ...]
    module: type | tuple[type, ...]
    is_plain: Callable[[Any], bool]
    to_array: Callable[[Any], Array | None]
    registered: Container[type] = ()  # the framework's pytree nodes
    method: str = "forward"  # of a module, which names its arguments

    def _children(self, value: Any) -> list[tuple[Any, Any]]:
        if isinstance(value, (_ATOMS, self.tensor)):
            return []
        if isinstance(value, tuple | list):
            return list(enumerate(value))
        if isinstance(value, MutableMapping):
            return list(value.items())
        if dataclasses.is_dataclass(value) and not isinstance(value, (_OPAQUE, self.module)):
            return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
        if type(value) in self.registered and not is_cache(value):
            return self._attributes(value)
        return []

    def leaves(self, value: Any, slot: str = "", everything: bool = False) -> list[Leaf]:
        """The tensors. With `everything`, also numbers, text and the tensors in other objects."""
        return [*self._visit(value, slot, everything, (), 0)]

    def _visit(
        self, value: Any, slot: str, everything: bool, outer: tuple[int, ...], objects: int
    ) -> Iterator[Leaf]:
        # No inner function: one that calls itself is a cycle, and would keep the tensors alive.
        if isinstance(value, self.tensor):
            yield Leaf(slot, value, not objects and self.is_plain(value))
        elif everything and not objects and _is_data(value):
            yield Leaf(slot, value, False)
        elif id(value) not in outer:
            if len(outer) > MAX_NESTING:
                raise UsageError(
                    f"Inputs and outputs may be nested {MAX_NESTING} deep at most. "
                    f"Flatten {slot[:40]}."
                )
            children = self._children(value)
            if everything and not children and objects < _OBJECT_NESTING:
                children, objects = self._attributes(value), objects + 1
            for key, child in children:
                inner = f"{slot}.{key}" if slot else str(key)
                yield from self._visit(child, inner, everything, (*outer, id(value)), objects)

    def _attributes(self, value: Any) -> list[tuple[Any, Any]]:
        if isinstance(value, Mapping):
            return list(value.items())
        is_opaque = isinstance(value, (_OPAQUE, self.module))
        return [] if is_opaque else list(getattr(value, "__dict__", {}).items())

    def read(self, leaf: Leaf) -> Array | None:
        value = leaf.value
        if isinstance(value, self.tensor):
            return self.to_array(value)
        if isinstance(value, str):
            return np.array([ord(letter) for letter in value], np.int32)
        array = np.array(value)
        return array.astype(np.float64) if array.dtype == object else array

    def read_all(self, leaves: list[Leaf]) -> dict[str, Array]:
        return {leaf.slot: array for leaf in leaves if (array := self.read(leaf)) is not None}

    def swap(
        self,
        value: Any,
        new: Mapping[int, Any],
        undo: Undo | None = None,
        outer: tuple[int, ...] = (),
    ) -> Any:
        """Give `value` with tensors replaced by identity.

        With `undo`, lists and dicts are changed in place, since a module may add to its caller's.
        """
        if isinstance(value, self.tensor):
            return new.get(id(value), value)
        if id(value) in outer:
            return value
        children = self._children(value)
        swapped = [self.swap(child, new, undo, (*outer, id(value))) for _, child in children]
        changes = [(k, a, b) for (k, a), b in zip(children, swapped, strict=True) if a is not b]
        if not changes:
            return value
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(swapped)
        target = copy.copy(value) if undo is None else value
        for key, old, replacement in changes:
            _set(target, key, replacement)
            if undo is not None:
                undo.append((target, key, old, replacement))
        return target

    def unswap(self, undo: Undo) -> None:
        for target, key, old, replacement in undo:
            if any(k == key and child is replacement for k, child in self._children(target)):
                _set(target, key, old)

    def tensors(self, value: Any) -> Iterator[Any]:
        found = (leaf.value for leaf in self.leaves(value, everything=True))
        return (leaf for leaf in found if isinstance(leaf, self.tensor))

    def lists(self, value: Any, depth: int = 0) -> Iterator[list[Any]]:
        """The outermost ones."""
        if isinstance(value, list):
            yield value
        elif depth < MAX_NESTING:
            for _, child in self._children(value):
                yield from self.lists(child, depth + 1)

    def of_batch(self, batch: Any) -> list[Leaf]:
        return self.leaves({"inputs": batch[0], "target": batch[1]}, everything=True)

    def of_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Leaf]:
        """Arguments go by name, however they were passed."""
        forward = inspect.getattr_static(type(module), self.method, None)
        names = _positional_names(forward) if inspect.isfunction(forward) else ()
        named = {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)}
        return [
            leaf for name, value in (named | kwargs).items() for leaf in self.leaves(value, name)
        ]


@cache
def _positional_names(forward: Any) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


def is_cache(value: Any) -> bool:
    """Whether it is an object that every layer is handed, and keeps its keys and values in."""
    return "Cache" in type(value).__name__


def _is_data(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, list) and value:
        return all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float | str)


def _set(target: Any, key: Any, value: Any) -> None:
    if isinstance(target, list | MutableMapping):
        target[key] = value
    else:
        object.__setattr__(target, key, value)


def copied(value: Any, new: Mapping[int, Any]) -> Any:
    """A deep copy in which the objects with these identities are replaced."""
    return copy.deepcopy(value, dict(new))
