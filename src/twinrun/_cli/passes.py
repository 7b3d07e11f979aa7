"""`twinrun passes`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrun._cli.shared import Exit, InputsOption
from twinrun._errors import Unavailable
from twinrun._render.terminal import Terminal
from twinrun._report import count

if TYPE_CHECKING:
    from twinrun._graph import Pass


def passes(
    case: Annotated[Path, typer.Argument(metavar="CASE", help="A Python case or an ONNX model.")],
    variant: Annotated[
        str, typer.Argument(metavar="VARIANT", help="Such as compile or onnxruntime.")
    ],
    inputs: InputsOption = None,
) -> None:
    """List a variant's passes in order, and mark those that change this case's graph."""
    from twinrun._check.request import make_candidate, make_request
    from twinrun._check.running import passes_of

    terminal = Terminal(sys.stdout)
    try:
        found = passes_of(
            make_request(case, 1, 0, None, (), None, inputs), make_candidate(variant, case)
        )
    except Unavailable as error:
        terminal.say(f"{variant}: {error}")
        raise typer.Exit(Exit.INCONCLUSIVE) from None
    terminal.table({f"{'*' if one.fired else ' '} {one.name}": _about(one) for one in found})
    fired = sum(one.fired for one in found)
    hint = " Switch one off with the option off=NAME, which may be repeated." if found else ""
    terminal.say(f"{fired} of {count(len(found), 'pass', 'passes')} fired (*).{hint}")


def _about(one: "Pass") -> str:
    return f"{one.about}, with the rules {', '.join(one.rules)}" if one.rules else one.about
