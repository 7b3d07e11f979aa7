"""`compare`, and the assertions. What they need is imported at the first call."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from twinrun import _testing
from twinrun._case import Case
from twinrun._errors import Disagreement, NothingCompared, Unavailable, UsageError, error_in
from twinrun._messages import Reason
from twinrun._report import Finding, Phase, Report, agrees, module_name, with_detail

__tracebackhide__ = True  # pytest leaves this module's frames out of a failure

CaseLike = Case | str | os.PathLike[str]
CandidateLike = CaseLike | Callable[..., Any] | Sequence[str | Callable[[Any], Any]]
Inputs = Mapping[str, Any] | str | os.PathLike[str]


def compare(
    case: CaseLike,
    candidate: CandidateLike,
    *,
    steps: int = 3,
    seed: int = 0,
    reference: str | None = None,
    ignore: Iterable[str] = (),
    mapping: Mapping[str, str] | None = None,
    inputs: Inputs | None = None,
    python: str | os.PathLike[str] | None = None,
) -> Report:
    """Run `case` and `candidate` in lockstep, and say whether they agree.

    Args:
        case: The reference: a `Case`, or the path of a case file or a model file.
        candidate: A variant such as "channels-last", another `Case`, a file, or a list of passes.
            If the case is a function, also another function of the same inputs.
        steps: How many steps to run.
        seed: Seeds the global generators before the model, each batch and each step.
        reference: A variant under which to run the reference.
        ignore: Globs of modules or tensors whose differences are not findings.
        mapping: From the reference's module paths to the candidate's, where matching fails.
        inputs: For a model file: arrays by name, or a file of them.
        python: Another Python, in which the candidate runs. Its case must be a file.

    Raises:
        UsageError: The case, the variant or an argument is wrong.
    """
    return _run(
        case, candidate, (steps, seed, reference, ignore, mapping, inputs, python), asserts=False
    )


def assert_same(
    case: CaseLike,
    candidate: CandidateLike,
    *,
    steps: int = 3,
    seed: int = 0,
    reference: str | None = None,
    ignore: Iterable[str] = (),
    mapping: Mapping[str, str] | None = None,
    inputs: Inputs | None = None,
    python: str | os.PathLike[str] | None = None,
) -> Report:
    """Run `case` and `candidate` in lockstep, and fail unless they agree.

    It takes the arguments of `compare`, and gives its report.

    Raises:
        Disagreement: The verdict is neither identical nor rounding.
        UsageError: The case, the variant or an argument is wrong.
    """
    report = _run(
        case, candidate, (steps, seed, reference, ignore, mapping, inputs, python), asserts=True
    )
    if not agrees(report):
        raise Disagreement(report)
    return report


def assert_diverges(
    case: CaseLike,
    candidate: CandidateLike,
    *,
    phase: str | None = None,
    where: str | None = None,
    raises: str | None = None,
    steps: int = 3,
    seed: int = 0,
    reference: str | None = None,
    ignore: Iterable[str] = (),
    mapping: Mapping[str, str] | None = None,
    inputs: Inputs | None = None,
    python: str | os.PathLike[str] | None = None,
) -> Report:
    """Run `case` and `candidate` in lockstep, and fail unless they diverge.

    It takes the arguments of `compare` and the three below, and gives the report.

    Args:
        phase: Some finding must be in this phase.
        where: That finding must be in this module; "" is the model itself.
        raises: In that finding the candidate must fail where the case runs, with an error whose
            type and message hold this regular expression. "" takes any error.
    """
    if phase is not None and phase not in [*Phase]:
        raise UsageError(f"phase is {phase!r}. Choose from {', '.join(Phase)}.")
    try:
        pattern = None if raises is None else re.compile(raises)
    except (re.error, TypeError) as error:
        fix = 'Give a regular expression, such as "RuntimeError".'
        raise UsageError(f"raises is {raises!r}: {error}. {fix}") from None

    def fits(finding: Finding) -> bool:
        error = None if finding.exception is None else error_in(finding.exception)
        fails = not pattern or (error is not None and bool(pattern.search(error)))
        return phase in (None, finding.phase) and where in (None, finding.where) and fails

    report = _run(
        case, candidate, (steps, seed, reference, ignore, mapping, inputs, python), asserts=True
    )
    if not any(map(fits, report.findings)):
        wanted = "diverge" if raises is None else f"fail with {raises!r}" if raises else "fail"
        wanted += "" if phase is None else f" in the phase {str(phase)!r}"
        wanted += "" if where is None else f" in {module_name(where)}"
        raise Disagreement(report, f"It was expected to {wanted}.")
    return report


def _run(case: CaseLike, given: CandidateLike, options: tuple[Any, ...], asserts: bool) -> Report:
    from twinrun._backends.shared.patching import whole_process
    from twinrun._check.request import is_another_backends, make_candidate, make_request
    from twinrun._check.running import try_candidate
    from twinrun._judge.verdict import inconclusive

    outcomes = _testing.current
    try:
        with whole_process():
            request = make_request(case, *options)
            if (
                outcomes.sweeping
                and isinstance(given, str)
                and is_another_backends(given, request.case)
            ):
                why = Reason.CANNOT_RUN("it is a variant of another framework's")
                raise outcomes.decline(inconclusive(why, given))
            candidate = make_candidate(given, request.case)
            report = try_candidate(request, candidate, sweeping=outcomes.sweeping)
    except UsageError as error:
        raise error.with_traceback(None) from None
    except Unavailable as error:
        report = inconclusive(error.message, candidate.name)
        has_variants = candidate.specs or request.reference
        if asserts and has_variants and not isinstance(error, NothingCompared):
            raise outcomes.decline(report) from None
    outcomes.judged += asserts
    return with_detail(report, call=_call_text(case, given, options))


def _call_text(case: CaseLike, given: CandidateLike, options: tuple[Any, ...]) -> str:
    """Objects stand in it by the names of their arguments."""

    def shown(value: Any, name: str) -> str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        is_plain = isinstance(value, str | int) or name in ("ignore", "mapping")
        return repr(value) if is_plain else name

    words = [shown(case, "case"), shown(given, "candidate")]
    for (name, default), value in zip((compare.__kwdefaults__ or {}).items(), options, strict=True):
        words += [] if value is default else [f"{name}={shown(value, name)}"]
    return f"twinrun.compare({', '.join(words)})"
