"""Compare a step that may have equal bits, at the cost of one run of each side.

Both run untouched, and tensors are compared by their digests: what enters and leaves each module,
forward and backward, the loss, the weights' gradients and the update. If any differs, the step is
examined in full, and a first step's two runs serve as its untouched ones.
"""

from collections.abc import Mapping
from dataclasses import replace

from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.follower import Follower, Scope
from twinrun._compare.lockstep.stage import Stage, plan_for
from twinrun._compare.lockstep.trial import Trial
from twinrun._report import Phase
from twinrun._side import VALUE_OF, Array, Call, Role, Seen, Site, Stored
from twinrun._trace.store import Digests, NotKept

_HASHES_ONLY = Scope(passive=True)
_OF_THE_UPDATE = (Role.AFTER_UPDATE, Role.GRADIENT, Role.CARRIED_GRADIENT)


class _UntilItDiffers:
    """A hook that from the first difference on shows only the outer tensors, or none.

    The run goes on: a step that is broken off may leave a hook or a patch behind.
    """

    def __init__(self, follower: Follower, shows_outer: bool) -> None:
        self._follower, self.shows_outer, self.differs = follower, shows_outer, False
        self._inner: set[Call] = set()
        self.recall, self.draw = follower.recall, follower.draw

    def is_outer(self, site: Site) -> bool:
        is_boundary = site.role in (Role.INPUT, Role.OUTPUT, *VALUE_OF)
        return site.call not in self._inner if is_boundary else site.role not in _OF_THE_UPDATE

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        if seen.caller:
            self._inner.add(site.call)
        if self.differs and not (self.shows_outer and self.is_outer(site)):
            return {}
        comparisons = self._follower.comparisons
        before = len(comparisons)
        try:
            self._follower.see(site, seen)
        except NotKept:
            self.differs = True
            self.shows_outer &= not self.is_outer(site)
        self.differs |= not all(comparison.identical for comparison in comparisons[before:])
        return {}


def may_compare_hashes(stage: Stage) -> bool:
    sides = stage.reference.side, stage.candidate.side
    return all(side.traits.runs_passively for side in sides) and not stage.repacked


def may_compare_hashes_after(result: Result) -> bool:
    trial = result.trial
    is_plain = trial.scope == Scope() and trial.follower.calls.in_step
    agreed = not (result.bits_differ or result.judged or result.faults or result.failure)
    return is_plain and agreed and may_compare_hashes(trial.stage)


def _misses_a_gradient(trial: Trial) -> bool:
    follower, sites = trial.follower, trial.recording.trace.sites
    reached = {comparison.source.key.site for comparison in follower.comparisons}
    passed = (site for site in sites if site.role in VALUE_OF and site.call in follower.shared)
    return not reached.issuperset(passed)


def compare_hashes(stage: Stage, skipped: int) -> Result | Trial | None:
    """Compare a step by its tensors' hashes.

    Args:
        stage: The step.
        skipped: How many tensors had no twin in the last step that was examined in full.

    Returns:
        The step's result if every bit is equal. Otherwise a trial of its outer tensors, if any.
    """
    stage, keep, runner = replace(stage, draws={}), stage.after, stage.candidate
    recording = stage.record(_HASHES_ONLY, keep)
    if recording.run.failure or recording.trace.not_finite:
        return None
    follower = stage.follower(_HASHES_ONLY, recording)
    hook, dropped = _UntilItDiffers(follower, not stage.step), Digests()

    def keep_if_equal(array: Array) -> Stored:
        return (dropped if hook.differs else keep).keep(array)

    plan = replace(plan_for(_HASHES_ONLY), keep=keep_if_equal)
    stage.progress("the candidate")
    run = runner.side.run(stage.step, runner.state, runner.batch, plan, hook)
    if run.failure or not follower.calls.in_step:
        return None
    trial = Trial(stage, _HASHES_ONLY, recording, keep, (follower, run))
    if hook.differs:
        outer = (tensor for tensor in trial.tensors if hook.is_outer(tensor.comparison.key.site))
        # Here an output's gradient is a sum over all its uses, also those inside the model.
        outer = (tensor for tensor in outer if tensor.key.site.role is not Role.OUTPUT_GRADIENT)
        trial.tensors = [tensor for tensor in outer if tensor.phase is not Phase.UPDATE]
        trial.run = replace(run, after=None)
        trial.recording = replace(recording, run=replace(recording.run, after=None))
        return trial if hook.shows_outer else None
    # What only one side shows was never compared.
    is_partial = follower.misfits or follower.skipped > skipped or _misses_a_gradient(trial)
    return None if trial.has_suspects or is_partial else Result(trial)
