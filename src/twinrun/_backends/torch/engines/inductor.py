"""The private parts of torch.compile: its settings, and switches for the passes behind it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch import fx

from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import versions
from twinrun._graph import Pass

CACHE, PARTITIONER, INDUCTOR, AOT = "cache", "partitioner", "inductor", "aot_autograd"
_LOWERING, _DECOMPOSITION = "lowerings.", "decompositions."
# Each run beside the first may add a graph, and past the limit a function silently runs uncompiled.
_ROOM = versions.recompile_limits(1 << 10, 1 << 14)
# Dynamo would make PyTorch's draws of NumPy's, and the two sides would get other numbers.
_NUMPY = {"use_numpy_random_stream": True}

CompilerError = torch._dynamo.exc.TorchDynamoException
reset = torch._dynamo.reset


def backends() -> list[str]:
    return list(torch._dynamo.list_backends(exclude_tags=()))


def modes() -> list[str]:
    return list(torch._inductor.list_mode_options())


def graphs_captured() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def complaints() -> Counter[str]:
    """Why Dynamo has left code uncompiled, so far in this process."""
    counters = torch._dynamo.utils.counters
    return Counter(counters["unimplemented"]) + Counter(counters["graph_break"])


def backend(name: Any, off: frozenset[str]) -> Callable[..., Any]:
    name = "eager" if AOT in off else "aot_eager" if INDUCTOR in off else name
    found: Callable[..., Any] = torch._dynamo.lookup_backend(name)
    return found


@contextmanager
def configured(mode: str | None, options: Mapping[str, Any], draws: bool) -> Iterator[None]:
    settings = dict(torch._inductor.list_mode_options(mode)) if mode else {}
    settings.update({name.replace("-", "_"): value for name, value in options.items()})
    # Random operators are then left to ATen, where both sides get the same numbers.
    # A CUDA graph would capture one step's numbers, so its code is then run without one.
    settings.update({"fallback_random": True, "triton.cudagraphs": False} if draws else {})
    with torch._inductor.config.patch(settings), torch._dynamo.config.patch(_ROOM | _NUMPY):
        yield


def fallbacks(operators: Iterable[str]) -> frozenset[str]:
    """The switches that leave these operators to their own kernels."""
    return frozenset(f"{_LOWERING}{space}.{n}" for n in operators for space in ("aten", "prims"))


@contextmanager
def showing_graphs(show: Callable[[str], None]) -> Iterator[None]:
    """Show the text of each compiled graph that runs, as its passes have left it."""
    from torch._inductor.output_code import CompiledFxGraph

    plain = CompiledFxGraph.__call__

    def call(graph: CompiledFxGraph, inputs: Sequence[Any]) -> Any:
        show(getattr(graph, "inductor_post_grad_graph_str", ""))
        return plain(graph, inputs)

    with patched(CompiledFxGraph, "__call__", call):
        yield


class Switches:
    """Notes what Inductor applies, and leaves some of it out."""

    def __init__(self) -> None:
        self.seen: dict[str, Pass] = {}
        self.graphs: list[fx.GraphModule] = []  # as they are handed to the lowerings

    def _note(self, name: str, fired: bool, about: str) -> None:
        self.seen[name] = Pass(name, fired or (name in self.seen and self.seen[name].fired), about)

    @contextmanager
    def applied(self, off: frozenset[str]) -> Iterator[None]:
        from torch._functorch.partitioners import default_partition
        from torch._inductor import compile_fx, graph
        from torch._inductor.compiler_bisector import CompilerBisector
        from torch.fx.passes.graph_transform_observer import GraphTransformObserver as Observer

        def observed(plain: Callable[..., Any]) -> Callable[..., Any]:
            def apply(observer: Any, function: Any) -> Any:
                name = ".".join(filter(None, [observer.subsystem, observer.passname]))
                before = str(observer.gm.graph)
                result = None if name in off else plain(observer, function)
                self._note(name, str(observer.gm.graph) != before, "a graph pass")
                if observer.subsystem == "post_grad_passes" and observer.gm not in self.graphs:
                    self.graphs.append(observer.gm)
                return result

            return apply

        def falls_back(node: fx.Node, *args: Any, **kwargs: Any) -> bool:
            name = _LOWERING + _operator(node.target)
            if not getattr(node.target, "is_view", True):
                self._note(name, name not in off, "an operator that Inductor generates code for")
            return name in off or bool(unsupported(node, *args, **kwargs))

        def is_left_out(backend: str, subsystem: str, operator: Any = None) -> bool:
            if subsystem != "decomposition":
                return False
            name = _DECOMPOSITION + _operator(operator().split("'")[1])
            self._note(name, name not in off, "an operator that is rewritten as simpler ones")
            return name in off

        def partition(joint: fx.GraphModule, inputs: Any, compiler: str = "", **kwargs: Any) -> Any:
            self._note(PARTITIONER, PARTITIONER not in off, "recomputes in backward to save memory")
            if PARTITIONER in off:
                return default_partition(joint, inputs, **kwargs)
            return cut(joint, inputs, compiler=compiler, **kwargs)

        unsupported = vars(graph)["fallback_node_due_to_unsupported_type"]
        cut = vars(compile_fx)["min_cut_rematerialization_partition"]
        with ExitStack() as stack:
            # A graph that comes from a cache goes through no pass.
            stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False))
            stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
            for method in ("apply_gm_pass", "apply_graph_pass"):
                stack.enter_context(patched(Observer, method, observed(getattr(Observer, method))))
            stack.enter_context(patched(graph, "fallback_node_due_to_unsupported_type", falls_back))
            stack.enter_context(patched(CompilerBisector, "disable_subsystem", is_left_out))
            stack.enter_context(
                patched(compile_fx, "min_cut_rematerialization_partition", partition)
            )
            yield

    def suspects(self) -> Iterator[Sequence[str]]:
        yield [CACHE]
        fired = [name for name, known in self.seen.items() if known.fired]
        kinds = [
            [n for n in fired if n.startswith(k)] for k in (_LOWERING, PARTITIONER, _DECOMPOSITION)
        ]
        yield [name for name in fired if not any(name in kind for kind in kinds)]
        yield from kinds
        yield fired


def _operator(target: Any) -> str:
    return ".".join(str(target).split(".")[:2])


def how_to_switch_off(name: str) -> str:
    if name.startswith(_LOWERING):
        operator = f"torch.ops.{name.removeprefix(_LOWERING)}"
        return (
            f"torch._inductor.lowering.make_fallback({operator}, warn=False, override_decomp=True)"
        )
    if name.startswith(_DECOMPOSITION):
        return "torch.compiler.disable on this module's forward"
    return {
        CACHE: versions.how_to_skip_caches(),
        PARTITIONER: (
            "torch._functorch.config.activation_memory_budget = 1.0 if it was lowered, or else "
            "torch.compiler.disable on this module's forward"
        ),
        INDUCTOR: 'torch.compile(..., backend="aot_eager")',
        AOT: 'torch.compile(..., backend="eager")',
    }.get(name, versions.how_to_skip_pass(name.rpartition(".")[2]))
