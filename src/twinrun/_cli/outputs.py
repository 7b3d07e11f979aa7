"""Files that a command writes: checked before the work begins, so that none of it is lost."""

import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from twinrun._errors import UsageError
from twinrun._messages import Message
from twinrun._render.document import Document, Skipped, environment
from twinrun._render.terminal import Terminal
from twinrun._report import Report
from twinrun._secrets import masked_words

JsonOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write the reports as JSON.")
]
HtmlOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write a page with charts, in one file.")
]
MarkdownOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Also write Markdown, for a pull request or a CI summary."),
]
JunitOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Also write JUnit XML, a test for each candidate."),
]
_INPUT_ENDINGS = (
    *(".py", ".onnx", ".nnp", ".nntxt", ".safetensors", ".pt", ".pth", ".bin", ".ckpt"),
    *(".pdparams", ".pdopt", ".npz", ".npy", ".h5", ".keras", ".gguf", ".msgpack", ".pkl"),
    ".distcp",
)


class Outputs:
    """The files to write, each named for its option and for its module of `_render`."""

    def __init__(self, **paths: Path | None) -> None:
        self._paths = {name: path for name, path in paths.items() if path}
        self._reference: str | None = None
        self._written = False

    def check(self, inputs: Iterable[Path], **others: Path | None) -> None:
        """Check the files to write. `others` are further files that the command will write."""
        paths = self._paths | {name: path for name, path in others.items() if path}
        read, taken = [*inputs] if paths else [], dict[str, str]()
        for name, path in paths.items():
            refused = self._paths.pop(name, None)  # so that an input is not called an old report
            _check_writable(f"--{name}", path, read)
            self._paths |= {name: refused} if refused else {}
            if (other := taken.setdefault(os.path.realpath(path), name)) != name:
                raise UsageError(
                    f"--{other} and --{name} both name {path}. Give each its own file."
                )

    @contextmanager
    def pending(self, reference: object) -> Iterator[None]:
        """Surround the work. If it ends with no report, an earlier one must not pass for it."""
        self._reference = str(reference)
        try:
            yield
        finally:
            earlier = [str(path) for path in self._paths.values() if path.is_file()]
            if earlier and not self._written:
                Terminal(sys.stderr).say(f"twinrun: left from an earlier run: {', '.join(earlier)}")

    def write(
        self,
        reports: Sequence[Report],
        skipped: Mapping[str, Message] | None = None,
        cut_short: bool = False,
    ) -> None:
        self._written = True
        if self._paths:
            document = Document(
                reports=tuple(reports),
                skipped=tuple(
                    Skipped(name, why.text, why.code) for name, why in (skipped or {}).items()
                ),
                reference=self._reference,
                command=this_command(),
                environment=environment()
                | {k: v for r in reports if r.detail for k, v in r.detail.replayed_with.items()},
                cut_short=cut_short,
            )
            self.write_document(document)

    def write_document(self, document: Document) -> None:
        """One that cannot be written does not keep the others from it."""
        failures = []
        for name, path in self._paths.items():
            text = getattr(import_module(f"twinrun._render.{name}"), f"to_{name}")(document)
            try:
                path.write_text(text, encoding="utf-8", newline="\n")
            except OSError as error:
                failures.append(f"--{name} {path} cannot be written: {error.strerror}.")
        if failures:
            raise UsageError(" ".join(failures))


def this_command() -> str:
    return shlex.join(["twinrun", *masked_words(sys.argv[1:])])


def files_in(path: Path) -> Iterable[Path]:
    return path.rglob("*") if path.is_dir() else [path]


def _check_writable(option: str, path: Path, inputs: list[Path]) -> None:
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise UsageError(f"{option} {path}: {error.strerror}. Name another file.") from None
    if is_folder:
        raise UsageError(f"{option} {path} is a folder. Name a file in it.")
    is_input = exists and any(file.exists() and path.samefile(file) for file in inputs)
    if is_input or path.suffix.lower() in _INPUT_ENDINGS:
        raise UsageError(f"{option} {path} would overwrite an input. Name another file.")
    if not path.parent.is_dir():
        raise UsageError(f"{option} {path}: there is no folder {path.parent}. Make it first.")
    if not os.access(path if exists else path.parent, os.W_OK):
        raise UsageError(f"{option} {path} cannot be written. Name another file.")


def check_empty(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"--repro {folder} is not an empty folder. Name a new one.")
