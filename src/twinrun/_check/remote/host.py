"""What the other process does: it opens one side, or runs one check."""

import importlib
import platform
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO, Any

from twinrun._backends.registry import Backend
from twinrun._check.remote.wire import Gone, Lent, Peer
from twinrun._opening import Opening


class _Host:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._side: Any = None

    def open(self, framework: Backend, opening: Opening) -> Lent:
        self._side = self._stack.enter_context(framework.open(opening))
        return Lent(self._side)

    def read(self, name: str) -> Any:
        return getattr(self._side, name)

    def variants(self) -> list[tuple[str, Lent]]:
        return [(variant.text, Lent(variant)) for variant in self._side.variants]

    def versions(self, framework: Backend) -> str:
        return versions(framework)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


def versions(framework: Backend) -> str:
    framework.require()
    version = getattr(importlib.import_module(framework.name), "__version__", "")
    return f"{framework.title} {version} on Python {platform.python_version()}"


def serve(incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    with suppress(Gone, KeyboardInterrupt), ExitStack() as stack:
        Peer(incoming, outgoing, _Host(stack)).wait()
