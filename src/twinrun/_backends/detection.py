"""Which backend a case is for. No framework is imported to find out."""

import ast
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from twinrun._backends import registry
from twinrun._backends.registry import JAX, TORCH, Backend
from twinrun._backends.shared.surroundings import Surroundings
from twinrun._backends.shared.undo import global_names
from twinrun._backends.shared.users import is_users_file, package_of
from twinrun._case import Case, function_of, import_case

_DEEPEST = 4  # helper files and functions, one behind the other


def backend_of(case: Case | Path) -> Backend:
    """Find a case's backend by its imports or, if those name several, by its model's type."""
    if isinstance(case, Path):
        for backend in registry.BUILTIN.values():
            if case.suffix.lower() in backend.endings:
                return backend
        named = backends_in(case)
    elif function := function_of(case):
        kinds = {package_of(type(value)) for value in function.inputs}
        kinds |= set() if TORCH.name in kinds else {*_used_by(function.function, set())}
        return JAX if kinds.intersection(JAX.packages) and TORCH.name not in kinds else TORCH
    elif not (sys.modules.keys() & registry.names()) - {TORCH.name}:
        return TORCH
    else:
        named = _among(set(_used_by(case.model, set())))
    if len(named) < 2:
        return named[0] if named else TORCH
    present = [framework for framework in named if framework.is_installed]
    built = _built(case) if present == named else []
    return (built or [f for f in named if f not in present] or named)[0]


def backends_in(path: Path) -> list[Backend]:
    """List the backends whose packages a file imports, by itself or through its helpers."""
    return _among(set(_imported_by(path, set())))


def _among(packages: set[str]) -> list[Backend]:
    """Libraries on top of a framework often bear its name, as paddlenlp and torchvision do."""
    listed = {name: backend.packages for name, backend in registry.BUILTIN.items()}

    def is_used(name: str) -> bool:
        if listed.get(name):
            return not packages.isdisjoint(listed[name])
        return any(package.startswith(name) for package in packages)

    return [*map(registry.backend, filter(is_used, registry.names()))]


def _imported_by(path: Path, seen: set[Path], depth: int = 0) -> Iterator[str]:
    seen.add(path)
    try:
        nodes = ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else iter(())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return  # importing it will say what is wrong
    for node in nodes:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            places = [path.parent.joinpath(*parts[:n]) for n in range(1, len(parts) + 1)]
            files = [f for p in places for f in (p.parent / f"{p.name}.py", p / "__init__.py")]
            if not (files := [file for file in files if file.is_file()]):
                yield parts[0]
            for file in files if depth < _DEEPEST else ():
                yield from () if file in seen else _imported_by(file, seen, depth + 1)


def _used_by(thing: Any, seen: set[int], depth: int = 0) -> Iterator[str]:
    if id(thing) in seen or depth > _DEEPEST:
        return
    seen.add(id(thing))
    inner: list[Any] = []
    if type(thing) is tuple:
        inner = [*thing]
    elif isinstance(thing, partial):
        inner = [thing.func, *thing.args, *thing.keywords.values()]
    elif isinstance(thing, types.FunctionType) and is_users_file(thing.__code__.co_filename):
        names = [*global_names(thing.__code__)]
        yield from registry.BUILTIN.keys() & names  # it may import its framework itself
        inner = [thing.__globals__.get(name) for name in names]
        for cell in thing.__closure__ or ():
            with suppress(ValueError):
                inner.append(cell.cell_contents)
    elif isinstance(thing, types.ModuleType | types.FunctionType):
        yield package_of(thing)
    else:
        yield from map(package_of, (thing if isinstance(thing, type) else type(thing)).__mro__)
    for other in inner:
        yield from _used_by(other, seen, depth + 1)


def _built(case: Case | Path) -> list[Backend]:
    folder = case.parent if isinstance(case, Path) else None
    with suppress(Exception, SystemExit), Surroundings(folder, "", ()).learning():
        model = (import_case(case)[0] if isinstance(case, Path) else case).model()
        return _among(set(_used_by(model, set())))
    return []
