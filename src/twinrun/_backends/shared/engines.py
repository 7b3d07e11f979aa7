"""What an engine does unless it says otherwise. `_graph.Engine` has the meaning of each part."""

from collections.abc import Collection, Sequence

from twinrun._compare import paths
from twinrun._graph import Aim, Drawing, Node, Weights
from twinrun._messages import Message
from twinrun._side import Array, Shape


class BaseEngine:
    upcasted_all = shares_draws = True
    quantized = False
    weights: Weights | None = None
    covered: Collection[str] | None = None

    def __init__(self, off: frozenset[str] = frozenset()) -> None:
        self._always_off, self.aim = off, Aim()
        self.parts: list[str] = []
        self.free_axes: list[tuple[Array, tuple[int | str, ...]]] = []
        self.lacking: dict[str, list[str]] = {}
        self.notes: list[Message] = []
        self.drawn: tuple[list[Node], list[Node]] = [], []  # before its passes, and after

    @property
    def off(self) -> frozenset[str]:
        return self._always_off | self.aim.off

    def takes(self, path: str, outermost: bool) -> bool:
        return path in self.aim.modules if self.aim.modules else outermost

    def holds_for(self, shapes: Sequence[Shape]) -> bool:
        return True

    def is_meant(self, path: str) -> bool:
        return True

    def why_left_out(self) -> str:
        return ""

    def evidence(self) -> str:
        raise NotImplementedError

    def drawing(self, culprit: str | None) -> Drawing:
        def marked(nodes: list[Node]) -> set[str]:
            if culprit is None:
                return set()
            blamed = {node.name for node in nodes if node.module == culprit}
            return blamed or {n.name for n in nodes if paths.is_inside(n.module or "", culprit)}

        return Drawing(*self.drawn, (marked(self.drawn[0]), marked(self.drawn[1])))
