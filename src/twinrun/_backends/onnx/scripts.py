"""Reproducers for model files: the guilty nodes, their inputs, and a script that runs them."""

import io
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._backends.onnx.runtime import LEVELS, Runtime
from twinrun._backends.scripts import CHECK, comment
from twinrun._graph import SCRIPT, Arrays, Cut, Files, makers, segment


class Loaded(NamedTuple):
    model: onnx.ModelProto
    runtime: Runtime


SESSION = """
def session(model, level, provider, off):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    return onnxruntime.InferenceSession(
        model, options, providers=[provider], disabled_optimizers=off
    )
"""
_SCRIPT = """{summary}
# Seen with onnxruntime {version}. It prints MISMATCH and exits 1 while the fault is there.

import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import numpy as np
import onnxruntime

HERE = Path(__file__).parent
LIMIT = {limit:.1e}  # of the tensor's size; rounding stays below it

{session}
{check}

def run(name, *settings):
    made = session(str(HERE / f"{{name}}.onnx"), *settings)
    arrays = np.load(HERE / f"{{name}}_inputs.npz").values()
    return made.run(None, {{v.name: array for v, array in zip(made.get_inputs(), arrays)}})[0]


check([("output", run({candidate}), run({reference}))])
"""


def settings(runtime: Runtime) -> str:
    return f"{LEVELS[runtime.level]!r}, {runtime.provider!r}, {sorted(runtime.off)!r}"


def between(
    reference: Loaded, candidate: Loaded, cut: Cut, limit: float, summary: str
) -> Iterator[Files]:
    graphs = [OnnxGraph(side.model, side.runtime) for side in (reference, candidate)]
    same = reference.model is candidate.model
    names = {name: name for name in cut.tensors} if same else cut.edge
    cand_output = next((name for name, twin in names.items() if twin == cut.tensor), None)
    if cand_output is None:
        return
    cand_tensors = {name: cut.tensors[twin] for name, twin in names.items()}
    # A fusion may need more than the nodes that it replaces, so everything before them comes next.
    for shared in (
        cut.edge,
        {name: twin for name, twin in cut.edge.items() if twin in graphs[0].inputs},
    ):
        files = _part("reference", graphs[0], cut.tensor, set(shared.values()), cut.tensors)
        if not same:
            files |= _part("candidate", graphs[1], cand_output, shared, cand_tensors)
        files[SCRIPT] = _SCRIPT.format(
            summary=comment(summary),
            version=onnxruntime.__version__,
            limit=limit,
            session=SESSION,
            check=CHECK,
            candidate=f"{'reference' if same else 'candidate'!r}, {settings(candidate.runtime)}",
            reference=f"'reference', {settings(reference.runtime)}",
        ).encode()
        yield files


def _part(
    name: str, graph: OnnxGraph, output: str, edge: Collection[str], tensors: Arrays
) -> dict[str, bytes]:
    nodes = segment(makers(graph.nodes), output, {n for n in edge if n in tensors})
    model: onnx.ModelProto = graph.part(nodes, tensors, output)
    arrays = io.BytesIO()
    np.savez(arrays, *(tensors[value.name] for value in model.graph.input))
    return {f"{name}.onnx": model.SerializeToString(), f"{name}_inputs.npz": arrays.getvalue()}
