"""Give the judge each differing tensor of a trial, with its runs in float64."""

from collections.abc import Collection
from dataclasses import replace

from twinrun._compare.lockstep.float64_runs import Alike, Float64Runs
from twinrun._compare.lockstep.follower import Comparison
from twinrun._compare.lockstep.shaking import Shaking
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.state import Given
from twinrun._judge import limits
from twinrun._judge.ruling import Context, Outcome, Ruling, Sample, judge
from twinrun._judge.taped import judge_compiled, without_stale, without_stale_twin
from twinrun._judge.update import judge_update
from twinrun._report import Phase
from twinrun._side import (
    VALUE_OF,
    Role,
)
from twinrun._trace.trace import loaded


def judge_trial(
    trial: Trial,
    floors: float = limits.KERNEL_FLOORS,
    only: Collection[tuple[bool, str | None]] | None = None,
) -> list[Tensor]:
    """Rule on every tensor of the modules in which something differs.

    Args:
        trial: The real runs. The runs in float64 are made here.
        floors: How many noise floors a sound kernel may be off.
        only: Limits it to these groups of tensors.
    """
    if not (tensors := trial.suspects(only)):
        return []
    if not trial.stage.upcasts:
        shaking = Shaking(trial, tensors, floors)
        return [
            replace(t, ruling=shaking.rule(t) or rule_on_absence(t.comparison)) for t in tensors
        ]
    wide = Float64Runs(trial, tensors)
    judged = [_rule(trial, tensor, wide, floors) for tensor in tensors]
    trial.wide_failure = wide.failure
    return judged


def _rule(trial: Trial, tensor: Tensor, wide: Float64Runs, floors: float) -> Tensor:
    comparison = tensor.comparison
    reference, candidate = comparison.reference, comparison.candidate
    if reference is None or candidate is None:
        return replace(tensor, ruling=rule_on_absence(comparison))
    # A script's batch is made before its tape begins, so float64 keeps its rounding.
    given = trial.stage.taped and tensor.phase is Phase.DATA and not comparison.identical
    if (
        given
        and not trial.stage.candidate.side.traits.exact
        and Given("", reference, candidate).agrees()
    ):
        return tensor
    exact, twin = wide.reference(comparison), wide.candidate(comparison)
    narrowed = trial.precision_at(tensor.owner)[1]
    modelled = wide.modelled(comparison, narrowed)
    trial.stage.progress("judging")
    tensor = replace(tensor, wide=(exact, twin))
    if trial.has_other_settings(tensor):
        return replace(tensor, ruling=Ruling(Outcome.PLAIN))
    if comparison.identical and (not exact or not twin or exact.digest == twin.digest):
        return tensor
    sample = Sample(
        reference.load(),
        candidate.load(),
        *(loaded(exact), loaded(twin), loaded(modelled)),
        gap=twin.gap if isinstance(twin, Alike) else None,
    )
    context = _context(trial, tensor, wide, floors)
    if exact and not trial.stage.taped and trial.drew_unshared(tensor):
        # With other random numbers the float64 run is another function, and gives no floor.
        sample = Sample(sample.reference, sample.candidate, sample.reference).without_float64()
    updated = tensor.phase is Phase.UPDATE and not trial.scope.untouched
    before = trial.before_update(comparison) if updated else None
    if trial.stage.taped:
        sample = without_stale(sample, before, tensor.phase, context)
    if trial.follower.calls.on_ranks and tensor.phase is not Phase.FORWARD:
        sample = without_stale_twin(sample, before, tensor.phase, context)
    ruling = judge_update(sample, before, context) if updated else judge(sample, context)
    if trial.stage.taped and any(trial.stats[1][o].compiled for o in _makers(trial, tensor, wide)):
        ruling = judge_compiled(sample, tensor.phase, context, ruling)
    if narrowed and wide.failure and not modelled and ruling.outcome is Outcome.KERNEL:
        ruling = replace(ruling, outcome=Outcome.UNDECIDED)  # its floor knows no narrow type
    if trial.stage.candidate.side.traits.exact and not comparison.identical:
        ruling = replace(ruling, outcome=Outcome.PLAIN)
    return replace(tensor, ruling=ruling)


def _makers(trial: Trial, tensor: Tensor, wide: Float64Runs) -> list[str | None]:
    """The modules whose code has had a part in it since the last replacement."""
    role = tensor.key.site.role
    if trial.has_travelled(tensor):
        return list({*wide.stats[0], *wide.stats[1]})
    if trial.stage.taped and role is Role.FINAL and tensor.phase is Phase.STATE:
        return [tensor.owner, trial.owners.of_weight(tensor.key.site.path)]
    return [tensor.owner]


def _context(trial: Trial, tensor: Tensor, wide: Float64Runs, floors: float) -> Context:
    owners = _makers(trial, tensor, wide)
    reference, candidate = ([side[owner] for owner in owners] for side in wide.stats)
    context = trial.plain_context(tensor, floors)
    constants = context.rounded_constants
    if tensor.phase is not Phase.UPDATE:
        constants = any(
            a.constants != b.constants for a, b in zip(reference, candidate, strict=True)
        )
        constants |= not trial.with_converted_weights.isdisjoint(owners)
    partly = any(stats.not_upcasted for stats in (*reference, *candidate))
    return replace(context, rounded_constants=constants, partly_upcasted=partly)


def rule_on_absence(comparison: Comparison) -> Ruling:
    present = comparison.reference or comparison.candidate
    # An optimizer treats a gradient of zeros differently from none. Backward does not.
    in_backward = comparison.key.site.role in (*VALUE_OF, Role.CARRIED_GRADIENT)
    harmless = present is None or (in_backward and not present.load().any())
    return Ruling(Outcome.ROUNDING if harmless else Outcome.PLAIN)
