"""Reproducers for PyTorch: pieces of a graph as plain source, with the tensors that they got."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from twinrun._backends.scripts import CHECK, comment
from twinrun._backends.torch import private, trees
from twinrun._graph import SCRIPT, Files

_SCRIPT = '''{summary}
# Seen with torch {version}. It prints MISMATCH and exits 1 while the fault is there.

import copy
import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import numpy as np
{imports}

LIMIT = {limit:.1e}  # of a tensor's size; rounding stays below it
DATA = torch.load(Path(__file__).with_name("tensors.pt"), weights_only={weights_only})


class Graph(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for path, value in DATA[type(self).__name__].items():
            *outer, name = path.split(".")
            holder = self
            for part in outer:
                if not hasattr(holder, part):
                    holder.add_module(part, torch.nn.Module())
                holder = getattr(holder, part)
            is_graph = isinstance(value, str)
            setattr(holder, name, globals()[value]() if is_graph else copy.deepcopy(value))


{classes}
{candidate}

def tensors(value):
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def run(function, module, inputs, tracked, backward):
    """The outputs, the inputs afterwards, and the gradients."""
    inputs, leaves = list(copy.deepcopy(inputs)), {{}}
    for number in tracked:
        leaves[f"input {{number}}"] = inputs[number].requires_grad_()
        inputs[number] = inputs[number].clone()
    leaves |= {{name: w for name, w in module.named_parameters() if w.requires_grad}}
    torch.manual_seed(0)
    with torch.set_grad_enabled(backward):
        outputs = tensors(function(*inputs))
    found = {{f"output {{number}}": tensor for number, tensor in enumerate(outputs)}}
    found |= {{f"input {{number}} afterwards": t for number, t in enumerate(tensors(inputs))}}
    if roots := [tensor for tensor in outputs if tensor.requires_grad and backward]:
        random = torch.Generator().manual_seed(1)
        seeds = [torch.randn(root.shape, generator=random).to(root) for root in roots]
        gradients = torch.autograd.grad(roots, leaves.values(), seeds, materialize_grads=True)
        found |= {{f"gradient of {{name}}": g for name, g in zip(leaves, gradients)}}
    return {{name: tensor.detach().cpu().double().numpy() for name, tensor in found.items()}}

{check}

pairs = [{pairs}]
functions = [candidate(module) for _, module in pairs]
results = []
for call, (number, *given) in enumerate(DATA["calls"]):
    plain, module = pairs[number]
    expected, got = run(plain, plain, *given), run(functions[number], module, *given)
    for name in sorted(expected.keys() & got.keys()):
        results.append((f"call {{call}}, {{name}}", got[name], expected[name]))
check(results)
'''


@dataclass(frozen=True)
class Recorded:
    module: fx.GraphModule
    inputs: tuple[Any, ...]
    tracked: list[int]
    backward: bool


def record(module: fx.GraphModule, inputs: tuple[Any, ...]) -> Recorded:
    backward = torch.is_grad_enabled()
    copies = {id(tensor): tensor.detach().clone() for tensor in trees.tensors(inputs)}
    tracked = [
        n for n, x in enumerate(inputs) if backward and isinstance(x, Tensor) and x.requires_grad
    ]
    return Recorded(module, trees.copied(inputs, copies), tracked, backward)


def settings() -> str:
    """Source that sets the compiler as it is set now."""
    lines = []
    for module, values in private.compiler_settings().items():
        plain = {n: v for n, v in values.items() if isinstance(v, bool | int | float | str)}
        plain = {name: value for name, value in plain.items() if "recompile_limit" not in name}
        lines += [f"import {module}"] if plain else []
        lines += [f"{module}.{name} = {value!r}" for name, value in plain.items()]
    return "".join(f"\n{line}" for line in lines) + "\n"


class _Source:
    def __init__(self) -> None:
        self.classes: list[str] = []
        self.imports = {"import torch"}
        self.data: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def add(self, graph: fx.GraphModule) -> str:
        """The name of a class that computes the same."""
        if id(graph) in self._names:
            return self._names[id(graph)]
        name = self._names[id(graph)] = f"Graph{len(self._names)}"
        targets = (str(n.target) for n in graph.graph.nodes if n.op in ("get_attr", "call_module"))
        parts = {target: reduce(getattr, target.split("."), graph) for target in targets}
        self.data[name] = {
            target: self.add(part) if isinstance(part, fx.GraphModule) else part
            for target, part in parts.items()
        }
        source, imports = private.source_of(graph)
        self.imports.update(imports.splitlines())
        lines = (line.partition(";  ")[0] for line in source.strip().splitlines())
        self.classes.append(
            f"class {name}(Graph):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"
        )
        return name


def write(
    calls: Sequence[Recorded],
    changed: Mapping[int, fx.GraphModule],
    candidate: str,
    limit: float,
    summary: str,
) -> Files:
    """Write a reproducer. `changed` gives each piece as the candidate has it, by its identity."""
    source, pieces = _Source(), list({id(call.module): call.module for call in calls}.values())
    pairs = [f"({source.add(piece)}(), {source.add(changed[id(piece)])}())" for piece in pieces]
    values = (value for parts in source.data.values() for value in parts.values())
    script = _SCRIPT.format(
        summary=comment(summary),
        version=torch.__version__,
        imports="\n".join(sorted(source.imports, reverse=True)),
        limit=limit,
        weights_only=all(isinstance(value, Tensor | str) for value in values),
        classes="\n\n".join(source.classes),
        candidate=candidate,
        check=CHECK,
        pairs=", ".join(pairs),
    )
    given = [(pieces.index(c.module), c.inputs, c.tracked, c.backward) for c in calls]
    tensors = io.BytesIO()
    torch.save({**source.data, "calls": given}, tensors)
    return {SCRIPT: script.encode(), "tensors.pt": tensors.getvalue()}
