"""`twinrun diff`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from twinrun._check.weight_files import diff_files
from twinrun._cli.outputs import JsonOption, check_writable, write_json
from twinrun._cli.shared import exit_code, share_bar
from twinrun._render.terminal import Terminal


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="The reference's weights or trace.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="The candidate's.")],
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Names to leave out.")
    ] = None,
    json: JsonOption = None,
) -> None:
    """Compare two files of weights or checkpoints, in any mix of formats, or two traces.

    Exits 0 if they agree, 1 if they diverge, 2 if one cannot be read, 3 if nothing was compared.
    """
    if json:
        held = [
            file
            for path in (first, second)
            for file in (path.rglob("*") if path.is_dir() else [path])
        ]
        check_writable("--json", json, held)
    with share_bar() as progress:
        report = diff_files(first, second, tuple(ignore or ()), progress)
    Terminal(sys.stdout).report(report)
    if json:
        write_json(json, [report], {})
    raise typer.Exit(exit_code([report]))
