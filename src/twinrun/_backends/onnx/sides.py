"""The two sides of a comparison of model files, and their batches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from twinrun._backends.onnx import inputs
from twinrun._backends.onnx.dumping import OnnxDumper, quantizes
from twinrun._backends.onnx.files import read_model
from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._backends.onnx.protos import axes_of, graphs_in
from twinrun._backends.onnx.runtime import Runtime
from twinrun._backends.onnx.settings import RuntimeSettings
from twinrun._backends.onnx.side import OnnxSide, onnx_passes
from twinrun._backends.onnx.stepwise import Stepwise
from twinrun._backends.shared.inputs import describe, fit, read
from twinrun._backends.user_passes import PassesSettings, check_known
from twinrun._compare.graphs.names import pair_names
from twinrun._compare.sizes import shared_axes
from twinrun._errors import UsageError
from twinrun._graph import Arrays, Axes, Weights, switches
from twinrun._messages import Message, Note
from twinrun._side import Failed
from twinrun._spec import Spec
from twinrun._trace.store import digest

Given = Path | Mapping[str, Any] | None


@dataclass(frozen=True)
class Opened:
    reference: OnnxSide
    candidate: OnnxSide
    batches: Iterator[Arrays]
    axes: Axes  # that fit both
    notes: list[Message]

    def quantized(self, label: str) -> OnnxDumper | None:
        """Give the candidate as an engine, if it is quantized and the reference is not."""
        with suppress(Failed):  # a pass that raises is a finding, which the driver makes
            reference, candidate = self.reference.model(), self.candidate.model()
            # Following would pass over the branches that no batch takes.
            has_bodies = any(map(graphs_in, (*reference.graph.node, *candidate.graph.node)))
            if quantizes(candidate) and not (quantizes(reference) or has_bodies):
                return OnnxDumper(self.candidate, label)
        return None

    def new_weights(self) -> Weights | None:
        """Give the candidate's weights, unless they are bit for bit the reference's."""
        own, other = (
            OnnxGraph(side.model(), Runtime()).floats for side in (self.reference, self.candidate)
        )
        digests = [{digest(array) for _, array in each()} for each in (own, other)]
        return None if digests[0] == digests[1] else other

    def stepwise(self, batches: Sequence[Arrays]) -> Stepwise:
        return Stepwise(OnnxGraph(self.reference.model(), Runtime()), batches)


def open_files(
    case: Path,
    other: Path | None,
    specs: tuple[Sequence[Spec], Sequence[Spec]],
    given: Given,
    seed: int,
    steps: int,
) -> Opened:
    """Open two ONNX files as sides. `specs` are the reference's variants and the candidate's."""
    model = read_model(case)
    slots = inputs.signature(model, str(case))
    plain = _loadable(case, model)
    twin = model if other is None else read_model(other)
    if other is not None:
        _loadable(other, twin)
        if len(twin_slots := inputs.signature(twin, str(other))) > len(slots):
            raise UsageError(
                f"{other} takes {len(twin_slots)} inputs, and {case} only {len(slots)}. "
                "Make the file with more inputs the reference."
            )
    reference = _side(case, model, specs[0], False) if specs[0] else plain
    candidate = _side(other or case, twin, specs[1], other is None and not specs[0])
    graph = OnnxGraph(model, Runtime())
    axes = _shared_axes(graph, twin, candidate)
    slots = [replace(slot, shape=axes.get(slot.name)) for slot in slots]
    if given is None:
        batches = (inputs.draw(graph, slots, seed, step) for step in range(steps))
        first, source = inputs.draw(graph, slots, seed, 0), "inputs drawn from its signature"
        fix = "Pass real ones with --inputs."
        notes = [Note.RANDOM_VALUES(f"the inputs were drawn at random: {describe(first)}")]
    else:
        source = str(given) if isinstance(given, Path) else "inputs"
        first = fit(read(given) if isinstance(given, Path) else given, slots, source)
        batches, fix, notes = (batch for batch in [first]), "Check their shapes and values.", []
    try:
        plain.run(first)
    except Failed as error:
        raise UsageError(f"{case} does not run on {source}. {fix}\n{error}") from None
    return Opened(reference, candidate, batches, axes, notes if slots else [])


def _shared_axes(reference: OnnxGraph, model: onnx.ModelProto, candidate: OnnxSide) -> Axes:
    with suppress(Failed):  # a pass that raises is a finding, which the driver makes
        model = candidate.model()
    axes, names = axes_of(model), pair_names(OnnxGraph(model, Runtime()).inputs, reference.inputs)
    return shared_axes(axes_of(reference.model), {names[n]: axes[n] for n in names if n in axes})


def _loadable(path: Path, model: onnx.ModelProto) -> OnnxSide:
    side = OnnxSide(model, Runtime())
    try:
        side.session()
    except Failed as error:
        raise UsageError(
            f"{path} is damaged, or uses what this ONNX Runtime lacks. Export it again, or "
            f"install a newer onnxruntime.\n{error}"
        ) from None
    return side


def _side(path: Path, model: onnx.ModelProto, specs: Sequence[Spec], alone: bool) -> OnnxSide:
    runtime, user_passes, off = Runtime(), None, frozenset[str]()
    for spec in specs:
        if spec.name == "onnxruntime":
            runtime = Runtime.of(RuntimeSettings(spec))
        else:
            settings = PassesSettings(spec)
            user_passes = onnx_passes(settings.functions({}, str(path.parent)))
            check_known(spec.text, off := settings.off, user_passes.names)
    if runtime.off:
        known = OnnxSide(model, replace(runtime, level="all", off=frozenset())).passes()
        check_known("onnxruntime", runtime.off, switches(known))
    return OnnxSide(model, runtime.without(off), user_passes, needs_evidence=alone)
