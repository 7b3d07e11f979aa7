"""Compare how two sides clip their gradients, also where that has not acted in these steps."""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from twinrun._compare.lockstep.faults import Fault
from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.lockstep.runner import Runner
from twinrun._compare.lockstep.stage import Stage
from twinrun._judge import limits
from twinrun._judge.distance import size
from twinrun._judge.verdict import Unseen
from twinrun._side import Array, Plan, Role, Seen, Site

_FAINT = 2.0**-20  # a gradient's elements, which nobody clips
_NO_UPDATE = Plan(update=False, unknown_as_zeros=True)  # clipping follows a compiled backward too


class _Spike(Listener):
    """Changes the gradients of a step, and measures what the optimizer gets."""

    def __init__(self, number: float) -> None:
        super().__init__(recalls=False)
        self._number, self.squares, self.size = number, 0.0, 0

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        arrays = {slot: np.asarray(a) for slot, a in seen.arrays.items() if a is not None}
        if site.role is Role.APPLIED_GRADIENT:
            self.squares += sum(np.square(a, dtype=np.float64).sum() for a in arrays.values())
            self.size += sum(a.size for a in arrays.values())
        return self._changed(site, arrays)

    def _changed(self, site: Site, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        raise NotImplementedError


class _AtWeights(_Spike):
    """Fills the weights' gradients with one number, so that backward cannot overflow."""

    def _changed(self, site: Site, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        filled = arrays if site.role is Role.GRADIENT else {}
        return {slot: np.full_like(array, self._number) for slot, array in filled.items()}


class _AtOutputs(_Spike):
    """Scales the gradient of the model's output, since `autograd.grad` passes no weight's hook."""

    def _changed(self, site: Site, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        enters = site.role is Role.OUTPUT_GRADIENT and self.trace.callers.get(site.call) is None
        scaled = arrays if enters else {}
        return {slot: (a * self._number).astype(a.dtype) for slot, a in scaled.items()}


class _Applied(NamedTuple):
    """The gradients as an optimizer gets them."""

    norm: float
    element: float


def _spiked(runner: Runner, step: int, kind: type[_Spike], start: float) -> _Applied | None:
    """Give what is left of a spike. None if it does not reach the optimizer this way."""

    def applied(number: float) -> _Applied | None:
        hook = kind(number)
        run = runner.side.run(step, runner.state, runner.batch, _NO_UPDATE, hook)
        if run.failure or not 0 < hook.squares < math.inf:
            return None
        return _Applied(math.sqrt(hook.squares), math.sqrt(hook.squares / hook.size))

    # A GradScaler, or a sum over ranks, multiplies both runs alike.
    unclipped = applied(start)
    spike = unclipped and applied(limits.SPIKE * start / unclipped.element)
    return None if spike == unclipped else spike


def other_clipping(stage: Stage) -> Unseen | None:
    """Give both sides a spike in their gradients, and compare what reaches the optimizers.

    One may have gradients that the other lacks, so either the norms or the elements must agree.
    """
    for way in ((_AtWeights, _FAINT), (_AtOutputs, 1.0)):
        reference = _spiked(stage.reference, stage.step, *way)
        if reference and (candidate := _spiked(stage.candidate, stage.step, *way)):
            break
    else:
        return None
    if any(map(partial(math.isclose, rel_tol=limits.SAME_CLIPPING), reference, candidate)):
        return None
    return Unseen(
        "clipping",
        "it differs, though not in these steps: a spike in the gradients reaches the reference's "
        f"optimizer with a norm of {reference.norm:.3g}, and the candidate's with "
        f"{candidate.norm:.3g}",
    )


def is_clippings_eps(fault: Fault) -> bool:
    """Whether clipped gradients differ only by what PyTorch adds to the norm that it clips by."""
    if any(tensor.key.site.role is not Role.APPLIED_GRADIENT for tensor in fault.tensors):
        return False
    made = (t for t in fault.trial.tensors if t.key.site.role is Role.GRADIENT)
    gradients = (stored.load() for t in made if (stored := t.comparison.reference))
    norm = math.sqrt(sum(size(array).rms ** 2 * array.size for array in gradients))
    line = limits.CLIPPING_EPS / (norm or math.inf) + limits.UPDATE_UNITS * limits.FLOAT32
    rulings = (tensor.ruling for tensor in fault.tensors)
    return all(
        (ruling.formula_error or math.inf) <= line
        and (ruling.error or 0)
        <= line + (ruling.kernel_line or limits.KERNEL_FLOORS * limits.FLOAT32)
        for ruling in rulings
    )
