"""Judge a trial without float64: settings directly, and errors against the shaken reference."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from twinrun._compare.lockstep.hooks import Feeder
from twinrun._compare.lockstep.stage import plan_for
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._judge.ruling import Outcome, Ruling, Sample
from twinrun._judge.shaken import judge_shaken, shake
from twinrun._judge.update import judge_update_alone
from twinrun._report import Phase
from twinrun._side import Array, Entry, Key, Role, Seen, Site, Snapshot
from twinrun._trace.store import Store
from twinrun._trace.trace import Arranged, Source, Trace

_ROUNDED = (Role.OUTPUT, Role.INPUT_GRADIENT)
_PASSED = (*_ROUNDED, Role.INPUT, Role.OUTPUT_GRADIENT)


class _Shaker(Feeder):
    """A feeder that also shakes where nothing is fed, since rounding builds up there."""

    def __init__(
        self, recording: Trace, fed: Mapping[Key, Source], wanted: Collection[Key], attempt: int
    ) -> None:
        super().__init__(recording, fed, wanted, Store())
        self._attempt = attempt

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        answer = dict(super()._answer(site, seen, digests))
        if site.role in _ROUNDED or (site.role is Role.INPUT and seen.caller is None):
            answer = {s: a for s, a in seen.arrays.items() if s not in seen.fixed} | answer
        if site.role not in _PASSED:
            return answer
        return {s: a if a is None else shake(a, self._attempt) for s, a in answer.items()}


class Shaking:
    def __init__(self, trial: Trial, tensors: Sequence[Tensor], floors: float) -> None:
        self._trial, self._floors = trial, floors
        self._differing = [t for t in tensors if not t.comparison.identical]

    @cached_property
    def _runs(self) -> list[Trace]:
        trial, found = self._trial, []
        stage, runner = trial.stage, trial.stage.reference
        stage.progress("the reference, shaken")
        wanted = {key for tensor in self._differing for key in tensor.comparison.source.keys}
        # Every boundary is a place to shake, however few the trial has.
        plan = replace(plan_for(trial.scope), depth=None, update=False)
        for attempt in range(limits.SHAKES):
            hook = _Shaker(trial.recording.trace, trial.fed, wanted, attempt)
            state = self._shaken_weights(attempt)
            if not runner.side.run(stage.step, state, runner.batch, plan, hook).failure:
                found.append(hook.trace)
        return found

    def _shaken_weights(self, attempt: int) -> Snapshot:
        """Products round even where the inputs are whole numbers, such as pixels."""
        state = self._trial.stage.reference.state
        weights = (Entry(n) for n, info in self._trial.structure.tensors.items() if info.is_weight)
        moved = {
            w: Arranged([state.arrays[w]], lambda parts: shake(parts[0], attempt)) for w in weights
        }
        return replace(state, arrays={**state.arrays, **moved})

    def _shaken(self, tensor: Tensor) -> list[Array]:
        source, real = tensor.comparison.source, tensor.comparison.reference
        whole = (run for run in self._runs if all(run.get(key) for key in source.keys))
        found = (source.read(run) for run in whole)
        return [moved.load() for moved in found if moved and real and moved.shape == real.shape]

    def _is_by_setting(self, tensor: Tensor) -> bool:
        """Another eps is another formula. It is charged to what differs, or else to the output."""
        trial = self._trial
        if tensor.phase is Phase.UPDATE:
            return trial.has_other_settings(tensor)
        if not trial.has_other_constants(tensor.owner):
            return False
        if any(t.group == tensor.group for t in self._differing):
            return not tensor.comparison.identical
        return tensor.key.site.role is Role.OUTPUT

    def rule(self, tensor: Tensor) -> Ruling | None:
        """Rule on one tensor. None if a side lacks it."""
        trial, comparison = self._trial, tensor.comparison
        reference, candidate = comparison.reference, comparison.candidate
        if reference is None or candidate is None:
            return None
        by_setting = self._is_by_setting(tensor)
        if comparison.identical:
            return Ruling(Outcome.PLAIN, 0.0, shaken=True) if by_setting else tensor.ruling
        sample, context = (
            Sample(reference.load(), candidate.load()),
            trial.plain_context(tensor, self._floors),
        )
        exact = trial.stage.candidate.side.traits.exact
        if tensor.phase is Phase.UPDATE and not trial.scope.untouched:
            ruling = judge_update_alone(sample, trial.before_update(comparison), context)
        elif (
            (by_setting or exact)
            and reference.shape == candidate.shape
            and is_float(reference.dtype)
        ):
            error = distance(sample.candidate, sample.reference).relative
            ruling = Ruling(Outcome.PLAIN, error, shaken=True)
        else:
            ruling = judge_shaken(sample, self._shaken(tensor), context)
        return replace(ruling, outcome=Outcome.PLAIN) if by_setting or exact else ruling
