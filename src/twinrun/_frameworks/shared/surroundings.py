"""What a case changes in the process, kept apart so that it cannot leak into the other side.

Two cases may each import their own `model.py`, set a framework's switch, or patch a class that
both use. If such a change reached both sides they would agree, and nothing would be tested.
"""

import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from twinrun._errors import is_own_code
from twinrun._frameworks.shared.patching import patched

_CODE = (types.FunctionType, types.BuiltinFunctionType, type)
_PACKAGES = f"{os.sep}site-packages{os.sep}"


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_users_file(filename: str | None) -> bool:
    if not filename or filename.startswith("<frozen") or is_own_code(filename):
        return False
    # A .pth file or PYTHONPATH may bring in the packages of another environment.
    return not (filename.startswith(_library_folders()) or _PACKAGES in filename)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or module is None or is_users_file(_file(module))


def _file(module: Any) -> str | None:
    # Not getattr, which would set off a lazy module.
    name = getattr(module, "__dict__", {}).get("__file__")
    return name if isinstance(name, str) else None


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))


def _code_by_holder(classes: Sequence[type]) -> dict[Any, dict[str, Any]]:
    holders: list[Any] = [m for m in list(sys.modules.values()) if type(m) is types.ModuleType]
    holders += [kind for root in classes for kind in _subclasses(root)]
    return {holder: dict(vars(holder)) for holder in holders}


def package_of(thing: Any) -> str:
    if isinstance(thing, types.FunctionType):
        name = thing.__globals__.get("__name__")  # functools.wraps copies __module__, not this
    else:
        name = (
            thing.__name__
            if isinstance(thing, types.ModuleType)
            else getattr(thing, "__module__", "")
        )
    return str(name).partition(".")[0]


class Surroundings:
    """`classes` are the bases of its layers and optimizers, whose methods may be patched."""

    def __init__(self, folder: Path | None, framework: str, classes: Sequence[type]) -> None:
        self._framework, self._classes = framework, classes
        self._folder = None if folder is None else os.path.join(folder.resolve(), "")
        self._modules: dict[str, types.ModuleType] = {}
        self._patches: list[tuple[Any, str, Any]] = []
        self._path = [] if self._folder is None else [self._folder.rstrip(os.sep) or os.sep]

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._own_imports())
            for patch in self._patches:
                stack.enter_context(patched(*patch))
            yield

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Be active, and keep for later what the code inside changes."""
        with self.active():
            before = _code_by_holder(self._classes)
            try:
                yield
            finally:
                self._take_patches(before)

    def _take_patches(self, before: dict[Any, dict[str, Any]]) -> None:
        for holder, names in before.items():
            now = vars(holder)
            for name, old in names.items():
                new = now.get(name, old)
                if new is old or not issubclass(type(old), _CODE) or not callable(new):
                    continue
                # Libraries patch themselves as they load, and must stay so.
                users = isinstance(holder, types.ModuleType) and is_users_file(_file(holder))
                if users or package_of(new) not in (self._framework, package_of(holder)):
                    self._patches.append((holder, name, new))
                    setattr(holder, name, old)

    @contextmanager
    def _own_imports(self) -> Iterator[None]:
        if self._folder is None:
            yield
            return
        path, known = list(sys.path), set(sys.modules)
        shadowed = {name: sys.modules[name] for name in self._modules if name in sys.modules}
        sys.path[:0] = self._path
        sys.modules.update(self._modules)
        try:
            yield
        finally:
            self._path = [entry for entry in sys.path if entry not in path] or self._path
            folders = (self._folder, *(os.path.join(os.path.abspath(p), "") for p in self._path))
            for name in sys.modules.keys() - known:
                module = sys.modules[name]
                spec = getattr(module, "__dict__", {}).get("__spec__")
                places = [_file(module), *(getattr(spec, "submodule_search_locations", None) or ())]
                if any(
                    is_users_file(p) and p.startswith(folders)
                    for p in map(str, filter(None, places))
                ):
                    self._modules[name] = module
            for name in self._modules:
                sys.modules.pop(name, None)
            sys.modules.update(shadowed)
            sys.path[:] = path
