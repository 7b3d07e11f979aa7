"""What a case changes in modules and classes that the other side uses too."""

import builtins
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from operator import is_
from typing import Any

from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.saved import entries
from twinrun._backends.shared.users import file_of, is_users_file, package_of
from twinrun._errors import is_own_code

_CODE = (types.FunctionType, types.BuiltinFunctionType, type, staticmethod, classmethod)
_PLAIN = (bool, int, float, str, tuple, type(None))
_ABSENT: Any = object()
_MOST_SETTINGS = 4096  # a larger dict is data

Patch = tuple[Any, Any, Any]  # a holder, a name in it, and its value


def _names(holder: Any) -> Mapping[Any, Any]:
    return entries(holder) if issubclass(type(holder), dict) else vars(holder)


def _put(holder: Any, name: Any, value: Any) -> None:
    if isinstance(holder, type):
        delattr(holder, name) if value is _ABSENT else setattr(holder, name, value)
    else:
        names: Any = holder if issubclass(type(holder), dict) else vars(holder)
        names.pop(name, None) if value is _ABSENT else names.update({name: value})


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))


def _settings_in(module: types.ModuleType) -> Iterator[Any]:
    """The dicts, classes and objects at the top of a module of the user's."""
    for name, value in vars(module).items():
        kind = value if issubclass(type(value), type) else type(value)
        is_its_own = kind.__module__ == module.__name__ or kind is types.SimpleNamespace
        if type(value) is dict:
            yield from [value] if len(value) <= _MOST_SETTINGS and name[:2] != "__" else []
        elif is_its_own and hasattr(value, "__dict__"):
            yield value


def _imported(name: str, module: Any, wanted: Iterable[str]) -> Iterator[tuple[Any, bool]]:
    """The classes that an import has brought within reach, and the registries that it names."""
    names = getattr(module if wanted else sys.modules.get(name), "__dict__", {})
    values: list[Any] = [names.get(value) for value in wanted] or [*names.values()]
    registries = (value for value in values if wanted and issubclass(type(value), dict))
    yield from ((value, False) for value in registries if len(value) <= _MOST_SETTINGS)
    yield from ((value, False) for value in values if issubclass(type(value), type))


class Patches:
    """What a case has patched. `classes` are the bases of tensors, layers and optimizers.

    `is_own` says whether a file is imported anew for this side, and so needs no care.
    """

    def __init__(
        self, framework: str, classes: Sequence[type], is_own: Callable[[str], bool]
    ) -> None:
        self._framework, self._classes, self._is_own = framework, classes, is_own
        self._patches: dict[tuple[int, Any], Patch] = {}
        self._outside: list[Patch] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        patches = self._patches.values()
        self._outside = [(at, name, _names(at).get(name, _ABSENT)) for at, name, _ in patches]
        try:
            for patch in patches:
                _put(*patch)
            yield
        finally:
            for patch in reversed(self._outside):
                _put(*patch)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Inside `active`: keep for later what the code in here changes."""
        before: dict[int, tuple[Any, dict[Any, Any], bool]] = {}
        plain, known = builtins.__import__, [0]

        def remember(holders: Iterable[tuple[Any, bool]]) -> None:
            for holder, is_users in holders:
                before.setdefault(id(holder), (holder, dict(_names(holder)), is_users))

        def look() -> None:
            if known[0] != len(sys.modules):
                known[0] = len(sys.modules)
                remember(self._holders(before))

        def importing(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            # A module that the case is the first to import is as it should be only at this moment.
            module = plain(name, globals, locals, fromlist, level)
            if self._is_own(sys._getframe(1).f_code.co_filename):
                look()
                if not self._is_own(file_of(module) or ""):
                    remember(_imported(name, module, fromlist or ()))
            return module

        @cache
        def there_before() -> set[int]:
            return {id(value) for _, names, _ in before.values() for value in names.values()}

        look()
        try:
            with patched(builtins, "__import__", importing):
                yield
        finally:
            for holder, names, is_users in before.values():
                now = _names(holder)
                is_same = len(now) == len(names) and all(map(is_, now.values(), names.values()))
                for name, new in [] if is_same else [*now.items()]:
                    old = names.get(name, _ABSENT)
                    if new is not old and self._is_patch(
                        (holder, name, new), old, is_users, there_before
                    ):
                        self._patches[id(holder), name] = holder, name, new
                        self._outside.append((holder, name, old))

    def _holders(self, known: Mapping[int, object]) -> Iterator[tuple[Any, bool]]:
        for module in [*sys.modules.values()]:
            if type(module) is types.ModuleType and id(module) not in known:
                file = file_of(module) or ""
                if not (is_users_file(file) or is_own_code(file)):
                    yield module, False
                elif not (is_own_code(file) or self._is_own(file)):
                    yield from ((value, True) for value in (module, *_settings_in(module)))
        kinds = (kind for root in self._classes for kind in _subclasses(root))
        yield from ((kind, False) for kind in kinds if id(kind) not in known)

    def _is_patch(
        self, patch: Patch, old: Any, is_users: bool, there_before: Callable[[], set[int]]
    ) -> bool:
        """Libraries change themselves too, as they load and cache, and must stay so."""
        holder, name, new = patch
        is_registry = issubclass(type(holder), dict)
        bases = holder.__mro__[1:] if isinstance(holder, type) and old is _ABSENT else ()
        is_replaced = issubclass(type(old), _CODE) or any(name in vars(base) for base in bases)
        if callable(new) and (is_replaced or (is_registry and old is not _ABSENT)):
            is_foreign = package_of(new) not in (self._framework, package_of(holder))
            # A library's own patch is a new function, and a user's may be another of the library's.
            return is_users or is_registry or is_foreign or id(new) in there_before()
        if is_registry and not is_users:
            return False
        if type(new) not in _PLAIN or not (old is _ABSENT or type(old) in _PLAIN):
            return False
        if is_users or isinstance(holder, type):
            return not str(name).startswith("__")
        is_switch = old is not _ABSENT and (name.isupper() or not name.startswith("_"))
        return is_switch and package_of(holder) not in (self._framework, *sys.stdlib_module_names)
