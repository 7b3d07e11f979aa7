"""`ddp`, `zero` and `fsdp`: record the case one way, and replay it the other, on the workers."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from twinrun._backends.torch.case_script.order import PLAIN
from twinrun._backends.torch.variants.base import Variant
from twinrun._check.as_script import Scripts
from twinrun._check.way import Hooked, Way
from twinrun._compare.sides import Options, failure_finding
from twinrun._errors import NoEffect
from twinrun._judge.verdict import with_findings
from twinrun._report import Phase, Report, agrees
from twinrun._side import Failure


def check(reference: Way, candidate: Way, seed: int, options: Options) -> Hooked:
    for variant in (*reference.variants, *candidate.variants):
        if isinstance(variant, Variant):  # an engine's settings ask nothing of the machine
            variant.check_machine()
    others = {spec.text for spec in candidate.specs} ^ {spec.text for spec in reference.specs}
    options = replace(options, exact=candidate.source == reference.source and others == {"repeat"})
    with tempfile.TemporaryDirectory(prefix="twinrun-") as scratch:
        scripts = Scripts(Path(scratch), seed, (0, options.steps), options, (reference, candidate))
        if failed := scripts.record(reference, PLAIN, "the reference"):
            return Hooked(failed, {}, (False, False))
        compiles = bool(scripts.messages.get("compiles"))
        report = _replayed(scripts, reference, candidate)
        return Hooked(report, {}, (compiles, bool(scripts.messages.get("compiles"))))


def _replayed(scripts: Scripts, reference: Way, candidate: Way) -> Report:
    reference_observed = scripts.observed
    report = scripts.replay(candidate, PLAIN, 0, "the candidate")
    if agrees(report):
        evidence = _evidence(reference, candidate, (reference_observed, scripts.observed))
        return replace(report, coverage=replace(report.coverage, evidence=(*evidence,)))
    if text := not report.findings and scripts.messages.get("fails"):
        return with_findings(report, [failure_finding(0, Failure(Phase.STATE, None, text))])
    ran = report.findings and scripts.observed
    return (scripts.unsteady(reference) if ran else None) or report


def _evidence(
    reference: Way, candidate: Way, observed: tuple[frozenset[str], frozenset[str]]
) -> Iterator[str]:
    for way, other, found in (
        (candidate, reference, observed[::-1]),
        (reference, candidate, observed),
    ):
        prefix = "in the reference, " * (way is reference)
        for spec, variant in zip(way.specs, way.variants, strict=True):
            if spec in other.specs or variant.opaque:
                continue
            try:
                yield prefix + variant.evidence(*found, False)
            except NoEffect as error:
                raise NoEffect(error.why, spec.text) from None
    for compiler in candidate.engines:
        if "compiled" not in observed[1]:
            raise NoEffect("the ranks ran no compiled code", compiler.text)
        yield "the ranks ran compiled code"
