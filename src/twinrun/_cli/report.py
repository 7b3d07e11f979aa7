"""`twinrun report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from twinrun._cli.outputs import HtmlOption, JunitOption, MarkdownOption, Outputs
from twinrun._render.terminal import Terminal


def report(
    saved: Annotated[Path, typer.Argument(metavar="JSON", help="A file that --json wrote.")],
    html: HtmlOption = None,
    markdown: MarkdownOption = None,
    junit: JunitOption = None,
) -> None:
    """Show a saved report, and write it in other formats.

    Exits 0 whatever the report says, and 2 if it cannot be read.
    """
    from twinrun._render.json import read

    outputs = Outputs(html=html, markdown=markdown, junit=junit)
    outputs.check([saved])
    document, terminal = read(saved), Terminal(sys.stdout)
    outputs.write_document(document)
    for own in document.reports:
        terminal.report(own)
    terminal.skipped({skipped.candidate: skipped.reason for skipped in document.skipped})
    if len(document.reports) != 1 or document.cut_short:
        terminal.say(f"{document.title}.")
