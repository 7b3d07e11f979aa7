"""Stand between Python and Paddle's kernels. What backward runs in C++ stays out of sight."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, wraps
from typing import Any

from twinrun._backends.paddle import arrays, private
from twinrun._backends.paddle.arrays import Tensor


@dataclass(frozen=True)
class Operation:
    name: str
    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.kernel(*self.args, **self.kwargs)

    @property
    def writes(self) -> bool:
        """To its first argument."""
        in_place = self.name.endswith("_") and not self.name.endswith("__")
        return in_place or self.name in ("_setitem_dygraph", "clear_gradient")

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, tuple(self.kwargs.values())))

    def mapped(self, change: Callable[[Any], Any]) -> "Operation":
        kwargs = {name: mapped(value, change) for name, value in self.kwargs.items()}
        return replace(self, args=mapped(self.args, change), kwargs=kwargs)

    def with_args(self, **changes: Any) -> "Operation":
        """Given as `_0=...`."""
        return replace(self, args=tuple(changes.get(f"_{n}", a) for n, a in enumerate(self.args)))


Handler = Callable[[Operation], Any]


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(mapped(item, change) for item in value)
    return change(value)


def tensors_in(value: Any) -> list[Tensor]:
    if type(value) in (tuple, list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if arrays.is_plain(value) else []


class _PerThread(threading.local):
    handler: Handler | None = None  # a data loader's thread has none


class _Installed:
    now = False


_STATE = _PerThread()


@contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    before, _STATE.handler = _STATE.handler, handler
    try:
        yield
    finally:
        _STATE.handler = before


def _wrapped(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(kernel)
    def operator(*args: Any, **kwargs: Any) -> Any:
        if (handler := _STATE.handler) is None:
            return kernel(*args, **kwargs)
        with handled_by(None):
            return handler(Operation(kernel.__name__, kernel, args, kwargs))

    return operator


@cache
def _stand_ins() -> list[tuple[Any, str, Any, Any]]:
    made = {id(kernel): _wrapped(kernel) for _, _, kernel in private.operators()}
    return [
        (holder, name, kernel, made[id(kernel)]) for holder, name, kernel in private.operators()
    ]


def _install(wanted: bool) -> None:
    for holder, name, kernel, stand_in in _stand_ins() if wanted != _Installed.now else ():
        old, new = (kernel, stand_in) if wanted else (stand_in, kernel)
        if vars(holder).get(name) is old:  # a case may have patched it itself
            setattr(holder, name, new)
    _Installed.now = wanted


@contextmanager
def installed(wanted: bool) -> Iterator[None]:
    before = _Installed.now
    _install(wanted)
    try:
        yield
    finally:
        _install(before)


@contextmanager
def intercepted(handler: Handler | None) -> Iterator[None]:
    """Intercept the kernels, or with None put them back, as a translator of Python needs them."""
    with installed(handler is not None), handled_by(handler):
        yield
