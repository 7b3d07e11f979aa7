"""`compare` and `assert_same`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from twinrun._case import Case
from twinrun._check.request import make_candidate, make_request
from twinrun._check.running import report_on
from twinrun._errors import Disagreement
from twinrun._report import Report, agrees

CaseLike = Case | str | os.PathLike[str]
CandidateLike = CaseLike | Sequence[str | Callable[[Any], Any]]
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
) -> Report:
    """Run `case` and `candidate` in lockstep, and say whether they agree.

    Args:
        case: The reference: a `Case`, or the path of a case file or an ONNX model.
        candidate: A variant such as "channels-last", another `Case`, a file, or a list of passes.
        steps: How many steps to run.
        seed: Seeds the global generators before the model, each batch and each step.
        reference: A variant under which to run the reference.
        ignore: Globs of modules or tensors whose differences are not findings.
        mapping: From the reference's module paths to the candidate's, where matching fails.
        inputs: For an ONNX model: arrays by name, or a file of them.

    Raises:
        UsageError: The case, the variant or an argument is wrong.
    """
    request = make_request(case, steps, seed, reference, ignore, mapping, inputs)
    return report_on(request, make_candidate(candidate))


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
) -> Report:
    """`compare`, and raise `Disagreement` unless the verdict is identical or rounding."""
    __tracebackhide__ = True
    report = compare(
        case,
        candidate,
        steps=steps,
        seed=seed,
        reference=reference,
        ignore=ignore,
        mapping=mapping,
        inputs=inputs,
    )
    if not agrees(report):
        raise Disagreement(report)
    return report
