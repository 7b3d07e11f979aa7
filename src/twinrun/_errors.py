"""What twinrun raises, and how it shows an error in the user's code."""

import difflib
import errno
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Iterable
from importlib.util import find_spec

from twinrun._messages import Message, Reason
from twinrun._report import Report
from twinrun._secrets import masked

_PACKAGE = os.path.dirname(__file__) + os.sep
_FRAMES_SHOWN = 6
_FULL = 1 << 20  # bytes; libraries report a failed write in words of their own


class UsageError(ValueError):
    """A case, a variant or an argument is wrong. The message says how to mend it."""


class Disagreement(AssertionError):
    """Raised by the assertions. The whole answer is in `report`."""

    def __init__(self, report: Report, advice: str = "") -> None:
        super().__init__(report, *filter(None, [advice]))
        self.report = report

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class Unavailable(Exception):
    """A comparison cannot be made. It is inconclusive, and a check of every variant skips it.

    Attributes:
        message: The reason of the report.
        why: Its text, less any opening words about the variant.
    """

    def __init__(self, message: Message, why: str | None = None) -> None:
        self.message, self.why = message, why or message.text

    def __str__(self) -> str:
        return self.message.text


class CannotRun(Unavailable):
    """A variant cannot run on this case or this machine."""

    def __init__(self, why: str) -> None:
        super().__init__(Reason.CANNOT_RUN(f"it cannot run here: {why}"), why)


class NoEffect(Unavailable):
    """A variant changed nothing, so agreement with it would mean nothing."""

    def __init__(self, why: str, variant: str = "it") -> None:
        super().__init__(Reason.NO_EFFECT(f"{variant} had no effect: {why}"), why)


class NothingCompared(Unavailable):
    """The case itself is why, so another variant or machine would do no better."""


class NoRoom(NothingCompared):
    """The folder for temporary files is full."""

    def __init__(self, what: str) -> None:
        advice = "Set TMPDIR to a folder with more room, or use a smaller batch."
        super().__init__(
            Reason.NO_ROOM(f"{tempfile.gettempdir()} has no room for {what}\n{advice}")
        )


def is_out_of_room(error: str, folder: os.PathLike[str] | None = None) -> bool:
    """Whether a failure with this text may come from a full disk, by default that of TMPDIR."""
    says_so = any(os.strerror(number) in error for number in (errno.ENOSPC, errno.EDQUOT))
    return says_so or shutil.disk_usage(folder or tempfile.gettempdir()).free < _FULL


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    plain = {name.lower().replace("_", "-"): name for name in known}
    nearest = difflib.get_close_matches(word.lower().replace("_", "-"), plain, n=1)
    return f" Did you mean {plain[nearest[0]]!r}?" if nearest else ""


def short_path(path: str) -> str:
    """A path as its owner would write it: from the working folder, or from its package."""
    _, installed, rest = path.rpartition(f"-packages{os.sep}")
    if installed:
        return rest
    here = os.getcwd() + os.sep
    return path.removeprefix(here)


def is_own_code(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def error_in(text: str) -> str:
    """The type and message in what `user_traceback` gave, without its frames."""
    return re.split(r"\n  \S.*:\d+, in ", text, maxsplit=1)[0]


def user_traceback(error: BaseException, hidden: tuple[str, ...] = ()) -> str:
    """The error and its last frames, less twinrun's and those in files under `hidden`."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE, "<frozen", *hidden))
    ]
    message = "".join(traceback.format_exception_only(error)).rstrip()
    lines = [message]
    for frame in frames[-_FRAMES_SHOWN:]:
        lines.append(f"  {short_path(frame.filename)}:{frame.lineno}, in {frame.name}")
        if frame.line:
            lines.append(f"    {frame.line}")
    return masked("\n".join(lines))


def is_installed(package: str) -> bool:
    spec = find_spec(package)
    return bool(spec and spec.origin)  # a mere folder of that name has no origin
