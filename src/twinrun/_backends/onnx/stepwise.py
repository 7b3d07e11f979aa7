"""An ONNX model as a side that runs node by node, so that a hook can steer it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._backends.onnx.listing import fill
from twinrun._backends.onnx.protos import model_like, value_info
from twinrun._backends.onnx.runtime import Runtime, Session
from twinrun._graph import Arrays, Node
from twinrun._judge.distance import is_float, unit
from twinrun._report import Phase
from twinrun._side import (
    Array,
    Call,
    Entry,
    Failed,
    Failure,
    Hook,
    Keep,
    ModelStructure,
    ModuleInfo,
    OperatorStats,
    Plan,
    Role,
    Run,
    Seen,
    Site,
    Snapshot,
    TensorInfo,
    Traits,
)

_ROOT = Call("", 0)


class Stepwise:
    """Each node is a module, and its float constants are its weights."""

    variants, notes, engine = (), (), None
    traits = Traits(backward=False, own_step=False, exact=False, by_design=False, upcasts=False)

    def __init__(self, graph: OnnxGraph, batches: Sequence[Arrays]) -> None:
        self._graph, self._batches = graph, batches
        self._sessions: dict[str, Session] = {}
        self._weights = {
            f"{node.name}.{number}": (node.name, name)
            for node in graph.nodes
            for number, name in enumerate(node.inputs)
            if name in graph.constants and is_float(graph.constants[name].dtype)
        }

    @cached_property
    def structure(self) -> ModelStructure:
        nodes = {n.name: ModuleInfo(n.kind, n.module, n.settings, True) for n in self._graph.nodes}
        tensors = {w: TensorInfo((w, name), True) for w, (_, name) in self._weights.items()}
        return ModelStructure(nodes, tensors)

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        constants = self._graph.constants
        return Snapshot({Entry(w): keep(constants[n]) for w, (_, n) in self._weights.items()})

    def batch(self, step: int, keep: Keep, anew: bool = False) -> Snapshot:
        return Snapshot({Entry(name): keep(array) for name, array in self._batches[step].items()})

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        if plan.upcast:
            return Run("float64", {}, frozenset(), Failure(Phase.FORWARD, None, "it has none"))
        graph, stats, failure = self._graph, dict[str | None, OperatorStats](), None
        weights = defaultdict[str, dict[str, Entry]](dict)
        for weight, (node_name, name) in self._weights.items():
            weights[node_name][name] = Entry(weight)
        given = {entry.name: stored.load() for entry, stored in batch.arrays.items()}
        tensors = _shown(hook, Site(Role.INPUT, *_ROOT), given, None)
        try:
            for node in graph.nodes:
                read = {name: tensors[name] for name in node.inputs if name in tensors}
                read = _shown(hook, Site(Role.INPUT, node.name), read, _ROOT)
                read |= {n: graph.constants[n] for n in node.inputs if n in graph.constants}
                read |= {name: state.arrays[e].load() for name, e in weights[node.name].items()}
                tensors |= _shown(hook, Site(Role.OUTPUT, node.name), self._run(node, read), _ROOT)
                stats[node.name] = OperatorStats(forward_terms=graph.terms(node, tensors))
        except Failed as error:
            failure = error.failure
        if plan.listing and not failure:
            fill(plan.listing, graph, tensors)
        outputs = {name: tensors[name] for name in graph.outputs if name in tensors}
        _shown(hook, Site(Role.OUTPUT, *_ROOT), outputs, None)
        types = [np.dtype("float32"), *(a.dtype for a in tensors.values() if is_float(a.dtype))]
        kinds = frozenset(node.kind.lower() for node in graph.nodes)
        return Run(max(types, key=unit).name, stats, kinds, failure)

    def _run(self, node: Node, read: Arrays) -> Arrays:
        if node.name not in self._sessions:
            inputs = [value_info(name, array) for name, array in read.items()]
            for value in inputs:
                value.type.tensor_type.ClearField("shape")
            outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs]
            alone = helper.make_graph([self._graph.protos[node.name]], "node", inputs, outputs)
            self._sessions[node.name] = Runtime().session(model_like(self._graph.model, alone))
        return self._sessions[node.name].run(read, node.outputs)


def _shown(
    hook: Hook, site: Site, arrays: Mapping[str, Array], caller: Call | None
) -> dict[str, Array]:
    """Show some tensors, and give those to go on with."""
    answer = hook.see(site, Seen(arrays, caller))
    return {
        name: array if (other := answer.get(name)) is None else np.asarray(other, array.dtype, "C")
        for name, array in arrays.items()
    }
