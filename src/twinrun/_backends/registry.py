"""The backends and their variants: twinrun's own, and those that other packages register.

twinrun's own are listed here and not in its metadata, since `--python` and `record` load twinrun
into interpreters in which it is not installed.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from twinrun._backends.settings import Settings
from twinrun._errors import UsageError, is_installed, suggest, user_traceback
from twinrun._opening import Opening
from twinrun._spec import Spec

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_BACKENDS, _VARIANTS = "twinrun.backends", "twinrun.variants"


@dataclass(frozen=True)
class Backend:
    """How twinrun runs the cases of one framework. Nothing is imported until it is used.

    Attributes:
        name: The package that its cases import.
        title: What messages call it.
        install: A sentence that says how to get it.
        opener: As "module:name", a context manager that takes an `Opening` and gives a `Side`.
        builtin_variants: As "module:name", a sequence of its variants' classes.
        endings: Of its model files.
        packages: Those by which its cases are known. By default, all that begin with `name`.
    """

    name: str
    title: str
    install: str
    opener: str
    builtin_variants: str
    endings: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()

    @property
    def is_installed(self) -> bool:
        return is_installed(self.name)

    def require(self) -> None:
        if not self.is_installed:
            raise UsageError(f"{self.title} is not installed. {self.install}")

    def _builtin(self) -> dict[str, type[Settings]]:
        return {kind.name(): kind for kind in pkgutil.resolve_name(self.builtin_variants)}

    def _registered(self) -> Mapping[str, "EntryPoint"]:
        return _entry_points(f"{_VARIANTS}.{self.name}")

    @property
    def variant_names(self) -> list[str]:
        return [*{**self._builtin(), **self._registered()}]

    @property
    def variants(self) -> Sequence[type[Settings]]:
        return [*map(self._variant_class, self.variant_names)]

    def _variant_class(self, name: str) -> type[Settings]:
        builtin = self._builtin()
        if name in builtin:
            return builtin[name]
        kind = _load(entry := self._registered()[name])
        if not (isinstance(kind, type) and issubclass(kind, Settings)):
            raise _broken(entry, f"it is no variant for {self.title}")
        if not (hasattr(kind, "usage") and hasattr(kind, "summary") and kind.name() == name):
            raise _broken(entry, f"it needs a summary, and a usage that begins with {name}")
        if kind.hooked and kind.evidence is Settings.evidence:
            raise _broken(entry, "it has no method evidence, to show that it took effect")
        if kind.usage.startswith(f"{name}:") and not kind.sweep:
            raise _broken(entry, f'it needs an argument, and has no sweep such as "{name}:2"')
        return kind

    def variant(self, spec: Spec) -> Settings:
        """Make the variant that `spec` names, or raise `UsageError`."""
        if spec.name not in (names := self.variant_names):
            fix = suggest(spec.name, names) or f" Choose from {', '.join(names)}."
            raise UsageError(f"There is no variant {spec.name!r} for {self.title}.{fix}")
        return self._variant_class(spec.name)(spec)

    def open(self, opening: Opening) -> AbstractContextManager[Any]:
        """Open a case as a `Side`. Raises `Failed` if the case's own code does."""
        self.require()
        opened: AbstractContextManager[Any] = pkgutil.resolve_name(self.opener)(opening)
        return opened


def _builtin(name: str, title: str, install: str, *endings: str) -> Backend:
    package = f"twinrun._backends.{name}"
    opener, variants = f"{package}.sides:open_one", f"{package}.variants:ALL"
    return Backend(name, title, install, opener, variants, endings)


TORCH = _builtin("torch", "PyTorch", "Install it with `pip install torch`.")
PADDLE = _builtin("paddle", "PaddlePaddle", "Install it with `pip install paddlepaddle`.")
NNABLA = _builtin(
    "nnabla",
    "NNabla",
    "It needs Python 3.10: `python3.10 -m venv nn && nn/bin/pip install nnabla xxhash ml_dtypes`, "
    "and then add `--python nn/bin/python`.",
    ".nnp",
    ".nntxt",
)
JAX = replace(
    _builtin("jax", "JAX", "Install it with `pip install jax flax optax`."),
    packages=("jax", "jaxlib", "flax", "equinox", "optax"),
)
BUILTIN = {backend.name: backend for backend in (TORCH, PADDLE, NNABLA, JAX)}


def names() -> list[str]:
    """The names of all backends. No other package is loaded for them."""
    return [*{**BUILTIN, **_entry_points(_BACKENDS)}]


def backend(name: str) -> Backend:
    if name in BUILTIN:
        return BUILTIN[name]
    found = _load(entry := _entry_points(_BACKENDS)[name])
    if not isinstance(found, Backend) or found.name != name:
        raise _broken(entry, f"it is no twinrun.extend.Backend with the name {name!r}")
    return found


@cache
def _entry_points(group: str) -> Mapping[str, "EntryPoint"]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=group)}


def _load(entry: "EntryPoint") -> Any:
    try:
        return entry.load()
    except Exception as error:
        raise _broken(entry, user_traceback(error)) from None


def _broken(entry: "EntryPoint", why: str) -> UsageError:
    package = entry.dist.name if entry.dist else entry.module
    return UsageError(
        f"{entry.value}, which is registered in {entry.group}, cannot be used. Upgrade or "
        f"uninstall {package}.\n{why}"
    )
