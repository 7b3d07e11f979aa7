"""What Paddle's optimizers hold. They offer no way to ask, so this reads their attributes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import paddle
from paddle.optimizer.lr import LRScheduler

from twinrun._backends.paddle import arrays
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.shared.describing import schedule
from twinrun._backends.shared.patching import patched
from twinrun._script import OPTIMIZER, RATE, SCHEDULER, Settings
from twinrun._side import Optimizer

Clip = Callable[[list[tuple[Tensor, Tensor]]], list[tuple[Tensor, Tensor]]]

_NUMBERS = ("beta1", "beta2", "epsilon", "momentum", "use_nesterov", "amsgrad", "rho", "centered")
_IN_PYTORCH = {
    "moment1": "exp_avg",
    "moment2": "exp_avg_sq",
    "moment2_max": "max_exp_avg_sq",
    "velocity": "momentum_buffer",
    "learning_rate": "lr",
    "epsilon": "eps",
    "use_nesterov": "nesterov",
    "Momentum": "SGD",
}


def groups(optimizer: Any) -> list[Mapping[str, Any]]:
    groups = optimizer._param_groups or []
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups}]


def weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in groups(optimizer) for weight in group["params"]]


def scheduler_of(optimizer: Any) -> LRScheduler | None:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, LRScheduler) else None


def forget_rate(optimizer: Any) -> None:
    """The tensor is made anew from the number, in the type of the run."""
    optimizer._learning_rate_map = {}


def clip_of(optimizer: Any, group: Mapping[str, Any]) -> Clip | None:
    clip: Clip | None = group.get("grad_clip", optimizer._grad_clip)
    return clip


@contextmanager
def clips_wrapped(optimizer: Any, wrap: Callable[[Clip], Clip]) -> Iterator[None]:
    with ExitStack() as stack:
        if optimizer._grad_clip:
            stack.enter_context(patched(optimizer, "_grad_clip", wrap(optimizer._grad_clip)))
        for group in groups(optimizer):
            if isinstance(group, dict) and (clip := group.get("grad_clip")):
                group["grad_clip"] = wrap(clip)
                stack.callback(group.__setitem__, "grad_clip", clip)
        yield


def state_of(optimizer: Any, weight: Tensor, ported: bool) -> dict[str, Tensor]:
    """What was loaded waits under other names until the next step takes it."""
    found = {
        s: tensors[weight.name]
        for s, tensors in optimizer._accumulators.items()
        if weight.name in tensors
    }
    waiting = optimizer._accumulators_holder
    for name in [n for n in waiting if n.startswith(f"{weight.name}_") and n.endswith("_0")]:
        if isinstance(waiting[name], np.ndarray):  # as `paddle.Model.load` leaves them
            waiting[name] = paddle.to_tensor(waiting[name])
        if arrays.is_plain(waiting[name]):
            found.setdefault(name[len(weight.name) + 1 : -2], waiting[name])
    return {_IN_PYTORCH.get(s, s) if ported else s: tensors for s, tensors in found.items()}


def kind_of(optimizer: Any, ported: bool) -> str:
    lineage = [kind for kind in type(optimizer).__mro__ if kind is not paddle.optimizer.Optimizer]
    name = next((k for k in lineage if k.__module__.startswith("paddle.")), lineage[0]).__name__
    return _IN_PYTORCH.get(name, name) if ported else name


def _decay(optimizer: Any, group: Mapping[str, Any], weight: Tensor) -> object:
    """Give the weight decay, or None where it is no plain multiple of the weight."""
    if (applies := getattr(optimizer, "_apply_decay_param_fun", None)) and not applies(weight.name):
        return 0.0
    if getattr(weight, "regularizer", None):
        return None
    named = (getattr(optimizer, name, None) for name in ("_weight_decay", "_regularization_coeff"))
    decay = group.get("weight_decay", next(filter(None, (*named, optimizer.regularization)), 0.0))
    return decay._coeff if isinstance(decay, paddle.regularizer.L2Decay) else decay or 0.0


def describe(optimizer: Any, group: Mapping[str, Any], weight: Tensor, ported: bool) -> Optimizer:
    defaults = getattr(optimizer, "_default_dict", {}) if len(group) > 1 else {}
    found = {n: group.get(n, defaults.get(n, getattr(optimizer, f"_{n}", None))) for n in _NUMBERS}
    share = (getattr(weight, "optimize_attr", None) or {}).get("learning_rate", 1.0)
    ratio = getattr(optimizer, "_lr_ratio", None)
    found["learning_rate"] = optimizer.get_lr() * share * (ratio(weight) if ratio else 1)
    found["weight_decay"] = _decay(optimizer, group, weight)
    settings: dict[str, object] = {n: v for n, v in found.items() if isinstance(v, int | float)}
    if ported:
        betas = tuple(settings.pop(name) for name in ("beta1", "beta2") if name in settings)
        settings = {_IN_PYTORCH.get(name, name): value for name, value in settings.items()}
        settings |= {"betas": betas} if betas else {}
    cls, kind = type(optimizer), kind_of(optimizer, ported)
    is_standard = cls.__module__.startswith("paddle.")
    code = f"paddle.{cls.__name__}" if is_standard else cls
    return Optimizer(kind if is_standard else cls.__name__, kind, code, settings)


def add_state(optimizer: Any, weight: Tensor, slot: str, tensor: Tensor) -> None:
    optimizer._accumulators[slot][weight.name] = tensor


def helpers(held: Sequence[Any]) -> dict[str, Settings]:
    """What a resume must restore besides tensors."""
    plain = (one for one in held if not scheduler_of(one))
    return {
        OPTIMIZER: {"kind": " and ".join(kind_of(one, ported=False) for one in held)},
        SCHEDULER: schedule([*filter(None, map(scheduler_of, held))]),
        RATE: {f"lr{number or ''}": one.get_lr() for number, one in enumerate(plain)},
    }
