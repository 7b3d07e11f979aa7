"""An ONNX model, run one way: through the user's passes, then the runtime's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import onnx

from twinrun._backends.onnx import scripts
from twinrun._backends.onnx.files import inlined
from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._backends.onnx.protos import narrow_type
from twinrun._backends.onnx.runtime import CPU, LAYOUT_PASSES, Runtime, Session
from twinrun._backends.user_passes import UserPasses
from twinrun._errors import NoEffect, UsageError, user_traceback
from twinrun._graph import Arrays, Cut, Files, GraphSide, Pass
from twinrun._report import Phase, some
from twinrun._side import Failed, Failure
from twinrun._trace.store import digest_of_bytes

_NONE: frozenset[str] = frozenset()
# Optimizers stand in for each other, so switching off those that fired can make others fire.
_ROUNDS = 6


def onnx_passes(functions: Sequence[Callable[..., Any]]) -> UserPasses[onnx.ModelProto]:
    return UserPasses(
        functions,
        accept=lambda made: made if isinstance(made, onnx.ModelProto) else None,
        summary=lambda model: digest_of_bytes(model.SerializeToString()),
    )


class OnnxSide:
    def __init__(
        self,
        model: onnx.ModelProto,
        runtime: Runtime,
        user_passes: UserPasses[onnx.ModelProto] | None = None,
        needs_evidence: bool = False,
    ) -> None:
        self._model, self.runtime, self._own = model, runtime, user_passes
        self._needs_evidence = needs_evidence
        self._passes: dict[str, Pass] = {}
        self._made: dict[tuple[str, frozenset[str]], Any] = {}

    def _cached(self, kind: str, off: frozenset[str], make: Callable[[], Any]) -> Any:
        """Cache sessions. Each copies the weights, so only the untouched and the latest stay."""
        if (kind, off) not in self._made:
            self._made = {key: made for key, made in self._made.items() if key[1] in (_NONE, off)}
            self._made[kind, off] = make()
        return self._made[kind, off]

    def model(self, off: frozenset[str] = _NONE) -> onnx.ModelProto:
        """The model as the runtime gets it."""
        model: onnx.ModelProto = self._cached(
            "model", off, lambda: self.transform(self._model, off)
        )
        return model

    def transform(self, model: onnx.ModelProto, off: frozenset[str] = _NONE) -> onnx.ModelProto:
        if self._own is None:
            return model
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        try:
            return inlined(self._own.apply(copy, off | self.runtime.off))
        except UsageError:
            raise
        except Exception as error:
            raise Failed(Failure(Phase.FORWARD, None, user_traceback(error))) from None

    def session(self, off: frozenset[str] = _NONE) -> Session:
        runtime = self.runtime.without(off)
        session: Session = self._cached("session", off, lambda: runtime.session(self.model(off)))
        return session

    def run(self, inputs: Arrays, off: frozenset[str] = _NONE) -> Arrays:
        return self.session(off).results(inputs)

    def graph(self, off: frozenset[str] = _NONE) -> OnnxGraph:
        def make() -> OnnxGraph:
            model, runtime = self.model(off), self.runtime.without(off)
            if runtime.level == "disable":
                return OnnxGraph(model, runtime)
            return OnnxGraph(runtime.optimize(model, self._passes), runtime, narrow_type(model))

        graph: OnnxGraph = self._cached("graph", off, make)
        return graph

    @property
    def layout_passes(self) -> frozenset[str]:
        return LAYOUT_PASSES.intersection(self._fired())

    def passes(self) -> list[Pass]:
        with suppress(Failed):
            self.graph()
        return [*(self._own.passes() if self._own else ()), *self._passes.values()]

    def _fired(self) -> list[str]:
        return [name for name, known in self._passes.items() if known.fired]

    def suspects(self) -> Iterator[Sequence[str]]:
        user_names = self._own.names if self._own else []
        yield user_names
        names: list[str] = []
        self.passes()
        for _ in range(_ROUNDS):
            if names == (names := self._fired()):
                break
            yield [*names, *user_names]
            with suppress(Failed):
                self.graph(frozenset([*names, *user_names]))
        # One that fails before it is done never says that it fired.
        yield [*self._passes, *user_names]

    def advice(self, passes: Sequence[str]) -> list[str]:
        lines = self._own.advice(passes) if self._own else []
        if names := [name for name in passes if not (self._own and name in self._own.names)]:
            lines += [
                f"ONNX Runtime's optimizer is at fault: without {' and '.join(names)}, the two "
                "agree",
                f"to switch it off: InferenceSession(..., disabled_optimizers={names})",
            ]
        return lines

    def evidence(self) -> list[str]:
        found = [self._own.evidence()] if self._own else []
        if self.runtime.provider != CPU:
            found.append(f"it ran on {self.runtime.provider}")
        if fired := self._fired():
            found.append(f"ONNX Runtime applied {some(fired)}")
        if self.runtime.off:
            found.append(f"it ran without {some(sorted(self.runtime.off))}")
        if self._needs_evidence and not found:
            raise NoEffect("no optimizer of ONNX Runtime changed the graph")
        return found

    def reproducers(
        self, reference: GraphSide, cut: Cut, limit: float, summary: str
    ) -> Iterator[Files]:
        assert isinstance(reference, OnnxSide)
        both = [scripts.Loaded(side.model(), side.runtime) for side in (reference, self)]
        return scripts.between(both[0], both[1], cut, limit, summary)
