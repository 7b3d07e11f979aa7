"""Undo what a step changes in Python objects, so that the step can be run again."""

import random
import types
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from twinrun._frameworks.shared.surroundings import is_users_class, is_users_file
from twinrun._side import Entry

_DEEPEST = 8
# Longer containers and larger loose tensors are taken for data, which no step changes.
_LONGEST = 4096
LARGEST_LOOSE = 1 << 24


class Undoer:
    """Walks containers, the user's objects, and the variables of the user's functions."""

    stateful: ClassVar[tuple[type, ...]] = ()  # the framework's optimizers, schedulers and such

    def __init__(self) -> None:
        self._visited: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = []
        self._undo_variables: list[Callable[[], object]] = []
        self._into = self._undo

    def _take(self, value: Any, entry: Entry) -> bool:
        """Look after a tensor or a module of the framework. False for anything else."""
        raise NotImplementedError

    def _undo_all(self, variables: bool = True) -> None:
        for undo in (*self._undo, *(self._undo_variables if variables else ())):
            undo()

    def _first_visit(self, value: object) -> bool:
        first = id(value) not in self._visited
        self._visited[id(value)] = value
        return first

    def _visit(self, value: Any, entry: Entry, depth: int = 0) -> None:
        if isinstance(value, str | int | float | None) or depth > _DEEPEST:
            return
        if not self._take(value, entry) and self._first_visit(value):
            for key, child in self._save(value):
                name = (
                    Entry(entry.name, f"{entry.slot}[{key}]")
                    if entry.slot
                    else Entry(f"{entry.name}[{key}]")
                )
                self._visit(child, name, depth + 1)

    def _save(self, value: Any) -> list[tuple[Any, Any]]:
        """Arrange to undo changes to one object, and give the objects inside it."""
        if isinstance(value, dict | list | set | deque | tuple):
            if len(value) > _LONGEST:
                return []
            if isinstance(value, dict):
                self._into.append(partial(refill, value, dict(value)))
                return [
                    (k if isinstance(k, str) else i, v) for i, (k, v) in enumerate(value.items())
                ]
            if not isinstance(value, tuple):
                self._into.append(partial(refill, value, list(value)))
            return list(enumerate(value))
        if undo := self._generator_undo(value):
            self._undo.append(undo)
        elif isinstance(value, types.FunctionType):
            return self._save_variables(value) if is_users_file(value.__code__.co_filename) else []
        elif isinstance(value, types.MethodType):
            return [("self", value.__self__), ("function", value.__func__)]
        elif isinstance(value, partial):
            return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
        elif self._has_state(value):
            into = self._undo if isinstance(value, self.stateful) else self._into
            into.append(partial(refill, vars(value), dict(vars(value))))
            return list(vars(value).items())
        return []

    def _save_variables(self, function: types.FunctionType) -> list[tuple[Any, Any]]:
        scope, found = function.__globals__, []
        for name in global_names(function.__code__):
            if name in scope:
                self._into.append(partial(scope.__setitem__, name, scope[name]))
                found.append((name, scope[name]))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                found.append((name, cell.cell_contents))
            except ValueError:
                continue  # not assigned yet
            self._into.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
        self._into.append(partial(refill, vars(function), dict(vars(function))))
        return [*found, *vars(function).items(), *enumerate(function.__defaults__ or ())]

    def _has_state(self, value: Any) -> bool:
        if isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__"):
            return False
        known = isinstance(value, (self.stateful, types.SimpleNamespace))
        return known or is_users_class(type(value))

    def _generator_undo(self, value: Any) -> Callable[[], object] | None:
        if isinstance(value, np.random.RandomState):
            return partial(value.set_state, value.get_state())
        if isinstance(value, np.random.Generator):
            return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
        if type(value) is random.Random:
            return partial(value.setstate, value.getstate())
        return None


def global_names(code: types.CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return [*code.co_names, *(name for const in inner for name in global_names(const))]


def refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        same = len(container) == len(contents)
        if same and all(
            dict.get(container, key, container) is own for key, own in contents.items()
        ):
            return
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)
