"""Which attributes of a module or a scheduler are its settings."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

_PLAIN = (bool, int, float, str, type(None))
_LONGEST_TEXT = 60


def schedule(schedulers: Sequence[Any]) -> dict[str, object]:
    found: dict[str, object] = {}
    for scheduler in schedulers:
        for name, value in getattr(scheduler, "__dict__", {}).items():
            plain = tuple(value) if isinstance(value, list | Counter) else value
            if not name.startswith("_") and is_setting(plain):
                found.setdefault(name, plain)
    return found


def is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(item, _PLAIN) for item in value) and len(value) <= 8
    return isinstance(value, _PLAIN) and len(str(value)) <= _LONGEST_TEXT
