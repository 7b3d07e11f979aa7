"""Which attributes of a module or a scheduler are its settings."""

import dis
import inspect
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

from twinrun._secrets import is_secret_name, masked
from twinrun._side import CONSTANT, WRITTEN

_PLAIN = (bool, int, float, str, type(None))
_LONGEST_TEXT = 60
T = TypeVar("T")


def schedule(schedulers: Sequence[Any]) -> dict[str, object]:
    """The settings of some schedulers, with those of their parts and of their functions."""
    found: dict[str, object] = {}
    for scheduler in schedulers:
        attributes = getattr(scheduler, "__dict__", {})
        bound = (item for function in attributes.get("lr_lambdas", ()) for item in _bound(function))
        for name, value in (*attributes.items(), *bound):
            plain = tuple(value) if isinstance(value, list | Counter) else value
            if not name.startswith("_") and is_setting(name, plain):
                found.setdefault(name, plain)
        if (functions := attributes.get("lr_lambdas")) and all(map(_ignores_the_step, functions)):
            found[CONSTANT] = True
        for number, part in enumerate(attributes.get("_schedulers", ())):
            found |= {f"{number}.{name}": value for name, value in schedule([part]).items()}
    return found


def _ignores_the_step(function: Any) -> bool:
    """Whether its code reads no variable at all. Calling it could change the script."""
    if not inspect.isfunction(function):
        return False
    loads = (line.opname for line in dis.get_instructions(function) if "LOAD" in line.opname)
    return all("CONST" in name or "SMALL_INT" in name for name in loads)


def _bound(function: Any) -> Iterable[tuple[str, object]]:
    """The arguments of a partial, or what a function holds."""
    if isinstance(function, partial):
        numbered = (
            (f"argument {number}", argument) for number, argument in enumerate(function.args)
        )
        return [*numbered, *function.keywords.items()]
    if not inspect.isfunction(function):
        return ()
    code = function.__code__
    # Numbers that are written into it mean the same only in the same code.
    written = f"{WRITTEN} {zlib.crc32(code.co_code + repr(code.co_names).encode()):08x}"
    numbers = tuple(value for value in code.co_consts if isinstance(value, int | float))
    try:
        return [*inspect.getclosurevars(function).nonlocals.items(), (written, numbers)]
    except ValueError:  # a variable is not assigned yet
        return ()


def is_setting(name: str, value: Any) -> bool:
    """Whether an attribute is plain enough to be compared and shown, and is no secret."""
    items = value if isinstance(value, tuple) else (value,)
    if len(items) > 8 or not all(isinstance(item, _PLAIN) for item in items):
        return False
    texts = [item for item in items if isinstance(item, str)]
    if texts and is_secret_name(name):
        return False
    return all(len(text) <= _LONGEST_TEXT and _is_public(text) for text in texts)


@lru_cache(1 << 10)
def _is_public(text: str) -> bool:
    return masked(text) == text


def by_class(roots: Iterable[T], prefix: str = "") -> dict[str, T]:
    """Name models by their classes."""
    seen: Counter[str] = Counter()
    found = {}
    for root in roots:
        seen[kind := prefix + type(root).__name__] += 1
        found[kind if seen[kind] == 1 else f"{kind}_{seen[kind]}"] = root
    return found
