"""`twinrun variants`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from twinrun._cli.shared import Exit, InputsOption, PythonOption, every_variant, progress_bar
from twinrun._errors import Unavailable
from twinrun._render.terminal import Terminal
from twinrun._report import Verdict


def variants(
    case: Annotated[
        Path | None, typer.Argument(metavar="[CASE]", help="Try one step of this case under each.")
    ] = None,
    inputs: InputsOption = None,
    python: PythonOption = None,
) -> None:
    """List the ways to run a case, or which of them apply to one."""
    from twinrun._backends import registry
    from twinrun._check.request import make_candidate, make_request, variants_of
    from twinrun._check.running import try_candidate

    terminal = Terminal(sys.stdout)
    if case is None:
        for framework in map(registry.backend, registry.names()):
            terminal.say(f"For {framework.title}:")
            if framework == registry.TORCH and not framework.is_installed:
                terminal.say(f"  It is not installed. {framework.install}\n")
                continue
            kinds = variants_of(framework)
            terminal.table({kind.usage: kind.summary for kind in kinds}, indent="  ")
            terminal.say("")
        terminal.say("Join them with +, as in channels-last+fused-optimizer or after.py+bfloat16.")
        return
    applying, others = {}, {}
    request = make_request(case, 1, 0, None, (), None, inputs, python)
    for name, summary in every_variant(case).items():
        try:
            with progress_bar(name, 1) as progress:
                report = try_candidate(request, make_candidate(name, case), progress, sweeping=True)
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
