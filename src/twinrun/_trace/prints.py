"""The log of a light trace: a line for each step, added as it ends, with its own checksum."""

import base64
import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

from twinrun._report import Phase
from twinrun._script import Fingerprint
from twinrun._trace import files
from twinrun._trace.codec import typed

LOG = "steps.log"
DIGEST_BYTES = 8
_PRINT = struct.Struct(f"<{DIGEST_BYTES}sd")
_CHECKSUM = 32

Prints = Mapping[str, Fingerprint]


class LogWriter:
    def __init__(self, folder: Path) -> None:
        self._path = folder / LOG
        self._names: list[str] = []

    def add(self, number: int, prints: Prints) -> int:
        """Add a step, and give the bytes written. Names are written only when they change."""
        packed = b"".join(_PRINT.pack(*fingerprint) for fingerprint in prints.values())
        line: dict[str, object] = {"step": number, "prints": base64.b64encode(packed).decode()}
        if self._names != [*prints]:
            line["names"] = self._names = [*prints]
        content = files.encoded(line)
        with self._path.open("ab") as file:
            return file.write(b"%s %s\n" % (files.checksum(content).encode(), content))


def read_log(folder: Path, expected: int | None) -> Iterator[tuple[int, Prints]]:
    """Read the steps of a light trace.

    `expected` is the count of steps, if the recording came to its end.
    """
    path, count = files.inside(folder, LOG), 0
    names: list[str] = []
    if not expected and not (path.is_file() and path.stat().st_size):
        return
    files.size_of(path)
    with files.parsing(path), path.open("rb") as file:
        while (line := file.readline(files.LARGEST_JSON)).endswith(b"\n"):
            content = line[_CHECKSUM + 1 :].rstrip(b"\r\n")
            if line[: _CHECKSUM + 1] != files.checksum(content).encode() + b" ":
                raise files.altered(path)
            data = json.loads(content)
            names = [_checked(name) for name in data["names"]] if "names" in data else names
            packed = base64.b64decode(data["prints"])
            if len(packed) != len(names) * _PRINT.size:
                raise ValueError
            prints = map(Fingerprint._make, _PRINT.iter_unpack(packed))
            count += 1
            yield typed(int, data["step"]), dict(zip(names, prints, strict=True))
    if expected is not None and count != expected:
        raise files.damaged(
            path, f"is cut short or was altered: it has {count} of {expected} steps"
        )


def _checked(name: str) -> str:
    phase, _, number, _ = name.split("|", 3)
    Phase(phase), int(number)
    return name
