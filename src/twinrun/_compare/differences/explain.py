"""A wrong gradient in words."""

import math
from dataclasses import replace

import numpy as np

from twinrun._compare.differences.accounts import Account, Variable
from twinrun._compare.differences.blame import Culprit, Place
from twinrun._compare.lockstep.explain import subject
from twinrun._compare.lockstep.faults import tensor_name
from twinrun._compare.lockstep.follower import Comparison
from twinrun._compare.lockstep.trial import Tensor
from twinrun._report import Finding, Phase, module_name
from twinrun._side import GRADIENT_OF, Array, Key, ModelStructure, Role, Site
from twinrun._trace.trace import Source

_MISSING = "look for detach(), no_grad(), .data, or a backward that returns None"
_MEANT = "if that is meant, as with a stop-gradient or a straight-through estimator, ignore {}"


def named(account: Account, structure: ModelStructure | None = None) -> str:
    if account is None:
        return "the loss"
    kind = structure.modules[account].kind if structure else ""
    return kind if kind.endswith("()") else module_name(account)


def _gradient_tensor(variable: Variable, account: Account) -> Tensor:
    if isinstance(variable, str):
        key = Key(Site(Role.GRADIENT, variable))
    else:
        key = Key(Site(GRADIENT_OF[variable.site.role], *variable.site.call), variable.slot)
    return Tensor(Comparison(key, Source((key,)), None, None, 0), Phase.BACKWARD, account)


def explain(step: int, culprit: Culprit, place: Place | None, structure: ModelStructure) -> Finding:
    account, slope = culprit.account, culprit.evidence.slope
    finding = Finding(step=step, phase=Phase.BACKWARD, where=account)
    hints = []
    if culprit.evidence.only_here:
        hints.append("it is right a little way off: look at how exact zeros and ties are treated")
    if culprit.evidence.faint:
        hints.append("the error lies among the small elements, which the large ones drown")
    if account is None:
        hints.append("it comes from code outside the model, such as the loss")
    if place is None:
        error = slope.gap / slope.size if slope.size else None
        text = f"its gradients are off by about {error or 1:.0e}, by finite differences"
        return replace(finding, error=error, details=(text, *hints))
    tensor = _gradient_tensor(place.variable, account)
    text = f"{subject(tensor)} is off by about {place.error:.0e} of its size, by finite differences"
    if place.missing:
        text = f"{subject(tensor)} is missing or zero, and its derivative is not"
        hints.insert(0, _MISSING)
    elif place.error == math.inf or slope.frozen:
        text = f"{subject(tensor)} is not zero, and its derivative is"
    if account and (place.missing or slope.frozen):
        hints.append(_MEANT.format(account))
    if isinstance(place.variable, str) and (info := structure.tensors.get(place.variable)):
        hints += [f"the weight is also {n}, and may get its error there" for n in info.names[1:2]]
    return replace(
        finding,
        tensor=tensor_name(tensor),
        error=place.error if place.error < math.inf else None,
        pattern=_pattern(place),
        details=(text, *hints),
    )


def _pattern(place: Place) -> str | None:
    if place.factor is not None:
        digits = min(9, max(4, 2 - math.floor(math.log10(abs(place.factor - 1) or 1))))
        return f"it is the derivative times a constant factor, {place.factor:.{digits}g}"
    if (element := place.element) is None:
        return None
    values = f"it is {element.gradient:.6g}, and the derivative {element.derivative:.6g}"
    if not element.index:
        return values
    which = "only element {} is wrong" if element.alone else "several elements are wrong; at {}"
    return f"{which.format([*element.index])}{':' * element.alone} {values}"


def not_finite(step: int, account: Account, variable: Variable, gradient: Array) -> Finding:
    tensor, bad = _gradient_tensor(variable, account), ~np.isfinite(gradient)
    kind = "NaN" if np.isnan(gradient).any() else "an infinity"
    first = [int(index) for index in np.argwhere(bad)[0]]
    return Finding(
        step=step,
        phase=Phase.BACKWARD,
        where=account,
        tensor=tensor_name(tensor),
        pattern=f"in {int(bad.sum()):,} of {bad.size:,} places, first at {first}"
        if first
        else None,
        details=(
            f"{subject(tensor)} holds {kind}, though the forward pass is finite here and nearby",
            "look for 0/0, a root of zero, or a torch.where whose other branch is not finite",
        ),
    )
