"""`compare` and `assert_same`, and what the command line shares with them."""

import importlib.util
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from twinrun._case import Case
from twinrun._drivers.sides import Options, Progress, failure_finding, reference_fails
from twinrun._drivers.tapped.driver import Lockstep, SplitReference
from twinrun._errors import Disagreement, Unavailable, UsageError
from twinrun._report import Report, Verdict, agrees
from twinrun._spec import Spec, parse

CaseLike = Case | str | os.PathLike[str]

MOST_STEPS = 100_000


@dataclass(frozen=True)
class Candidate:
    name: str
    case: Case | Path | None  # None is the reference's own
    specs: tuple[Spec, ...] = ()


@dataclass(frozen=True)
class Request:
    """Everything about a comparison but its candidate, checked."""

    case: Case | Path
    reference: tuple[Spec, ...] = ()
    steps: int = 3
    seed: int = 0
    ignore: tuple[str, ...] = ()
    mapping: Mapping[str, str] = field(default_factory=dict)


def compare(
    case: CaseLike,
    candidate: CaseLike,
    *,
    steps: int = 3,
    seed: int = 0,
    reference: str | None = None,
    ignore: Iterable[str] = (),
    mapping: Mapping[str, str] | None = None,
) -> Report:
    """Run `case` and `candidate` in lockstep, and say whether they agree.

    Args:
        case: The reference: a `Case`, or the path of a case file.
        candidate: A variant such as "channels-last", another `Case`, or a case file.
        steps: How many steps to run.
        seed: Seeds the global generators before the model, each batch and each step.
        reference: A variant under which to run the reference.
        ignore: Globs of modules or tensors whose differences are not findings.
        mapping: From the reference's module paths to the candidate's, where matching fails.

    Raises:
        UsageError: The case, the variant or an argument is wrong.
    """
    request = make_request(case, steps, seed, reference, ignore, mapping)
    return report_on(request, make_candidate(candidate))


def assert_same(
    case: CaseLike,
    candidate: CaseLike,
    *,
    steps: int = 3,
    seed: int = 0,
    reference: str | None = None,
    ignore: Iterable[str] = (),
    mapping: Mapping[str, str] | None = None,
) -> Report:
    """`compare`, and raise `Disagreement` unless the verdict is identical or rounding."""
    __tracebackhide__ = True
    report = compare(
        case, candidate, steps=steps, seed=seed, reference=reference, ignore=ignore, mapping=mapping
    )
    if not agrees(report):
        raise Disagreement(report)
    return report


def make_request(
    case: Any, steps: Any, seed: Any, reference: Any, ignore: Any, mapping: Any
) -> Request:
    if not isinstance(case, Case | str | os.PathLike):
        raise UsageError(
            f"The case is a {type(case).__name__}. Pass twinrun.Case(model=..., batch=...), "
            "or the path of a case file."
        )
    for name, value, least, most in (("steps", steps, 1, MOST_STEPS), ("seed", seed, 0, 2**63 - 2)):
        if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
            raise UsageError(f"{name} is {value!r}. Give a whole number from {least} to {most:,}.")
    globs = (
        (ignore,) if isinstance(ignore, str) or not isinstance(ignore, Iterable) else tuple(ignore)
    )
    if not all(isinstance(glob, str) for glob in globs):
        raise UsageError(f'ignore is {ignore!r}. Give globs of paths, such as ["blocks.*.drop"].')
    mapping = {} if mapping is None else mapping
    if not isinstance(mapping, Mapping) or not all(
        isinstance(p, str) for pair in mapping.items() for p in pair
    ):
        raise UsageError(f'mapping is {mapping!r}. Give module paths, such as {{"ln1": "norm1"}}.')
    specs: tuple[Spec, ...] = ()
    if reference is not None:
        way = make_candidate(reference)
        if way.case is not None:
            raise UsageError(
                f"The reference is {way.name}, not a variant. The reference's case is the first "
                "argument."
            )
        specs = way.specs
    case = case if isinstance(case, Case) else Path(case)
    return Request(case, specs, int(steps), int(seed), globs, dict(mapping))


def make_candidate(candidate: Any) -> Candidate:
    if isinstance(candidate, Case):
        return Candidate("the candidate", candidate)
    if isinstance(candidate, os.PathLike):
        return Candidate(os.fspath(candidate), Path(candidate))
    if not isinstance(candidate, str):
        raise UsageError(
            f"The candidate is a {type(candidate).__name__}. Pass a variant such as "
            '"channels-last", a twinrun.Case, or the path of a case file.'
        )
    path, specs = parse(candidate)
    require_torch()
    from twinrun._frameworks.torch import variants

    for spec in specs:
        variants.make(spec)  # a misspelt variant is refused before anything runs
    return Candidate(candidate, path, specs)


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise UsageError("PyTorch is not installed. Install it with `pip install torch`.")


def report_on(request: Request, candidate: Candidate, progress: Progress | None = None) -> Report:
    try:
        return try_candidate(request, candidate, progress)
    except Unavailable as error:
        return Report(candidate=candidate.name, verdict=Verdict.INCONCLUSIVE, reason=str(error))


def try_candidate(
    request: Request, candidate: Candidate, progress: Progress | None = None, sweeping: bool = False
) -> Report:
    """Raises `Unavailable` if the candidate does not apply."""
    require_torch()
    from twinrun._frameworks.torch.sides import Unbuilt, open_sides

    options = Options(request.steps, request.ignore, request.mapping, progress)
    sides = partial(
        open_sides,
        request.case,
        candidate.case,
        request.reference,
        candidate.specs,
        request.seed,
        sweeping,
    )
    try:
        with suppress(SplitReference), sides() as (reference, other):
            return Lockstep(reference, other, options).report(candidate.name)
        mapping = {new: old for old, new in request.mapping.items()}
        with sides() as (reference, other):
            options = replace(options, mapping=mapping, swapped=True)
            return Lockstep(other, reference, options).report(candidate.name)
    except Unbuilt as error:
        if error.is_reference:
            reason = reference_fails(0, error.failure)
            return Report(candidate=candidate.name, verdict=Verdict.INCONCLUSIVE, reason=reason)
        return Report(
            candidate=candidate.name,
            verdict=Verdict.DIVERGED,
            reason="the comparison could go no further",
            findings=(failure_finding(0, error.failure),),
        )
