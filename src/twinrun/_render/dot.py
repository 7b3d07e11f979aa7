"""A graph before and after its passes, in Graphviz's language."""

from collections.abc import Collection, Sequence

from twinrun._graph import Drawing, Node, makers
from twinrun._render.terminal import harmless

_CULPRIT = ', style="filled,bold", fillcolor="#ffd5d5", color="#b00020", penwidth=3'


def _quoted(*lines: str) -> str:
    escaped = (harmless(line).replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(line.replace("&", "&amp;").replace("\n", " ") for line in escaped) + '"'


def _cluster(side: str, nodes: Sequence[Node], marked: Collection[str]) -> list[str]:
    ids = {node.name: f"{side}{number}" for number, node in enumerate(nodes)}
    made_by, lines = makers(nodes), [f"label={_quoted(f'{side} the passes')}"]
    for node in nodes:
        guilty = node.name in marked
        texts = ["CULPRIT" * guilty, node.kind, node.name, f"in {node.module}" * bool(node.module)]
        lines.append(f"{ids[node.name]} [label={_quoted(*filter(None, texts))}{_CULPRIT * guilty}]")
        sources = dict.fromkeys(made_by[name].name for name in node.inputs if name in made_by)
        lines += [f"{ids[source]} -> {ids[node.name]}" for source in sources]
    return [f"  subgraph cluster_{side} {{", *(f"    {line};" for line in lines), "  }"]


def to_dot(drawing: Drawing) -> str:
    lines = [
        "digraph twinrun {",
        '  node [shape=box, fontname="sans-serif"];',
        *_cluster("before", drawing.before, drawing.marked[0]),
        *_cluster("after", drawing.after, drawing.marked[1]),
        "}",
    ]
    return "\n".join(lines) + "\n"
