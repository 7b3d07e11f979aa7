"""Engines that capture a model ahead of time, with `torch.export` or `torch.fx`, and run that."""

import inspect
import io
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from twinrun._backends.torch import arrays, private, trees, versions
from twinrun._backends.torch.engines.base import Invocation, TorchEngine, signature
from twinrun._backends.torch.engines.pieces import Owner, as_nodes
from twinrun._backends.user_passes import UserPasses
from twinrun._compare import paths
from twinrun._errors import CannotRun, NoEffect, Unavailable, UsageError
from twinrun._graph import Aim
from twinrun._report import count
from twinrun._side import Shape

_REASON_LINES = 4


def distinct_tensors(value: Any) -> tuple[Tensor, ...]:
    return tuple({id(tensor): tensor for tensor in trees.tensors(value)}.values())


def rebuilt(template: Any, tensors: Sequence[Any]) -> Any:
    """`template`, with these in place of its tensors."""
    old = map(id, distinct_tensors(template))
    return trees.copied(template, dict(zip(old, tensors, strict=True)))


class Flat(nn.Module):
    """One call as a module from tensors to tensors, whatever holds them, such as a cache."""

    def __init__(self, invocation: Invocation) -> None:
        super().__init__()
        self.model, self.training = invocation.module, invocation.module.training
        given = invocation.args, invocation.kwargs
        seen: list[Any] = []

        def run(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            args, kwargs = rebuilt(given, tensors)
            seen[:] = [invocation.module(*args, **kwargs)]
            return distinct_tensors(seen[0])

        self.run = run
        self.output = lambda tensors: rebuilt(seen[0], tensors)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.run(tensors)


def inputs_of(invocation: Invocation) -> tuple[Tensor, ...]:
    return distinct_tensors((invocation.args, invocation.kwargs))


def free_axes(inputs: Sequence[Tensor]) -> Any:
    return (tuple(dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO) for tensor in inputs),)


@contextmanager
def capturing(tool: str, hint: str = "") -> Iterator[None]:
    """Keep an exporter quiet, and turn its refusal into a reason."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            private.no_modes(),
            warnings.catch_warnings(),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    except (UsageError, Unavailable):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        lines = [
            line[:300] for line in f"{type(cause).__name__}: {cause}".splitlines() if line.strip()
        ]
        reason = "\n".join(filter(None, [*lines[:_REASON_LINES], hint]))
        raise CannotRun(f"{tool} does not support this model\n{reason}") from None
    finally:
        logging.disable(level)


def owner_in(path: str, wrapper: str = "") -> Owner:
    """Name the nodes' owners in a graph of the module at `path`, which was traced as `wrapper`."""

    def owner(node: fx.Node) -> str:
        stack = list((node.meta.get("nn_module_stack") or {}).values())
        return unwrapped(path, stack[-1][0] if stack else "", wrapper)

    return owner


def unwrapped(path: str, inner: str, wrapper: str) -> str:
    return paths.join(path, inner.partition(".")[2] if wrapper else inner)


class _Guards:
    """The shapes for which `torch.export` says that a program with free axes holds."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self._check = versions.check_of_shapes(program)
        names = program.graph_signature.user_inputs
        nodes = (node for node in program.graph.find_nodes(op="placeholder") if node.name in names)
        self.axes = [
            tuple(int(n) if str(n).isdigit() else str(n) for n in node.meta["val"].shape)
            for node in nodes
        ]

    def allow(self, shapes: Sequence[Sequence[int]]) -> bool:
        try:
            with private.no_modes():
                self._check(*(torch.empty(shape, device="meta") for shape in shapes))
        except (AssertionError, RuntimeError):
            return False
        return True


@dataclass(frozen=True)
class _Program:
    graph: fx.GraphModule
    flat: Flat
    guards: _Guards | None


class Export(TorchEngine):
    tool = "torch.export"

    def __init__(
        self, off: frozenset[str], user_passes: "UserPasses[Any] | None", dynamic: bool
    ) -> None:
        super().__init__(off, user_passes)
        self._dynamic = dynamic
        self._operators = 0
        self._guards: _Guards | None = None  # of its latest run with free axes

    def _export(self, invocation: Invocation) -> _Program:
        flat, inputs = Flat(invocation), inputs_of(invocation)
        with capturing("torch.export"):
            axes = free_axes(inputs) if self._dynamic else None
            program = torch.export.export(flat, inputs, dynamic_shapes=axes, strict=False)
            guards = _Guards(program) if self._dynamic else None
            return _Program(versions.unguarded_module(program), flat, guards)

    def call(self, invocation: Invocation) -> Any:
        key = signature(invocation, shapes=not self._dynamic)
        program, inputs = self._cached(key, lambda: self._export(invocation)), inputs_of(invocation)
        if program.guards and not self._is_within(program.guards, inputs):
            program = self._cached(signature(invocation), lambda: self._export(invocation))
        owner = owner_in(invocation.path, "model")
        return program.flat.output(self._run(program.graph, owner, inputs))

    def _is_within(self, guards: _Guards, inputs: Sequence[Tensor]) -> bool:
        """Whether a graph with free axes takes these inputs. If not, they need one of their own."""
        if not guards.allow([tensor.shape for tensor in inputs]):
            return False
        self._guards = guards
        self._note_axes(inputs, guards.axes)
        return True

    def _note_axes(self, inputs: Sequence[Tensor], axes: Iterable[tuple[int | str, ...]]) -> None:
        if self.aim == Aim() and not self.upcast and all(map(arrays.is_plain, inputs)):
            with private.unobserved():
                given = [arrays.to_array(tensor).copy() for tensor in inputs]
            self.free_axes = list(zip(given, axes, strict=False))

    def holds_for(self, shapes: Sequence[Shape]) -> bool:
        return self._guards is None or self._guards.allow(shapes)

    def _run(self, graph: fx.GraphModule, owner: Owner, inputs: Sequence[Any]) -> Any:
        if self.aim.parts is not None:
            return self._in_pieces(graph, owner, inputs)
        changed = self._transformed(graph)
        self.drawn = as_nodes(graph, owner), as_nodes(changed, owner)
        self._operators = len(self.drawn[1]) or self._operators
        return changed(*inputs)

    def _run_piece(self, piece: fx.GraphModule, inputs: tuple[Any, ...]) -> Any:
        return self._transformed(piece)(*inputs)

    def advice(self, passes: Sequence[str]) -> Sequence[str]:
        return super().advice(passes) or [
            f"the graph that {self.tool} captures is at fault: look for Python state or a branch "
            "that it froze"
        ]

    def evidence(self) -> str:
        if self._own:
            return self._own.evidence()
        if not self._operators:
            raise NoEffect("no exported graph ran")
        return f"an exported graph of {count(self._operators, 'operator')} ran"

    def _script(self) -> str | None:
        return "\n\ndef candidate(module):\n    return module\n"


class Trace(Export):
    """The graph that `torch.fx.symbolic_trace` gives, which most passes are written for."""

    tool = "torch.fx"

    def call(self, invocation: Invocation) -> Any:
        module = invocation.module
        bound = inspect.signature(module.forward).bind(*invocation.args, **invocation.kwargs)
        bound.apply_defaults()
        hint = "To give the passes an exported graph, write export+passes."

        def trace() -> fx.GraphModule:
            fixed = {n: v for n, v in bound.arguments.items() if isinstance(v, bool | str | None)}
            with capturing("torch.fx.symbolic_trace", hint):
                return fx.symbolic_trace(module, fixed or None)

        graph = self._cached(signature(invocation), trace)
        if bound.kwargs:
            raise CannotRun(f"forward() takes keywords only\n{hint}")
        return self._run(graph, owner_in(invocation.path), bound.args)
