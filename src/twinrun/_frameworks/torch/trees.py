"""Tensors inside tuples, lists, dicts, dataclasses and model outputs."""

import copy
import dataclasses
import types
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from twinrun._errors import UsageError
from twinrun._frameworks.torch import arrays
from twinrun._side import Array

MAX_NESTING = 32
# How far to look into objects of unknown classes, such as a key-value cache or a distribution.
_OBJECT_NESTING = 3

_ATOMS = (str, bytes, bool, int, float, type(None), Tensor, np.ndarray, np.generic)
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module)

Undo = list[tuple[Any, Any, Any, Any]]


class Leaf(NamedTuple):
    slot: str
    value: Any
    replaceable: bool


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, _ATOMS):
        return []
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, MutableMapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, _OPAQUE):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return []


def leaves(value: Any, slot: str = "", everything: bool = False) -> list[Leaf]:
    """The tensors. With `everything`, also numbers, text and the tensors in other objects."""
    found: list[Leaf] = []

    def visit(value: Any, slot: str, outer: tuple[int, ...], objects: int) -> None:
        if isinstance(value, Tensor):
            found.append(Leaf(slot, value, not objects and arrays.is_plain(value)))
            return
        if everything and not objects and _is_data(value):
            found.append(Leaf(slot, value, False))
            return
        if id(value) in outer:
            return
        if len(outer) > MAX_NESTING:
            raise UsageError(
                f"Inputs and outputs may be nested {MAX_NESTING} deep at most. Flatten {slot[:40]}."
            )
        children = _children(value)
        if everything and not children and objects < _OBJECT_NESTING:
            children, objects = _attributes(value), objects + 1
        for key, child in children:
            visit(child, f"{slot}.{key}" if slot else str(key), (*outer, id(value)), objects)

    visit(value, slot, (), 0)
    return found


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return [] if isinstance(value, _OPAQUE) else list(getattr(value, "__dict__", {}).items())


def _is_data(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, list) and value:
        return all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float | str)


def read(leaf: Leaf) -> Array | None:
    value = leaf.value
    if isinstance(value, Tensor):
        plain = arrays.dense(value.detach())
        return None if plain is None else arrays.to_array(plain)
    if isinstance(value, str):
        return np.array([ord(letter) for letter in value], np.int32)
    array = np.array(value)
    return array.astype(np.float64) if array.dtype == object else array


def swap(
    value: Any, new: Mapping[int, Tensor], undo: Undo | None = None, outer: tuple[int, ...] = ()
) -> Any:
    """`value` with tensors replaced by identity.

    With `undo`, lists and dicts are changed in place, since a module may add to its caller's.
    """
    if isinstance(value, Tensor):
        return new.get(id(value), value)
    if id(value) in outer:
        return value
    children = _children(value)
    swapped = [swap(child, new, undo, (*outer, id(value))) for _, child in children]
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


def _set(target: Any, key: Any, value: Any) -> None:
    if isinstance(target, list | MutableMapping):
        target[key] = value
    else:
        object.__setattr__(target, key, value)


def unswap(undo: Undo) -> None:
    for target, key, old, replacement in undo:
        if any(k == key and child is replacement for k, child in _children(target)):
            _set(target, key, old)


def tensors(value: Any) -> Iterator[Tensor]:
    return (leaf.value for leaf in leaves(value, everything=True) if isinstance(leaf.value, Tensor))


def lists(value: Any, depth: int = 0) -> Iterator[list[Any]]:
    """The outermost ones."""
    if isinstance(value, list):
        yield value
    elif depth < MAX_NESTING:
        for _, child in _children(value):
            yield from lists(child, depth + 1)


def copied(value: Any, new: Mapping[int, Any]) -> Any:
    """A deep copy in which the objects with these identities are replaced."""
    return copy.deepcopy(value, dict(new))


def copied_module(model: nn.Module) -> nn.Module:
    """Also one that holds a tensor computed from its weights, which deepcopy refuses."""
    made = (v for m in model.modules() for v in vars(m).values() if isinstance(v, Tensor))
    return copy.deepcopy(model, {id(t): t.detach().clone() for t in made if not t.is_leaf})
