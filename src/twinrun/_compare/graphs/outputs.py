"""The untouched candidate's outputs (rule 7). Lockstep mends errors that later nodes magnify."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from twinrun._compare.graphs.explain import tensor_finding
from twinrun._compare.graphs.trial import GraphTrial, precision
from twinrun._judge.distance import is_float
from twinrun._judge.ruling import GUILTY, Context, Sample, judge
from twinrun._report import Finding
from twinrun._side import Array

_STEPWISE = ("Ceil", "Floor", "Hardmax", "Round", "Sign")


def is_bad(array: Array) -> bool:
    """Whether it holds NaN or infinity, other than the negative one of a mask."""
    return is_float(array.dtype) and bool((np.isnan(array) | (array == np.inf)).any())


def has_flip(trial: GraphTrial) -> bool:
    """Whether rounding changed an index, a comparison or a whole number in the free runs."""
    for twin in trial.twins:
        reference, candidate = twin.sample.reference, trial.candidate.tensors[twin.own_name]
        is_discrete = not is_float(reference.dtype) or twin.nodes[-1].kind in _STEPWISE
        if is_discrete and not np.array_equal(candidate, reference):
            return True
    return False


def wrong_outputs(
    step: int, trial: GraphTrial, results: Mapping[str, tuple[Array, Array]], floors: float
) -> Iterator[Finding]:
    """Judge `results`, the reference's outputs and the candidate's, by the former's names."""
    graph, tensors = trial.reference.graph, trial.reference.tensors
    ref, cand = (precision(*ran.tensors.values()) for ran in (trial.reference, trial.candidate))
    terms = max((graph.terms(node, tensors) for node in graph.nodes), default=1)
    context = Context(max(ref, cand), narrowed=cand > ref, terms=terms, floors=floors)
    exact = None
    for name, (reference, candidate) in results.items():
        # The least floor, of one rounding unit, often settles it without a run in float64.
        sample = Sample(reference, candidate, reference, candidate_upcasts=False)
        if judge(sample, context).outcome not in GUILTY:
            continue
        given = {source: tensors[source] for source in graph.inputs}
        exact = exact or graph.run_wide(given, graph.nodes, tensors).tensors
        sample = replace(sample, wide_reference=exact.get(name, reference))
        if (ruling := judge(sample, context)).outcome in GUILTY:
            yield tensor_finding(step, name, sample, ruling, f"the output {name}")
