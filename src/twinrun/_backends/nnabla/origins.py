"""Where each function was made. A built graph no longer knows its scopes or its source lines."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import nnabla as nn
from nnabla import function as factories

from twinrun._backends.nnabla import arrays, private
from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.users import is_users_file
from twinrun._errors import short_path
from twinrun._side import Draw, Shape

_UNSEEDED = -1


@dataclass(frozen=True)
class Origin:
    scope: int  # the identity of the parameter scope's dict
    source: str | None
    draw: Draw | None = None
    reseed: Callable[[int], Any] | None = None  # makes the function again, with this seed


class Origins:
    """`next_draw` gives a random function's own numbers, and `choose` those that it is to use."""

    def __init__(self, next_draw: Callable[[Shape], Draw], choose: Callable[[Draw], Draw]) -> None:
        self.found: dict[Any, Origin] = {}  # by function
        self._next_draw, self._choose = next_draw, choose
        self._outside = sys._getframe(1)  # lines from here outwards are not the model's

    @contextmanager
    def noted(self) -> Iterator[None]:
        plain = factories.PythonFunction.__call__

        def call(function: Any, *inputs: Any, **options: Any) -> Any:
            return self._note(plain(function, *inputs, **options))

        with private.factories_replaced(self), patched(factories.PythonFunction, "__call__", call):
            yield

    def __getattr__(self, kind: str) -> Any:
        factory = getattr(factories, kind)

        def make(context: Any, *args: Any, **kwargs: Any) -> Any:
            return partial(self._connect, factory(context, *args, **kwargs), factory, context)

        return make

    def _connect(
        self, function: Any, factory: Any, context: Any, *inputs: Any, **options: Any
    ) -> Any:
        settings: Mapping[str, Any] = function.arguments
        if settings.get("seed") != _UNSEEDED:
            # A graph that runs as it is built runs again later, and must not count twice.
            runs = options.get("auto_forward")
            still = [
                variable
                for variable in inputs[1:]
                if runs and variable is not None and not variable.need_grad
            ]
            kept = [(variable.data, arrays.read(variable.data)) for variable in still]
            outputs = function(*inputs, **options)
            for held, values in kept:
                arrays.write(held, values)
            return self._note(outputs)

        def reseed(seed: int) -> Any:
            return factory(context, **{**settings, "seed": seed})

        draw = self._next_draw(tuple(inputs[0].shape if inputs else settings["shape"]))
        return self._note(reseed(self._choose(draw).seed)(*inputs, **options), draw, reseed)

    def _note(self, outputs: Any, *drawing: Any) -> Any:
        first = outputs[0] if isinstance(outputs, tuple | list) else outputs
        if isinstance(first, nn.Variable) and first.parent is not None:
            scope = id(nn.get_current_parameter_scope())
            self.found[first.parent] = Origin(scope, _users_line(self._outside), *drawing)
        return outputs


def _users_line(outside: FrameType) -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame is not outside:
        name = frame.f_code.co_filename
        if not name.startswith("<") and is_users_file(name):
            return f"{short_path(name)}:{frame.f_lineno}"
        frame = frame.f_back
    return None
