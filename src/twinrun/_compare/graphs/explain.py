"""A fault between two graphs, in words."""

import math
from collections.abc import Sequence
from dataclasses import replace

from twinrun._compare.constants import OTHER_FUNCTION
from twinrun._compare.graphs.trial import Twin
from twinrun._judge import patterns
from twinrun._judge.ruling import Outcome, Ruling, Sample
from twinrun._judge.wording import how_far, why_not_rounding
from twinrun._report import Finding, Phase, count, some


def tensor_finding(step: int, name: str, sample: Sample, ruling: Ruling, what: str) -> Finding:
    candidate, reference = sample.candidate, sample.reference
    details = [how_far(what, candidate, reference, ruling), *why_not_rounding(ruling)]
    twin, exact = sample.wide_candidate, sample.wide_reference
    if ruling.outcome is Outcome.FORMULA and twin is not None and exact is not None:
        candidate, reference = twin, exact
    error, floors = (
        x if x is not None and math.isfinite(x) else None for x in (ruling.error, ruling.floors)
    )
    return Finding(
        step=step,
        phase=Phase.FORWARD,
        where=None,
        tensor=name,
        error=error,
        floors=floors,
        pattern=patterns.describe(candidate, reference),
        details=tuple(details),
    )


def node_finding(step: int, twin: Twin, remarks: Sequence[str]) -> Finding:
    node = twin.culprit
    finding = tensor_finding(step, twin.name, twin.sample, twin.ruling, f"its output {twin.name}")
    details = list(finding.details)
    details += [OTHER_FUNCTION] if twin.reset and twin.ruling.outcome is Outcome.PLAIN else []
    kinds = [node.kind for node in twin.own_nodes]
    if len(twin.nodes) > 1:
        details.append(
            f"{count(len(twin.nodes), 'node')}, from {twin.nodes[0].name} to "
            f"{twin.nodes[-1].name}, are {some(kinds) or 'gone'} in the candidate"
        )
    elif kinds != [node.kind]:
        details.append(f"in the candidate it is {some(kinds) or 'gone'}")
    return replace(
        finding,
        where=node.name,
        module_class=node.kind,
        source=f"from the module {node.module}" if node.module else None,
        settings=twin.settings,
        details=(*details, *remarks),
    )
