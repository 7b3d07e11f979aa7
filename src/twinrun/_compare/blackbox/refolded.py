"""Two models for inference whose weights are meant to differ, as when BatchNorm is folded away.

Each keeps its own weights, and only their outputs are judged (rule 6, for the whole model).
"""

from twinrun._compare.blackbox.outer import OUTER, Means, Outer, settle
from twinrun._compare.blackbox.scores import scores_behind
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.faults import gather
from twinrun._compare.lockstep.trial import Tensor
from twinrun._compare.sides import Stop, TwoSides
from twinrun._graph import Float64
from twinrun._judge.ruling import GUILTY, Outcome
from twinrun._messages import Note, Reason
from twinrun._trace.store import Store


class Refolded(TwoSides):
    """Compares two models whose weights may differ. Its report counts only if it agrees."""

    def _compare_start(self) -> None:
        self._pairing.tensors.clear()
        self._pairing.modules = {"": ""}
        self._tally.bits_differ, self._tally.in_float64 = True, False
        self._notes.append(
            Note.WEIGHTS_NOT_COPIED(
                "the weights differ, so each side kept its own and only outputs were compared"
            )
        )

    def _step(self, step: int) -> None:
        stage, keep = self._stage(step), Store()
        recording = stage.record(OUTER, keep)
        self._require_sound(step, recording.run.failure, recording)
        outer = Outer(stage, recording, keep)
        if outer.trial.run.failure:
            raise Stop(Reason.CONVERTED_WEIGHTS("the candidate fails"))
        self._tally.add_step(Result(outer.trial, self._judge(outer)))
        scores = scores_behind(outer.trial)
        if scores.unseen:
            self._miss(scores.unseen)
        if scores.stage:
            self._judge(Outer(scores.stage, scores.stage.record(OUTER)))
        self._advance(outer.trial)

    def _judge(self, outer: Outer) -> list[Tensor]:
        judged = settle(outer, Means(Float64.ROUNDED, has_own_weights=True), self._options.ignore)
        wrong = [t for t in judged if t.ruling.outcome in (*GUILTY, Outcome.UNDECIDED)]
        if gather(outer.trial, wrong):
            raise Stop(Reason.CONVERTED_WEIGHTS("the outputs differ"))
        return judged
