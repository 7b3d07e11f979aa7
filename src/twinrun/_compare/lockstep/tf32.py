"""TF32's rounding would excuse a fault of about 1%, so such a step is also judged without it."""

from dataclasses import dataclass, replace
from typing import Any, cast

from twinrun._compare.lockstep.runner import Runner
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge import limits
from twinrun._report import Phase
from twinrun._side import Hook, Plan, Run, Side, Snapshot
from twinrun._trace.store import Store

REMARK = "this was measured with TF32 switched off on both sides, since its rounding hides it"


@dataclass(frozen=True)
class _WithoutTF32:
    """A side in plain float32. The next step does not start from what its runs leave."""

    side: Side

    def __getattr__(self, name: str) -> Any:
        return getattr(self.side, name)

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        return self.side.run(step, state, batch, replace(plan, tf32=False, keep=None), hook)


def may_hide_a_fault(trial: Trial, judged: list[Tensor]) -> bool:
    """A script's step cannot be taken again."""
    errors = (tensor.ruling.error or 0 for tensor in judged if tensor.phase is not Phase.UPDATE)
    is_coarse = max(errors, default=0) > limits.KERNEL_FLOORS * limits.FLOAT32
    return trial.uses_tf32 and is_coarse and not trial.stage.taped


def switched_off(stage: Stage) -> Stage:
    def plain(runner: Runner) -> Runner:
        return replace(runner, side=cast(Side, _WithoutTF32(runner.side)))

    reference, candidate = plain(stage.reference), plain(stage.candidate)
    return replace(
        stage,
        reference=reference,
        candidate=candidate,
        store=Store(),
        after=Store(),
        remembered=None,
        stats={},
    )
