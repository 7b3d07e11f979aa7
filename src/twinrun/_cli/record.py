"""`twinrun record`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from twinrun._check import systems
from twinrun._cli.outputs import this_command
from twinrun._cli.shared import CommandArgument, Exit
from twinrun._errors import UsageError
from twinrun._render.terminal import Terminal

_DEFAULT_STEPS = 10


def record(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="TRACE", help="The folder to write.")
    ],
    command: CommandArgument = None,
    steps: Annotated[
        str | None,
        typer.Option(
            metavar="N|A:B",
            help=f"The first N, or from A up to B. Default: {_DEFAULT_STEPS}; with --light, all.",
        ),
    ] = None,
    light: Annotated[
        bool, typer.Option("--light", help="Keep only hashes and norms, for `twinrun diff`.")
    ] = False,
    keep_spike: Annotated[
        Path | None,
        typer.Option(
            metavar="TRACE",
            help="With --light, keep here in full the first step whose loss spikes or is NaN.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a trace that is there.")] = False,
) -> None:
    """Record an unchanged training or inference script.

    Exits as the command does. If that succeeds and nothing was recorded, it exits 3.
    """
    systems.require_for_record()
    from twinrun._backends.detection import backends_in
    from twinrun._backends.registry import JAX
    from twinrun._check.scripts import record as recording
    from twinrun._compare.recorded.recording import Wanted

    first, end = (0, None if light else _DEFAULT_STEPS) if steps is None else _span(steps)
    if keep_spike and (not light or keep_spike.resolve().is_relative_to(output.resolve())):
        raise UsageError("--keep-spike goes with --light, and names a folder outside the trace.")
    scripts = [Path(word) for word in command or [] if word.endswith(".py")]
    if scripts and backends_in(scripts[0]) == [JAX]:
        raise UsageError(
            f"{scripts[0]} is a JAX script, and only PyTorch's and Paddle's can be recorded. Write "
            "its model, batch, loss and optimizer as a case, for `twinrun check`."
        )
    wanted = Wanted(output, first, end, light, keep_spike, this_command())
    done = recording.record(command or [], wanted, force)
    terminal = Terminal(sys.stderr)
    if done.fault:
        terminal.say(f"{done.fault}twinrun: this is a fault in twinrun. Please report it.")
    terminal.say(f"twinrun: {done.text}")
    code = Exit.FAULT if done.fault else Exit.AGREE if done.steps else Exit.INCONCLUSIVE
    raise typer.Exit(done.status or code)


def _span(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(?:([0-9]{1,12}):)?([0-9]{1,12})", text)
    if not found or int(found[1] or 0) >= int(found[2]):
        raise UsageError(
            f"--steps {text!r} names no step. Give a count such as 10, or A:B with A below B, "
            "such as 100:103."
        )
    return int(found[1] or 0), int(found[2])
