"""`twinrun variants`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from twinrun._api import Request, make_candidate, require_torch, try_candidate
from twinrun._cli.shared import Exit, every_variant, progress_bar
from twinrun._errors import Unavailable
from twinrun._render.terminal import Terminal
from twinrun._report import Verdict


def variants(
    case: Annotated[
        Path | None, typer.Argument(metavar="[CASE]", help="Try one step of this case under each.")
    ] = None,
) -> None:
    """List the ways to run a case, or which of them apply to one."""
    require_torch()
    from twinrun._frameworks.torch.variants import ALL

    terminal = Terminal(sys.stdout)
    if case is None:
        terminal.table({kind.usage: kind.summary for kind in ALL})
        terminal.say(
            "\nJoin them with +, as in channels-last+fused-optimizer or after.py+bfloat16."
        )
        return
    applying, others = {}, {}
    for kind, name in zip(ALL, every_variant(), strict=True):
        try:
            with progress_bar(name, 1) as progress:
                report = try_candidate(
                    Request(case, steps=1), make_candidate(name), progress, sweeping=True
                )
        except Unavailable as error:
            others[name] = str(error)
            continue
        if report.verdict is Verdict.INCONCLUSIVE and not report.coverage.steps:
            terminal.report(report)
            raise typer.Exit(Exit.INCONCLUSIVE)
        applying[name] = kind.summary
    for title, rows in ((f"These apply to {case}:", applying), ("These do not:", others)):
        if rows:
            terminal.say(title)
            terminal.table(rows, indent="  ")
