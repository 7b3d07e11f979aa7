"""`twinrun demo`."""

import sys

import typer

from twinrun._cli.shared import Exit, progress_bar
from twinrun._render.terminal import Terminal
from twinrun._report import Report, agrees

_HARMLESS = ("channels-last", "no-onednn", "fused-optimizer")
_STEPS = 3


def demo() -> None:
    """Check a small SE-ResNeXt under harmless variants, then find a planted bug."""
    from twinrun._backends.registry import TORCH
    from twinrun._check.request import Candidate, Request, make_candidate
    from twinrun._check.running import report_on

    TORCH.require()
    from twinrun._backends.torch import demo as network

    terminal = Terminal(sys.stdout)

    def show(candidate: Candidate) -> Report:
        with progress_bar(candidate.name, _STEPS) as progress:
            report = report_on(Request(network.HEALTHY, steps=_STEPS), candidate, progress)
        terminal.report(report)
        terminal.say()
        return report

    terminal.say(
        "A small SE-ResNeXt trains in three ways that change its bits, not its mathematics.\n",
        "bold",
    )
    quiet = [agrees(show(make_candidate(name))) for name in _HARMLESS]
    terminal.say(
        "Now channels-last again, with one BatchNorm's eps changed from 1e-5 to 2e-5.\n", "bold"
    )
    report = show(Candidate("the planted bug", network.FAULTY, make_candidate(_HARMLESS[0]).specs))
    if not all(quiet) or [finding.where for finding in report.findings] != [network.CULPRIT]:
        terminal.say(
            "That is not what the demo should show. Please report it with the lines above."
        )
        raise typer.Exit(Exit.FAULT)
    terminal.say("The bug was found and placed. Try your own model: twinrun check CASE.py", "bold")
