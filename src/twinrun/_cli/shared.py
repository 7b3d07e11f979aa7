"""What the commands share: exit codes, the progress bar, and the list of variants."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Annotated

import typer

from twinrun._case import is_model_file
from twinrun._errors import UsageError
from twinrun._render.terminal import harmless
from twinrun._report import Report, Verdict

InputsOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A model file's inputs: .npz, .npy or .safetensors."),
]
IgnoreOption = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Modules or tensors whose differences are no findings."),
]
MapOption = Annotated[
    list[str] | None,
    typer.Option(
        "--map", metavar="OLD=NEW", help="Pair a module of the reference with the candidate's."
    ),
]
PythonOption = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH",
        help="Another Python for the candidate; for the case too, if only that one can run it.",
    ),
]
CommandArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="-- COMMAND...", help="As you would run it: python train.py --lr 0.1"),
]


class Exit(IntEnum):
    AGREE = 0
    DIVERGED = 1
    USAGE = 2
    INCONCLUSIVE = 3
    FAULT = 4


def exit_code(reports: Sequence[Report]) -> Exit:
    verdicts = {report.verdict for report in reports}
    if Verdict.DIVERGED in verdicts:
        return Exit.DIVERGED
    return Exit.INCONCLUSIVE if Verdict.INCONCLUSIVE in verdicts or not reports else Exit.AGREE


def mapping_of(entries: list[str]) -> dict[str, str]:
    for entry in entries:
        if entry.count("=") != 1:
            raise UsageError(f"--map {entry!r} is not OLD=NEW. Write it as --map blocks=layers.")
    return {old: new for old, _, new in (entry.partition("=") for entry in entries)}


def every_variant(case: Path) -> dict[str, str]:
    """How a check of every variant writes each, and what it does."""
    from twinrun._backends.detection import backend_of
    from twinrun._check import model_files
    from twinrun._check.request import swept_variants

    if is_model_file(case):
        return {
            name: f"optimized at the level {name.partition(':')[2]}"
            for name in model_files.VARIANTS
        }
    return swept_variants(backend_of(case))


@contextmanager
def progress_bar(name: str, steps: int) -> Iterator[Callable[[int, str], None]]:
    with share_bar(f"{name}: building") as show:
        yield lambda step, doing: show(step / steps, f"{name}, step {step}: {doing}")


@contextmanager
def share_bar(first: str = "") -> Iterator[Callable[[float, str], None]]:
    """A bar on standard error, if that is a terminal. It leaves no trace."""
    if not sys.stderr.isatty():
        yield lambda share, doing: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(20),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(file=sys.stderr),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(harmless(first), total=1)
    with bar:
        yield lambda share, doing: bar.update(task, completed=share, description=harmless(doing))
