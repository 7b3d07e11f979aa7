"""What a case changes in the process, kept apart so that it cannot leak into the other side.

Two cases may each import their own `model.py`, set a framework's switch, or patch a class that
both use. If such a change reached both sides they would agree, and nothing would be tested.
"""

import builtins
import importlib
import os
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from twinrun._backends.shared.environment import Environment
from twinrun._backends.shared.patches import Patches
from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.users import file_of, is_users_file


class Surroundings:
    """What a case changes in the process. `classes` are the bases whose methods it may patch."""

    def __init__(self, folder: Path | None, framework: str, classes: Sequence[type]) -> None:
        self._folder = None if folder is None else os.path.join(folder.resolve(), "")
        self._modules: dict[str, types.ModuleType] = {}
        self._path = [] if self._folder is None else [self._folder.rstrip(os.sep) or os.sep]
        # The caller's own modules may lie in the case's folder, and are not imported again.
        self._shared = {
            file_of(module) for module in [*sys.modules.values()] if _is_imported(module)
        }
        self._patches = Patches(framework, classes, self._is_own)
        self._environment = Environment(self._is_own)
        self.variables = self._environment.variables
        self._is_active, self._framework = False, framework
        self._outer_path: list[str] = []
        self._searched: list[str] = []  # sys.path, when namesakes were last looked for
        self._namesakes: set[str] = set()  # the caller's modules, of which the case has its own
        self._known: set[str] = set()  # the modules from before it became active
        self._hidden: dict[str, types.ModuleType] = {}  # those of them that it puts back

    def _is_own(self, file: str) -> bool:
        if self._folder is None:
            return False
        return file.startswith(self._folder) and file not in self._shared and is_users_file(file)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Entering it again changes nothing."""
        with ExitStack() as stack:
            if not self._is_active:
                stack.enter_context(patched(self, "_is_active", True))
                self._enter(stack)
            yield

    def _enter(self, stack: ExitStack) -> None:
        for context in (self._own_imports, self._patches.active, self._environment.active):
            stack.enter_context(context())

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Be active, and keep for later what the code inside changes."""
        plain, plain_import_module = builtins.__import__, importlib.import_module

        def before(name: str, importer: object) -> None:
            self._hide_namesakes()  # the case may have added to sys.path
            if name and isinstance(importer, str) and self._is_own(importer):
                self._hide_installed(name.partition(".")[0], importer)

        def importing(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            importer = globals.get("__file__") if isinstance(globals, dict) else None
            before(name, None if level else importer)
            return plain(name, globals, locals, fromlist, level)

        def import_module(name: str, package: str | None = None) -> types.ModuleType:
            if self._is_active:  # a library may have bound this function for good
                before(name.partition(".")[0], sys._getframe(1).f_code.co_filename)
            return plain_import_module(name, package)

        with (
            patched(self._environment, "learning", True),
            self.active(),
            patched(builtins, "__import__", importing),
            patched(importlib, "import_module", import_module),
            self._patches.learning(),
        ):
            yield

    def _hide_namesakes(self) -> None:
        """Keep the caller's `model` from a case whose own import of it would find another file."""
        if self._folder is None or sys.path == self._searched:
            return
        self._searched = list(sys.path)
        for name, module in [*sys.modules.items()]:
            is_callers = "." not in name and name != "__main__" and is_users_file(file_of(module))
            if is_callers and self._namesake_of(name):
                self._namesakes.add(name)
        self._hide()

    def _hide_installed(self, name: str, importer: str) -> None:
        """Hide an installed package only if the case imports its namesake: twinrun may need it."""
        if name in sys.stdlib_module_names or name == self._framework:
            return
        # A case file may bear the name of the library that it imports.
        if self._namesake_of(name) not in (None, os.path.realpath(importer)):
            self._namesakes.add(name)
            self._hide()

    def _namesake_of(self, name: str) -> str | None:
        """The file that the case would import by this name, if the caller has another."""
        if name in self._modules or not (file := file_of(sys.modules.get(name))):
            return None
        folders = [*self._path, *(entry for entry in sys.path if entry not in self._outer_path)]
        spec = PathFinder.find_spec(name, folders)
        found = os.path.realpath(spec.origin) if spec and spec.origin else None
        return None if found == os.path.realpath(file) else found

    def _hide(self) -> None:
        for name in [*sys.modules] if self._namesakes else ():
            is_callers = name in self._known and name not in self._hidden
            if is_callers and name.partition(".")[0] in self._namesakes:
                self._hidden[name] = sys.modules.pop(name)

    @contextmanager
    def _own_imports(self) -> Iterator[None]:
        if self._folder is None:
            yield
            return
        self._outer_path = path = list(sys.path)
        self._known = set(sys.modules)
        self._hidden = {name: sys.modules[name] for name in self._modules if name in sys.modules}
        self._hide()
        sys.path[:0] = self._path
        sys.modules.update(self._modules)
        self._hide_namesakes()
        try:
            yield
        finally:
            self._path = [entry for entry in sys.path if entry not in path] or self._path
            folders = (self._folder, *(os.path.join(os.path.abspath(p), "") for p in self._path))
            for name in sys.modules.keys() - (self._known - self._hidden.keys()):
                module = sys.modules[name]
                spec = getattr(module, "__dict__", {}).get("__spec__")
                places = [
                    file_of(module),
                    *(getattr(spec, "submodule_search_locations", None) or ()),
                ]
                if any(
                    is_users_file(p) and p.startswith(folders)
                    for p in map(str, filter(None, places))
                ):
                    self._modules[name] = module
            for name in self._modules:
                sys.modules.pop(name, None)
            sys.modules.update(self._hidden)
            sys.path[:] = path


def _is_imported(module: object) -> bool:
    """Tell an imported module from a case file, which is run anew for each side."""
    return getattr(module, "__dict__", {}).get("__spec__") is not None
