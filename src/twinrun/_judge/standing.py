"""Whether a tensor's ruling from an earlier step still stands."""

from twinrun._judge import limits
from twinrun._judge.distance import Distance, ratio
from twinrun._judge.ruling import Ruling


def judge_by_precedent(now: Distance, then: Distance, ruling: Ruling) -> Ruling | None:
    """Carry an earlier step's ruling over to this one.

    `ruling` cleared `then`, in float64 too. None if this error has to be examined anew.
    """
    # A tensor that was zero but for rounding has an error as large as itself. That must not
    # grow along with it.
    growth = min(ratio(now.size.rms, then.size.rms), limits.PRECEDENT_GROWTH)
    expected = (then.error * growth).at_least(now.size * limits.FLOAT32)
    times = now.error.times(expected)
    floors, allowed = times * max(ruling.floors or 0, 1), ruling.allowed or limits.KERNEL_FLOORS
    if now.misplaced or times > limits.PRECEDENT_GROWTH or floors > allowed:
        return None
    line = ratio(limits.PRECEDENT_GROWTH * expected.rms, now.size.rms)
    return Ruling(ruling.outcome, now.relative, floors, None, line, allowed=allowed, carried=True)
