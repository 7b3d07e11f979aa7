"""A PyLayer's backward is Python code, which the tape keeps beside its forward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paddle.autograd.py_layer import PyLayer, PyLayerBackward

from twinrun._frameworks.paddle import arrays
from twinrun._frameworks.paddle.operators import tensors_in
from twinrun._frameworks.paddle.script.tape import Entries, Tape
from twinrun._frameworks.paddle.script.taping import flattened
from twinrun._frameworks.paddle.watch import Watch
from twinrun._frameworks.shared.patching import patched


class Functions:
    """The PyLayers of one step."""

    def __init__(self, watch: Watch, tape: Tape) -> None:
        self._watch, self._tape = watch, tape
        self._bodies: dict[int, tuple[Any, Entries]] = {}

    def apply(self, kind: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tape, plain, forward, later = self._tape, kind.forward, Entries(), Entries()

        def noting(context: Any, *args: Any, **kwargs: Any) -> Any:
            self._bodies[id(context)] = context, later
            return plain(context, *args, **kwargs)

        with self._watch.aside():
            given = tape.argument(tensors_in((args, tuple(kwargs.values()))))
        with patched(kind, "forward", staticmethod(noting)), tape.into(forward):
            result = run(*args, **kwargs)
            with self._watch.aside():
                made = [tape.made(own) for own in tensors_in(result)]
        tape.add("function", given, made, forward, later)
        return result

    def backward(self, run: Callable[..., Any], context: Any, *gradients: Any) -> Any:
        tape = self._tape
        if id(context) not in self._bodies or (entries := self._bodies[id(context)][1]):
            return run(context, *gradients)
        with tape.into(entries):
            with self._watch.aside():
                tape.add([tape.made(own) if arrays.is_plain(own) else None for own in gradients])
            result = run(context, *gradients)
            with self._watch.aside():
                tape.add(tape.argument(flattened(result)))
        return result


@contextmanager
def installed(current: Callable[[], Functions | None]) -> Iterator[None]:
    """For the whole process, since a script may take hold of `apply` before its first step."""
    plain = PyLayerBackward.backward

    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        run, functions = super(PyLayer, kind).apply, current()
        return functions.apply(kind, run, *args, **kwargs) if functions else run(*args, **kwargs)

    def backward(context: Any, *gradients: Any) -> Any:
        if functions := current():
            return functions.backward(plain, context, *gradients)
        return plain(context, *gradients)

    with (
        patched(PyLayer, "apply", classmethod(apply)),
        patched(PyLayerBackward, "backward", backward),
    ):
        yield
