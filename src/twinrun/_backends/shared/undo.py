"""Undo what a step changes in Python objects, so that the step can be run again."""

import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np

from twinrun._backends.shared.saved import Action, Cell, Contents, Global, Saved, State, entries
from twinrun._backends.shared.users import is_users_class, is_users_file
from twinrun._side import Array, Entry, Stored
from twinrun._trace.store import Store, digest

T = TypeVar("T")

_DEEPEST = 8
# Longer containers and larger loose tensors are taken for data, which no step changes.
_LONGEST = 4096
LARGEST_LOOSE = 1 << 24


@dataclass(frozen=True)
class Changes:
    """What `batch(step)` did to the state, such as setting a global that the loss reads.

    The state was saved before that call, so each run has to make these again.
    """

    objects: tuple[tuple[object, Action], ...] = ()  # each with its holder
    arrays: Mapping[Entry, Stored] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.objects or self.arrays)

    def over(self, values: Mapping[Entry, Stored]) -> Mapping[Entry, Stored]:
        return {**values, **self.arrays} if self.arrays else values

    def redo(self) -> None:
        for _, change in self.objects:
            change()


class Undoer:
    """Walks containers, the user's objects, and the variables of the user's functions."""

    stateful: ClassVar[tuple[type, ...]] = ()  # the framework's optimizers, schedulers and such

    def __init__(self) -> None:
        self._visited: dict[int, object] = {}
        self._undo: list[Action] = []
        self._undo_variables: list[Action] = []
        self._into = self._undo

    def _take(self, value: Any, entry: Entry) -> bool:
        """Look after a tensor or a module of the framework. False for anything else."""
        raise NotImplementedError

    def _loose(self) -> Iterable[tuple[Entry, Array]]:
        """The snapshot's tensors that are neither weights nor an optimizer's, as they are now."""
        return ()

    def _restore_loose(self, values: Mapping[Entry, Stored]) -> None:
        """Put back the tensors that `_loose` lists."""

    def _saved(self) -> list[Saved]:
        return [saved for saved in (*self._undo, *self._undo_variables) if isinstance(saved, Saved)]

    def changes_by(
        self, call: Callable[[], T], values: Mapping[Entry, Stored]
    ) -> tuple[T, Changes]:
        """Call it in this state, whichever side or run was the last to go."""
        self._undo_all()
        self._restore_loose(values)
        result, store = call(), Store()
        objects = ((saved.holder, change) for saved in self._saved() if (change := saved.change()))
        arrays = (saved for saved in self._loose() if digest(saved[1]) != values[saved[0]].digest)
        return result, Changes(
            tuple(objects), {entry: store.keep(stored) for entry, stored in arrays}
        )

    def covers(self, changes: Changes) -> bool:
        """Whether they were made to objects that this side uses too."""
        holders = {id(saved.holder) for saved in self._saved()} if changes.objects else set()
        return all(id(holder) in holders for holder, _ in changes.objects)

    def restore_variables(self) -> None:
        """Building the other side binds a case's globals anew, as to that side's scheduler."""
        for undo in self._undo_variables:
            undo()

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
                self._into.append(Contents(value))
                return [
                    (k if isinstance(k, str) else i, v)
                    for i, (k, v) in enumerate(entries(value).items())
                ]
            if not isinstance(value, tuple):
                self._into.append(Contents(value))
            return list(enumerate(value))
        if state := self._generator_state(value):
            self._undo.append(state)
        elif isinstance(value, types.FunctionType):
            return self._save_variables(value) if is_users_file(value.__code__.co_filename) else []
        elif isinstance(value, types.MethodType):
            return [("self", value.__self__), ("function", value.__func__)]
        elif isinstance(value, partial):
            return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
        elif self._has_state(value):
            into = self._undo if isinstance(value, self.stateful) else self._into
            into.append(Contents(vars(value)))
            return list(vars(value).items())
        return []

    def _save_variables(self, function: types.FunctionType) -> list[tuple[Any, Any]]:
        scope, found = function.__globals__, []
        for name in global_names(function.__code__):
            if name in scope:
                self._into.append(Global(scope, name))
                found.append((name, scope[name]))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                found.append((name, cell.cell_contents))
            except ValueError:
                continue  # not assigned yet
            self._into.append(Cell(cell))
        self._into.append(Contents(vars(function)))
        return [*found, *vars(function).items(), *enumerate(function.__defaults__ or ())]

    def _has_state(self, value: Any) -> bool:
        if isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__"):
            return False
        known = isinstance(value, (self.stateful, types.SimpleNamespace))
        # A library's average of the weights has one.
        return known or hasattr(type(value), "state_dict") or is_users_class(type(value))

    def _generator_state(self, value: Any) -> State | None:
        if isinstance(value, np.random.RandomState):
            return State(value, value.get_state, value.set_state)
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            return State(value, lambda: bits.state, partial(setattr, bits, "state"))
        if type(value) is random.Random:
            return State(value, value.getstate, value.setstate)
        return None


def global_names(code: types.CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return [*code.co_names, *(name for const in inner for name in global_names(const))]
