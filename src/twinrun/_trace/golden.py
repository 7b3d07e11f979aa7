"""A golden trace: a small JSON file with a line for each tensor. docs/traces.md has the format."""

import json
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrun._errors import UsageError
from twinrun._judge.sketch import PROJECTIONS, Sketch
from twinrun._report import Phase, bytes_text
from twinrun._side import Shape
from twinrun._trace import files
from twinrun._trace.codec import typed

FORMAT = 1
_KIND = "twinrun golden trace"
_LARGEST = 64_000_000


class Unreadable(UsageError):
    """Writing the file anew would mend it."""


@dataclass(frozen=True)
class Row:
    step: int
    name: str
    phase: Phase
    where: str | None
    decides: bool  # the others are inside the model, and only tell the place
    shape: Shape
    bits: str  # of the real run
    sketch: Sketch  # of the run in float64


@dataclass(frozen=True)
class Golden:
    seed: int
    givens: tuple[str, ...]  # for each step, a digest of what reaches float64 already rounded
    rough: tuple[str, ...]  # tensors whose real run is far from their float64 run
    rows: tuple[Row, ...]
    narrow: Mapping[str, str]  # modules that compute in a 16-bit type, and which


def write(golden: Golden, path: Path) -> None:
    def line(row: Row) -> str:
        numbers = [float(f"{row.sketch.size:.2e}")]
        numbers += [float(f"{number:.10e}") for number in row.sketch.projections]
        facts = row.step, row.name, row.phase, row.where, row.decides, row.shape, row.bits
        return files.encoded([*facts, numbers]).decode()

    head = {"kind": _KIND, "format": FORMAT, "seed": golden.seed}
    top = json.dumps(
        head | {"givens": golden.givens, "rough": golden.rough, "narrow": golden.narrow}
    )
    text = top[:-1] + ', "tensors": [\n' + ",\n".join(map(line, golden.rows)) + "\n]}\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_whole(path, text.encode(), f".{uuid.uuid4().hex}")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def read(path: Path) -> Golden:
    try:
        if path.stat().st_size > _LARGEST:
            raise Unreadable(f"{path} is over {bytes_text(_LARGEST)}, the limit for such a file.")
        content = path.read_bytes()
    except FileNotFoundError:
        raise Unreadable(f"There is no golden trace {path}.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if content.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    try:
        data = json.loads(content)
        if data["kind"] != _KIND:
            raise ValueError
        if typed(int, data["format"]) <= FORMAT:
            texts = (tuple(typed(str, text) for text in data[key]) for key in ("givens", "rough"))
            rows = tuple(map(_row, data["tensors"]))
            narrow = {path: typed(str, name) for path, name in typed(dict, data["narrow"]).items()}
            return Golden(typed(int, data["seed"]), next(texts), next(texts), rows, narrow)
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError):
        cause = (
            "has a merge conflict"
            if b"\n=======" in content
            else "is no golden trace, or is damaged"
        )
        raise Unreadable(f"{path} {cause}.") from None
    raise UsageError(
        f"{path} is in format {data['format']}, which is newer than this twinrun reads ({FORMAT}). "
        "Upgrade twinrun."
    )


def _row(data: Any) -> Row:
    step, name, phase, where, decides, shape, bits, numbers = data
    size, *projections = numbers = [*map(float, numbers)]
    if len(projections) != PROJECTIONS or not all(map(math.isfinite, numbers)):
        raise ValueError
    return Row(
        typed(int, step),
        typed(str, name),
        Phase(phase),
        None if where is None else typed(str, where),
        typed(bool, decides),
        tuple(typed(int, length) for length in shape),
        typed(str, bits),
        Sketch(size, tuple(projections)),
    )
