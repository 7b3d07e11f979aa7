"""The files that a check can write besides its report: the graph, and a reproducer."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from twinrun._check.request import Request
from twinrun._graph import MISMATCH, SCRIPT, Drawing, Files
from twinrun._messages import Note
from twinrun._render.dot import to_dot
from twinrun._report import Report, add_notes

# The longest that a reproducer may take, compiling included.
_SECONDS = 900
_NO_GRAPH = Note.GRAPH_FILE("no graph was written: no compiled, exported or transformed graph ran")
_NO_SCRIPT = Note.REPRODUCER("no reproducer was written: {}")


class HasGraph(Protocol):
    def drawing(self) -> Drawing | None: ...
    def reproducers(self) -> Iterator[Files]: ...


def with_extras(report: Report, driver: HasGraph, request: Request) -> Report:
    """Write what was asked for, and say so. A file that cannot be written costs no verdict."""
    notes = []
    if request.repro and report.findings:
        if files := next(filter(_fails, driver.reproducers()), None):
            told = f"a reproducer, which was run and fails, is in {request.repro / SCRIPT}"
            notes.append(Note.REPRODUCER(_write(request.repro, files) or told))
        else:
            notes.append(_NO_SCRIPT.naming("no standalone script that twinrun could make shows it"))
    if request.dot and (drawing := driver.drawing()):
        files = {request.dot.name: to_dot(drawing).encode()}
        told = f"the graph is in {request.dot}"
        notes.append(Note.GRAPH_FILE(_write(request.dot.parent, files) or told))
    return add_notes(report, *notes)


def without_extras(report: Report, request: Request) -> Report:
    """Say why a file that was asked for is not there, if nothing has yet."""
    notes = []
    if request.dot and Note.GRAPH_FILE not in report.note_codes:
        notes.append(_NO_GRAPH)
    if request.repro and report.findings and Note.REPRODUCER not in report.note_codes:
        notes.append(_NO_SCRIPT.naming("this fault is not in a compiler, an export or a pass"))
    return add_notes(report, *notes)


def _write(folder: Path, files: Files) -> str | None:
    """What went wrong, if anything."""
    for name, content in files.items():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        except OSError as error:
            return f"{folder / name} could not be written: {error.strerror}"
    return None


def _fails(files: Files) -> bool:
    """Whether the script shows its fault by itself, and does not merely crash."""
    with tempfile.TemporaryDirectory(prefix="twinrun-") as folder:
        if _write(Path(folder), files):
            return False
        try:
            done = subprocess.run(
                [sys.executable, os.path.join(folder, SCRIPT)],
                cwd=folder,
                capture_output=True,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return False
    return done.returncode == 1 and MISMATCH.encode() in done.stdout
