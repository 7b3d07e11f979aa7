"""An FX graph in stretches by module, and a run of it in which one piece is handed to an engine."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from twinrun._graph import Node

Owner = Callable[[fx.Node], str]


def _unboxes(node: fx.Node) -> bool:
    """Dynamo passes a changing Python number as a tensor. A piece should get the number."""
    sources = node.all_input_nodes
    return node.op == "call_method" and node.target == "item" and sources[0].op == "placeholder"


def stretches(graph: fx.GraphModule, owner: Owner) -> list[tuple[str, list[fx.Node]]]:
    """Operations in a row that come from one module's own code."""
    calls = (n for n in graph.graph.nodes if n.op.startswith("call_") and not _unboxes(n))
    return [(path, list(nodes)) for path, nodes in itertools.groupby(calls, owner)]


class Piece:
    """Some nodes in a row, as a module of their own."""

    def __init__(self, whole: fx.GraphModule, nodes: Sequence[fx.Node]) -> None:
        self.whole, self.nodes = whole, frozenset(nodes)
        read = dict.fromkeys(
            n for node in nodes for n in node.all_input_nodes if n not in self.nodes
        )
        self.inputs = [node for node in read if node.op != "get_attr"]
        self.outputs = [node for node in nodes if not self.nodes.issuperset(node.users)]
        graph = fx.Graph()
        made = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in (*(n for n in read if n.op == "get_attr"), *nodes):
            made[node] = copy = graph.node_copy(node, made.__getitem__)
            copy.meta.pop("example_value", None)
        graph.output(tuple(made[node] for node in self.outputs))
        self.module = fx.GraphModule(whole, graph)


class Around(fx.Interpreter):
    """Runs a graph plainly, but for one piece."""

    def __init__(self, piece: Piece, run_piece: Callable[..., Sequence[Any]]) -> None:
        super().__init__(piece.whole, garbage_collect_values=False)
        self.extra_traceback = False
        self._piece, self._run_piece = piece, run_piece
        self._made: dict[fx.Node, Any] | None = None

    def run_node(self, node: fx.Node) -> Any:
        piece = self._piece
        if node not in piece.nodes:
            return super().run_node(node)
        if self._made is None:
            given = [self.env[n] if n in self.env else self.run_node(n) for n in piece.inputs]
            results = self._run_piece(*given)
            self._made = dict(zip(piece.outputs, results, strict=True))
        return self._made.get(node)


def as_nodes(graph: fx.GraphModule, owner: Owner, prefix: str = "") -> list[Node]:
    def kind(node: fx.Node) -> str:
        if node.op == "call_module":
            return type(graph.get_submodule(str(node.target))).__name__
        return str(getattr(node.target, "__name__", node.target)).removesuffix(".default")

    return [
        Node(
            name=prefix + node.name,
            kind=kind(node),
            inputs=tuple(prefix + source.name for source in node.all_input_nodes),
            outputs=(prefix + node.name,),
            module=owner(node),
        )
        for node in graph.graph.nodes
        if node.op.startswith("call_")
    ]
