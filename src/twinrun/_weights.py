"""Files and folders of weights, as named arrays that are read when they are asked for."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from twinrun._errors import UsageError

Read = Callable[[], NDArray[Any]]

LONE_ARRAY = "array"  # the name of a file's content, where that is one array


def writable(text: str) -> str:
    """Text from a file, with escapes for what is not Unicode, which no report could hold."""
    return text.encode(errors="backslashreplace").decode()


class Unsupported(UsageError):
    """A file may be sound, but twinrun cannot open it here. Its bytes can still be compared."""


class Role(Enum):
    """What an entry is to its file."""

    VALUE = auto()  # a tensor, a number or a text that the user saved
    SETTING = auto()  # what only some formats keep, such as an attribute or a constant of a graph
    LABEL = auto()  # when, where or by what the file was written; it decides no verdict


@dataclass(frozen=True)
class Quantized:
    """How a tensor is stored, where `Entry.read` gives its dequantized values."""

    kind: str
    stored: Read | None = None  # if two tensors' are equal, so are their values


@dataclass(frozen=True)
class Entry:
    """One named thing in a file.

    Attributes:
        read: Gives its array. None if the file holds nothing by which to compare it.
        holder: The top-level part of a checkpoint that holds it, if the file has parts.
        family: Of a setting. A file that keeps settings of this family should have it too.
        memory: Equal for entries of one file that are the same tensor, as tied weights are.
        unread: Why its values cannot be had. Then `read` gives bytes that stand for it.
    """

    read: Read | None
    role: Role = Role.VALUE
    holder: str | None = None
    family: str | None = None
    memory: str | None = None
    unread: str | None = None
    quantized: Quantized | None = None


@dataclass
class Weights:
    """An open file, or a set of shards.

    Attributes:
        families: The families of settings that it keeps.
        layout: Set where an exporter or a framework has named and arranged the tensors in a way
            of its own. Two files of different layouts may hold one model under different names.
        companions: The other files that it reads.
    """

    entries: dict[str, Entry] = field(default_factory=dict)
    families: set[str] = field(default_factory=set)
    layout: str | None = None
    companions: set[Path] = field(default_factory=set)

    def add(self, name: str, entry: Entry) -> None:
        """Add an entry. Where its name is taken, it gets a prime."""
        name = writable(name)
        while name in self.entries:
            name += "'"
        self.entries[name] = entry

    def names(self, role: Role) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.role is role]


class Content(Enum):
    """What a file of a folder holds."""

    WEIGHTS = auto()
    TRAINING = auto()  # the state of an optimizer, a scheduler or a generator
    SETTINGS = auto()
    OTHER = auto()


@dataclass(frozen=True)
class File:
    """A file, or a set of shards, that is not yet open.

    Attributes:
        name: Its path inside its folder.
        purpose: Its name less the format, which `model.safetensors` and `pytorch_model.bin` share.
        open: Raises `Unsupported` if only its bytes can be compared. The stack closes it.
        raw: The bytes of each of its `paths`.
    """

    name: str
    purpose: str
    content: Content
    paths: Sequence[Path]
    open: Callable[[ExitStack], Weights]
    raw: Sequence[Read]


@dataclass(frozen=True)
class Saved:
    """What one argument of `diff` names: a folder, or one file.

    Attributes:
        main: The model's own weights, whose names are shown without their file's.
        left_out: The names of documents and logs.
    """

    label: str
    files: Sequence[File]
    main: File | None
    is_folder: bool
    left_out: Sequence[str] = ()
