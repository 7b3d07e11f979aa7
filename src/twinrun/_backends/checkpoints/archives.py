"""Zip archives: NumPy's `.npz`, `.keras`, and any other, whose members are compared as bytes."""

import mmap
import re
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from twinrun._backends.checkpoints import arrays, settings, torch_archives
from twinrun._backends.checkpoints.failures import lazily, require
from twinrun._backends.checkpoints.pickles import meanings_for
from twinrun._backends.checkpoints.spans import WORTH_MAPPING, Span, member
from twinrun._backends.checkpoints.tree import Node, add_tree
from twinrun._weights import Entry, Unsupported, Weights

_KERAS_WEIGHTS = "model.weights.h5"
_RANDOM_ID = "/.data/serialization_id"  # in all that PyTorch writes, such as a .pt2


def _several(path: Path) -> Unsupported:
    return Unsupported(
        f"{path} holds several archives in a row. If it is a part of a distributed "
        "checkpoint, name the folder. Otherwise save each in a file of its own."
    )


def _has_a_seam(path: Path) -> bool:
    """Whether one archive's last record is followed by another's first."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return bool(re.search(rb"(?s)PK\x05\x06.{16}\0\0PK\x03\x04", content))


def open_archive(path: Path, stack: ExitStack) -> Weights:
    try:
        span, archive = Span.whole(path), stack.enter_context(zipfile.ZipFile(path))
    except zipfile.BadZipFile as error:
        # Newer Pythons refuse several in a row, and older ones would show the last alone.
        raise _several(path) if _has_a_seam(path) else error from None
    if min((info.header_offset for info in archive.infolist()), default=0) > 0:
        raise _several(path)
    if main := torch_archives.main_pickle(archive):
        return torch_archives.open_torch_archive(span, archive, main)
    weights, saved, others = Weights(), [], []
    names = [name for name in archive.namelist() if not name.endswith(("/", _RANDOM_ID))]
    if _KERAS_WEIGHTS in names:
        require(path, "h5py")
        from twinrun._backends.checkpoints.hdf5 import open_hdf5

        weights = open_hdf5(member(span, archive, _KERAS_WEIGHTS), stack)
        names.remove(_KERAS_WEIGHTS)
    # PyTorch puts all in a folder that bears the file's name.
    is_torch = any(name.endswith(_RANDOM_ID) for name in archive.namelist())
    for name in names:
        shown = name.partition("/")[2] if is_torch else name
        if name.endswith(".npy"):
            saved.append((name.removesuffix(".npy"), _npy(span, archive, name)))
        elif name.endswith(".json") and not is_torch:
            others.append((shown, settings.of_text(archive.read(name))))
        else:
            read = lazily(path, lambda file: member(span, archive, file).array(), name)
            others.append((shown, Entry(read, unread="it is in no format that diff reads")))
    add_tree(weights, path, Node(children=saved), meanings_for(span))
    if others and weights.entries:
        add_tree(weights, path, Node(settings=others, family="archive"))
    elif others:
        add_tree(weights, path, Node(children=others))
        weights.layout = "archive"
    return weights


def _npy(span: Span, archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as file:
        start = Span.holding(span.path, file.read(WORTH_MAPPING))

    def checked() -> Span:
        whole = member(span, archive, name)
        if zlib.crc32(whole.array().data) != archive.getinfo(name).CRC:
            raise ValueError(f"the checksum of {name} is wrong")
        return whole

    return arrays.npy_content(start, checked)
