"""`twinrun variants`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from twinrun._check.request import make_candidate, make_request, require_torch
from twinrun._check.running import try_candidate
from twinrun._cli.shared import Exit, InputsOption, every_variant, progress_bar
from twinrun._errors import Unavailable
from twinrun._frameworks.torch.engines import choice
from twinrun._render.terminal import Terminal
from twinrun._report import Verdict


def variants(
    case: Annotated[
        Path | None, typer.Argument(metavar="[CASE]", help="Try one step of this case under each.")
    ] = None,
    inputs: InputsOption = None,
) -> None:
    """List the ways to run a case, or which of them apply to one."""
    terminal = Terminal(sys.stdout)
    if case is None:
        require_torch()
        from twinrun._frameworks.torch.variants import ALL

        terminal.table({kind.usage: kind.summary for kind in (*ALL, *choice.ALL)})
        terminal.say(
            "\nJoin them with +, as in channels-last+fused-optimizer or after.py+bfloat16."
        )
        return
    applying, others = {}, {}
    request = make_request(case, 1, 0, None, (), None, inputs)
    for name, summary in every_variant(case).items():
        try:
            with progress_bar(name, 1) as progress:
                report = try_candidate(request, make_candidate(name), progress, sweeping=True)
        except Unavailable as error:
            others[name] = str(error)
            continue
        if report.verdict is Verdict.INCONCLUSIVE and not report.coverage.steps:
            terminal.report(report)
            raise typer.Exit(Exit.INCONCLUSIVE)
        applying[name] = summary
    for title, rows in ((f"These apply to {case}:", applying), ("These do not:", others)):
        if rows:
            terminal.say(title)
            terminal.table(rows, indent="  ")
