"""A trace on disk: a manifest, and the files that it lists. docs/traces.md describes the format."""

import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from twinrun._errors import UsageError
from twinrun._side import Entry, ModelStructure, Stored
from twinrun._trace import codec, files, prints, shards
from twinrun._trace.codec import Step, typed
from twinrun._trace.files import Listed
from twinrun._trace.store import Unkept

FORMAT = 1
MANIFEST = "manifest.json"
_KIND = "twinrun trace"
_FINAL = "final-state.json"
_OWN_FILE = re.compile(
    r"tensors-(\d{6,})\.safetensors|(?:step-\d{6,}|final-state)\.json(\.partial)?|steps\.log"
)
_RANK_FOLDER = re.compile(r"rank-(0|[1-9]\d*)")
MOST_RANKS = 65_536
_EVERY_HOST = "Record again, with `twinrun record` on every host and a folder that they share."


@dataclass(frozen=True)
class Header:
    """What is known of a recording before its first step."""

    light: bool = False
    trains: bool = True
    origin: str = ""  # the digest of the weights with which the script began
    environment: Mapping[str, str] = field(default_factory=dict)
    structure: ModelStructure = field(default_factory=lambda: ModelStructure({}, {}))
    ranks: int = 1
    rank: int | None = None  # of the part in this folder; None in the folder that holds the parts
    run: str = ""  # the same in all parts of one recording
    command: str = ""  # that recorded it, with its secrets masked


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _OWN_FILE.fullmatch(path.name)]


def _remove_parts(folder: Path, first: int = 0) -> None:
    for part in folder.iterdir():
        if (found := _RANK_FOLDER.fullmatch(part.name)) and int(found[1]) >= first:
            remove_blank(part, with_folder=True)


def has_manifest(path: Path) -> bool:
    manifest = path / MANIFEST if path.is_dir() else path
    if manifest.name == MANIFEST and manifest.is_file():
        with suppress(OSError), manifest.open("rb") as file:
            return _KIND.encode() in file.read(256)
    return False


def is_trace(path: Path) -> bool:
    """Perhaps a damaged one."""
    with suppress(OSError):
        return has_manifest(path) or (path.is_dir() and bool(_own_files(path)))
    return False


def is_blank(path: Path) -> bool:
    """Whether it is a trace with no step."""
    try:
        trace = Reader(path)
        logged = trace.header.light and any(next(part.log(), None) for part in trace.parts)
        return not (logged or any(part.numbers for part in trace.parts))
    except UsageError:
        return False


def remove_blank(folder: Path, with_folder: bool) -> None:
    """The script may have put files of its own there, and those stay."""
    with suppress(OSError):
        _remove_parts(folder)
        for path in (*_own_files(folder), folder / MANIFEST):
            path.unlink(missing_ok=True)
        if with_folder:
            folder.rmdir()


def _manifest(
    header: Header,
    steps: list[dict[str, Any]],
    logged: int | None = None,
    final: dict[str, Any] | None = None,
) -> bytes:
    body = {
        "kind": _KIND,
        "format": FORMAT,
        "light": header.light,
        "trains": header.trains,
        "origin": header.origin,
        "environment": header.environment,
        **(
            {"ranks": header.ranks, "rank": header.rank, "run": header.run}
            if header.ranks > 1
            else {}
        ),
        **({"command": header.command} if header.command else {}),
        "logged": logged,
        "steps": steps,
        **({"final": final} if final else {}),
        "layout": codec.structure_out(header.structure),
    }
    return files.encoded(body | {"checksum": files.checksum(files.encoded(body))}, indent=1) + b"\n"


def create(folder: Path) -> None:
    """An empty trace, which appears all at once. Several hosts may make it. Raises `OSError`."""
    if folder.exists():
        files.write_whole(folder / MANIFEST, _manifest(Header(), []), f".{uuid.uuid4().hex}")
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".twinrun-") as scratch:
        (made := Path(scratch, "trace")).mkdir()
        (made / MANIFEST).write_bytes(_manifest(Header(), []))
        try:
            os.rename(made, folder)
        except OSError:
            if not has_manifest(folder):
                raise


class Writer:
    """Replaces the trace in a folder once it has a step. Finished steps are whole at any moment."""

    def __init__(self, folder: Path, header: Header) -> None:
        self._top = folder
        if header.ranks > 1:
            (folder := folder / f"rank-{header.rank}").mkdir(parents=True, exist_ok=True)
        self._folder, self._header = folder, header
        self._steps: list[dict[str, Any]] = []
        self._final: dict[str, Any] | None = None
        self._listed: set[str] = set()
        self._old = {path.name for path in _own_files(folder)}
        self._logged, self._begun = 0, False
        taken = (int(m[1]) for name in self._old if (m := _OWN_FILE.fullmatch(name)) and m[1])
        self.tensors = shards.ShardWriter(folder, first=max(taken, default=-1) + 1)
        self._log = prints.LogWriter(folder)

    def _begin(self) -> None:
        if not self._begun:
            files.write_whole(self._folder / MANIFEST, _manifest(Header(), []))
            while self._old:
                (self._folder / self._old.pop()).unlink(missing_ok=True)
            files.write_whole(self._folder / MANIFEST, _manifest(self._header, []))
            if not self._header.rank:
                self._begin_whole()
            self._begun = True

    def _begin_whole(self) -> None:
        header = self._header
        if header.ranks > 1:
            whole = Header(header.light, header.trains, ranks=header.ranks, run=header.run)
            files.write_whole(self._top / MANIFEST, _manifest(whole, []))
            for path in _own_files(self._top):
                path.unlink()
        _remove_parts(self._top, header.ranks if header.ranks > 1 else 0)

    def add(self, step: Step, final: bool = False) -> int:
        """Write a step, or with `final` the state after the last. Raises `OSError`.

        Returns:
            The bytes that it took.
        """
        written = self.tensors.flush()
        self._begin()
        content = files.encoded(codec.step_out(step))
        name = _FINAL if final else f"step-{step.number:06}.json"
        index = Listed(name, len(content), files.checksum(content))
        files.write_whole(self._folder / index.name, content)
        entry = {"step": step.number, "index": asdict(index), "tensors": [*map(asdict, written)]}
        steps, last = (self._steps, entry) if final else ([*self._steps, entry], None)
        files.write_whole(self._folder / MANIFEST, _manifest(self._header, steps, final=last))
        self._steps, self._final = steps, last
        self._listed |= {file.name for file in (index, *written)}
        return sum(file.size for file in (index, *written))

    def add_prints(self, number: int, found: prints.Prints) -> int:
        self._begin()
        size = self._log.add(number, found)
        self._logged += 1
        self._listed.add(prints.LOG)
        return size

    def close(self) -> None:
        """Removes what an unfinished step left."""
        for path in _own_files(self._folder):
            if path.name not in self._listed | self._old:
                path.unlink()
        if self._header.light and self._begun:
            manifest = _manifest(self._header, [], self._logged, self._final)
            files.write_whole(self._folder / MANIFEST, manifest)


class Steps(Protocol):
    """A trace as one process sees it."""

    @property
    def header(self) -> Header: ...
    @property
    def numbers(self) -> list[int]: ...

    @property
    def final(self) -> int | None:
        """The number under which `step` gives the state after the last step, if there is one."""

    def step(self, number: int) -> Step: ...


class _OnlyDigests(dict[str, Any]):
    """A light trace names the tensors of its final state, and does not keep them."""

    def __missing__(self, name: str) -> Stored:
        return Unkept(bytes.fromhex(name), (), np.dtype(np.void))


class Reader:
    """Reads a trace from its folder.

    Raises `UsageError` for a trace that is damaged, with the file and the cause.

    A trace of several ranks has its steps and tensors in `parts`. Any other is its own one part.
    """

    header: Header
    numbers: list[int]
    final: int | None

    def __init__(self, path: Path, is_part: bool = False) -> None:
        self.folder = folder = path.parent if path.name == MANIFEST and path.is_file() else path
        if not folder.is_dir():
            if folder.is_file():
                files.size_of(folder)
            what = "is a file" if folder.exists() else "does not exist"
            raise UsageError(f"{folder} {what}. A trace is a folder that `twinrun record` made.")
        if not (folder / MANIFEST).exists():
            raise UsageError(
                f"{folder} has no {MANIFEST}. Name a folder that `twinrun record` made."
            )
        data = files.read_json(manifest := files.inside(folder, MANIFEST))
        if not isinstance(data, dict) or data.get("kind") != _KIND:
            raise UsageError(f"{manifest} is not a trace's. Name a folder from `twinrun record`.")
        with files.parsing(manifest):
            if typed(int, data["format"]) > FORMAT:
                raise UsageError(
                    f"{manifest} is in format {data['format']}, which is newer than this twinrun "
                    f"reads ({FORMAT}). Upgrade twinrun."
                )
            self._read(data)
            if data.pop("checksum") != files.checksum(files.encoded(data)):
                raise files.altered(manifest)
        self.parts = [self]
        if self.header.rank is not None and not is_part:
            raise UsageError(f"{folder} is one rank's part of a trace. Name the folder above it.")
        if self.header.ranks > 1 and not is_part:
            self.parts = [*map(self._part, range(self.header.ranks))]
            self.header = replace(self.parts[0].header, rank=None)
            self.numbers = sorted(set.intersection(*({*part.numbers} for part in self.parts)))
            finals = {part.final for part in self.parts}
            self.final = finals.pop() if len(finals) == 1 else None

    def _part(self, rank: int) -> "Reader":
        folder, fix = files.inside(self.folder, f"rank-{rank}"), _EVERY_HOST
        if not (folder / MANIFEST).exists():
            raise UsageError(f"{self.folder} has nothing of rank {rank}. {fix}")
        part = Reader(folder, is_part=True)
        facts = [(h.ranks, h.run, h.light, h.trains) for h in (part.header, self.header)]
        if part.header.rank != rank or facts[0] != facts[1]:
            raise UsageError(f"{folder} is from another recording than {self.folder}. {fix}")
        return part

    def _read(self, data: Any) -> None:
        def listed(entry: Any) -> Listed:
            files.inside(self.folder, entry["name"])
            return Listed(entry["name"], typed(int, entry["size"]), typed(str, entry["checksum"]))

        self.header = Header(
            typed(bool, data["light"]),
            typed(bool, data["trains"]),
            typed(str, data["origin"]),
            {name: typed(str, text) for name, text in data["environment"].items()},
            codec.structure_in(data["layout"]),
            typed(int, data.get("ranks", 1)),
            None if data.get("rank") is None else typed(int, data["rank"]),
            typed(str, data.get("run", "")),
            typed(str, data.get("command", "")),
        )
        if not 1 <= self.header.ranks <= MOST_RANKS:
            raise ValueError
        self._logged = None if data["logged"] is None else typed(int, data["logged"])
        entries = [*data["steps"], *filter(None, [data.get("final")])]
        self._indexes = {typed(int, step["step"]): listed(step["index"]) for step in entries}
        self._shards = [listed(shard) for step in entries for shard in step["tensors"]]
        self.numbers = [step["step"] for step in data["steps"]]
        self.final = data["final"]["step"] if data.get("final") else None
        if self.numbers and self.numbers != [self.numbers[0] + n for n in range(len(self.numbers))]:
            raise ValueError

    @cached_property
    def _tensors(self) -> Mapping[str, shards.OnDisk]:
        return shards.read_shards(self.folder, self._shards)

    def step(self, number: int) -> Step:
        listed = self._indexes[number]
        data = files.read_json(path := files.inside(self.folder, listed.name), listed)
        tensors = _OnlyDigests() if self.header.light else self._tensors
        with files.parsing(path):
            step = codec.step_in(number, data, tensors)
            needed = () if number == self.final else self.header.structure.tensors
            if any(Entry(name) not in step.state.arrays for name in needed):
                raise ValueError
        return step

    def log(self) -> Iterator[tuple[int, prints.Prints]]:
        return prints.read_log(self.folder, self._logged)

    def verify(self) -> None:
        """Read every byte."""
        for part in self.parts:
            shards.verify(part._tensors.values())
            for number in part._indexes:
                part.step(number)
            for _ in part.log() if part.header.light else ():
                pass
