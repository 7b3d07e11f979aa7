"""A PyLayer's backward is Python code, which the tape keeps beside its forward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paddle.autograd.py_layer import PyLayer, PyLayerBackward

from twinrun._backends.paddle import arrays
from twinrun._backends.paddle.context import RunContext
from twinrun._backends.paddle.operators import tensors_in
from twinrun._backends.paddle.script.tape import Entries, Tape
from twinrun._backends.paddle.script.taping import flattened
from twinrun._backends.shared.patching import patched


class Functions:
    """The PyLayers of one step."""

    def __init__(self, context: RunContext, tape: Tape) -> None:
        self._context, self._tape = context, tape
        self._bodies: dict[int, tuple[Any, Entries]] = {}

    def apply(self, kind: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tape, plain, forward, later = self._tape, kind.forward, Entries(), Entries()

        def noting(ctx: Any, *args: Any, **kwargs: Any) -> Any:
            self._bodies[id(ctx)] = ctx, later
            return plain(ctx, *args, **kwargs)

        with self._context.aside():
            given = tape.argument(tensors_in((args, tuple(kwargs.values()))))
        with patched(kind, "forward", staticmethod(noting)), tape.into(forward):
            result = run(*args, **kwargs)
            with self._context.aside():
                made = [tape.made(tensor) for tensor in tensors_in(result)]
        tape.add("function", given, made, forward, later)
        return result

    def backward(self, run: Callable[..., Any], ctx: Any, *gradients: Any) -> Any:
        tape = self._tape
        if id(ctx) not in self._bodies or (entries := self._bodies[id(ctx)][1]):
            return run(ctx, *gradients)
        with tape.into(entries):
            with self._context.aside():
                tape.add(
                    [tape.made(tensor) if arrays.is_plain(tensor) else None for tensor in gradients]
                )
            result = run(ctx, *gradients)
            with self._context.aside():
                tape.add(tape.argument(flattened(result)))
        return result


@contextmanager
def installed(current: Callable[[], Functions | None]) -> Iterator[None]:
    """Patch PyLayer for the whole process: a script may keep `apply` from before its steps."""
    plain = PyLayerBackward.backward

    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        run, functions = super(PyLayer, kind).apply, current()
        return functions.apply(kind, run, *args, **kwargs) if functions else run(*args, **kwargs)

    def backward(ctx: Any, *gradients: Any) -> Any:
        if functions := current():
            return functions.backward(plain, ctx, *gradients)
        return plain(ctx, *gradients)

    with (
        patched(PyLayer, "apply", classmethod(apply)),
        patched(PyLayerBackward, "backward", backward),
    ):
        yield
