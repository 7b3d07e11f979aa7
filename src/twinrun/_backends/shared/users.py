"""Whose code something is: the user's, or a library's."""

import os
import site
import sys
import sysconfig
import types
from functools import cache
from typing import Any

from twinrun._errors import is_own_code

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
    return kind.__module__ == "__main__" or module is None or is_users_file(file_of(module))


def file_of(module: Any) -> str | None:
    # Not getattr, which would set off a lazy module.
    name = getattr(module, "__dict__", {}).get("__file__")
    return name if isinstance(name, str) else None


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
