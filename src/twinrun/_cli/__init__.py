"""The `twinrun` command. For a quick --help, a command imports its machinery only as it runs."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import IO, Annotated, Any

import typer

from twinrun._backends.shared.patching import whole_process
from twinrun._cli.check import check
from twinrun._cli.demo import demo
from twinrun._cli.diff import diff
from twinrun._cli.inputs import inputs
from twinrun._cli.passes import passes
from twinrun._cli.record import record
from twinrun._cli.replay import replay
from twinrun._cli.report import report
from twinrun._cli.shared import Exit
from twinrun._cli.variants import variants
from twinrun._errors import UsageError
from twinrun._render.terminal import Terminal

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (check, record, replay, diff, report, variants, passes, inputs, demo):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"twinrun {version('twinrun')}")
        raise typer.Exit


@app.callback()
def _twinrun(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Do two runs of a neural network agree? Rounding or a bug, and where it starts."""


def _terminated(number: int, frame: object) -> None:
    """Scratch folders go, as they do after Ctrl-C."""
    raise KeyboardInterrupt


class _Unbreakable:
    """A stream whose reader may go away, as `head` does. The verdict must not depend on that."""

    def __init__(self, stream: IO[str] | None) -> None:
        self._stream = stream or io.StringIO()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._quietly(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._quietly(self._stream.flush)

    def _quietly(self, call: Callable[..., object], *args: str) -> None:
        try:
            call(*args)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def main() -> None:
    out: Any = _Unbreakable(sys.stdout)
    errors: Any = _Unbreakable(sys.stderr)
    with redirect_stdout(out), redirect_stderr(errors):
        try:
            _run()
        finally:
            out.flush()


def _run() -> None:
    before = signal.signal(signal.SIGTERM, _terminated)
    try:
        with whole_process():
            app(prog_name="twinrun")
    except UsageError as error:
        Terminal(sys.stderr).say(f"twinrun: {error}")
        sys.exit(Exit.USAGE)
    except Exception:
        text = (
            "twinrun: this is a fault in twinrun, not a verdict. Please report it with the lines "
            "above."
        )
        Terminal(sys.stderr).say(traceback.format_exc() + text)
        sys.exit(Exit.FAULT)
    finally:
        signal.signal(signal.SIGTERM, before)
