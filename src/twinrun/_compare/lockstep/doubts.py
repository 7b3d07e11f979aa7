"""Why some of a step's differences have no ruling, in words."""

from collections.abc import Container, Iterator
from dataclasses import replace

from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.explain import subject
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge.verdict import not_repeatable, undecidable
from twinrun._messages import Message, Reason


def doubts_of(result: Result, blamed: Container[str | None]) -> Iterator[Message]:
    """List a step's doubts, less those about modules that are `blamed` already."""
    step = result.trial.stage.step
    yield from result.doubts
    for fault in result.unsteady:
        yield not_repeatable(
            f"at step {step}, {_named(fault.tensors[0])} differs between two runs from the same "
            "state\nLook for an unseeded generator, a clock or a counter, or a kernel that is not "
            "deterministic."
        )
    for tensor, trial in result.undecided:
        if tensor.owner not in blamed:
            code, why = _why_undecided(tensor, trial)
            yield undecidable(code, f"at step {step}, {_named(tensor)} differs, and {why}")


def _named(tensor: Tensor) -> str:
    return subject(replace(tensor, owner=None))


def _why_undecided(tensor: Tensor, trial: Trial) -> tuple[Reason, str]:
    if trial.wide_failure:
        return Reason.FLOAT64_FAILS, f"the run in float64 fails\n{trial.wide_failure.text}"
    if trial.drew_unshared(tensor):
        return Reason.RANDOM_NUMBERS_NOT_SHARED, (
            "the two sides cannot share its random numbers. Set that dropout to 0, seed its "
            "generator, or pass the noise in as an input"
        )
    if any(stats.compiled for side in trial.stats for stats in side.values()):
        why = "compiled code cannot be run again. Use `twinrun check --against compile`"
        return Reason.COMPILED_CODE, why
    return Reason.NO_NOISE_FLOOR, "float64 gives no trustworthy noise floor for it"
