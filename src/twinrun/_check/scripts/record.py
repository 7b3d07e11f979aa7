"""Record a command's steps in a trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrun._check.scripts import launch
from twinrun._drivers.recorded.recording import Progress, Wanted
from twinrun._errors import UsageError
from twinrun._report import bytes_text, count
from twinrun._trace import folder


@dataclass(frozen=True)
class Recorded:
    status: int  # the command's
    steps: int
    text: str
    fault: str | None  # a fault of twinrun's own ended the recording
    refusal: str | None  # or a cause that the user can mend
    interrupted: bool


def _prepare(path: Path, force: bool) -> bool:
    """Whether the folder had to be made. An old trace stays until the first new step is whole."""
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file, and a trace is a folder. Name a new one.")
    try:
        if not path.exists() or not any(path.iterdir()):
            made = not path.exists()
            folder.create(path)
            return made
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}. Name another.") from None
    if not folder.has_manifest(path):
        raise UsageError(f"{path} holds other files, and is no trace. Name a new folder.")
    if not (force or _is_blank(path)):
        raise UsageError(f"{path} is a trace already. Name a new folder, or add --force.")
    return False


def _is_blank(path: Path) -> bool:
    try:
        trace = folder.Reader(path)
        return not trace.numbers and not (trace.header.light and next(trace.log(), None))
    except UsageError:
        return False


def record(command: Sequence[str], wanted: Wanted, force: bool, **streams: Any) -> Recorded:
    launch.check_command(command)
    made, path = _prepare(wanted.folder, force), wanted.folder
    order = {"command": "record", "trace": str(path.resolve()), "light": wanted.light}
    progress = Progress()
    try:
        with launch.mailbox_with(order | {"first": wanted.first, "end": wanted.end}) as mailbox:
            status = launch.run(command, mailbox, **streams)
            progress = Progress(**mailbox.get("standing") or {})
            fault, refusal = mailbox.get("fault"), mailbox.get("refusal")
            interrupted = mailbox.has("interrupted")
            if progress.kept:
                text = _summary(wanted, progress)
                text += "; other processes called models too, and only the first was recorded" * (
                    mailbox.has("others")
                )
            elif progress.seen and not (refusal or fault):
                took = count(progress.seen, "step")
                text = f"nothing was recorded: the script took {took}, and --steps begins later"
            else:
                why = refusal or ("twinrun failed" if fault else launch.why_no_step(mailbox))
                text = f"nothing was recorded: {why}"
    finally:
        if not progress.kept and _is_blank(path):
            folder.remove_blank(path, with_folder=made)
    return Recorded(status, progress.kept, text, fault, refusal, interrupted)


def _summary(wanted: Wanted, progress: Progress) -> str:
    kind = "training step" if progress.trains else "call"
    last = wanted.first + progress.kept - 1
    span = f" ({wanted.first} to {last})" if progress.kept > 1 else f" (step {last})"
    of = "" if progress.trains else " of the model"
    size = bytes_text(progress.size)
    return f"recorded {count(progress.kept, kind)}{of}{span} in {wanted.folder}, {size}"
