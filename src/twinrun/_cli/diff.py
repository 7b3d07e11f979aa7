"""`twinrun diff`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from twinrun._cli.outputs import (
    HtmlOption,
    JsonOption,
    JunitOption,
    MarkdownOption,
    Outputs,
    files_in,
)
from twinrun._cli.shared import exit_code, share_bar
from twinrun._render.terminal import Terminal


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="The reference's weights or trace.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="The candidate's.")],
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Names, or files of a folder, to leave out."),
    ] = None,
    json: JsonOption = None,
    html: HtmlOption = None,
    markdown: MarkdownOption = None,
    junit: JunitOption = None,
) -> None:
    """Compare two files or folders of weights, in any mix of formats, or two traces.

    Exits 0 if they agree, 1 if they diverge, 2 if one cannot be read, 3 if it is inconclusive.
    """
    from twinrun._check.weight_files import diff_files

    outputs = Outputs(json=json, html=html, markdown=markdown, junit=junit)
    outputs.check(file for path in (first, second) for file in files_in(path))
    with outputs.pending(first):
        with share_bar() as progress:
            report = diff_files(
                first, second, tuple(ignore or ()), progress, bool(json or html), outputs.check
            )
        Terminal(sys.stdout).report(report)
        outputs.write([report])
    raise typer.Exit(exit_code([report]))
