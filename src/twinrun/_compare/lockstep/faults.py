"""From guilty tensors to causes: one fault for each phase and place, none merely inherited."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from twinrun._compare import paths
from twinrun._compare.lockstep.follower import Comparison
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.slots import same_kind
from twinrun._compare.tokens.kinds import CACHE
from twinrun._judge import limits
from twinrun._judge.ruling import Outcome, Ruling
from twinrun._report import Phase
from twinrun._side import VALUE_OF, Role

Place = tuple[Phase, str | None]

# A wrong loss explains wrong gradients of weights if they lie in this many modules.
_MANY_MODULES = 2


@dataclass(frozen=True, eq=False)
class Fault:
    phase: Phase
    owner: str | None
    tensors: tuple[Tensor, ...]  # in the order in which they were seen
    trial: Trial
    order: float
    remarks: tuple[str, ...] = ()

    @property
    def place(self) -> Place:
        return self.phase, self.owner

    @property
    def is_faint(self) -> bool:
        """Too small for a longer stretch of the model to clear it, as there is no float64."""
        return any(map(is_faint, self.tensors))

    def remark(self, text: str) -> "Fault":
        return replace(self, remarks=(*self.remarks, text))


def is_faint(tensor: Tensor) -> bool:
    error = tensor.ruling.error
    return tensor.ruling.shaken and error is not None and error < limits.REFACTOR_SHARE


def gather(trial: Trial, guilty: Iterable[Tensor]) -> list[Fault]:
    tensors = _without_inherited(trial, [*guilty, *_wrong_outputs(trial)])
    tensors = _merge_weights(trial, tensors)
    places: dict[Place, list[Tensor]] = {}
    for tensor in sorted(tensors, key=lambda t: t.comparison.order):
        places.setdefault((tensor.phase, tensor.owner), []).append(tensor)
    # A wrong forward pass has a wrong backward pass and wrong statistics, from the same cause.
    excused = {(phase, o) for p, o in places if p is Phase.FORWARD for phase in _FOLLOW_FORWARD}
    if (Phase.LOSS, None) in places:
        excused.add((Phase.BACKWARD, None))
    if trial.follower.loss_moved:  # nothing is replaced between the model's code and the loss
        excused |= {(Phase.BACKWARD, "")} if (Phase.LOSS, None) in places else set()
        excused |= {(Phase.LOSS, None)} if (Phase.FORWARD, "") in places else set()
    faults = [
        _relocate(Fault(*place, tuple(group), trial, _order(trial, group[0])))
        for place, group in places.items()
        if place not in excused
    ]
    moved = {
        (phase, f.owner) for f in faults if f.phase is Phase.FORWARD for phase in _FOLLOW_FORWARD
    }
    unique = {f.place: f for f in reversed(faults) if f.place not in moved}
    return sorted(unique.values(), key=lambda fault: fault.order)


_FOLLOW_FORWARD = (Phase.BACKWARD, Phase.STATE)


def _as_tensor(misfit: Comparison) -> Tensor:
    return Tensor(misfit, Phase.FORWARD, misfit.source.key.site.path, Ruling(Outcome.PLAIN))


def _wrong_outputs(trial: Trial) -> list[Tensor]:
    """Inside the model a tensor of another shape is skipped. Among its outputs it is a fault."""
    trace = trial.recording.trace
    has_loss = any(t.phase is Phase.LOSS for t in trial.tensors)
    return [
        _as_tensor(misfit)
        for misfit in trial.follower.misfits
        if trace.callers[misfit.source.key.site.call] is None
        and (misfit.candidate or not (has_loss or misfit.source.key in trace.fixed))
        # A script's cache may be of another kind, and shows in what the next step makes of it.
        and not (
            trial.stage.taped and misfit.source.key in trace.fixed and CACHE.search(misfit.key.slot)
        )
    ]


def first_misshapen(trial: Trial, before: float = math.inf, resized: bool = False) -> Tensor | None:
    """The first output that came out in another shape, or with `resized`, of another size."""
    for misfit in trial.follower.misfits:
        candidate, reference = misfit.candidate, misfit.reference
        if not (
            candidate and reference and same_kind(candidate, reference) and misfit.order < before
        ):
            continue
        if not resized or math.prod(candidate.shape) != math.prod(reference.shape):
            return _as_tensor(misfit)
    return None


def _relocate(fault: Fault) -> Fault:
    """Tensors of another size cannot be replaced, so their error shows only further on."""
    if fault.phase is not Phase.FORWARD:
        return fault
    changes_shape = fault.tensors[0].comparison in fault.trial.follower.misfits
    cause = first_misshapen(fault.trial, fault.order, resized=not changes_shape)
    if cause and cause.owner and fault.owner in fault.trial.owners.enclosing(cause.owner):
        return replace(fault, owner=cause.owner, tensors=(cause,), order=cause.comparison.order)
    return fault


def _phases(tensors: list[Tensor]) -> set[Phase]:
    return {tensor.phase for tensor in tensors}


def _without_inherited(trial: Trial, tensors: list[Tensor]) -> list[Tensor]:
    if any(t.phase is Phase.FORWARD and not t.comparison.fixed for t in tensors):
        tensors = [t for t in tensors if not t.comparison.fixed]
    early = _phases(tensors) & {Phase.DATA, Phase.FORWARD}
    if trial.stage.candidate.side.traits.own_step and Phase.BACKWARD not in _phases(tensors):
        # The user's step may scale the gradients in place of the loss.
        tensors = [t for t in tensors if t.key.site.role is not Role.TOTAL_LOSS]
    # A wrong loss reaches the gradients that were not replaced: all of them if backward is not
    # steered, and those of the second order under a gradient penalty.
    penalty = any(t.key.site.role in VALUE_OF and not t.key.site.turn[0] for t in trial.tensors)
    wrong_loss = Phase.LOSS in _phases(tensors)
    if (early or wrong_loss) and (penalty or not trial.follower.steered):
        tensors = [t for t in tensors if t.phase is not Phase.BACKWARD]
    if trial.scope.untouched and early:
        tensors = [t for t in tensors if t.phase in early]
    # A weight that is frozen is often left out of the optimizer too.
    frozen = {t.key.site.path for t in tensors if t.key.site.role is Role.GRADIENT}
    return [t for t in tensors if not (t.key.site.role is Role.FINAL and t.key.site.path in frozen)]


def _merge_weights(trial: Trial, tensors: list[Tensor]) -> list[Tensor]:
    """One optimizer, or one line of a training step, can be wrong for every weight at once."""

    def move(chosen: list[Tensor], owner: str | None) -> list[Tensor]:
        ids = {id(t) for t in chosen}
        return [replace(t, owner=owner) if id(t) in ids else t for t in tensors]

    def is_weight_gradient(tensor: Tensor) -> bool:
        return tensor.key.site.role in (Role.GRADIENT, Role.APPLIED_GRADIENT)

    updates = [t for t in tensors if t.phase is Phase.UPDATE]
    if len({t.owner for t in updates}) > 1:
        tensors = move(updates, None)
    gradients = [t for t in tensors if is_weight_gradient(t) and t.owner is not None]
    owners = {t.owner for t in gradients}
    every = {t.owner for t in trial.tensors if is_weight_gradient(t) and t.comparison.reference}
    every.discard(None)
    if owners and (trial.follower.calls.on_ranks or not trial.follower.steered):
        # Nothing is replaced in backward, so an error reaches every weight before its cause.
        ranks = {call.path: rank for rank, call in enumerate(trial.recording.trace.callers)}
        latest = max(owners, key=lambda owner: ranks.get(owner or "", 0))
        return move(gradients, None if owners >= every and len(every) > 1 else latest)
    # A term of the loss that reads the weights, such as a penalty, adds to their gradients.
    at_fault = {t.owner for t in tensors if not is_weight_gradient(t)}
    added = [t for t in gradients if t.owner not in at_fault and t.comparison.candidate]
    many = len({t.owner for t in added}) >= _MANY_MODULES and Phase.LOSS in _phases(tensors)
    return move(added, None) if many else tensors


def _order(trial: Trial, tensor: Tensor) -> float:
    """Gradients of weights are seen when backward ends, but were made as it passed the module."""
    if tensor.key.site.role is Role.GRADIENT and tensor.owner is not None:
        passes = (
            t.comparison.order
            for t in trial.tensors
            if t.key.site.role is Role.OUTPUT_GRADIENT
            and t.key.site.path == tensor.owner
            and t.key.site.turn[0] == tensor.key.site.number + 1
        )
        return max(passes, default=tensor.comparison.order) + 0.5
    return tensor.comparison.order


def is_ignored(tensor: Tensor, globs: tuple[str, ...]) -> bool:
    """A module's input and its output's gradient are another's work, so a glob must say so."""
    if not globs:
        return False
    *names, own = ignorable_names(tensor)
    is_foreign = tensor.key.site.role in (Role.INPUT, *VALUE_OF)
    explicit = [g for g in globs if not is_foreign or {"input", "grad"} & {*g.split(".")}]
    return paths.matches(own, explicit) or any(paths.matches(name, globs) for name in names)


def with_their_backward(wrong: list[Tensor], globs: tuple[str, ...]) -> list[Tensor]:
    """Give those that are ignored. Code whose result is meant to differ has other gradients too."""
    ignored = [tensor for tensor in wrong if is_ignored(tensor, globs)]
    changed = {tensor.owner for tensor in ignored if tensor.phase is Phase.FORWARD}
    return [t for t in wrong if t in ignored or (t.phase is Phase.BACKWARD and t.owner in changed)]


def ignorable_names(tensor: Tensor) -> list[str]:
    """A tensor goes by the module that made it, and last by its own name."""
    site, slot = tensor.key
    names = [] if tensor.owner is None else [tensor.owner]
    if site.role in (Role.INPUT, Role.OUTPUT, *VALUE_OF):
        return [*names, tensor_name(tensor)]
    return [*names, paths.join(site.path, slot) or "loss"]


def tensor_name(tensor: Tensor) -> str:
    site, slot = tensor.key
    if site.role in (Role.LOSS, Role.TOTAL_LOSS):
        return "loss"
    side = {Role.INPUT: "input", Role.OUTPUT: "output"}.get(VALUE_OF.get(site.role, site.role))
    name = paths.join(site.path, side or "")
    name = name if side == slot else paths.join(name, slot)
    return f"{name}.grad" if tensor.phase is Phase.BACKWARD else name
