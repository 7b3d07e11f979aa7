"""A step that is likely to have equal bits, at the cost of one run of each side.

Both run untouched, and only digests are kept: of what enters and leaves each module, forward and
backward, and of the loss, the weights' gradients and the update. If any differs, the step is
examined in full.
"""

from collections.abc import Mapping
from dataclasses import replace

from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.follower import Follower, Scope
from twinrun._compare.lockstep.runner import Recording
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Trial
from twinrun._side import VALUE_OF, Array, Call, Draw, Seen, Site, Stored
from twinrun._trace.store import NotKept, Store

_HASHES_ONLY = Scope(passive=True)


class _Refusing(Store):
    """Only a tensor that is not the reference's would have to be kept."""

    def keep(self, array: Array, known_digest: bytes | None = None) -> Stored:
        raise NotKept


class _UntilItDiffers:
    """The run goes on unwatched: a step that is broken off may leave a hook or a patch behind."""

    def __init__(self, follower: Follower) -> None:
        self._follower, self.differs = follower, False

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        try:
            return {} if self.differs else self._follower.see(site, seen)
        except NotKept:
            self.differs = True
            return {}

    def recall(self, path: str, inputs: Mapping[str, Array]) -> Call | None:
        return None if self.differs else self._follower.recall(path, inputs)

    def draw(self, call: Call | None, requested: Draw, fresh: bool) -> Draw:
        return requested if self.differs else self._follower.draw(call, requested, fresh)


def _follow(stage: Stage, recording: Recording, keep: Store) -> Trial | None:
    follower, runner = stage.follower(_HASHES_ONLY, recording), stage.candidate
    hook = _UntilItDiffers(follower)
    stage.progress("the candidate")
    run = runner.side.run(
        stage.step, runner.state, runner.batch, stage.plan(_HASHES_ONLY, keep), hook
    )
    return None if hook.differs else Trial(stage, _HASHES_ONLY, recording, keep, (follower, run))


def may_compare_hashes_first(stage: Stage) -> bool:
    traits = stage.reference.side.traits, stage.candidate.side.traits
    able = all(side.runs_passively and side.passive_run_is_evidence for side in traits)
    return able and traits[0].shares_draws == traits[1].shares_draws and stage.is_large


def may_compare_hashes_after(result: Result) -> bool:
    trial = result.trial
    sides = trial.stage.reference.side, trial.stage.candidate.side
    is_plain = trial.scope == Scope() and trial.follower.calls.in_step
    agreed = not (result.bits_differ or result.judged or result.faults or result.failure)
    return is_plain and agreed and all(side.traits.runs_passively for side in sides)


def _misses_a_gradient(trial: Trial) -> bool:
    follower, sites = trial.follower, trial.recording.trace.sites
    reached = {comparison.source.key.site for comparison in follower.comparisons}
    passed = (site for site in sites if site.role in VALUE_OF and site.call in follower.shared)
    return not reached.issuperset(passed)


def compare_hashes(stage: Stage, skipped: int) -> Result | None:
    """Compare a step by its tensors' hashes.

    None unless every bit is equal. `skipped` tensors had no twin in the last full step.
    """
    stage, keep = replace(stage, store=_Refusing(), draws={}), Store()
    recording = stage.record(_HASHES_ONLY, keep)
    if recording.run.failure or recording.trace.not_finite:
        return None
    if (trial := _follow(stage, recording, keep)) is None:
        return None
    follower = trial.follower
    if trial.run.failure or trial.has_suspects or not follower.calls.in_step:
        return None
    # What only one side shows was never compared.
    if follower.misfits or follower.skipped > skipped or _misses_a_gradient(trial):
        return None
    return Result(trial)
