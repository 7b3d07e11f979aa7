"""Undo what a replayed script does to files, since its numbers are steered.

The script's process notes each path before it first changes it, and keeps a copy. Afterwards the
command moves the script's files aside and puts the copies back, however the script ended.
"""

import filecmp
import json
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

_JOURNAL, _STEERING = "journal", "steering"
_CLOCK_TICK = 0.02  # seconds; files that change closer together may get the same time
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NOT_THE_SCRIPTS = re.compile(
    r"^/(dev(?!/shm/)|proc|sys)/|/(__pycache__|\.triton|torchinductor_[^/]+|pymp-[^/]+)(/|$)"
)
_DOWNLOADS = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
# For each of Python's audit events: the arguments that are paths which change, each with the
# argument that has the open folder from which it starts.
_EVENTS = {
    "os.remove": {0: 1},
    "os.rmdir": {0: 1},
    "os.mkdir": {0: 2},
    "os.rename": {0: 2, 1: 3},
    "os.link": {1: 3},
    "os.symlink": {1: 2},
}


@dataclass(frozen=True)
class _Noted:
    path: str
    was_folder: bool
    copy: str | None
    inode: int | None
    early: bool  # before the first step


def _folders(paths: Iterable[str | Path | None]) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths if path)


class Guard:
    def __init__(self, keeping: Path, spared: Iterable[Path]) -> None:
        self._keeping = keeping
        self._spared = _folders([keeping, *spared, os.environ.get("TORCHINDUCTOR_CACHE_DIR")])
        self._downloads = _folders(
            [*map(os.environ.get, _DOWNLOADS), os.path.expanduser("~/.cache")]
        )
        self._noted: set[tuple[str, bool]] = set()
        self._busy = threading.local()
        self._early = True

    def spare(self, folder: Path) -> None:
        self._spared += _folders([folder])

    def steering_begins(self) -> None:
        self._early = False
        time.sleep(_CLOCK_TICK)
        (self._keeping / _STEERING).touch()

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.truncate" or (event == "open" and args[2] & _WRITES):
            self.protect(args[0])
        elif event in _EVENTS:
            paths = [_from(args[base], args[index]) for index, base in _EVENTS[event].items()]
            if event == "os.rename" and not os.path.islink(paths[0]):
                for folder, inner, names in os.walk(paths[0]):
                    for name in (os.path.join(folder, name) for name in (*inner, *names)):
                        self.protect(name, opened=False)
                        there = os.path.join(paths[1], os.path.relpath(name, paths[0]))
                        self.protect(there, opened=False)
            for path in paths:
                self.protect(path, opened=False)

    def protect(self, target: Any, opened: bool = True) -> None:
        """An error here stops the script from making its change."""
        if not isinstance(target, str | bytes | os.PathLike) or getattr(self._busy, "now", False):
            return
        head, name = os.path.split(os.fsdecode(target).rstrip(os.sep))
        self._busy.now = True
        try:
            path = os.path.normpath(os.path.join(os.path.realpath(head), name))
            if not (_NOT_THE_SCRIPTS.search(path) or (opened and os.path.isdir(path))):
                # One writer follows a link, and another replaces it.
                for each in {path, os.path.realpath(path)} if opened else [path]:
                    self._note(each)
        finally:
            self._busy.now = False

    def _note(self, path: str) -> None:
        spared = (*self._spared, *(self._downloads if self._early else ()))
        if (path, self._early) in self._noted or os.path.join(path, "").startswith(spared):
            return
        is_link, copy, inode = os.path.islink(path), None, None
        is_folder = os.path.isdir(path) and not is_link
        if not self._keeping.exists() or _NOT_THE_SCRIPTS.search(path):
            return
        if (is_link or os.path.isfile(path)) and (path, True) not in self._noted:
            copy, inode = uuid.uuid4().hex, os.lstat(path).st_ino
            shutil.copy2(path, self._keeping / copy, follow_symlinks=False)
        elif os.path.lexists(path) and not (is_folder or is_link or os.path.isfile(path)):
            return
        self._noted.add((path, self._early))
        noted = _Noted(path, is_folder, copy, inode, self._early)
        with open(self._keeping / _JOURNAL, "a", encoding="utf-8") as journal:
            journal.write(json.dumps(astuple(noted)) + "\n")


def _from(folder: int | None, path: Any) -> str:
    if folder in (None, -1):
        return os.fsdecode(path)
    return os.path.join(os.path.realpath(f"/proc/self/fd/{folder}"), os.fsdecode(path))


def undo(keeping: Path) -> list[str]:
    """Gives the files that the script changed. Its versions are left under `keeping`.

    Raises `OSError`, and then the copies that were not put back are still there.
    """
    journal, steering = keeping / _JOURNAL, keeping / _STEERING
    lines = journal.read_text("utf-8").split("\n")[:-1] if journal.exists() else []
    every = [_Noted(*json.loads(line)) for line in lines]
    first = sorted({noted.path: noted for noted in reversed(every)}.values(), key=lambda n: n.path)
    began = steering.stat().st_mtime_ns if steering.exists() else None
    late = {noted.path for noted in every if not noted.early}
    changed = []
    # All that is new goes first, from the outside in, so that no copy returns through a new link.
    for noted in first:
        path = Path(noted.path)
        if not (path.is_file() or path.is_symlink()):
            changed += [noted.path] if noted.copy else []
            continue
        steered = noted.path in late or (began is not None and path.lstat().st_mtime_ns >= began)
        # What a script makes before its first step, such as a download, has nothing of the trace.
        if (noted.copy or noted.was_folder or steered) and _move_aside(noted, keeping):
            changed.append(noted.path)
    for noted in reversed(first):
        with suppress(OSError):
            if not noted.was_folder:
                os.rmdir(noted.path)
    for noted in first:
        if noted.was_folder:
            os.makedirs(noted.path, exist_ok=True)
        elif noted.copy and os.path.lexists(copy := keeping / noted.copy):
            if os.path.isdir(noted.path):
                raise IsADirectoryError(0, "a folder is in its place", noted.path)
            os.makedirs(os.path.dirname(noted.path), exist_ok=True)
            shutil.move(copy, noted.path)
    for path in (journal, steering):
        path.unlink(missing_ok=True)
    return changed


def _move_aside(noted: _Noted, keeping: Path) -> bool:
    """Whether it had changed."""
    path, copy = Path(noted.path), keeping / noted.copy if noted.copy else None
    same = copy is not None and _same(path, copy)
    aside = keeping / path.relative_to(path.anchor)
    if not same:
        aside.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, aside, follow_symlinks=False)
    plain = copy and not (path.is_symlink() or copy.is_symlink())
    if copy and plain and (same or path.stat().st_ino == noted.inode):
        # In place, for the sake of its other hard links.
        (shutil.copystat if same else shutil.copy2)(copy, path)
        copy.unlink()
    else:
        path.unlink()
    return not same


def _same(first: Path, second: Path) -> bool:
    if first.is_symlink() or second.is_symlink():
        links = first.is_symlink() and second.is_symlink()
        return links and os.readlink(first) == os.readlink(second)
    return filecmp.cmp(first, second, shallow=False)
