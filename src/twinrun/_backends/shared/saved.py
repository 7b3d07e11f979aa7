"""One Python object as it was. Calling it puts that back, and `change` redoes what came since."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

Action = Callable[[], object]

_ABSENT = object()


def entries(holder: dict[Any, Any]) -> dict[Any, Any]:
    """A copy of a dict as it is stored. A subclass may compute what it gives out."""
    return holder.copy() if type(holder) is dict else {k: dict.get(holder, k) for k in holder}


class Contents:
    """The saved contents of a dict, list, set or deque."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self._old: Any = entries(holder) if isinstance(holder, dict) else list(holder)

    def __call__(self) -> None:
        holder = self.holder
        if not (isinstance(holder, dict) and self._is_unchanged()):
            refill(holder, self._old)

    def _is_unchanged(self) -> bool:
        now, old = self.holder, self._old
        if len(now) != len(old):
            return False
        if isinstance(now, dict):
            return all(dict.get(now, key, _ABSENT) is value for key, value in old.items())
        return all(a is b for a, b in zip(now, old, strict=True))

    def change(self) -> Action | None:
        if self._is_unchanged():
            return None
        if not isinstance(self.holder, dict):
            return partial(refill, self.holder, list(self.holder))
        # Key by key, since the two sides may keep other things under the other keys.
        now, old = dict.fromkeys(self._old, _ABSENT) | entries(self.holder), self._old
        changed = {key: value for key, value in now.items() if value is not old.get(key, _ABSENT)}
        return partial(_assign, self.holder, changed)


class Global:
    def __init__(self, scope: dict[str, Any], name: str) -> None:
        self.holder, self._name, self._old = scope, name, scope[name]

    def __call__(self) -> None:
        self.holder[self._name] = self._old

    def change(self) -> Action | None:
        now = self.holder.get(self._name, self._old)
        return None if now is self._old else partial(_assign, self.holder, {self._name: now})


class Cell:
    """The saved value of a closure's cell. Raises ValueError if it is not assigned yet."""

    def __init__(self, cell: Any) -> None:
        self.holder, self._old = cell, cell.cell_contents

    def __call__(self) -> None:
        self.holder.cell_contents = self._old

    def change(self) -> Action | None:
        now = self.holder.cell_contents
        return None if now is self._old else partial(setattr, self.holder, "cell_contents", now)


class State:
    """The saved state of an object that gives out copies of it, such as a generator."""

    def __init__(self, holder: Any, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.holder, self._get, self._put, self._old = holder, get, put, get()

    def __call__(self) -> None:
        self._put(self._old)

    def change(self) -> Action | None:
        now = self._get()
        return None if pickle.dumps(now) == pickle.dumps(self._old) else partial(self._put, now)


Saved = Contents | Global | Cell | State


def _assign(holder: dict[Any, Any], values: dict[Any, Any]) -> None:
    for key, value in values.items():
        if value is _ABSENT:
            holder.pop(key, None)
        else:
            holder[key] = value


def refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)
