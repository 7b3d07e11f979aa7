"""One side's environment variables and working folder."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.users import is_users_file
from twinrun._errors import is_own_code
from twinrun._side import Variables

_PLUMBING = ("os", "_collections_abc", "collections.abc")


def _caller() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return frame


def _is_in_a_librarys_import(frame: FrameType | None) -> bool:
    while frame and not (is_users_file(file := frame.f_code.co_filename) or is_own_code(file)):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


def _put(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class Environment:
    """One side's variables. `is_own` says whether a file's code runs for this side alone."""

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self._is_own = is_own
        self._values: dict[str, str | None] = {}
        self._folder: str | None = None
        self.learning = False  # what is set now is kept for later
        self.variables = Variables()

    @contextmanager
    def active(self) -> Iterator[None]:
        kind: Any = type(os.environ)
        get, assign, remove = kind.__getitem__, kind.__setitem__, kind.__delitem__
        outside, folder = {name: os.environ.get(name) for name in self._values}, os.getcwd()

        def reading(environment: Any, name: str) -> Any:
            if not is_own_code(file := _caller().f_code.co_filename):
                self.variables.read.add(name)
                self.variables.read_by_shared_code.update([] if self._is_own(file) else [name])
            return get(environment, name)

        def changing(environment: Any, name: str, value: str | None = None) -> None:
            # A library is imported once, so what it sets then must hold for both sides.
            frame = _caller()
            by_user = is_users_file(frame.f_code.co_filename)
            if by_user or (self.learning and not _is_in_a_librarys_import(frame)):
                outside.setdefault(name, os.environ.get(name))
                self._values.update({name: value} if self.learning else {})
                if by_user and self.learning and value != outside[name]:
                    self.variables.chosen[name] = value
            remove(environment, name) if value is None else assign(environment, name, value)

        for name, value in self._values.items():
            _put(name, value)
        os.chdir(self._folder or folder)
        try:
            with (
                patched(kind, "__getitem__", reading),
                patched(kind, "__setitem__", changing),
                patched(kind, "__delitem__", changing),
            ):
                yield
        finally:
            if self.learning and os.getcwd() != folder:
                self._folder = os.getcwd()
            os.chdir(folder)
            for name, value in outside.items():
                _put(name, value)
