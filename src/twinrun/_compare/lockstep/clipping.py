"""Clipping that differs between two sides, and has not acted in the steps that ran."""

import math
from collections.abc import Mapping

import numpy as np

from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.lockstep.runner import Runner
from twinrun._compare.lockstep.stage import Stage
from twinrun._judge import limits
from twinrun._judge.verdict import Unseen
from twinrun._side import Array, Plan, Role, Seen, Site

_FAINT = 2.0**-20  # a gradient's elements, which nobody clips


class _Filling(Listener):
    """Fills the weights' gradients with one number, and measures what the optimizer gets."""

    def __init__(self, value: float) -> None:
        super().__init__(recalls=False)
        self._value, self.squares, self.size = value, 0.0, 0

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        arrays = {slot: np.asarray(a) for slot, a in seen.arrays.items() if a is not None}
        for array in arrays.values() if site.role is Role.APPLIED_GRADIENT else ():
            self.squares += np.square(array, dtype=np.float64).sum()
            self.size += array.size
        if site.role is not Role.GRADIENT:
            return {}
        return {slot: np.full_like(array, self._value) for slot, array in arrays.items()}


def _spiked(runner: Runner, step: int) -> tuple[float, float]:
    """Give the norm of what is left of a spike, and the size of its elements."""

    def applied(value: float) -> tuple[float, float]:
        hook = _Filling(value)
        run = runner.side.run(step, runner.state, runner.batch, Plan(update=False), hook)
        if run.failure or not hook.squares:
            return math.nan, math.nan
        return math.sqrt(hook.squares), math.sqrt(hook.squares / hook.size)

    faint = applied(_FAINT)
    spike = applied(limits.SPIKE * _FAINT / faint[1])  # a GradScaler divides both alike
    # Gradients from autograd.grad pass no hook, so no spike has reached them.
    return (math.nan, math.nan) if spike == faint else spike


def other_clipping(stage: Stage) -> Unseen | None:
    """Give both sides a spike in their gradients, and compare what reaches the optimizers.

    One may have gradients that the other lacks, so either the norms or the elements must agree.
    """
    reference, candidate = (_spiked(r, stage.step) for r in (stage.reference, stage.candidate))
    for a, b in zip(reference, candidate, strict=True):
        if math.isclose(a, b, rel_tol=limits.SAME_CLIPPING) or not math.isfinite(a + b):
            return None
    return Unseen(
        "clipping",
        "it differs, though not in these steps: a spike in the gradients reaches the reference's "
        f"optimizer with a norm of {reference[0]:.3g}, and the candidate's with {candidate[0]:.3g}",
    )
