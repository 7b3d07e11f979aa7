"""Is one side sound by itself? Its real run against its own run in float64.

A noise floor trusts the reference. A kernel that is checked against its derivative, or given as the
reference, has earned no such trust.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from twinrun._compare.lockstep.explain import explain
from twinrun._compare.lockstep.faults import gather
from twinrun._compare.lockstep.float64_runs import run_in_float64
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge import limits
from twinrun._judge.distance import Distance, Norms, distance, is_float, tiniest, unit
from twinrun._judge.ruling import Outcome, Ruling
from twinrun._report import Finding, Phase
from twinrun._side import Array, Key, Stored
from twinrun._trace.store import glance
from twinrun._trace.trace import Trace


class Accuracy:
    """How far a trial's reference is from its own float64 run.

    That run is fed the real tensors, so errors are local.
    """

    def __init__(self, trial: Trial, tensors: Sequence[Tensor]) -> None:
        self._trial, self._real = trial, trial.recording.trace
        made = (t for t in tensors if t.phase in (Phase.FORWARD, Phase.LOSS, Phase.BACKWARD))
        self._tensors = [
            t for t in made if (stored := t.comparison.reference) and is_float(stored.dtype)
        ]
        self._unit = limits.UNITS[trial.recording.run.precision]
        self.failed = not trial.stage.upcasts
        self._exact = Trace() if self.failed else self._run({t.key for t in self._tensors})

    def _run(self, wanted: Collection[Key], round_to: str | None = None, shake: int = 0) -> Trace:
        share = limits.OPAQUE_FLOORS * self._unit

        def shaken(number: int, values: Array) -> Array:
            noise = np.random.default_rng([abs(shake), number]).uniform(-share, share, values.shape)
            moved = values * (1 + np.sign(shake) * noise)
            return np.where(values == np.round(values), values, moved)

        found = run_in_float64(self._trial, wanted, shaken if shake else None, round_to)
        self.failed |= bool(found.run.failure and not (round_to or shake))
        return found.trace

    def _apart(self, tensor: Tensor, trace: Trace) -> Distance | None:
        real, exact = trace.get(tensor.key), self._exact.get(tensor.key)
        if not (real and exact and real.shape == exact.shape):
            return None
        return distance(real.load(), exact.load())

    def _is_plainly_sound(self, tensor: Tensor, found: Distance) -> bool:
        assert tensor.comparison.reference
        dtype = tensor.comparison.reference.dtype
        grain, tiny = max(self._unit, unit(dtype)), tiniest(dtype)
        stats = self._trial.stats[0][tensor.owner]
        summed = limits.long_sum_floors(max(stats.forward_terms, stats.backward_terms))
        share = max(limits.KERNEL_FLOORS * grain, summed * limits.FLOAT32)
        allowed = found.size * max(limits.ACCURATE_SHARE, share)
        if found.misplaced or found.error.times(allowed.at_least(Norms(tiny, tiny))) <= 1:
            return not found.misplaced
        # A tensor that is zero but for rounding, such as the gradient of a bias before a norm.
        is_zero = found.size.rms <= found.error.rms * limits.ACCURATE_SHARE
        share = max(share, limits.ACCURATE_SHARE * is_zero)
        noise = self._trial.scale(tensor.phase, tensor.owner) * share
        return found.error.times(noise) <= 1

    def unsound(self) -> list[Tensor]:
        """Find the errors that neither each operator's rounding nor shaken inputs explain."""
        errors = {
            tensor: found
            for tensor in self._tensors
            if (found := self._apart(tensor, self._real))
            and not self._is_plainly_sound(tensor, found)
        }
        precision = self._trial.recording.run.precision
        # Of two opposite shakes, one goes over a kink that lies within rounding.
        for round_to, shake in ((precision, 0), (None, 1), (None, -1), (None, 2), (None, -2)):
            if not errors:
                break
            trace = self._run({tensor.key for tensor in errors}, round_to, shake)
            for tensor in [*errors]:
                found, other = errors[tensor], self._apart(tensor, trace)
                room = other and other.error * (1 if shake else limits.KERNEL_FLOORS)
                if (
                    other
                    and room
                    and found.misplaced <= other.misplaced
                    and found.error.times(room) <= 2
                ):
                    del errors[tensor]
        return [self._convicted(tensor, found) for tensor, found in errors.items()]

    def _convicted(self, tensor: Tensor, found: Distance) -> Tensor:
        real, exact = tensor.comparison.reference, self._exact.get(tensor.key)
        assert real and exact
        with np.errstate(over="ignore"):
            right: Stored = glance(exact.load().astype(real.dtype))
        comparison = replace(tensor.comparison, reference=right, candidate=real)
        return replace(tensor, comparison=comparison, ruling=Ruling(Outcome.PLAIN, found.relative))

    def findings(self, unsound: Sequence[Tensor], remark: str) -> list[Finding]:
        return [explain(fault.remark(remark)) for fault in gather(self._trial, unsound)]
