"""The frameworks, and which one a case is written in. None of them is imported to find out."""

import ast
import importlib
import importlib.util
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from twinrun._case import Case, function_of, import_case
from twinrun._errors import UsageError, suggest
from twinrun._frameworks.settings import Settings
from twinrun._frameworks.shared.surroundings import Surroundings
from twinrun._frameworks.shared.undo import global_names
from twinrun._frameworks.shared.users import is_users_file, package_of
from twinrun._opening import Opening
from twinrun._spec import Spec

_DEEPEST = 4  # helper files and functions, one behind the other


@dataclass(frozen=True)
class Framework:
    """Its package has `variants.ALL` and `sides.open_one`."""

    name: str
    title: str
    install: str
    endings: tuple[str, ...] = ()  # of its model files

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.name) is not None

    def require(self) -> None:
        if not self.is_installed:
            raise UsageError(f"{self.title} is not installed. {self.install}")

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"twinrun._frameworks.{self.name}.{name}")

    @property
    def variants(self) -> Sequence[type[Settings]]:
        kinds: Sequence[type[Settings]] = self._module("variants").ALL
        return kinds

    def variant(self, spec: Spec) -> Settings:
        kinds = {kind.name(): kind for kind in self.variants}
        if spec.name not in kinds:
            fix = suggest(spec.name, kinds) or f" Choose from {', '.join(kinds)}."
            raise UsageError(f"There is no variant {spec.name!r} for {self.title}.{fix}")
        return kinds[spec.name](spec)

    def open(self, opening: Opening) -> AbstractContextManager[Any]:
        """Gives a `Side`. Raises `Failed` if the case's own code does."""
        self.require()
        opened: AbstractContextManager[Any] = self._module("sides").open_one(opening)
        return opened


TORCH = Framework("torch", "PyTorch", "Install it with `pip install torch`.")
PADDLE = Framework("paddle", "PaddlePaddle", "Install it with `pip install paddlepaddle`.")
NNABLA = Framework(
    "nnabla",
    "NNabla",
    "It needs Python 3.10: `python3.10 -m venv nn && nn/bin/pip install nnabla xxhash ml_dtypes`, "
    "and then add `--python nn/bin/python`.",
    (".nnp", ".nntxt"),
)
ALL = (TORCH, PADDLE, NNABLA)


def framework_of(case: Case | Path) -> Framework:
    """By what its code imports. Where that is several, by what `model()` returns."""
    if isinstance(case, Path):
        if own := next((f for f in ALL if case.suffix.lower() in f.endings), None):
            return own
        named = _among(set(_imported_by(case, set())))
    elif function_of(case) or not any(f.name in sys.modules for f in ALL if f is not TORCH):
        return TORCH
    else:
        named = _among(set(_used_by(case.model, set())))
    if len(named) < 2:
        return named[0] if named else TORCH
    present = [framework for framework in named if framework.is_installed]
    built = _built(case) if present == named else []
    return (built or [f for f in named if f not in present] or named)[0]


def _among(packages: set[str]) -> list[Framework]:
    """Libraries on top of a framework often bear its name, as paddlenlp and torchvision do."""
    return [f for f in ALL if any(package.startswith(f.name) for package in packages)]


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
    if isinstance(thing, partial):
        inner = [thing.func, *thing.args, *thing.keywords.values()]
    elif isinstance(thing, types.FunctionType) and is_users_file(thing.__code__.co_filename):
        inner = [thing.__globals__.get(name) for name in global_names(thing.__code__)]
        for cell in thing.__closure__ or ():
            with suppress(ValueError):
                inner.append(cell.cell_contents)
    elif isinstance(thing, types.ModuleType | types.FunctionType):
        yield package_of(thing)
    else:
        yield from map(package_of, (thing if isinstance(thing, type) else type(thing)).__mro__)
    for other in inner:
        yield from _used_by(other, seen, depth + 1)


def _built(case: Case | Path) -> list[Framework]:
    folder = case.parent if isinstance(case, Path) else None
    with suppress(Exception, SystemExit), Surroundings(folder, "", ()).learning():
        model = (import_case(case)[0] if isinstance(case, Path) else case).model()
        return _among(set(_used_by(model, set())))
    return []
