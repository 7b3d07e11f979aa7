"""Checks whose case is an ONNX file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from twinrun._backends.onnx.settings import missing
from twinrun._case import check_file, is_model_file
from twinrun._check import dumps
from twinrun._check.extras import with_extras
from twinrun._check.request import Candidate, Request
from twinrun._compare.dumps.unread import with_unread
from twinrun._compare.graphs.driver import Graphs
from twinrun._compare.sides import Options
from twinrun._errors import UsageError
from twinrun._graph import Pass
from twinrun._messages import Reason
from twinrun._report import Report, add_notes, agrees

if TYPE_CHECKING:
    from twinrun._backends.onnx.sides import Opened

VARIANTS = ("onnxruntime:basic", "onnxruntime:extended", "onnxruntime:all")


def _open(request: Request, candidate: Candidate) -> "Opened":
    case, other = request.case, candidate.case
    assert isinstance(case, Path)
    if fix := missing("onnx", "onnxruntime"):
        raise UsageError(f"{case} needs ONNX support: {fix}.")
    from twinrun._backends.onnx.sides import open_files

    if other is not None and not is_model_file(other):
        raise UsageError(
            f"{case} is an ONNX model and {candidate.name} is not. "
            "To compare the two, make the Python case the first."
        )
    for spec in (*request.reference, *candidate.specs):
        if spec.name not in ("onnxruntime", "passes") or "dynamic" in spec.options:
            raise UsageError(
                f"{spec.text!r} is for PyTorch cases. Check {case} against onnxruntime[:LEVEL], "
                "passes:MODULE.LIST or another .onnx file."
            )
    if request.mapping:
        raise UsageError("A map is for Python cases. The tensors of ONNX models pair themselves.")
    if isinstance(other, Path):
        check_file(other)
    specs = request.reference, candidate.specs
    twin = other if isinstance(other, Path) else None
    return open_files(case, twin, specs, request.inputs, request.seed, request.steps)


def check(request: Request, candidate: Candidate, options: Options) -> Report:
    opened = _open(request, candidate)
    batches = iter(listed := [*opened.batches])
    if dumper := opened.quantized(candidate.name):
        steps = replace(options, steps=len(listed))
        report = dumps.merged(opened.stepwise(listed), dumper, request, steps)
        if report.reason_code != Reason.REFERENCE_FAILS:  # as where nodes hand on a sequence
            return add_notes(replace(report, candidate=candidate.name), *opened.notes)
    driver = Graphs(opened.reference, opened.candidate, batches, opened.axes, options)
    report = add_notes(driver.report(candidate.name), *opened.notes)
    if agrees(report) and (weights := opened.new_weights()):
        report = with_unread(report, opened.stepwise(listed), weights, options)
    return with_extras(report, driver, request)


def passes(request: Request, candidate: Candidate) -> Sequence[Pass]:
    return _open(request, candidate).candidate.passes()
