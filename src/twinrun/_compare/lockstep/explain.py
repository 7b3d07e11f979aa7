"""A fault in words: what differs, by how much, why that is no rounding, and what to look at."""

import math

import numpy as np

from twinrun._compare import paths
from twinrun._compare.lockstep.faults import Fault, tensor_name
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.tokens.words import first_token
from twinrun._judge import patterns
from twinrun._judge.ruling import Outcome
from twinrun._judge.wording import how_far, why_not_rounding
from twinrun._report import Finding, Phase, count, module_name
from twinrun._side import (
    AFTERWARDS,
    ATTRIBUTE,
    GRADIENT_OF,
    VALUE_OF,
    Array,
    Key,
    Role,
    Site,
    within_rank,
)


def explain(fault: Fault) -> Finding:
    tensor, trial = clearest(fault), fault.trial
    ruling = tensor.ruling
    finite = [
        x if x is not None and math.isfinite(x) else None for x in (ruling.error, ruling.floors)
    ]
    scaled = _scaled_update(tensor, trial)
    details = [
        scaled or _size(fault, tensor),
        *_why(tensor, trial),
        *_clues(fault, tensor),
        *fault.remarks,
    ]
    return Finding(
        step=trial.stage.step,
        phase=fault.phase,
        where=fault.owner,
        tensor=tensor_name(tensor),
        error=finite[0],
        floors=finite[1],
        pattern=None if scaled else _pattern(tensor, trial),
        settings=_settings(fault, tensor),
        details=tuple(details),
    )


def clearest(fault: Fault) -> Tensor:
    """The first tensor, but one whose real bits differ before one that differs only in float64."""
    return next((t for t in fault.tensors if not t.comparison.identical), fault.tensors[0])


def subject(tensor: Tensor) -> str:
    (role, path, number, _), slot = tensor.key
    if role in (Role.LOSS, Role.TOTAL_LOSS):
        return "the loss"
    if role is Role.CARRIED_GRADIENT:
        return f"a gradient of {path} left over from an earlier backward pass"
    if role in (Role.GRADIENT, Role.APPLIED_GRADIENT):
        seen = ", as the optimizer gets it," if role is Role.APPLIED_GRADIENT else ""
        return f"the gradient of {path}{seen}"
    if role in (Role.AFTER_UPDATE, Role.FINAL):
        if tensor.phase is Phase.STATE:
            return f"{paths.last(path)} after the step"
        return f"the optimizer's {slot} for {path}" if slot else f"the change to {path}"
    side = "input" if VALUE_OF.get(role, role) is Role.INPUT else "output"
    if slot.endswith(AFTERWARDS) and path:
        return f"what it leaves in {slot.removesuffix(AFTERWARDS)}"
    if slot.endswith(AFTERWARDS):
        return f"the model's {slot if slot.startswith(ATTRIBUTE) else f'input {slot}'}"
    named = (
        side if not slot or (side == "input" and slot in ("input", "x")) else _with_slot(side, slot)
    )
    text = f"its {named}" if path == tensor.owner else f"the {named} of {module_name(path)}"
    text += f" (call {within_rank(number) + 1})" if within_rank(number) else ""
    return f"the gradient of {text}" if role in VALUE_OF else text


def _with_slot(side: str, slot: str) -> str:
    is_index = slot.replace(".", "").isdigit()
    return f"{side}[{slot.replace('.', '][')}]" if is_index else f"{side} {slot}"


def _scaled_update(tensor: Tensor, trial: Trial) -> str | None:
    """Word an update that is the reference's times a plain factor, as by another learning rate."""
    is_weight = tensor.phase is Phase.UPDATE and not tensor.key.slot
    before, arrays = trial.before_update(tensor.comparison) if is_weight else None, _arrays(tensor)
    if before is None or arrays is None or {array.shape for array in arrays} != {before.shape}:
        return None
    factor = patterns.factor_between(*(array.astype(np.float64) - before for array in arrays))
    if factor is None or (times := f"{factor:.3g}") == "1":
        return None
    words = {"2": "twice", "0.5": "half"}.get(times, f"{times} times")
    return f"the update of {tensor.key.site.path} is {words} the reference's"


def _size(fault: Fault, tensor: Tensor) -> str:
    what, ruling = subject(tensor), tensor.ruling
    reference, candidate = tensor.comparison.reference, tensor.comparison.candidate
    bridged = any(
        key.site.call == tensor.comparison.key.site.call for key in fault.trial.scope.bridged
    )
    if candidate is None or (
        bridged and tensor.phase is Phase.BACKWARD and not candidate.load().any()
    ):
        if tensor.phase is Phase.BACKWARD and tensor.key.site.role is not Role.CARRIED_GRADIENT:
            return f"{what} is missing: look for a detach, a frozen weight or gradients left off"
        return f"{what} is missing"
    if reference is None:
        return f"{what} exists, and in the reference there is none"
    return how_far(what, candidate.load(), reference.load(), ruling)


def _why(tensor: Tensor, trial: Trial) -> list[str]:
    if trial.stage.candidate.side.traits.exact:
        return ["the reference repeats bit for bit, so this run should too"]
    unproven = trial.wide_failure and tensor.ruling.outcome is Outcome.KERNEL
    return [] if unproven else why_not_rounding(tensor.ruling)


def _arrays(tensor: Tensor) -> tuple[Array, Array] | None:
    """The candidate and the reference; in float64 if that shows the difference without noise."""
    exact, twin = tensor.wide
    if tensor.ruling.outcome is Outcome.FORMULA and exact and twin:
        return twin.load(), exact.load()
    reference, candidate = tensor.comparison.reference, tensor.comparison.candidate
    return (candidate.load(), reference.load()) if candidate and reference else None


def _pattern(tensor: Tensor, trial: Trial) -> str | None:
    if (arrays := _arrays(tensor)) is None:
        return None
    candidate, reference = arrays
    if trial.stage.tokens and tensor.key.site.role in GRADIENT_OF:
        return first_token(trial.stage.tokens, candidate, reference)
    before = trial.before_update(tensor.comparison) if tensor.phase is Phase.UPDATE else None
    if before is None or before.shape != candidate.shape or tensor.key.slot:
        return patterns.describe(candidate, reference)
    stuck = (candidate == before) & (reference != before)
    if 2 * stuck.sum() > (candidate != reference).sum():
        return (
            f"{int(stuck.sum()):,} of {stuck.size:,} elements did not move, and the reference's did"
        )
    start = before.astype(np.float64)
    return patterns.describe(
        candidate.astype(np.float64) - start, reference.astype(np.float64) - start
    )


def _settings(fault: Fault, tensor: Tensor) -> tuple[str, ...]:
    trial = fault.trial
    if fault.phase is not Phase.UPDATE:
        return trial.module_settings(fault.owner)
    found = [text for t in fault.tensors for text in trial.optimizer_settings(t.comparison)]
    reference = trial.recording.trace.optimizers.get(tensor.key.site)
    candidate = trial.follower.trace.optimizers.get(tensor.comparison.key.site)
    if reference and candidate and reference.name != candidate.name:
        found.insert(0, f"optimizer {reference.name} -> {candidate.name}")
    return tuple(dict.fromkeys(found))


def _clues(fault: Fault, tensor: Tensor) -> list[str]:
    trial, role = fault.trial, tensor.key.site.role
    reference, candidate = tensor.comparison.reference, tensor.comparison.candidate
    clues = []
    if reference and candidate and reference.dtype != candidate.dtype and not trial.narrowed:
        clues.append(f"it is {candidate.dtype.name}, and the reference's is {reference.dtype.name}")
    weights = {
        t.key.site.path for t in fault.tensors if t.key.site.role not in (*GRADIENT_OF, *VALUE_OF)
    }
    if len(weights) > 2 and fault.phase is not Phase.STATE:
        clues.append(
            f"{count(len(weights) - 1, 'other weight')} "
            f"{'differ' if len(weights) > 2 else 'differs'} too"
        )
    if role is Role.FINAL and fault.phase is Phase.UPDATE and trial.recording.trace.optimizers:
        clues.append(
            "it was changed outside an optimizer's step, or only one side's optimizer holds it"
        )
    reduced = trial.follower.calls.on_ranks and role is Role.APPLIED_GRADIENT
    steered = trial.follower.steered and not reduced
    if fault.phase is Phase.BACKWARD and fault.owner is None and steered:
        clues.append(_OUTSIDE_THE_MODEL[role])
    if fault.phase is Phase.BACKWARD and fault.owner is not None and not trial.follower.steered:
        clues.append("no later layer's weights show it; the cause is here or in what follows")
    if role is Role.GRADIENT and (info := trial.structure.tensors.get(tensor.key.site.path)):
        clues += [
            f"the weight is also {name}, and may get its error there" for name in info.names[1:2]
        ]
    if trial.follower.calls.split:
        clues += _of_split_batch(fault)
    if fault.phase is Phase.FORWARD:
        clues += _changed_inputs(fault) + _dead_rows(tensor, trial)
        drew = not trial.stage.taped and all(stats[fault.owner].drew for stats in trial.stats)
        if drew and trial.stage.candidate.side.traits.exact:
            clues.append("it draws random numbers: was the state of its generator restored?")
        elif drew and not _settings(fault, tensor):
            clues.append(
                "it draws random numbers, and both sides got the same; if they make their masks "
                "of them in different ways, compare with the noise switched off"
            )
    return clues


_OUTSIDE_THE_MODEL = {
    Role.OUTPUT_GRADIENT: (
        "it comes from outside the model: look at the loss's backward pass, or for a lost detach()"
    ),
    Role.INPUT_GRADIENT: "gradients are switched off around this call",
    Role.GRADIENT: "it comes from code outside the model that reads this weight",
    Role.CARRIED_GRADIENT: "is a zero_grad() or clear_grad() missing, or in another place?",
    Role.APPLIED_GRADIENT: "it was right when backward ended: see clipping, scaling and clearing",
}


def _of_split_batch(fault: Fault) -> list[str]:
    if fault.phase is Phase.FORWARD and not fault.trial.module_settings(fault.owner):
        return ["the batch is split: does this module's result for a row depend on the other rows?"]
    if fault.phase is Phase.LOSS and not fault.trial.stage.candidate.side.traits.own_step:
        return [
            "the parts' losses do not add up to the whole batch's: is it a sum (add "
            "reduction=sum), "
            "or a mean over a count of tokens that varies?"
        ]
    return []


def _changed_inputs(fault: Fault) -> list[str]:
    """Children that work in place on one side only."""
    trial = fault.trial
    inside = (p for p in trial.structure.modules if paths.parent(p) == fault.owner and p)
    return [
        f"{path} has {setting}, which changes whether its input is overwritten"
        for path in inside
        for setting in trial.module_settings(path)
        if setting.startswith("inplace ")
    ]


def _dead_rows(tensor: Tensor, trial: Trial) -> list[str]:
    site, slot = tensor.key
    if site.role not in GRADIENT_OF or (arrays := _arrays(tensor)) is None:
        return []
    gradient = trial.recording.trace.get(Key(Site(GRADIENT_OF[site.role], *site.call), slot))
    if gradient is None or not gradient.shape == arrays[0].shape == arrays[1].shape:
        return []
    flowing, wrong = gradient.load() != 0, patterns.wrong_places(*arrays)
    if wrong.any() and flowing.any() and not flowing[wrong].any():
        return ["no gradient flows through the rows that differ, as with padding"]
    return []
