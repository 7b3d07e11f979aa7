"""A program in Paddle's newer form, as nodes, each with the layer that it came from."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle
from paddle import nn
from paddle.base import core
from paddle.base.framework import name_struct

from twinrun._backends.paddle.job import Layer, layers_of
from twinrun._backends.shared.patching import patched
from twinrun._graph import Node

_MARK = re.compile(r"twinrun-(\d+)-")


@contextmanager
def marking(layer: Layer) -> Iterator[None]:
    """Paddle notes the classes around each operator. This adds which layers they are."""
    numbers = {id(sublayer): number for number, sublayer in enumerate(layers_of(layer).values())}
    plain = nn.Layer._dygraph_call_func

    def call(sublayer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        if id(sublayer) not in numbers or paddle.in_dynamic_mode():
            return plain(sublayer, *args, **kwargs)
        with name_struct(f"twinrun-{numbers[id(sublayer)]}-"):
            return plain(sublayer, *args, **kwargs)

    with patched(nn.Layer, "_dygraph_call_func", call):
        yield


def nodes_in(file: Path, layer: Layer, path: str) -> list[Node]:
    """Paddle cannot load a saved program that holds oneDNN's operators, so its JSON is read."""
    paths = [".".join(filter(None, (path, inner))) for inner in layers_of(layer)]
    nodes = []
    for number, op in enumerate(
        json.loads(file.read_bytes())["program"]["regions"][0]["blocks"][0]["ops"]
    ):
        if not op.get("I"):
            continue  # a weight, an input or a constant
        marks = _MARK.findall(str(op["A"]))
        dialect, _, kind = op["#"].partition(".")
        kind = kind if dialect.isdigit() else f"{dialect.removesuffix('_op')} {kind}"
        inputs, outputs = (tuple(str(value["%"]) for value in op[side]) for side in "IO")
        module = paths[int(marks[-1])] if marks else path
        nodes.append(Node(f"{kind.split()[-1]}_{number}", kind, inputs, outputs, module=module))
    return nodes


def nodes_of(program: Any, layer: Layer, path: str) -> list[Node]:
    with tempfile.TemporaryDirectory(prefix="twinrun-") as folder:
        core.serialize_pir_program(program, str(file := Path(folder, "program.json")))
        return nodes_in(file, layer, path)
