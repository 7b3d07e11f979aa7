"""What the assertions tell a test runner: that a variant did not apply, and tested nothing."""

import sys
from dataclasses import dataclass, field

from twinrun._errors import Disagreement
from twinrun._report import Report


class Inapplicable(Disagreement):
    """The variant cannot run here, or had no effect. Under the marker, that skips the test."""


@dataclass
class Outcomes:
    """The outcomes of the test that is running."""

    sweeping: bool = False  # it runs under every variant, and did not ask for this one
    judged: int = 0
    declined: list[Report] = field(default_factory=list)

    def decline(self, report: Report) -> Inapplicable:
        """Under Hypothesis, another example is drawn: the variant may apply to that one."""
        self.declined[:] = [report]
        hypothesis = sys.modules.get("hypothesis")
        if hypothesis and hypothesis.currently_in_test_context():
            hypothesis.event(f"{report.candidate} did not apply")
            hypothesis.reject()
        return Inapplicable(report)


current = Outcomes()
