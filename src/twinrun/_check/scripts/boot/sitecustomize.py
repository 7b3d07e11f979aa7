"""Python imports this at start-up, while its folder is on PYTHONPATH. It waits for a framework.

It may run in any interpreter, so it uses only the standard library.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def _import(name: str) -> Any:
    """Import from the twinrun that started the command, whichever the script's environment has."""
    if "twinrun" not in sys.modules:
        start = os.path.join(_PACKAGE, "__init__.py")
        spec: Any = importlib.util.spec_from_file_location("twinrun", start)
        sys.modules["twinrun"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["twinrun"])
    return importlib.import_module(f"twinrun.{name}")


def _attach(scratch: str, framework: str) -> None:
    try:
        _import("_check.scripts.inside").attach(scratch, framework)
    except Exception as error:
        with open(os.path.join(scratch, "unattached"), "w", encoding="utf-8") as file:
            file.write(f"twinrun cannot run in {sys.executable} ({error!r})")


class _Waiter:
    def __init__(self, scratch: str) -> None:
        self._scratch, self._searching = scratch, False
        self._awaited = {"torch", "paddle"}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._awaited or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        plain = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            plain(module)
            if name in self._awaited:
                self._awaited.remove(name)
                _attach(self._scratch, name)

        spec.loader.exec_module = exec_module
        return spec


def _start() -> None:
    if os.environ.get("TWINRUN_COPIES"):
        with contextlib.suppress(Exception):  # a Python that is too old has its writes refused
            _import("_check.scripts.sandbox.copies").of_this_process().install()
    scratch = os.environ.get("TWINRUN_SCRATCH")
    if scratch and os.path.isdir(scratch):
        sys.meta_path.insert(0, _Waiter(scratch))
        with contextlib.suppress(Exception):  # attaching will say why
            _import("_backends.shared.entropy").watch_python()
    # The environment may have a sitecustomize of its own, which this one hides.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this_module = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    _start()
