"""`to-static`: the model under `paddle.jit.to_static`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import paddle
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

from twinrun._backends.paddle import private
from twinrun._backends.paddle.engines import pir
from twinrun._backends.paddle.engines.base import PaddleEngine
from twinrun._backends.paddle.job import Layer
from twinrun._backends.shared.patching import patched
from twinrun._errors import NoEffect, Unavailable
from twinrun._messages import Note
from twinrun._report import count

_IN_PIECES = Note.RUN_CHANGED(
    "the model cannot be translated whole, so it ran in pieces, as with full_graph=false"
)


class AsWritten(PaddleEngine):
    """The case's own calls of `to_static` take effect."""

    def __init__(self) -> None:
        super().__init__()
        self._programs: dict[int, Any] = {}

    @contextmanager
    def running(self, wide: bool) -> Iterator[None]:
        def noting(plain: Any) -> Any:
            def run(program: Any, /, *args: Any, **kwargs: Any) -> Any:
                self._programs.update({} if wide else {id(program): program})
                return plain(program, *args, **kwargs)

            return run

        with super().running(wide), ExitStack() as stack:
            for name in ("__call__", "sot_call"):
                if plain := vars(PartialProgramLayer).get(name):
                    stack.enter_context(patched(PartialProgramLayer, name, noting(plain)))
            yield

    def call(self, layer: Layer, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.wide:
            raise NotImplementedError("a program that the case has made keeps its types")
        with private.translating():
            return layer(*args, **kwargs)

    def evidence(self) -> str:
        if not self._programs:
            raise NoEffect("Paddle left all of the model in the dynamic graph")
        return f"{count(len(self._programs), 'program')} from to_static ran"


class Translated(AsWritten):
    def __init__(self, full_graph: bool | None) -> None:
        super().__init__()
        self._full_graph = full_graph

    def call(self, layer: Layer, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with private.translating():
            if (key := (path, self.wide)) not in self.made:
                self.made[key] = self._translated(layer, path, args, kwargs)
            with patched(layer, "forward", self.made[key]):
                return layer(*args, **kwargs)

    def _translated(self, layer: Layer, path: str, args: Any, kwargs: Any) -> Any:
        def made(whole: bool) -> Any:
            with patched(layer, "forward", layer.forward):
                return paddle.jit.to_static(layer, full_graph=whole).forward

        if self._full_graph is not False:
            with suppress(*[Unavailable] * (not self._full_graph)):
                with self.capturing("to_static"), pir.marking(layer):
                    forward = made(True)
                    program = forward.get_concrete_program(*args, **kwargs, is_train=layer.training)
                if not self.wide:
                    nodes = pir.nodes_of(program[0].main_program, layer, path)
                    self.drawn = nodes, nodes
                return forward
            self.job.notes.append(_IN_PIECES)
        return made(False)
