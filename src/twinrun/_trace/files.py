"""The files of a trace: written whole or not at all, and read only if they are as they were."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrun._errors import UsageError
from twinrun._report import bytes_text
from twinrun._trace.store import digest_of_bytes

LARGEST_JSON = 1 << 30
_PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,63}")
_AGAIN = "Copy the trace again, or record a new one."


@dataclass(frozen=True)
class Listed:
    """A file as the manifest lists it."""

    name: str
    size: int
    checksum: str


def checksum(content: bytes) -> str:
    return digest_of_bytes(content).hex()


def encoded(value: Any, indent: int | None = None) -> bytes:
    separators = (",", ": " if indent else ":")
    return json.dumps(value, allow_nan=False, separators=separators, indent=indent).encode()


def write_whole(path: Path, content: bytes, writer: str = "") -> None:
    """Several ranks may write one file, each by way of a `writer`'s name of its own."""
    partial = path.with_name(f"{path.name}{writer}.partial")
    try:
        partial.write_bytes(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def damaged(path: Path, cause: str) -> UsageError:
    return UsageError(f"{path} {cause}. {_AGAIN}")


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        raise damaged(path, "is cut short, or does not hold what a trace's file should") from None


def inside(folder: Path, name: object) -> Path:
    if not (isinstance(name, str) and _PLAIN_NAME.fullmatch(name)):
        raise damaged(folder / "manifest.json", f"names {str(name)[:80]!r}, which is outside it")
    path = folder / name
    if path.is_symlink() and path.resolve().parent != folder.resolve():
        raise UsageError(f"{path} is a link that leaves the trace. Copy the trace with `cp -RL`.")
    return path


def size_of(path: Path) -> int:
    """Give a file's size. Raises if it cannot be one of a trace's, whatever it holds."""
    if not path.is_file():
        raise damaged(path, "is no plain file" if path.exists() else "is missing")
    with parsing(path), path.open("rb") as file:
        head, size = file.read(64), file.seek(0, 2)
    if head.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if not size:
        raise damaged(path, "is empty")
    return size


def check_size(path: Path, listed: Listed) -> None:
    if (size := size_of(path)) < listed.size:
        raise damaged(path, f"is cut short: it has {size:,} of its {listed.size:,} bytes")
    if size > listed.size:
        raise damaged(path, "was altered: it is longer than the manifest says")


def altered(path: Path) -> UsageError:
    return damaged(path, "was altered: its checksum does not match")


def read_json(path: Path, listed: Listed | None = None) -> Any:
    if size_of(path) > LARGEST_JSON:
        raise damaged(path, f"is over {bytes_text(LARGEST_JSON)}, the limit for such a file")
    if listed:
        check_size(path, listed)
    with parsing(path):
        content = path.read_bytes()
        if listed and checksum(content) != listed.checksum:
            raise altered(path)
        return json.loads(content)
