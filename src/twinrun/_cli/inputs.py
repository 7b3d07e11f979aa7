"""`twinrun inputs`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from twinrun._render.terminal import Terminal


def inputs(
    case: Annotated[Path, typer.Argument(metavar="CASE", help="A Python case, or hf:NAME.")],
    output: Annotated[
        Path,
        typer.Option(
            "-o", "--output", metavar="PATH", help="A new .npz, .safetensors or folder of .npy."
        ),
    ],
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the global generators.")] = 0,
) -> None:
    """Write the inputs of a case's first batch, for another engine to read."""
    from twinrun._check.dumps import write_inputs
    from twinrun._check.request import make_request

    arrays = write_inputs(make_request(case, 1, seed, None, (), None), output)
    terminal = Terminal(sys.stdout)
    terminal.say(f"wrote {output}:")
    terminal.table({name: f"{a.dtype.name} {[*a.shape]}" for name, a in arrays.items()}, "  ")
