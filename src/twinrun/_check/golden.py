"""Check a case against its golden trace, or write that trace."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from twinrun._backends.detection import backend_of
from twinrun._backends.shared.patching import whole_process
from twinrun._case import is_model_file
from twinrun._check.request import Request
from twinrun._compare.golden.comparing import compare
from twinrun._compare.golden.sketching import Sketching
from twinrun._compare.sides import Options, Stop, reference_fails
from twinrun._errors import Unavailable, UsageError, short_path
from twinrun._judge.verdict import inconclusive
from twinrun._opening import Opening
from twinrun._report import Report, agrees
from twinrun._side import Failed
from twinrun._trace import golden


def check(request: Request, path: Path, update: bool) -> tuple[Report, bool]:
    """Check a case against its golden trace, and say whether the file was written.

    One that agrees is left as it is.
    """
    if is_model_file(request.case):
        raise UsageError("A golden trace is for a case. Keep a model file's outputs instead.")
    backend, opening = backend_of(request.case), Opening(request.case, "the case", request.seed)
    old, name = None, short_path(str(path))
    with suppress(*[golden.Unreadable] * update):
        old = golden.read(path)
    try:
        with whole_process(), backend.open(opening) as side:
            driver = Sketching(side, Options(request.steps))
            new = driver.golden(request.seed)
    except Stop as stop:
        return inconclusive(stop.reason, name), False
    except Unavailable as error:
        return inconclusive(error.message, name), False
    except Failed as error:
        return inconclusive(reference_fails(0, error.failure), name), False
    report = old and compare(old, new, driver.unsound, side.structure, request.ignore)
    if report and (agrees(report) or not update):
        return replace(report, candidate=name), False
    golden.write(new, path)
    report = compare(new, new, driver.unsound, side.structure, request.ignore)
    return replace(report, candidate=name), True
