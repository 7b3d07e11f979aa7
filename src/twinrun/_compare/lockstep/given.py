"""Findings in what a step is given: the starting state and the batch."""

import math
from dataclasses import replace

from twinrun._compare import paths
from twinrun._compare.pairing import Pairing
from twinrun._compare.state import Given
from twinrun._judge import patterns
from twinrun._judge.distance import distance, is_float
from twinrun._report import Finding, Phase, count
from twinrun._side import Entry, ModelStructure, Snapshot

# When this many modules start from other weights, one cause lies behind them all.
_MANY_MODULES = 4


def with_drawn_weights(
    structures: tuple[ModelStructure, ModelStructure],
    states: tuple[Snapshot, Snapshot],
    pairing: Pairing,
) -> Snapshot:
    """The candidate's start. Weights that twinrun drew by one rule for both sides are the same."""
    reference, candidate = states
    shared = {
        Entry(name): reference.arrays[Entry(link.names[0])]
        for name, link in pairing.tensors.items()
        if (rule := structures[1].tensors[name].drawn) and not link.arrange
        if rule == structures[0].tensors[link.names[0]].drawn
    }
    return replace(candidate, arrays={**candidate.arrays, **shared}) if shared else candidate


def state_findings(wrong: list[Given]) -> list[Finding]:
    first: dict[str, Given] = {}
    for given in wrong:
        first.setdefault(paths.parent(given.name), given)
    findings = [finding_in(g, 0, Phase.STATE, owner, " at the start") for owner, g in first.items()]
    if len(findings) < _MANY_MODULES:
        return findings
    text = (
        f"so do {count(len(findings) - 1, 'more module')}: layers that are built in another order "
        "draw other starting weights, so build them in the same order or load one checkpoint"
    )
    return [finding_in(wrong[0], 0, Phase.STATE, findings[0].where, " at the start", text)]


def batch_finding(step: int, wrong: Given, earlier: dict[bytes, int]) -> Finding:
    """Describe a batch that differs.

    `earlier` gives the step of each of the reference's earlier batches, by digest.
    """
    seen = earlier.get(wrong.candidate.digest) if wrong.candidate else None
    clues = [] if seen is None else [f"it is the reference's from step {seen}"]
    return finding_in(wrong, step, Phase.DATA, None, "", *clues)


def finding_in(
    given: Given, step: int, phase: Phase, where: str | None, when: str, *clues: str
) -> Finding:
    error = pattern = None
    if given.reference is None or given.candidate is None:
        text = f"only the {'candidate' if given.candidate else 'reference'} has {given.name}"
    else:
        candidate, reference = given.candidate.load(), given.reference.load()
        pattern = patterns.describe(candidate, reference)
        if candidate.shape != reference.shape:
            text = (
                f"{given.name} has shape {list(candidate.shape)}, and the reference's "
                f"{list(reference.shape)}"
            )
        elif (
            is_float(reference.dtype)
            and 0 < (share := distance(candidate, reference).relative) < math.inf
        ):
            error, text = share, f"{given.name} is off by {share:.1e} of its size{when}"
        else:
            wrong = int((candidate != reference).sum())
            text = f"{given.name} differs{when} in {wrong:,} of {count(candidate.size, 'element')}"
    return Finding(
        step=step,
        phase=phase,
        where=where,
        tensor=given.name,
        error=error,
        pattern=pattern,
        details=(text, *clues),
    )
