"""`twinrun check`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrun._case import check_file
from twinrun._cli.outputs import (
    HtmlOption,
    JsonOption,
    JunitOption,
    MarkdownOption,
    Outputs,
    check_empty,
)
from twinrun._cli.shared import (
    IgnoreOption,
    InputsOption,
    MapOption,
    PythonOption,
    every_variant,
    exit_code,
    mapping_of,
    progress_bar,
)
from twinrun._errors import Unavailable, UsageError
from twinrun._messages import Message
from twinrun._render.terminal import Terminal
from twinrun._report import Report, Verdict, agrees, count, reason_of

if TYPE_CHECKING:
    from twinrun._check.request import Candidate, Request


def check(
    case: Annotated[
        Path,
        typer.Argument(
            metavar="CASE",
            help="A Python file with model() and batch(step), a model file, or hf:NAME.",
        ),
    ],
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="VARIANT|CASE",
            help="A candidate; may be repeated. Default: every variant that applies.",
        ),
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="VARIANT", help="Run the reference this way.")
    ] = None,
    steps: Annotated[int, typer.Option(metavar="N", help="How many steps to run.")] = 3,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the global generators.")] = 0,
    ignore: IgnoreOption = None,
    map_: MapOption = None,
    inputs: InputsOption = None,
    python: PythonOption = None,
    dot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the graph before and after its passes, for Graphviz."
        ),
    ] = None,
    repro: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write a standalone script that shows the fault."),
    ] = None,
    json: JsonOption = None,
    html: HtmlOption = None,
    markdown: MarkdownOption = None,
    junit: JunitOption = None,
) -> None:
    """Run a case beside a variant of it, or beside another case.

    Exits 0 if they agree, 1 if they diverge, 2 on wrong usage, 3 if inconclusive.
    """
    from twinrun._backends.detection import backend_of
    from twinrun._check.request import make_candidate, make_request
    from twinrun._check.running import report_on
    from twinrun._check.sharing import sharing

    request = make_request(
        case, steps, seed, reference, ignore or (), mapping_of(map_ or []), inputs, python
    )
    request = replace(request, dot=dot, repro=repro)
    if python and not against and backend_of(case).is_installed:
        against = [str(case)]
    candidates = [make_candidate(text, case) for text in against or every_variant(case)]
    cases = request.case, *(candidate.case for candidate in candidates)
    files = [given for given in cases if isinstance(given, Path)]
    for file in files:
        check_file(file)
    outputs = Outputs(json=json, html=html, markdown=markdown, junit=junit)
    outputs.check([*files, *filter(None, [inputs])], dot=dot)
    if repro:
        check_empty(repro)
    if (dot or repro) and len(against or ()) != 1:
        raise UsageError("--dot and --repro are for one candidate. Name it with one --against.")

    terminal = Terminal(sys.stdout)
    reports: list[Report] = []
    skipped: dict[str, Message] = {}
    with (
        outputs.pending(f"{case}+{reference}" if reference else case),
        sharing(len(candidates), steps) as shared,
    ):
        request = replace(request, shared=shared)
        try:
            for candidate in candidates if against else ():
                with progress_bar(candidate.name, steps) as progress:
                    reports.append(report_on(request, candidate, progress))
                terminal.report(reports[-1])
            if not against:
                _sweep(request, candidates, terminal, reports, skipped)
        finally:
            if reports or skipped:
                outputs.write(reports, skipped, len(reports) + len(skipped) < len(candidates))
    raise typer.Exit(exit_code(reports))


def _sweep(
    request: "Request",
    candidates: list["Candidate"],
    terminal: Terminal,
    reports: list[Report],
    skipped: dict[str, Message],
) -> None:
    from twinrun._check.running import try_candidate

    for candidate in candidates:
        if reports and reports[0].verdict is Verdict.INCONCLUSIVE:
            why = f"{reports[0].candidate} was inconclusive"
            skipped[candidate.name] = reason_of(reports[0]).reworded(why)
            continue
        try:
            with progress_bar(candidate.name, request.steps) as progress:
                reports.append(try_candidate(request, candidate, progress, sweeping=True))
        except Unavailable as error:
            skipped[candidate.name] = error.message
        else:
            (terminal.brief if agrees(reports[-1]) else terminal.report)(reports[-1])
    terminal.skipped({name: why.text for name, why in skipped.items()})
    verdicts = [report.verdict for report in reports]
    tally = ", ".join(f"{verdicts.count(v)} {v}" for v in Verdict if v in verdicts)
    terminal.say(
        f"{count(len(reports), 'variant')} checked{f' ({tally})' if tally else ''}, "
        f"{len(skipped)} skipped."
    )
