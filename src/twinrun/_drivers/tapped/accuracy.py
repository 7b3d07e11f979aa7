"""Is one side sound by itself? Its real run against its own run in float64.

A noise floor trusts the reference. A kernel that is checked against its derivative, or given as the
reference, has earned no such trust.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from twinrun._drivers.tapped.explain import explain
from twinrun._drivers.tapped.faults import gather
from twinrun._drivers.tapped.stage import plan_for
from twinrun._drivers.tapped.taps import Feeder
from twinrun._drivers.tapped.trial import Tensor, Trial
from twinrun._drivers.tapped.widening import types_to_widen
from twinrun._judge import limits
from twinrun._judge.distance import Distance, Norms, distance, is_float, tiniest, unit
from twinrun._judge.ruling import Outcome, Ruling
from twinrun._report import Finding, Phase
from twinrun._side import Array, Entry, Key, Stored
from twinrun._trace.store import Store, glance
from twinrun._trace.trace import Arranged, Source, Trace


class Accuracy:
    """Of a trial's reference. Its float64 runs are fed the real tensors, so errors are local."""

    def __init__(self, trial: Trial, tensors: Sequence[Tensor]) -> None:
        self._trial, self._real = trial, trial.recording.trace
        made = (t for t in tensors if t.phase in (Phase.FORWARD, Phase.LOSS, Phase.BACKWARD))
        self._tensors = [t for t in made if (own := t.comparison.reference) and is_float(own.dtype)]
        self._unit = limits.UNITS[trial.recording.run.precision]
        self._plan = replace(plan_for(trial.scope), update=False, widen=types_to_widen(trial))
        self.failed = False
        self._exact = self._run({tensor.key for tensor in self._tensors})

    def _run(self, wanted: Collection[Key], round_to: str | None = None, shake: int = 0) -> Trace:
        stage, share = self._trial.stage, limits.OPAQUE_FLOORS * self._unit
        runner = stage.reference

        def shaken(number: int, parts: Sequence[Array]) -> Array:
            if not is_float(parts[0].dtype):
                return parts[0]
            values = parts[0].astype(np.float64)
            noise = np.random.default_rng([abs(shake), number]).uniform(-share, share, values.shape)
            return np.where(
                values == np.round(values), values, values * (1 + np.sign(shake) * noise)
            )

        keys = (key for source in self._trial.follower.forced.values() for key in source.keys)
        fed = {k: Source((k,), partial(shaken, n) if shake else None) for n, k in enumerate(keys)}
        arrays = dict(runner.state.arrays)
        for number, (name, info) in enumerate(self._trial.layout.tensors.items(), len(fed)):
            if shake and info.is_weight:
                arrays[Entry(name)] = Arranged([arrays[Entry(name)]], partial(shaken, number))
        tap, state = Feeder(self._real, fed, wanted, Store()), replace(runner.state, arrays=arrays)
        plan = replace(self._plan, round_to=round_to)
        run = runner.side.run(stage.step, state, runner.batch, plan, tap)
        self.failed |= bool(run.failure and not (round_to or shake))
        return tap.trace

    def _apart(self, tensor: Tensor, trace: Trace) -> Distance | None:
        own, exact = trace.get(tensor.key), self._exact.get(tensor.key)
        if not (own and exact and own.shape == exact.shape):
            return None
        return distance(own.load(), exact.load())

    def _is_plainly_sound(self, tensor: Tensor, found: Distance) -> bool:
        assert tensor.comparison.reference
        dtype = tensor.comparison.reference.dtype
        grain, tiny = max(self._unit, unit(dtype)), tiniest(dtype)
        work = self._trial.work[0][tensor.owner]
        summed = limits.long_sum_floors(max(work.forward_terms, work.backward_terms))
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
        """Those that neither the rounding of each operator nor a shaking of the inputs explains."""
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
