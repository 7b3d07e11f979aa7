"""Run one candidate, whatever kind of case it belongs to."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from twinrun._backends.detection import backend_of
from twinrun._case import Case, is_model_file
from twinrun._check import dumps, model_files
from twinrun._check.planner import Planner
from twinrun._check.request import Candidate, Request
from twinrun._compare.sides import Options, Progress
from twinrun._errors import Unavailable, UsageError
from twinrun._graph import Pass
from twinrun._judge.verdict import inconclusive
from twinrun._messages import Reason
from twinrun._report import Report


def report_on(request: Request, candidate: Candidate, progress: Progress | None = None) -> Report:
    try:
        return try_candidate(request, candidate, progress)
    except Unavailable as error:
        return inconclusive(error.message, candidate.name)


def try_candidate(
    request: Request, candidate: Candidate, progress: Progress | None = None, sweeping: bool = False
) -> Report:
    """Check one candidate. Raises `Unavailable` if it does not apply."""
    options = Options(request.steps, request.ignore, request.mapping, progress)
    if dumps.is_followed(candidate):
        return dumps.check(request, candidate, options)
    if request.python and not backend_of(request.case).is_installed:
        return _over_there(request, candidate, progress, sweeping)
    if is_model_file(request.case) and not request.python:
        return model_files.check(request, candidate, options)
    run = _over_there if request.python else try_candidate
    alone = partial(run, progress=progress, sweeping=sweeping)
    return Planner(request, candidate, options, sweeping).check(alone)


def _over_there(
    request: Request, candidate: Candidate, progress: Progress | None, sweeping: bool
) -> Report:
    """Run both sides in the other Python."""
    from twinrun._check.remote.process import started
    from twinrun._check.remote.wire import Gone, Lent

    if isinstance(request.case, Case) or isinstance(candidate.case, Case):
        raise UsageError("Another Python can run only a case file. Write the case as one.")
    there = replace(request, python=None, shared=None)
    arguments = there, candidate, progress and Lent(progress), sweeping
    with started(request.python) as process:
        try:
            report: Report = process.peer.call(None, "apply", try_candidate, *arguments)
        except Gone:
            raise Unavailable(
                Reason.CANNOT_RUN(f"it cannot run in {request.python}: {process.last_words()}")
            ) from None
    return report


def passes_of(request: Request, candidate: Candidate) -> Sequence[Pass]:
    """List a candidate's passes. Raises `Unavailable` if it cannot run."""
    if is_model_file(request.case):
        return model_files.passes(request, candidate)
    return Planner(request, candidate, Options(steps=1)).passes()
