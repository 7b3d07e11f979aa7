"""Give the judge each differing tensor of a trial, with its runs in float64."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from twinrun._compare.lockstep.faults import Place
from twinrun._compare.lockstep.float64_runs import Alike, Float64Runs, Float64Segments
from twinrun._compare.lockstep.follower import Comparison
from twinrun._compare.lockstep.rounded_weights import RoundedWeights, has_rounded_weights
from twinrun._compare.lockstep.shaking import Shaking
from twinrun._compare.lockstep.signatures import has_segments, likeness
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.state import Given, distance_between
from twinrun._judge import limits
from twinrun._judge.ruling import CLEARED, Context, Outcome, Ruling, Sample, judge, judge_by_units
from twinrun._judge.taped import judge_compiled, without_stale, without_stale_twin
from twinrun._judge.update import judge_update, share_of_change
from twinrun._report import Phase
from twinrun._side import VALUE_OF, Role
from twinrun._trace.store import Store
from twinrun._trace.trace import loaded


def judge_trial(
    trial: Trial,
    floors: float = limits.KERNEL_FLOORS,
    only: Collection[tuple[bool, str | None]] | None = None,
    known: Collection[Place] = (),
) -> list[Tensor]:
    """Rule on every tensor of the modules in which something differs.

    Args:
        trial: The real runs. The runs in float64 are made here.
        floors: How many noise floors a sound kernel may be off.
        only: Limits it to these groups of tensors.
        known: The places of faults that need no more proof.
    """
    if not (tensors := trial.suspects(only)):
        return []
    if not trial.stage.upcasts:
        shaking = Shaking(trial, tensors, floors)
        return [
            replace(t, ruling=shaking.rule(t) or rule_on_absence(t.comparison)) for t in tensors
        ]
    judged = _judge_by_segments(trial, tensors, floors, known) if has_segments(trial) else {}
    if rest := [tensor for tensor in tensors if tensor not in judged]:
        wide, weights = Float64Runs(trial, rest), RoundedWeights(trial, rest)
        judged |= {tensor: _rule(trial, tensor, wide, floors, weights) for tensor in rest}
        trial.wide_failure = wide.failure
    trial.by_segments = not rest
    return [judged[tensor] for tensor in tensors]


def _judge_by_segments(
    trial: Trial, tensors: list[Tensor], floors: float, known: Collection[Place]
) -> dict[Tensor, Tensor]:
    """Settle what can be settled module by module. Only a run of the whole step finds a fault."""
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[tensor.group].append(tensor)
    settled: dict[Tensor, Tensor] = {}
    store: Store | None = Store()
    for group in groups.values():
        found = _judge_module(trial, group, floors, store)
        wrong = {(t.phase, t.owner) for t in found.values() if t.ruling.outcome not in CLEARED}
        # A wrong forward pass answers for its backward pass and its statistics.
        is_old = (place := (Phase.FORWARD, group[0].owner)) in wrong and place in known
        if len(found) == len(group) and (is_old or wrong <= {*known}):
            settled |= found
        else:
            store = None  # the whole step has to run, and serves the other modules too
    return settled


def _judge_module(
    trial: Trial, tensors: list[Tensor], floors: float, store: Store | None
) -> dict[Tensor, Tensor]:
    """Rule on those of a module's tensors that its segments speak for.

    They are run in float64 only if there is a `store` for their results.
    """
    made = [t for t in tensors if t.comparison.reference and t.comparison.candidate]
    found = {t: replace(t, ruling=rule_on_absence(t.comparison)) for t in tensors if t not in made}
    if not made or trial.drew_unshared(made[0]) or has_rounded_weights(trial, made[0]):
        return {}
    if not (alike := likeness(trial, made)):
        return {}
    if made[0].phase is not Phase.UPDATE and (alike.is_same or alike.form in trial.stage.proven):
        found |= {t: judged for t in made if (judged := _rule_by_units(trial, t, floors))}
    if store and (rest := [tensor for tensor in made if tensor not in found]):
        wide = Float64Segments(trial, rest, store)
        ruled = {tensor: _rule(trial, tensor, wide, floors) for tensor in rest}
        found |= {
            t: new for t, new in ruled.items() if not wide.failure and _is_faithful(trial, new)
        }
    if alike.form and all(t in found and found[t].ruling.outcome in CLEARED for t in made):
        trial.stage.proven.add(alike.form)
    return found


def _rule_by_units(trial: Trial, tensor: Tensor, floors: float) -> Tensor | None:
    reference, candidate = tensor.comparison.reference, tensor.comparison.candidate
    if tensor.comparison.identical or not (reference and candidate):
        return tensor
    sample = Sample(reference.load(), candidate.load())
    ruling = judge_by_units(sample, trial.plain_context(tensor, floors))
    return replace(tensor, ruling=ruling) if ruling else None


def _is_faithful(trial: Trial, tensor: Tensor) -> bool:
    """Whether a segment's result in float64 is near enough to the real one to give it a floor."""
    ruling, (exact, twin) = tensor.ruling, tensor.wide
    share = max(limits.ACCURATE_SHARE, limits.KERNEL_FLOORS * trial.precision)
    if not (exact and twin) or not ruling.error:
        return bool(exact and twin)
    if (
        tensor.phase is not Phase.UPDATE
        and ruling.kernel_line
        and ruling.allowed
        and ruling.kernel_line / ruling.allowed <= share
    ):
        return True
    found = distance_between(exact, tensor.comparison.reference)
    scale = found and found.size.at_least(trial.scale(tensor.phase, tensor.owner))
    return bool(found and scale and not found.misplaced and found.error.rms <= share * scale.rms)


def _rule(
    trial: Trial,
    tensor: Tensor,
    wide: Float64Runs,
    floors: float,
    weights: RoundedWeights | None = None,
) -> Tensor:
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
        error = share_of_change(candidate.load(), reference.load(), trial.before_update(comparison))
        return replace(tensor, ruling=Ruling(Outcome.PLAIN, error))
    if comparison.identical and (not exact or not twin or exact.digest == twin.digest):
        return tensor
    sample = Sample(
        reference.load(),
        candidate.load(),
        *(loaded(exact), loaded(twin), loaded(modelled)),
        gap=twin.gap if isinstance(twin, Alike) else None,
    )
    context = _context(trial, tensor, wide, floors)
    if weights := weights if has_rounded_weights(trial, tensor) else None:
        context = replace(context, weights_floor=weights.floor(tensor))
    if exact and not trial.stage.taped and trial.drew_unshared(tensor):
        # With other random numbers the float64 run is another function, and gives no floor.
        sample = Sample(sample.reference, sample.candidate, sample.reference).without_float64()
    if trial.stage.tokens and trial.stage.tokens.inherits:
        # The cache holds the rounding of every layer of the earlier steps, also in float64.
        sample, context = sample.without_float64(), replace(context, floors=limits.UNHOOKED_FLOORS)
    updated = tensor.phase is Phase.UPDATE and not trial.scope.untouched
    before = trial.before_update(comparison) if updated else None
    if trial.stage.taped:
        sample = without_stale(sample, before, tensor.phase, context)
    if trial.follower.calls.on_ranks and tensor.phase is not Phase.FORWARD:
        sample = without_stale_twin(sample, before, tensor.phase, context)
    ruling = judge_update(sample, before, context) if updated else judge(sample, context)
    ruling = weights.rule(tensor, ruling) if weights else ruling
    if trial.stage.taped and any(trial.stats[1][o].compiled for o in _makers(trial, tensor, wide)):
        ruling = judge_compiled(sample, tensor.phase, context, ruling)
    elif ruling.outcome is Outcome.FORMULA and not updated and _has_triton(trial, tensor, wide):
        alone = judge(sample.without_float64(), context)
        ruling = alone if alone.outcome in CLEARED else ruling
    if narrowed and wide.failure and not modelled and ruling.outcome is Outcome.KERNEL:
        ruling = replace(ruling, outcome=Outcome.UNDECIDED)  # its floor knows no narrow type
    if trial.stage.candidate.side.traits.exact and not comparison.identical:
        ruling = replace(ruling, outcome=Outcome.PLAIN)
    return replace(tensor, ruling=ruling)


def _has_triton(trial: Trial, tensor: Tensor, wide: Float64Runs) -> bool:
    """Whether a kernel that may round in any run has had a part. Its module has no float64."""
    makers = _makers(trial, tensor, wide)
    if trial.stage.taped or any(map(trial.has_other_constants, makers)):
        return False
    return any(side[owner].compiled for side in wide.stats for owner in makers)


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
    constants, share = context.rounded_constants, 1.0
    if tensor.phase is not Phase.UPDATE:
        lone = [
            c for a, b in zip(reference, candidate, strict=True) for c in a.constants ^ b.constants
        ]
        is_converted = not trial.with_converted_weights.isdisjoint(owners)
        constants = bool(lone) or is_converted
        # A number is known to float32's accuracy, where a table may be in 16 bits.
        are_numbers = not is_converted and all(isinstance(each, float) for each in lone)
        if are_numbers and trial.stage.candidate.side.traits.rounds_constants:
            share = min(limits.FLOAT32 / context.precision, 1)
    partly = any(stats.not_upcasted for stats in (*reference, *candidate))
    return replace(
        context, rounded_constants=constants, constants_share=share, partly_upcasted=partly
    )


def rule_on_absence(comparison: Comparison) -> Ruling:
    present = comparison.reference or comparison.candidate
    # An optimizer treats a gradient of zeros differently from none. Backward does not.
    in_backward = comparison.key.site.role in (*VALUE_OF, Role.CARRIED_GRADIENT)
    harmless = present is None or (in_backward and not present.load().any())
    return Ruling(Outcome.ROUNDING if harmless else Outcome.PLAIN)
