"""Checks in which the reference follows an engine, and the inputs for one that writes a dump."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from twinrun._backends import openvino
from twinrun._backends.detection import backend_of
from twinrun._backends.dumps import DumpSettings
from twinrun._backends.llama_cpp import LlamaDumper
from twinrun._backends.onnx.settings import RuntimeSettings
from twinrun._backends.openvino import OpenVinoSettings
from twinrun._backends.registry import TORCH
from twinrun._case import check_file, is_engine_file, is_model_file
from twinrun._check import comparisons
from twinrun._check.request import FOLLOWED, Candidate, Request
from twinrun._check.way import Way
from twinrun._compare import paths
from twinrun._compare.dumps import driver
from twinrun._compare.dumps.boundaries import Boundaries
from twinrun._compare.dumps.following import FORWARD
from twinrun._compare.lockstep.hooks import Recorder
from twinrun._compare.sides import Options, reference_fails
from twinrun._dump import Dumper
from twinrun._errors import Unavailable, UsageError
from twinrun._judge.verdict import Unseen, inconclusive, with_unseen
from twinrun._messages import Note, Reason
from twinrun._opening import Unbuilt
from twinrun._report import Report, add_notes, agrees
from twinrun._side import Array, Failed, Side
from twinrun._trace.store import Store


def _check_case(request: Request) -> None:
    if is_model_file(request.case) or backend_of(request.case) != TORCH or request.python:
        raise UsageError(
            "This candidate is compared with a PyTorch case, in this Python. Write one."
        )
    way = Way(TORCH, request.case, request.reference)
    if others := [spec.text for spec in way.specs if spec not in way.hooked or way.ranks]:
        raise UsageError(f"{others[0]} cannot be the reference here. Check it by itself.")
    TORCH.require()


def _open(request: Request, stack: ExitStack) -> Side:
    _check_case(request)
    from twinrun._backends.torch.sides import open_side

    return stack.enter_context(open_side(request.case, request.reference, request.seed, True))


def is_followed(candidate: Candidate) -> bool:
    """Whether it is a dump, or is run by OpenVINO or llama.cpp."""
    return is_engine_file(candidate.case) or any(spec.name in FOLLOWED for spec in candidate.specs)


def merged(side: Side, dumper: Dumper, request: Request, options: Options) -> Report:
    return comparisons.conclude(driver.compare(side, dumper, options), request, "")


def follow(request: Request, dumper: Dumper, options: Options) -> Report:
    """Judge an engine beside the request's PyTorch case."""
    with ExitStack() as stack:
        try:
            return merged(_open(request, stack), dumper, request, options)
        except Unbuilt as error:
            return inconclusive(reference_fails(0, error.failure))


def untrained(report: Report, options: Options) -> Report:
    """Withhold agreement from a candidate that trains, since only its forward pass was judged."""
    if paths.matches("training", options.ignore):
        return report
    return with_unseen(report, Unseen("training", "a black box or a quantized model only infers"))


def check(request: Request, candidate: Candidate, options: Options) -> Report:
    file, spec = candidate.case, next(iter(candidate.specs), None)
    suffix = file.suffix.lower() if is_engine_file(file) else None
    is_lone = not (file and spec) or (suffix == ".xml" and spec and spec.name == "openvino")
    if candidate.specs[1:] or not is_lone:
        raise UsageError(f"{candidate.name}: this candidate is joined with nothing. Name it alone.")
    _check_case(request)
    with ExitStack() as stack:
        dumper: Dumper
        if spec and spec.name == "dump":
            dump, options = DumpSettings(spec).open(stack), replace(options, steps=1)
            dumper = lambda step, inputs: dump  # noqa: E731
        elif isinstance(file, Path) and suffix == ".gguf":
            check_file(file)
            dumper = LlamaDumper(file)
        else:
            model = openvino.read(file) if isinstance(file, Path) else _converted(request)
            precision = OpenVinoSettings(spec).precision if spec else None
            return _by_openvino(request, model, candidate.name, precision, options)
        return replace(follow(request, dumper, options), candidate=candidate.name)


def _by_openvino(
    request: Request, model: object, name: str, precision: str | None, options: Options
) -> Report:
    """A model that agrees in 16 bits runs in float32 too, where a faint fault cannot hide."""
    dumper = openvino.OpenVinoDumper(model, name, precision)
    report = follow(request, dumper, options)
    if agrees(report) and dumper.runs_in != "float32":
        dumper, narrow = openvino.OpenVinoDumper(model, name, "float32"), dumper.runs_in
        wide = follow(request, dumper, replace(options, steps=1))
        if wide.findings or wide.coverage.unseen:
            why = f"this was measured with precision=float32, since {narrow}'s rounding hides it"
            report = add_notes(wide, Note.NARROW_TYPE(why))
    return replace(report, candidate=name)


def of_onnx_file(
    request: Request, way: Way, options: Options, by_outputs: Callable[[], Report]
) -> Report:
    """Judge someone else's file by its outputs, and follow it to place a fault.

    Only following can tell what a quantized file must lose.
    """
    report = by_outputs()
    is_quantized = report.reason_code == Reason.QUANTIZED
    first = next(iter(report.findings), None)
    is_unplaced = first and not (first.where or first.passes or first.exception)
    if not (is_quantized or is_unplaced):
        return report
    from twinrun._backends.onnx import dumping

    assert way.file
    settings = next(map(RuntimeSettings, way.named("onnxruntime")), None)
    request = replace(request, reference=way.hooked, dot=None, repro=None)
    followed = follow(request, dumping.of_file(way.file, settings), options)
    if is_quantized:
        return followed
    placed = [finding for finding in followed.findings if finding.where]
    if not (first and placed and placed[0].step <= first.step):
        return report
    findings = replace(placed[0], settings=first.settings), *placed[1:]
    return replace(report, findings=findings, reason=followed.reason, detail=followed.detail)


def _converted(request: Request) -> object:
    from twinrun._backends.torch.sides import open_model

    openvino.require()
    try:
        with open_model(request.case, request.seed) as (model, inputs):
            return openvino.convert(model, inputs)
    except Failed as error:
        raise Unavailable(reference_fails(0, error.failure)) from None


def _inputs(request: Request) -> dict[str, Array]:
    with ExitStack() as stack:
        store, hook = Store(), Recorder(Store())
        try:
            side = _open(request, stack)
            state, batch = side.start(store.keep), side.batch(0, store.keep)
            failure = side.run(0, state, batch, FORWARD, hook).failure
        except (Unbuilt, Failed) as error:
            failure = error.failure
    if not (inputs := Boundaries(hook.trace).inputs()):
        raise UsageError(f"The case gives its model no tensor. {failure.text if failure else ''}")
    return inputs


def write_inputs(request: Request, path: Path) -> dict[str, Array]:
    if path.exists():
        raise UsageError(f"{path} exists, and would be overwritten. Name a new file or folder.")
    if path.suffix not in ("", ".npz", ".safetensors"):
        raise UsageError(
            f"{path} is no .npz or .safetensors. Name one, or a folder for .npy files."
        )
    arrays = _inputs(request)
    try:
        if path.suffix == ".npz":
            np.savez(path, allow_pickle=False, **arrays)
        elif path.suffix:
            from safetensors.numpy import save

            path.write_bytes(save(arrays))
        else:
            path.mkdir()
            for name, array in arrays.items():
                np.save(path / f"{name.replace('/', '.')}.npy", array)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
    return arrays
