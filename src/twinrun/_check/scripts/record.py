"""Record a command's steps in a trace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from twinrun._check.ranks import TIMEOUT, first_failure
from twinrun._check.ranks.supervising import Supervisor
from twinrun._check.scripts import launch, locks
from twinrun._check.scripts.mailbox import Mailbox
from twinrun._compare.recorded.recording import Progress, Wanted
from twinrun._errors import UsageError
from twinrun._report import Finding, bytes_text, count, rank_names
from twinrun._trace import folder


@dataclass(frozen=True)
class Recorded:
    status: int  # the command's
    steps: int
    text: str
    fault: str | None  # a fault of twinrun's own ended the recording
    refusal: str | None  # or a cause that the user can mend
    interrupted: bool
    ending: Finding | None = None  # what cut a run on workers short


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
    if not (force or folder.is_blank(path)):
        raise UsageError(f"{path} is a trace already. Name a new folder, or add --force.")
    return False


def record(
    command: Sequence[str],
    wanted: Wanted,
    force: bool,
    workers: launch.Run | None = None,
    timeout: float = TIMEOUT,
    **streams: Any,
) -> Recorded:
    """A user's own ranks are left alone. On `workers`, a rank that fails or hangs ends them all."""
    launch.check_command(command)
    if wanted.spike and wanted.spike.exists():
        raise UsageError(f"{wanted.spike} exists. Name a new folder for --keep-spike.")
    made, path = _prepare(wanted.folder, force), wanted.folder
    order: dict[str, Any] = {
        "command": "record",
        "trace": str(path.resolve()),
        "light": wanted.light,
        "force": force,
        "recorded by": wanted.command,
        "spike": wanted.spike and str(wanted.spike.resolve()),
    }
    order |= {"on workers": bool(workers), "timeout": timeout}
    progress, ending = Progress(), None
    try:
        with (
            locks.for_command(path, command),
            launch.mailbox_with(order | {"first": wanted.first, "end": wanted.end}) as mailbox,
        ):
            if workers:
                with Supervisor(mailbox) as supervisor:
                    status = workers(command, mailbox)
                if status and supervisor.exchange:
                    ending = first_failure.ending(supervisor.exchange, supervisor.size, timeout)
            else:
                status = launch.run(command, mailbox, **streams)
            progress, ranks = _progress(mailbox)
            fault, refusal = mailbox.get("fault"), mailbox.get("refusal")
            interrupted = mailbox.has("interrupted")
            if progress.kept:
                text = _summary(wanted, progress, ranks)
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
        if locks.clear(path) and not progress.kept and folder.is_blank(path):
            folder.remove_blank(path, with_folder=made)
    return Recorded(status, progress.kept, text, fault, refusal, interrupted, ending)


def _progress(mailbox: Mailbox) -> tuple[Progress, list[int]]:
    """What all the ranks of this host have done, and which they are."""
    names = (path.name for path in mailbox.folder.glob("progress-*[0-9]"))
    each = {int(name.rpartition("-")[2]): Progress(**mailbox.get(name)) for name in names}
    least = min(each.values(), key=lambda progress: progress.kept, default=Progress())
    return replace(least, size=sum(progress.size for progress in each.values())), [*each]


def _summary(wanted: Wanted, progress: Progress, ranks: list[int]) -> str:
    kind = "training step" if progress.trains else "call"
    last = wanted.first + progress.kept - 1
    span = f" ({wanted.first} to {last})" if progress.kept > 1 else f" (step {last})"
    of = "" if progress.trains else " of the model"
    span += f" on {rank_names(ranks)}" if progress.ranks > 1 else ""
    size = bytes_text(progress.size)
    text = f"recorded {count(progress.kept, kind)}{of}{span} in {wanted.folder}, {size}"
    if progress.spike is not None:
        return f"{text}; the loss spiked at step {progress.spike}, which {wanted.spike} has in full"
    return text + "; the loss did not spike" * bool(wanted.spike)
