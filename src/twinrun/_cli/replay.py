"""`twinrun replay`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from twinrun._check import systems
from twinrun._check.ranks import TIMEOUT
from twinrun._cli.outputs import (
    HtmlOption,
    JsonOption,
    JunitOption,
    MarkdownOption,
    Outputs,
    files_in,
)
from twinrun._cli.shared import CommandArgument, IgnoreOption, MapOption, exit_code, mapping_of
from twinrun._render.terminal import Terminal
from twinrun._report import some, with_detail


def replay(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="From `twinrun record`.")],
    command: CommandArgument = None,
    from_step: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="The step with which the script begins. Default: found out."
        ),
    ] = None,
    ignore: IgnoreOption = None,
    map_: MapOption = None,
    allow_writes: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FOLDER",
            exists=True,
            file_okay=False,
            resolve_path=True,
            help="Let the script change the real files in this folder, with steered numbers.",
        ),
    ] = None,
    timeout: Annotated[
        int,
        typer.Option(
            metavar="SECONDS", min=1, help="Several ranks are ended if none moves for so long."
        ),
    ] = TIMEOUT,
    json: JsonOption = None,
    html: HtmlOption = None,
    markdown: MarkdownOption = None,
    junit: JunitOption = None,
) -> None:
    """Run a script in lockstep with a trace.

    Exits 0 if they agree, 1 if they diverge, 2 on wrong usage, 3 if inconclusive.
    """
    systems.require_for_replay([folder.resolve() for folder in allow_writes or ()])
    from twinrun._check.scripts import launch
    from twinrun._check.scripts import replay as replaying

    request = replaying.Replay(
        trace,
        command or [],
        from_step,
        tuple(ignore or ()),
        mapping_of(map_ or []),
        writable=tuple(allow_writes or ()),
        timeout=timeout,
    )
    opened = replaying.open_trace(trace)
    launch.check_command(request.command)
    outputs = Outputs(json=json, html=html, markdown=markdown, junit=junit)
    outputs.check(files_in(opened.folder))
    if opened.numbers:
        real = f", except in {some(map(str, allow_writes))}" if allow_writes else ""
        Terminal(sys.stderr).say(
            "twinrun: this is a replay, not real training: the script's numbers are steered by "
            f"the trace, so it cannot change real files{real}."
        )
    with outputs.pending(trace):
        report = replaying.replay(request, opened)
        Terminal(sys.stdout).report(report)
        header = opened.parts[0].header
        facts = {"recorded_with": dict(header.environment), "recorded_by": header.command or None}
        outputs.write([with_detail(report, **facts)])
    raise typer.Exit(exit_code([report]))
