"""Weights that are meant to differ, as a conversion has fused, permuted or merged them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Trial
from twinrun._compare.state import Given, distance_between
from twinrun._judge import limits
from twinrun._judge.distance import is_float
from twinrun._report import Finding, Phase
from twinrun._side import Role, Snapshot

_FORWARD = Scope(depth=0, untouched=True, backward=False)


def _is_permuted(given: Given) -> bool:
    reference, candidate = given.reference, given.candidate
    if not (reference and candidate and given.fits):
        return False
    return bool(np.array_equal(np.sort(reference.load(), None), np.sort(candidate.load(), None)))


def may_be_converted(wrong: Sequence[Given], findings: Iterable[Finding], unpaired: bool) -> bool:
    """Whether there is more to it than weights that differ and are not used.

    Args:
        wrong: The tensors that differ at the start.
        findings: Those of the first step, in which the candidate had the reference's weights.
        unpaired: Some weight has no twin.
    """
    needs_its_own = any(
        found.phase is Phase.FORWARD and (found.error or 1) > limits.ACCURATE_SHARE
        for found in findings
    )
    return bool(wrong) and (unpaired or needs_its_own or all(map(_is_permuted, wrong)))


def outputs_agree(stage: Stage, state: Snapshot) -> bool:
    """Whether the candidate gives the reference's outputs from `state`, the weights that it had."""
    stage = replace(stage, candidate=replace(stage.candidate, state=state))
    trial = Trial(stage, _FORWARD, stage.record(_FORWARD))
    outputs = [t.comparison for t in trial.tensors if t.key.site.role is Role.OUTPUT]
    has_floats = any(c.reference and is_float(c.reference.dtype) for c in outputs)
    if trial.run.failure or trial.follower.misfits or not has_floats:
        return False
    allowed = max(limits.ACCURATE_SHARE, limits.KERNEL_FLOORS * trial.precision)
    apart = (distance_between(c.reference, c.candidate) for c in outputs if not c.identical)
    return all(found and not found.misplaced and found.relative <= allowed for found in apart)
