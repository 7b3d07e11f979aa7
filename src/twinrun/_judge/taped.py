"""What changes in a ruling when the float64 runs come from a script's tape."""

from dataclasses import replace

from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float, unit
from twinrun._judge.ruling import Context, Outcome, Ruling, Sample, judge
from twinrun._report import Phase
from twinrun._side import Array


def without_stale(sample: Sample, before: Array | None, phase: Phase, context: Context) -> Sample:
    """A float64 run that is far from the real one is another function, and gives no floor."""
    reference, exact = sample.reference, sample.wide_reference
    if exact is None or not is_float(reference.dtype):
        return sample
    found = distance(exact, reference)
    if phase is Phase.UPDATE and before is not None and before.shape == reference.shape:
        rounding = found.size.rms * limits.UPDATE_UNITS * unit(reference.dtype)
        stale = (
            found.error.rms > rounding + limits.STALE_SHARE * distance(reference, before).error.rms
        )
    else:
        # Only in backward does a flipped ReLU leave more than a plausible floor.
        share = (
            limits.STALE_SHARE
            if phase is Phase.BACKWARD
            else limits.PLAUSIBLE_UNITS * max(context.precision, unit(reference.dtype))
        )
        share = min(share, limits.STALE_SHARE)
        stale = found.relative > share and found.error.rms > share * context.scale().rms
    return replace(sample, wide_reference=None, wide_candidate=None) if stale else sample


def without_stale_twin(
    sample: Sample, before: Array | None, phase: Phase, context: Context
) -> Sample:
    """A rank's tape may lack what a collective's callback did in another thread."""
    alone = Sample(sample.candidate, sample.candidate, sample.wide_candidate)
    stale = without_stale(alone, before, phase, context).wide_reference is None
    return replace(sample, wide_candidate=None) if stale else sample


def judge_compiled(sample: Sample, phase: Phase, context: Context, ruling: Ruling) -> Ruling:
    """A compiled candidate has no float64 run, so it is judged by the reference's floor alone."""
    exact = sample.wide_reference
    if exact is None or sample.wide_candidate is not None or phase is Phase.UPDATE:
        return ruling
    floors = max(context.floors, limits.OPAQUE_FLOORS)
    found = judge(sample.without_float64(), replace(context, floors=floors))
    # It cannot be nudged either, so a gradient that is a little off may be a flip.
    may_flip = phase is Phase.BACKWARD and (found.error or 0) < limits.GROSS_SHARE
    outcome = Outcome.UNDECIDED if found.outcome is Outcome.KERNEL and may_flip else found.outcome
    if outcome is Outcome.KERNEL:
        outcome = Outcome.PLAIN
    return replace(found, outcome=outcome)
