"""A short way through rule 7: if taps change nothing on either side, they can hide nothing."""

from collections.abc import Mapping
from dataclasses import replace

from twinrun._drivers.tapped.follower import Scope
from twinrun._drivers.tapped.stage import plan_for
from twinrun._drivers.tapped.taps import Listener
from twinrun._drivers.tapped.trial import Tensor, Trial
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._report import Phase
from twinrun._side import GRADIENT_OF, VALUE_OF, Array, Key, Seen, Site, Stored
from twinrun._trace.store import glance


def _is_unchanged(tapped: Stored | None, own: Stored | None, tensor: Tensor, trial: Trial) -> bool:
    """Bit for bit, except that a tap may change the order in which gradients are added."""
    if not (tapped and own) or tapped.digest == own.digest:
        return bool(tapped) == bool(own)
    if tensor.phase is not Phase.BACKWARD or tapped.shape != own.shape or not is_float(own.dtype):
        return False
    found, share = distance(tapped.load(), own.load()), limits.KERNEL_FLOORS * limits.FLOAT32
    if found.misplaced or found.error.times(found.size * share) <= 1:
        return not found.misplaced
    return found.error.times(trial.scale(tensor.phase, tensor.owner) * share) <= 1


class _Echo(Listener):
    """Replaces tensors where lockstep did, but each by a copy of itself."""

    def __init__(self, main: Trial, untouched: Trial) -> None:
        super().__init__(main.stage.draws, recalls=main.follower.trace.recomputes)
        self._untouched = untouched
        self._copied = {
            own.key
            for own in main.follower.comparisons
            if not own.identical and own.key.site.role in (*GRADIENT_OF, *VALUE_OF)
        }
        self.unconfirmed = {tensor.comparison.key: tensor for tensor in untouched.tensors}

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        for slot, array in () if seen.again else seen.arrays.items():
            if tensor := self.unconfirmed.get(Key(site, slot)):
                tapped = None if array is None else glance(array)
                if _is_unchanged(tapped, tensor.comparison.candidate, tensor, self._untouched):
                    del self.unconfirmed[Key(site, slot)]
        return {slot: own for slot, own in seen.arrays.items() if Key(site, slot) in self._copied}


def taps_change_nothing(main: Trial, untouched: Trial) -> bool:
    """Then what lockstep has found of each module holds for the two untouched runs too."""
    follower, stage = main.follower, main.stage
    if main.scope != Scope() or not follower.steered or follower.loss_moved:
        return False
    if follower.misfits or untouched.follower.misfits:
        return False
    for tensor in untouched.tensors:
        tapped = tensor.comparison.source.read(main.recording.trace)
        if not _is_unchanged(tapped, tensor.comparison.reference, tensor, untouched):
            return False
    stage.progress("the candidate, with copies")
    tap, runner = _Echo(main, untouched), stage.candidate
    plan = replace(plan_for(main.scope), update=False, needed=tap.needs(tap.unconfirmed))
    run = runner.side.run(stage.step, runner.state, runner.batch, plan, tap)
    return not (run.failure or tap.unconfirmed)
