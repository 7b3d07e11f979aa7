"""The engine behind `compile`, and behind a case that calls torch.compile itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from twinrun._backends.torch import private
from twinrun._backends.torch.engines import inductor
from twinrun._backends.torch.engines.base import Invocation, TorchEngine
from twinrun._backends.torch.engines.listing import PICKS, running_module
from twinrun._backends.torch.engines.pieces import Owner, as_nodes, stretches
from twinrun._backends.torch.engines.printed import add_printed
from twinrun._backends.torch.upcast import Upcast
from twinrun._backends.user_passes import UserPasses
from twinrun._compare import paths
from twinrun._errors import NoEffect, UsageError, suggest
from twinrun._graph import Aim, Drawing, Float64, Pass
from twinrun._listing import Listing
from twinrun._report import count, some

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Compiler:
    backend: Any = "inductor"
    mode: str | None = None
    dynamic: bool | None = None
    optimizer: bool = False
    only: tuple[str, ...] = ()  # globs of the modules to compile, each by itself
    options: Mapping[str, Any] = field(default_factory=dict)


class Compile(TorchEngine):
    sets_attributes = True
    float64 = Float64.COSTLY

    def __init__(
        self, off: frozenset[str], user_passes: "UserPasses[Any] | None", compiler: Compiler
    ) -> None:
        super().__init__(off, user_passes)
        self._compiler, self._switches = compiler, inductor.Switches()
        self.covered: set[str] = set()
        self._graphs = self._update_graphs = 0
        self._captured: dict[int, Callable[..., Any]] = {}
        self._called = ""
        self._pass_failed = False
        self._earlier_complaints = inductor.complaints()

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        known = list(self._paths.values())
        for glob in self._compiler.only:
            if not any(paths.matches(path, [glob]) for path in known):
                fix = suggest(glob, known) or " Use a path from named_modules()."
                raise UsageError(f"only={glob}: the model has no such module.{fix}")

    def is_meant(self, path: str) -> bool:
        return not self._compiler.only or paths.matches(path, self._compiler.only)

    def takes(self, path: str, outermost: bool) -> bool:
        return self.is_meant(path) and super().takes(path, outermost or bool(self._compiler.only))

    def why_left_out(self) -> str:
        reasons = inductor.complaints() - self._earlier_complaints
        said = some(reason.splitlines()[0] for reason in reasons)
        hint = "TORCH_LOGS=graph_breaks says more, and compile,only=GLOB compiles single modules."
        return f"Dynamo says: {said}.\n{hint}" if said else hint

    @contextmanager
    def aimed(self, aim: Aim) -> Iterator[None]:
        if aim.parts is None:
            # What Dynamo has learnt of changing shapes and numbers would alter the next graph.
            inductor.reset()
            self._captured.clear()
        self._switches.graphs.clear()
        with super().aimed(aim):
            yield

    @contextmanager
    def running(self, upcast: Upcast | None, draws: bool) -> Iterator[None]:
        self._pass_failed = False
        with ExitStack() as stack:
            stack.enter_context(super().running(upcast, draws))
            compiler = self._compiler
            # The run in float64 asks only about formulas, and scalar code compiles much sooner.
            scalar = {"cpp.simdlen": 1} if upcast else {}
            # No tensor can be read while a CUDA graph is captured.
            uncaptured = {"triton.cudagraphs": False} if self._shown else {}
            options = {**compiler.options, **scalar, **uncaptured}
            stack.enter_context(inductor.configured(compiler.mode, options, draws))
            if (off := self.off | self._shown) or self.aim.watch:
                stack.enter_context(self._switches.applied(off))
            yield

    @contextmanager
    def listed(self, listing: Listing) -> Iterator[None]:
        def show(text: str) -> None:
            if not private.in_backward():
                add_printed(listing, text)

        with super().listed(listing), inductor.showing_graphs(show):
            yield

    @property
    def _shown(self) -> frozenset[str]:
        """Inductor's code keeps its tensors to itself, unless an operator is left to ATen."""
        may_generate = self._compiler.backend not in ("eager", "aot_eager")
        shows = self.listing and self.listing.keeps_values and may_generate
        return inductor.fallbacks(PICKS if shows else ())

    def call(self, invocation: Invocation) -> Any:
        module, self._called = invocation.module, invocation.path
        if self.aim.parts is not None and id(module) not in self._captured:
            self._captured[id(module)] = self._compile(module, self._capture)
        compiled = self._lowered(module) if self.aim.parts is None else self._captured[id(module)]
        with torch.compiler.set_stance("default"):
            return compiled(*invocation.args, **invocation.kwargs)

    def _compile(self, function: Any, backend: Backend) -> Callable[..., Any]:
        return torch.compile(function, backend=backend, dynamic=self._compiler.dynamic)

    def _run_piece(self, piece: fx.GraphModule, inputs: tuple[Any, ...]) -> Any:
        return self._lowered(piece)(*inputs)

    def _lowered(self, module: nn.Module) -> Callable[..., Any]:
        key = id(module), self._shown
        made: Callable[..., Any] = self._cached(
            key, lambda: self._compile(module, self._lowering())
        )
        return made

    def update(self, step: Callable[..., Any]) -> Callable[..., Any]:
        if not self._compiler.optimizer or self.upcast or self.aim.parts is not None:
            return step

        def lower(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            self._update_graphs += 1
            made: Callable[..., Any] = inductor.backend(self._compiler.backend, self.off)(
                graph, inputs
            )
            return made

        def run(*args: Any, **kwargs: Any) -> Any:
            with torch.compiler.set_stance("default"):
                return self._cached(step, lambda: self._compile(step, lower))(*args, **kwargs)

        return run

    def _lowering(self) -> Backend:
        """A new function each time, since Dynamo reuses what the same backend has made."""

        def lower(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            traced_in, owner = self._running_module(), self._owner(self._running_module())
            bodies = (body for body in graph.modules() if isinstance(body, fx.GraphModule))
            nodes = (node for body in bodies for node in body.graph.nodes)
            owners = {owner(node) for node in nodes if node.op.startswith("call_")}
            self._graphs += 1
            if self.aim.watch:
                self.drawn[0].extend(as_nodes(graph, owner, f"{self._graphs}/"))
            self._upcast_casts(graph)
            if self._own:
                self._pass_failed = True
                graph = self._own.apply(graph, self.off)
                self._pass_failed = False
            made = inductor.backend(self._compiler.backend, self.off)(graph, inputs)

            def run(*given: Any) -> Any:
                now = self._running_module()
                self.covered.update(_moved(path, traced_in, now) for path in owners)
                return made(*given)

            return run

        return lower

    def _capture(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        traced_in = self._running_module()
        owner = self._owner(traced_in)
        self._upcast_casts(graph)

        def run(*given: Any) -> Any:
            now = self._running_module()
            return self._in_pieces(graph, lambda node: _moved(owner(node), traced_in, now), given)

        return run

    def _running_module(self) -> str:
        """After a graph break, a module's forward is compiled by itself."""
        path = running_module(self._paths, stop=Compile.call.__code__)
        return self._called if path is None else path

    def _owner(self, outer: str) -> Owner:
        """Dynamo names the modules around a node by their identities."""

        def owner(node: fx.Node) -> str:
            # A checkpointed block is one node, which gets its body as its first argument.
            held = node.args[0] if node.args else None
            if isinstance(held, fx.Node) and held.op == "get_attr":
                body = getattr(node.graph.owning_module, str(held.target), None)
                inner = stretches(body, owner) if isinstance(body, fx.GraphModule) else []
                if inner:
                    return paths.common([path for path, _ in inner])
            stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
            numbers = (key.partition("@")[0] for key in reversed(stack))
            known = (self._paths.get(int(number)) for number in numbers if number.isdigit())
            return next((path for path in known if path is not None), outer)

        return owner

    def _upcast_casts(self, graph: fx.GraphModule) -> None:
        """Compiled code is out of a dispatch mode's reach, so its graph is rewritten."""
        if (upcast := self.upcast) is None:
            return

        def wider(value: Any) -> Any:
            return upcast.wider(value) if isinstance(value, torch.dtype) else value

        for inner in (module for module in graph.modules() if isinstance(module, fx.GraphModule)):
            for node in inner.graph.nodes:
                if node.op == "call_method" and node.target in _CASTS:
                    is_upcasted = wider(_CASTS[node.target]) == torch.float64
                    node.target = "double" if is_upcasted else node.target
                elif "autocast" not in str(node.target):
                    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), wider)
            inner.recompile()

    def explains(self, error: BaseException) -> bool:
        if isinstance(inner := getattr(error, "inner_exception", None), UsageError):
            raise inner
        return isinstance(error, inductor.CompilerError) and not self._pass_failed

    def passes(self) -> Sequence[Pass]:
        stages = [Pass(inductor.AOT, True, "traces backward, and removes in-place changes")]
        if self._compiler.backend == "inductor":
            stages = [Pass(inductor.CACHE, True, "reuses graphs compiled earlier"), *stages]
            stages += [*self._switches.seen.values(), Pass(inductor.INDUCTOR, True, "all of it")]
        return [*super().passes(), *(stages if self._compiler.backend != "eager" else ())]

    def suspects(self) -> Iterator[Sequence[str]]:
        yield from super().suspects()
        if self._compiler.backend == "inductor":
            yield from self._switches.suspects()
            yield [inductor.INDUCTOR]
        if self._compiler.backend in ("inductor", "aot_eager"):
            yield [inductor.AOT]

    def advice(self, passes: Sequence[str]) -> Sequence[str]:
        lines = list(super().advice(passes))
        if names := [name for name in passes if not (self._own and name in self._own.names)]:
            ways = dict.fromkeys(map(inductor.how_to_switch_off, names))
            lines += [
                f"without {' and '.join(names)}, the two agree",
                f"to switch it off: {'; '.join(ways)}",
            ]
        known = self._compiler.backend in ("inductor", "aot_eager", "eager")
        who = "the graph that Dynamo captures" if known else f"the backend {self._compiler.backend}"
        return lines or [f"{who} is at fault; torch.compiler.disable keeps a function out of it"]

    def evidence(self) -> str:
        if not self.covered:
            raise NoEffect(f"the model ran uncompiled\n{self.why_left_out()}")
        found = [f"{count(self._graphs, 'graph')} compiled by {self._compiler.backend} ran"]
        if self._compiler.optimizer:
            if not self._update_graphs:
                raise NoEffect("no optimizer's step was compiled")
            found.append("so did a compiled optimizer's step")
        return "; ".join([*found, *([self._own.evidence()] if self._own else [])])

    def drawing(self, culprit: str | None) -> Drawing:
        before = self.drawn[0]
        graphs = enumerate(self._switches.graphs)
        after = [node for n, graph in graphs for node in as_nodes(graph, self._owner(""), f"{n}/")]
        self.drawn = before, after or before
        return super().drawing(culprit)

    def _script(self) -> str | None:
        if not isinstance(self._compiler.backend, str):
            return None
        arguments = f"backend={self._compiler.backend!r}, dynamic={self._compiler.dynamic}"
        return f"\n\ndef candidate(module):\n    return torch.compile(module, {arguments})\n"


class AsWritten(Compile):
    """The case's own calls of torch.compile, which the reference leaves out."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` come to be those of its latest call, with which a fault is then placed."""
        super().__init__(frozenset(), None, Compiler())
        self._arguments = arguments

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        names = ["backend", "dynamic"]
        names += ["mode", "options"] if self._arguments.get("backend") in (None, "inductor") else []
        given = {name: self._arguments.get(name) for name in names}
        self._compiler = Compiler(**{n: value for n, value in given.items() if value is not None})

    def call(self, invocation: Invocation) -> Any:
        self._called, before = invocation.path, inductor.graphs_captured()
        backend: Backend | None = None
        if self.aim.parts is not None:
            backend = self._capture
        elif self.upcast or self.off or self._shown or self.aim.watch:
            backend = self._cached(("backend", self._shown), self._lowering)
        with torch.compiler.set_stance("default", force_backend=backend):
            output = invocation.plainly()
        self._graphs += inductor.graphs_captured() - before if backend is None else 0
        return output

    def _run_piece(self, piece: fx.GraphModule, inputs: tuple[Any, ...]) -> Any:
        with torch.compiler.set_stance("default"):
            return super()._run_piece(piece, inputs)

    def evidence(self) -> str:
        self.covered = set(self._paths.values())  # what it leaves uncompiled is the case's choice
        if not self._graphs:
            raise NoEffect("the case calls torch.compile, but its model ran uncompiled")
        return f"the case's own torch.compile made {count(self._graphs, 'graph')}"


def _moved(path: str, old: str, new: str) -> str:
    """One graph serves every module of a class, and knows only the first."""
    if old == new or not (path == old or paths.is_inside(path, old)):
        return path
    return paths.join(new, path.removeprefix(old).lstrip("."))
