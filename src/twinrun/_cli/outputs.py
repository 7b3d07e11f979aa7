"""Files that a command writes: checked before the work begins, so that none of it is lost."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import typer

from twinrun._errors import UsageError
from twinrun._render.json import to_json
from twinrun._report import Report

JsonOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write the reports as JSON.")
]
_INPUT_ENDINGS = (
    ".py",
    ".onnx",
    ".safetensors",
    ".pt",
    ".pth",
    ".bin",
    ".ckpt",
    ".npz",
    ".npy",
    ".h5",
)


def check_writable(option: str, path: Path, inputs: list[Path]) -> None:
    if path.is_dir():
        raise UsageError(f"{option} {path} is a folder. Name a file in it.")
    is_input = path.exists() and any(file.exists() and path.samefile(file) for file in inputs)
    if is_input or path.suffix.lower() in _INPUT_ENDINGS:
        raise UsageError(f"{option} {path} would overwrite an input. Name another file.")
    if not path.parent.is_dir():
        raise UsageError(f"{option} {path}: there is no folder {path.parent}. Make it first.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"{option} {path} cannot be written. Name another file.")


def check_empty(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"--repro {folder} is not an empty folder. Name a new one.")


def write_json(path: Path, reports: Iterable[Report], skipped: Mapping[str, str]) -> None:
    try:
        path.write_text(to_json(reports, skipped), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--json {path} cannot be written: {error.strerror}.") from None
