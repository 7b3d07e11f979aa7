"""From evidence to a verdict. A verdict claims only what was seen."""

import glob
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from twinrun._report import Verdict, some

ALL_BITS = "every compared bit is equal"
ONLY_ROUNDING = "rounding explains every difference"
SAME_MATHEMATICS = f"the same mathematics, and {ONLY_ROUNDING}"


@dataclass(frozen=True)
class Unseen:
    """Something that a run reads or writes, and that could not be compared."""

    name: str  # as `--ignore` takes it
    why: str  # a clause, such as "it is an object of the class Config, which was not opened"


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that a comparison has found, less what the user has asked to ignore.

    Attributes:
        fault: If there are findings, what the report says of the other tensors.
        doubts: Why some difference has no ruling. A second line gives the next step.
        unseen: What was left out of the comparison.
        empty: Why no tensor was compared, if none was.
        bits_differ: Some compared tensor has other bits.
        in_float64: Both sides ran in float64 on every such tensor.
    """

    fault: str | None = None
    doubts: Sequence[str] = ()
    unseen: Sequence[Unseen] = ()
    empty: str | None = None
    bits_differ: bool = False
    in_float64: bool = False


def decide(evidence: Evidence) -> tuple[Verdict, str]:
    """The verdict that the evidence bears, and its reason."""
    if evidence.fault is not None:
        return Verdict.DIVERGED, evidence.fault
    if evidence.doubts:
        return Verdict.INCONCLUSIVE, evidence.doubts[0]
    if evidence.unseen:
        reason = f"{not_compared(evidence.unseen)}\n{_how_to_accept(evidence)}"
        return Verdict.INCONCLUSIVE, reason
    if evidence.empty is not None:
        return Verdict.INCONCLUSIVE, f"nothing was compared: {evidence.empty}"
    if not evidence.bits_differ:
        return Verdict.IDENTICAL, ALL_BITS
    return Verdict.ROUNDING, SAME_MATHEMATICS if evidence.in_float64 else ONLY_ROUNDING


def quantized(name: str, error: float) -> str:
    """The doubt about a tensor that only one side quantizes."""
    return (
        f"the deciding test was not possible: {name} is off by {error:.1e} of its size, and only "
        "one side is quantized\ntwinrun cannot tell that loss from a fault. Judge it by the "
        "model's own metric."
    )


def not_compared(unseen: Sequence[Unseen]) -> str:
    """One line that names what was left out. Beside findings it serves as a note."""
    first, others = unseen[0], [own.name for own in unseen if own.name != unseen[0].name]
    return f"{first.name} was not compared: {first.why}" + f"; nor was {some(others)}" * bool(
        others
    )


def _how_to_accept(evidence: Evidence) -> str:
    rest = "All else agrees. " * (evidence.empty is None)
    return (
        f"{rest}To accept that, name it with --ignore, as in --ignore {_glob(evidence.unseen[0])}."
    )


def _glob(unseen: Unseen) -> str:
    return shlex.quote(glob.escape(unseen.name))
