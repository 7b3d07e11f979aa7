"""A fault counts only where the reference agrees with itself (rule 5)."""

from dataclasses import replace

from twinrun._compare.converted_weights import Link
from twinrun._compare.lockstep.faults import Fault
from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.trial import Trial
from twinrun._compare.pairing import Pairing
from twinrun._judge import limits
from twinrun._judge.distance import distance


def is_unsteady(fault: Fault, repeats: dict[Scope, Trial]) -> bool:
    """Whether the reference disagrees with itself at a fault's place.

    `repeats` keeps the reference's second runs for the step's other faults.
    """
    trial = fault.trial
    stage, structure = trial.stage, trial.structure
    scope = replace(trial.scope, bridged=frozenset(), steered=trial.follower.steered)
    if scope not in repeats:
        itself = Pairing(
            {p: p for p in structure.modules}, {n: Link((n,)) for n in structure.tensors}
        )
        mirror = replace(stage, candidate=stage.reference, pairing=itself, draws={})
        repeats[scope] = Trial(mirror, scope, trial.recording)
    wobble, error = _wobble(repeats[scope], fault), fault.tensors[0].ruling.error
    exact = stage.candidate.side.traits.exact
    return wobble > 0 and (exact or wobble >= limits.UNSTEADY_SHARE * (error or 1.0))


def _wobble(repeat: Trial, fault: Fault) -> float:
    """How far the reference is from itself at a fault's place, as a share of its size."""
    keys = {tensor.key for tensor in fault.tensors}
    worst = 1.0 if repeat.run.failure else 0.0
    for tensor in repeat.tensors:
        first, second = tensor.comparison.reference, tensor.comparison.candidate
        if (tensor.key in keys or (tensor.phase, tensor.owner) == fault.place) and (
            not tensor.comparison.identical
        ):
            found = distance(second.load(), first.load()) if first and second else None
            worst = max(worst, 1.0 if found is None or found.misplaced else found.relative)
    return worst
