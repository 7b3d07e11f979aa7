"""A step whose gradients overflow, so that a GradScaler skips its update.

That is meant, and is no agreement either: the side has not trained, and its gradients say nothing.
"""

from collections.abc import Sequence

from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge.ruling import Outcome
from twinrun._messages import Message, Reason
from twinrun._report import Phase, module_name
from twinrun._side import Role
from twinrun._trace.trace import Trace


def first_overflow(judged: Sequence[Tensor]) -> Tensor | None:
    """The first gradient that is finite on only one side, though float64 finds no fault in it."""
    gradients = [tensor for tensor in judged if tensor.phase is Phase.BACKWARD]
    if any(tensor.ruling.outcome is Outcome.FORMULA for tensor in gradients):
        return None
    return next((tensor for tensor in gradients if tensor.ruling.misplaced), None)


def _updates(trace: Trace) -> bool:
    return any(site.role is Role.APPLIED_GRADIENT for site in trace.twins)


def doubt(first: Tensor, untouched: Trial) -> Message | None:
    """Give a doubt if one side, left alone, skips the update that the other makes."""
    reference, candidate = _updates(untouched.recording.trace), _updates(untouched.follower.trace)
    if reference == candidate or untouched.run.failure:
        return None
    where = "the loss" if first.owner is None else module_name(first.owner)
    return Reason.GRADIENTS_OVERFLOW(
        f"at step {untouched.stage.step}, the {'candidate' if reference else 'reference'}'s "
        f"gradients overflow at {where}, and it skips its update\nGive its GradScaler a lower "
        "init_scale, such as the one at which your training settles."
    )
