"""Undo what a replayed script does to files, since its numbers are steered.

The script's process notes each file before it first changes it, and keeps a copy. Afterwards the
command moves the script's files aside and puts the copies back, however the script ended.
"""

import filecmp
import json
import os
import shutil
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

_JOURNAL = "journal"
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CACHES = ("__pycache__", "torchinductor", ".triton", "pymp-")
_SYSTEM = ("/dev/", "/proc/", "/sys/")
# For each of Python's audit events: which arguments are paths that change, and which are folders
# that a relative path starts from.
_EVENTS = {
    "os.remove": ((0,), (1,)),
    "os.truncate": ((0,), ()),
    "os.rename": ((0, 1), (2, 3)),
    "os.link": ((1,), (3,)),
    "os.symlink": ((1,), (2,)),
    "shutil.rmtree": ((0,), (1,)),
}


class Guard:
    def __init__(self, keeping: Path, spared: tuple[Path, ...]) -> None:
        self._keeping = keeping
        self._spared = (*_SYSTEM, *(os.path.join(p.resolve(), "") for p in (keeping, *spared)))
        self._noted: set[str] = set()
        self._busy = threading.local()
        self.active = False

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITES and not isinstance(args[0], int) and not os.path.isdir(args[0]):
                self.protect(args[0])
        elif event == "os.mkdir":
            self.protect(args[0], folder=True)
        elif event in _EVENTS:
            changed, bases = _EVENTS[event]
            if any(args[i] not in (None, -1) for i in bases):
                return  # inside shutil.rmtree, which has been seen as a whole
            if event == "os.rename" and os.path.isdir(args[0]) and not os.path.islink(args[0]):
                source, target = map(os.fsdecode, args[:2])
                for folder, _, names in os.walk(source):
                    there = os.path.join(target, os.path.relpath(folder, source))
                    self.protect(there, folder=True)
                    for name in names:
                        self.protect(os.path.join(there, name))
            for index in changed:
                self.protect(args[index], follow=event == "os.truncate")

    def protect(self, target: Any, folder: bool = False, follow: bool = True) -> None:
        """An error here stops the script from making its change."""
        if not (self.active and isinstance(target, str | bytes | os.PathLike)):
            return
        if getattr(self._busy, "now", False):
            return
        head, name = os.path.split(os.path.abspath(os.fsdecode(target)))
        path = os.path.join(os.path.realpath(head), name)
        self._busy.now = True
        try:
            self._note(os.path.realpath(path) if follow else path, folder)
        finally:
            self._busy.now = False

    def _note(self, path: str, folder: bool) -> None:
        if path in self._noted or path.startswith(self._spared) or any(c in path for c in _CACHES):
            return
        copy = None
        if os.path.isfile(path) or os.path.islink(path):
            shutil.copy2(path, copy := self._keeping / uuid.uuid4().hex, follow_symlinks=False)
        elif os.path.lexists(path):
            for inner in os.scandir(path) if os.path.isdir(path) and not folder else ():
                self._note(inner.path, folder=False)
            return
        self._noted.add(path)
        with open(self._keeping / _JOURNAL, "a", encoding="utf-8") as journal:
            journal.write(json.dumps([path, copy and copy.name]) + "\n")


def undo(keeping: Path) -> list[str]:
    """Gives the files that the script changed. Its versions are left under `keeping`.

    Raises `OSError`, and then the copies that were not put back are still there.
    """
    journal, changed = keeping / _JOURNAL, []
    lines = journal.read_text("utf-8").split("\n")[:-1] if journal.exists() else []
    first: dict[str, str | None] = {}
    for path, copy in map(json.loads, lines):
        first.setdefault(path, copy)
    for name, copy in sorted(first.items(), reverse=True):
        path, before = Path(name), copy and keeping / copy
        is_file = path.is_file() or path.is_symlink()
        if before and is_file and _same(path, before):
            shutil.copystat(before, path, follow_symlinks=False)
            before.unlink()
            continue
        if is_file:
            aside = keeping / path.relative_to(path.anchor)
            aside.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, aside)
        elif path.is_dir():
            with suppress(OSError):
                path.rmdir()
        if before:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(before, path)
        changed += [name] if before or is_file else []
    journal.unlink(missing_ok=True)
    return changed[::-1]


def _same(first: Path, second: Path) -> bool:
    if first.is_symlink() or second.is_symlink():
        links = first.is_symlink() and second.is_symlink()
        return links and os.readlink(first) == os.readlink(second)
    return filecmp.cmp(first, second, shallow=False)
