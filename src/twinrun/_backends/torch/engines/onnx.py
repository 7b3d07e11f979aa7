"""Engines that run a model in ONNX Runtime: exported here, or from the user's file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, fx

from twinrun._backends.onnx import scripts as onnx_scripts
from twinrun._backends.onnx import wide
from twinrun._backends.onnx.files import read_model
from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._backends.onnx.listing import fill
from twinrun._backends.onnx.protos import axes_of, cast, narrow_type
from twinrun._backends.onnx.runtime import Runtime
from twinrun._backends.onnx.side import OnnxSide
from twinrun._backends.shared.inputs import implied
from twinrun._backends.torch import arrays, private, trees
from twinrun._backends.torch.engines.base import Invocation, signature, weights_digest
from twinrun._backends.torch.engines.export import (
    Export,
    Flat,
    capturing,
    distinct_tensors,
    free_axes,
    inputs_of,
    rebuilt,
    unwrapped,
)
from twinrun._backends.user_passes import UserPasses
from twinrun._compare import paths
from twinrun._compare.graphs.names import output_notes, pair_outputs
from twinrun._errors import CannotRun, NoEffect, UsageError
from twinrun._graph import Arrays, Float64, Node, Pass
from twinrun._listing import Listing
from twinrun._report import count
from twinrun._side import Failed

FOLDING, KERNELS = "exporter-optimizer", "runtime-kernels"
_SCRIPT = """
import onnxruntime

{session}

class Tensors(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        return tensors(self.module(*inputs))


def candidate(module):
    def run(*inputs):
        model = Tensors(module).eval()
        program = torch.onnx.export(model, inputs, dynamo=True, optimize={optimize}, verbose=False)
        made = session(program.model_proto.SerializeToString(), {settings})
        given = {{v.name: t.detach().numpy() for v, t in zip(made.get_inputs(), tensors(inputs))}}
        return [torch.from_numpy(array) for array in made.run(None, given)]

    return run
"""


@dataclass(frozen=True)
class _Exported:
    side: OnnxSide
    flat: Flat


class OnnxExport(Export):
    float64 = Float64.ROUNDED
    for_inference = True
    shares_draws = False

    def __init__(
        self, runtime: Runtime, user_passes: "UserPasses[Any] | None", dynamic: bool
    ) -> None:
        super().__init__(runtime.off, user_passes, dynamic)
        self._runtime = runtime
        self._side: OnnxSide | None = None
        self._tables: dict[Any, Any] = {}  # a user may register operators between two checks

    def call(self, invocation: Invocation) -> Any:
        return super().call(invocation) if self.aim.parts is not None else self._whole(invocation)

    def _run_piece(self, piece: fx.GraphModule, inputs: tuple[Any, ...]) -> Any:
        return self._whole(Invocation(piece, "", inputs, {}))

    def _whole(self, invocation: Invocation) -> Any:
        with private.no_modes():
            exported, inputs = self._exported(invocation, not self._dynamic), inputs_of(invocation)
            axes = list(axes_of(exported.side.model()).values())
            lengths = (
                zip(free, t.shape, strict=False) for free, t in zip(axes, inputs, strict=False)
            )
            if all(isinstance(axis, str) or axis == n for both in lengths for axis, n in both):
                self._note_axes(inputs, axes)
            else:  # the exporter could not free that axis, and says so
                exported = self._exported(invocation, shapes=True)
            names = [value.name for value in exported.side.model().graph.input]
            given = dict(zip(names, inputs, strict=True))
            outputs = self._outputs(exported.side, given, invocation.path)
            return exported.flat.output(list(outputs.values()))

    def _exported(self, invocation: Invocation, shapes: bool) -> _Exported:
        """The weights are part of the file. Only the first export and the latest are kept."""
        known: dict[object, _Exported] = self._cached(("onnx", signature(invocation, shapes)), dict)
        if (weights := weights_digest(invocation.module, torch.float32)) not in known:
            for later in list(known)[1:]:
                del known[later]
            known[weights] = self._to_onnx(invocation)
        return known[weights]

    def _to_onnx(self, invocation: Invocation) -> _Exported:
        flat, inputs = Flat(invocation), inputs_of(invocation)
        with capturing("the ONNX exporter"), private.onnx_tables_kept(self._tables):
            program = torch.onnx.export(
                flat,
                inputs,
                dynamic_shapes=free_axes(inputs) if self._dynamic else None,
                dynamo=True,
                optimize=FOLDING not in self.off,
                verbose=False,
            )
            assert program is not None
            model = program.model_proto
        return _Exported(self._open(model), flat)

    def _open(self, model: onnx.ModelProto) -> OnnxSide:
        try:
            OnnxSide(model, replace(self._runtime, level="disable")).session()
        except Failed as error:
            raise CannotRun(f"ONNX Runtime refuses the model\n{error}") from None
        return OnnxSide(model, self._runtime.without(self.off), self._own)

    def _outputs(self, side: OnnxSide, inputs: dict[str, Tensor], path: str) -> dict[str, Tensor]:
        self._side = side
        device = next((tensor.device for tensor in inputs.values()), None)
        given = {name: arrays.to_array(tensor) for name, tensor in inputs.items()}
        if self.upcast or KERNELS in self.off:
            made = self._by_reference(side, given)
        else:
            made = side.run(cast(side.model(), given))
            if self.listing:
                self._list(self.listing, side, cast(side.model(), given))
        if self.aim.watch:
            before, after = OnnxGraph(side.model(), Runtime()).nodes, side.graph().nodes
            self.drawn = self._named(before, before, path), self._named(after, before, path)
        return {name: arrays.new_tensor(array).to(device) for name, array in made.items()}

    def _list(self, listing: Listing, side: OnnxSide, given: Arrays) -> None:
        """List the graph that really runs, which is the optimized one."""
        try:
            made = (graph := side.graph()).run(given)
        except Failed:  # a provider that compiles its nodes cannot save them
            made = (graph := OnnxGraph(side.model(), Runtime())).run(given)
        fill(listing, graph, tensors := {**given, **made})
        # A listing has only a loop's first round, and a later one may take another branch.
        left = [name for name, is_taken in listing.branches.items() if not is_taken]
        for name, node in graph.protos.items():
            if node.op_type != "If" and any(value.startswith(f"{name}/body/") for value in left):
                ran = wide.bodies_run(graph.model, name, node, {**graph.constants, **tensors})
                listing.branches |= dict.fromkeys(ran.intersection(left), True)

    def _by_reference(self, side: OnnxSide, given: Arrays) -> Arrays:
        graph = OnnxGraph(side.model(), Runtime())
        narrow = graph.cast(given)
        real = {**narrow, **graph.run(narrow)}
        run = wide.evaluate(
            graph.model, graph.protos, graph.constants, given, real, doubt=KERNELS not in self.off
        )
        made, self.upcasted_all = run.tensors, not run.not_upcasted
        if self.listing:
            fill(self.listing, graph, {**real, **made} if self.upcast else real, not self.upcast)
        found = {name: made.get(name, wide.upcast(real[name])) for name in graph.outputs}
        return found if self.upcast else {n: a.astype(real[n].dtype) for n, a in found.items()}

    def _named(self, nodes: Sequence[Node], sources: Sequence[Node], path: str) -> list[Node]:
        """A fused node has no module, and takes that of the node whose output it makes."""
        modules = {name: node.module for node in sources for name in node.outputs}
        found = [(node, node.module or modules.get(node.outputs[0])) for node in nodes]
        return [
            replace(node, module=inner and unwrapped(path, inner, "model")) for node, inner in found
        ]

    def explains(self, error: BaseException) -> bool:
        return isinstance(error, Failed) and error.failure.unsupported

    def passes(self) -> Sequence[Pass]:
        return [
            Pass(FOLDING, FOLDING not in self.off, "the exporter's own folding and rewriting"),
            *(self._side.passes() if self._side else ()),
            Pass(KERNELS, KERNELS not in self.off, "without them, ONNX's reference evaluator runs"),
        ]

    def suspects(self) -> Iterator[Sequence[str]]:
        tried: Sequence[str] = []
        for tried in self._side.suspects() if self._side else ():
            yield tried
        yield [FOLDING, KERNELS, *tried]

    def advice(self, passes: Sequence[str]) -> Sequence[str]:
        rest = [name for name in passes if name not in (FOLDING, KERNELS)]
        lines = self._side.advice(rest) if self._side else []
        if FOLDING in passes:
            lines.append("the exporter's optimizer is at fault; export with optimize=False")
        if KERNELS in passes:
            lines.append("a kernel of ONNX Runtime is at fault: ONNX's reference evaluator agrees")
        return lines or [
            "the exporter is at fault: its graph differs with every optimizer off, and in ONNX's "
            "reference evaluator too"
        ]

    def evidence(self) -> str:
        if self._side is None:
            raise NoEffect("the model was never called")
        self._side.passes()
        nodes = count(len(self._side.model().graph.node), "node")
        return "; ".join([f"an ONNX model of {nodes} ran", *self._side.evidence()])

    def _transformed(self, graph: fx.GraphModule) -> fx.GraphModule:
        return graph  # the user's passes work on the ONNX model

    def _script(self) -> str | None:
        settings = onnx_scripts.settings(self._runtime)
        source = _SCRIPT.format(
            session=onnx_scripts.SESSION, optimize=FOLDING not in self.off, settings=settings
        )
        return None if self._own else source


class OnnxFile(OnnxExport):
    """A file that was exported elsewhere. Inputs and outputs go by name, or else in order."""

    def __init__(self, path: Path, runtime: Runtime, user_passes: "UserPasses[Any] | None") -> None:
        super().__init__(runtime, user_passes, dynamic=False)
        self._path, self._model = path, read_model(path)
        self._graph = OnnxGraph(self._model, Runtime())
        self.quantized = any(node.quantizes for node in self._graph.nodes)
        self.weights = self._graph.floats
        narrow = narrow_type(self._model)
        self.precision = None if narrow is None else narrow.name

    def call(self, invocation: Invocation) -> Any:
        side: OnnxSide = self._cached("file", lambda: self._open(self._model))
        names = self._graph.inputs
        by_name = {leaf.slot: leaf.value for leaf in trees.leaves(invocation.kwargs)}
        if "input_ids" in by_name and not by_name.keys() >= set(names):
            assumed = implied({"input_ids": arrays.to_array(by_name["input_ids"].cpu())})
            by_name = {name: arrays.as_tensor(array) for name, array in assumed.items()} | by_name
        tensors = (
            [by_name[n] for n in names] if by_name.keys() >= set(names) else inputs_of(invocation)
        )
        if len(tensors) != len(names):
            raise UsageError(
                f"{self._path} takes {', '.join(names)}, and the batch holds "
                f"{count(len(tensors), 'tensor')}. Give the inputs as a dict with those names."
            )
        axes = axes_of(side.model())
        self._note_axes(tensors, (axes.get(name, ()) for name in names))
        with private.no_modes():
            try:
                outputs = self._outputs(side, dict(zip(names, tensors, strict=True)), "")
            except Failed as error:
                # The runtime uses that code also for a node that refuses its tensors.
                if "INVALID_ARGUMENT" not in str(error) or "while running" in str(error):
                    raise
                raise UsageError(f"The case's batch does not fit {self._path}.\n{error}") from None
            return self._as_returned(invocation.plainly(), outputs)

    def _as_returned(self, template: Any, outputs: dict[str, Tensor]) -> Any:
        """The file's outputs in the places of the model's."""
        leaves = [x for x in trees.leaves(template, everything=True) if isinstance(x.value, Tensor)]
        slots = {id(tensor): slot for slot, tensor, _ in reversed(leaves)}  # one may come twice
        reference = {slots[id(tensor)]: tensor for tensor in distinct_tensors(template)}
        names = {
            first: [n for s, t, _ in leaves if t is tensor for n in _names_of(s, template)]
            for first, tensor in reference.items()
        }
        paired = pair_outputs(outputs, reference, names.__getitem__)
        self.notes = output_notes(list(outputs), list(reference), paired)
        given = {slot: outputs[name] for name, slot in paired.items()}
        self.lacking = {s: names[slots[id(t)]] for s, t, _ in leaves if slots[id(t)] not in given}
        # An output that the file lacks is left empty, and so is found, or ignored by its name.
        return rebuilt(template, [given.get(slot, t.new_empty(0)) for slot, t in reference.items()])

    def advice(self, passes: Sequence[str]) -> Sequence[str]:
        if passes:
            return super().advice(passes)
        return [
            f"the graph or the weights in {self._path} differ from the model's; to place a fault "
            "of the exporter, check against onnxruntime"
        ]


def _names_of(slot: str, output: Any) -> list[str]:
    """What a file may call the tensor in a slot of a model's output, the fullest name first."""
    fields = {str(number): name for number, name in enumerate(getattr(output, "_fields", ()))}
    first, dot, rest = slot.partition(".")
    return [fields.get(first, first) + dot + rest, paths.last(slot)]
