"""Run one candidate, whatever kind of case it belongs to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from twinrun._backends.detection import backend_of
from twinrun._case import Case, is_model_file
from twinrun._check import dumps, model_files
from twinrun._check.planner import Planner
from twinrun._check.request import Candidate, Request, settings_of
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
    if not request.python and (variables := _environment(request, candidate)):
        return _over_there(request, candidate, progress, sweeping, variables)
    if is_model_file(request.case) and not request.python:
        return model_files.check(request, candidate, options)
    run = _over_there if request.python else try_candidate
    alone = partial(run, progress=progress, sweeping=sweeping)
    return Planner(request, candidate, options, sweeping).check(alone)


def _environment(request: Request, candidate: Candidate) -> dict[str, str]:
    ways = (request.case, request.reference), (candidate.case or request.case, candidate.specs)
    backends = ((backend_of(case), specs) for case, specs in ways if specs)
    made = (settings_of(b, spec) for b, specs in backends if b.is_installed for spec in specs)
    return {name: value for variant in made for name, value in variant.environment().items()}


def _over_there(
    request: Request,
    candidate: Candidate,
    progress: Progress | None,
    sweeping: bool,
    variables: Mapping[str, str] | None = None,
) -> Report:
    """Run both sides in the other Python, or in a fresh process of this one."""
    from twinrun._check.remote.process import started
    from twinrun._check.remote.wire import Gone, Lent

    if request.python and Case in (type(request.case), type(candidate.case)):
        raise UsageError("Another Python can run only a case file. Write the case as one.")
    there = replace(request, python=None, shared=None)
    arguments = there, candidate, progress and Lent(progress), sweeping
    with started(request.python, variables) as process:
        try:
            report: Report = process.peer.call(None, "apply", try_candidate, *arguments)
        except Gone:
            why = f"it cannot run in {request.python or 'a fresh process'}: {process.last_words()}"
            raise Unavailable(Reason.CANNOT_RUN(why)) from None
    return report


def passes_of(request: Request, candidate: Candidate) -> Sequence[Pass]:
    """List a candidate's passes. Raises `Unavailable` if it cannot run."""
    if is_model_file(request.case):
        return model_files.passes(request, candidate)
    return Planner(request, candidate, Options(steps=1)).passes()
