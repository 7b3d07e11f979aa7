"""Tensors like the weights that a script keeps outside any module, such as their average."""

import sys
import traceback
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from twinrun._backends.shared import live
from twinrun._backends.shared.users import is_users_class, is_users_file
from twinrun._side import BESIDE, Entry, Shape, mirrors

Held = tuple[str, dict[Any, Any]]  # the kind of a container, and its tensors by their keys


def are_all(kind: type, values: Iterable[Any]) -> bool:
    return all(issubclass(type(value), kind) for value in values)


def _variables() -> list[Any]:
    """The values of the running script's own variables, and of its objects' attributes."""
    frames = [
        frame for frame, _ in traceback.walk_stack(None) if is_users_file(frame.f_code.co_filename)
    ]
    scopes = [vars(sys.modules["__main__"]), *(frame.f_locals for frame in frames)]
    held = [value for scope in scopes for value in [*scope.values()]]
    objects = (holder for holder in held if is_users_class(type(holder)))
    return [
        *held,
        *(value for holder in objects for value in getattr(holder, "__dict__", {}).values()),
    ]


def containers(tensor: type, shapes: Sequence[Shape], flat: int) -> Iterator[Held]:
    """Find each list, tuple and dict of tensors in the process, and vectors of `flat` elements."""
    most = 2 * len(shapes)
    tuples: Iterable[Any] = (variables for variables in _variables() if type(variables) is tuple)
    for holder in chain(live.all_but_tuples(), tuples):
        kind = type(holder)
        if kind is tensor:
            yield from [("vector", {0: holder})] if tuple(holder.shape) == (flat,) else []
        elif issubclass(kind, dict):
            if 0 < dict.__len__(holder) <= most:
                items = dict(dict.items(holder))
                is_ours = isinstance(next(iter(items)), Entry)
                if not is_ours and are_all(tensor, items.values()):
                    yield "dict", items
        elif (kind is list or kind is tuple) and 0 < len(holder) <= most:
            fits = live.is_filled(holder) and are_all(tensor, holder)
            yield from [("list", dict(enumerate(holder)))] if fits else []


def of_arrays(most: int) -> Iterator[Held]:
    """The lists and dicts of NumPy's arrays that the running script's own variables hold.

    The garbage collector does not list a dict that holds only arrays.
    """
    for variables in _variables():
        if type(variables) in (dict, OrderedDict, list) and 0 < len(variables) <= most:
            kind, items = (
                ("list", dict(enumerate(variables)))
                if type(variables) is list
                else ("dict", variables)
            )
            yield from [(kind, items)] if are_all(np.ndarray, items.values()) else []


def like_the_weights(
    held: Iterable[Held],
    shapes: Sequence[Shape],
    known: Collection[Any],
    address: Callable[[Any], int | None],
) -> dict[Entry, Any]:
    """Name the tensors of the containers that mirror a model.

    Args:
        held: The containers to choose from.
        shapes: Those of the model's weights and buffers.
        known: The tensors of all models and optimizers, and the gradients.
        address: Of a tensor's memory, or None unless it holds plain floats.
    """
    taken, found, counts = {None, *map(address, known)}, {}, Counter[str]()
    for kind, items in [*held]:
        # A copy of a state dict may share the tensors that do not learn.
        alike = {key: tensor for key, tensor in items.items() if address(tensor) not in taken}
        if alike and (
            kind == "vector" or mirrors([tuple(t.shape) for t in alike.values()], shapes)
        ):
            taken.update(map(address, alike.values()))
            counts[kind] += 1
            name = f"{BESIDE}{kind}" + f"_{counts[kind]}" * (counts[kind] > 1)
            for number, (key, tensor) in enumerate(alike.items()):
                is_name = isinstance(key, str) and "[" not in key
                found[Entry(f"{name}[{key if is_name else number}]")] = tensor
    return found
