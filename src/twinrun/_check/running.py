"""Run one candidate, whatever kind of case it belongs to."""

from collections.abc import Sequence

from twinrun._case import is_model_file
from twinrun._check import model_files
from twinrun._check.request import Candidate, Request, require_torch
from twinrun._drivers.sides import Options, Progress
from twinrun._errors import Unavailable
from twinrun._graph import Pass
from twinrun._report import Report, Verdict


def report_on(request: Request, candidate: Candidate, progress: Progress | None = None) -> Report:
    try:
        return try_candidate(request, candidate, progress)
    except Unavailable as error:
        return Report(candidate=candidate.name, verdict=Verdict.INCONCLUSIVE, reason=str(error))


def try_candidate(
    request: Request, candidate: Candidate, progress: Progress | None = None, sweeping: bool = False
) -> Report:
    """Raises `Unavailable` if the candidate does not apply."""
    options = Options(request.steps, request.ignore, request.mapping, progress)
    if is_model_file(request.case):
        return model_files.check(request, candidate, options)
    require_torch()
    from twinrun._check import torch_cases

    return torch_cases.check(request, candidate, options, sweeping)


def passes_of(request: Request, candidate: Candidate) -> Sequence[Pass]:
    """Raises `Unavailable` if the candidate cannot run."""
    if is_model_file(request.case):
        return model_files.passes(request, candidate)
    require_torch()
    from twinrun._check import torch_cases

    return torch_cases.passes(request, candidate)
