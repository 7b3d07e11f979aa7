"""Do two runs of a neural network agree? Rounding or a bug, and where it starts."""

from twinrun._api import assert_diverges, assert_same, compare
from twinrun._case import Case
from twinrun._errors import Disagreement, UsageError
from twinrun._report import Coverage, Finding, Phase, Report, Verdict

__all__ = [
    "Case",
    "Coverage",
    "Disagreement",
    "Finding",
    "Phase",
    "Report",
    "UsageError",
    "Verdict",
    "assert_diverges",
    "assert_same",
    "compare",
]
