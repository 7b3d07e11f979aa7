"""What every engine does: take over a module's call, whole or one piece of its graph."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.infra.pass_base import PassResult

from twinrun._backends.shared.engines import BaseEngine
from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import arrays, private, trees
from twinrun._backends.torch.engines import reproducers
from twinrun._backends.torch.engines.pieces import Around, Owner, Piece, stretches
from twinrun._backends.torch.upcast import Upcast
from twinrun._backends.user_passes import UserPasses
from twinrun._graph import Aim, Files, Float64, Pass
from twinrun._listing import Listing
from twinrun._trace.store import digest


@dataclass(frozen=True)
class Invocation:
    module: nn.Module
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def plainly(self) -> Any:
        return self.module(*self.args, **self.kwargs)


class TorchEngine(BaseEngine):
    """A subclass says how to run a module whole, how to capture its graph, and how to lower it."""

    float64 = Float64.EXACT
    for_inference = False
    sets_attributes = False  # as the model's own Python does; an exported graph cannot
    precision: str | None = None  # if it is narrower than the model's

    def __init__(self, off: frozenset[str], user_passes: "UserPasses[Any] | None") -> None:
        super().__init__(off)
        self._own = user_passes
        self.upcast: Upcast | None = None
        self.listing: Listing | None = None
        self._cache: dict[object, Any] = {}
        self._calls: list[reproducers.Recorded] = []
        self._preamble = ""
        self._paths: dict[int, str] = {}

    def attach(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}

    @contextmanager
    def aimed(self, aim: Aim) -> Iterator[None]:
        self.aim, self._cache = aim, {}
        if self._is_recording:
            self._calls = []
        if aim.watch:
            self.drawn = [], []
        try:
            yield
        finally:
            self.aim, self._cache = Aim(), {}

    @property
    def _is_recording(self) -> bool:
        return self.aim.parts is not None and not self.aim.off

    @contextmanager
    def running(self, upcast: Upcast | None, draws: bool) -> Iterator[None]:
        """Surround one run of a step."""
        self.upcast, self.parts = upcast, []
        yield

    @contextmanager
    def listed(self, listing: Listing) -> Iterator[None]:
        """Surround a run whose operators are listed."""
        with patched(self, "listing", listing):
            yield

    def call(self, invocation: Invocation) -> Any:
        raise NotImplementedError

    def update(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """An optimizer's step, as this engine runs it."""
        return step

    def explains(self, error: BaseException) -> bool:
        """Whether a failure only means that the engine cannot take this model."""
        return False

    def _cached(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def _run_piece(self, piece: fx.GraphModule, inputs: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def _in_pieces(self, graph: fx.GraphModule, owner: Owner, inputs: Sequence[Any]) -> Any:
        """Run a captured graph plainly, but for the parts that are aimed at."""
        found, first = stretches(graph, owner), len(self.parts)
        self.parts += [path for path, _ in found]
        wanted = self.aim.parts or ()
        nodes = [n for i, (_, stretch) in enumerate(found, first) if i in wanted for n in stretch]
        if not nodes:
            return graph(*inputs)
        piece = self._cached((nodes[0], nodes[-1]), lambda: Piece(graph, nodes))

        def run(*given: Any) -> Any:
            if self._is_recording and self.upcast is None:
                with private.unobserved():
                    self._calls.append(reproducers.record(piece.module, given))
                    self._preamble = reproducers.settings()
            return self._run_piece(piece.module, given)

        return Around(piece, run).run(*inputs)

    def _transformed(self, graph: fx.GraphModule) -> fx.GraphModule:
        """A copy, through the user's passes. They may fold weights, so each run has its own."""
        if self._own is None:
            return graph
        shared = [*graph.buffers(), *(graph.parameters() if torch.is_grad_enabled() else ())]
        with private.no_modes():
            mine = copy.deepcopy(graph, {id(tensor): tensor for tensor in shared})
            made: fx.GraphModule = self._own.apply(mine, self.off)
        return made

    def passes(self) -> Sequence[Pass]:
        return self._own.passes() if self._own else []

    def suspects(self) -> Iterator[Sequence[str]]:
        yield self._own.names if self._own else []

    def advice(self, passes: Sequence[str]) -> Sequence[str]:
        return self._own.advice(passes) if self._own else []

    def _script(self) -> str | None:
        """Source that defines `candidate(module)`, which gives a function."""
        raise NotImplementedError

    def reproducer(self, limit: float, summary: str) -> Files | None:
        if not self._calls or (candidate := self._script()) is None:
            return None
        with torch.no_grad():
            changed = {id(call.module): self._transformed(call.module) for call in self._calls}
        return reproducers.write(self._calls, changed, self._preamble + candidate, limit, summary)


def signature(invocation: Invocation, shapes: bool = True) -> object:
    """What a captured graph is specialised on. It is the same in the float64 run."""

    def describe(leaf: trees.Leaf) -> object:
        value = leaf.value
        if not isinstance(value, Tensor):
            return leaf.slot, repr(value)
        kind = value.is_floating_point() or value.dtype
        return leaf.slot, kind, value.shape if shapes else value.ndim

    found = trees.leaves((invocation.args, invocation.kwargs), everything=True)
    modes = tuple(module.training for module in invocation.module.modules())
    return id(invocation.module), modes, torch.is_grad_enabled(), tuple(map(describe, found))


def weights_digest(module: nn.Module, dtype: torch.dtype | None = None) -> tuple[bytes, ...]:
    tensors = (t for t in (*module.parameters(), *module.buffers()) if arrays.is_plain(t))
    cast = (t.to(dtype) if dtype and t.is_floating_point() else t for t in tensors)
    return tuple(digest(arrays.to_array(tensor)) for tensor in cast)


def fx_passes(functions: Sequence[Callable[..., Any]]) -> UserPasses[fx.GraphModule]:
    def accept(made: Any) -> fx.GraphModule | None:
        made = made.graph_module if isinstance(made, PassResult) else made
        if not isinstance(made, fx.GraphModule):
            return None
        made.recompile()
        return made

    def summary(graph: fx.GraphModule) -> object:
        return str(graph.graph), repr(graph), weights_digest(graph)

    return UserPasses(functions, accept, summary)
