"""Stand in for an attribute for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(holder: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(holder).get(name, _ABSENT)
    setattr(holder, name, value)
    try:
        yield
    finally:
        if before is not _ABSENT:
            setattr(holder, name, before)
        elif name in vars(holder):
            delattr(holder, name)
