"""The contents of a network file. Only protobuf's and HDF5's parsers see it."""

import io
import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from nnabla.utils import nnabla_pb2

from twinrun._errors import UsageError
from twinrun._report import bytes_text
from twinrun._side import Array

_LARGEST_TEXT = 64 << 20  # its parser reads about 2 MB a second
_LARGEST_VALUES = 4 << 30
_TEXTS = (".nntxt", ".prototxt")
_SHOWN = 200


@dataclass(frozen=True)
class Saved:
    values: Array
    learns: bool


@dataclass(frozen=True)
class Contents:
    proto: Any
    parameters: dict[str, Saved]
    solver_state: bytes  # empty if it has none; otherwise what tells one from another


class Flaw(Exception):
    """What is wrong with a file, and what to do about it."""


def read(path: Path) -> Contents:
    proto, parameters, states = nnabla_pb2.NNablaProtoBuf(), {}, []
    try:
        if path.suffix.lower() == ".nntxt":
            _limit("its text", path.stat().st_size, _LARGEST_TEXT)
            _merge_text(path.read_bytes(), proto)
        else:
            with zipfile.ZipFile(path) as archive:
                saved = (m for m in archive.infolist() if m.filename.endswith(".optimizer"))
                states = [member.CRC.to_bytes(4, "little") for member in saved]
                parameters = _merge_archive(archive, proto)
        for entry in proto.parameter:
            values = np.array(entry.data, np.float32).reshape(entry.shape.dim)
            parameters[entry.variable_name] = Saved(values, entry.need_grad)
    except (FileNotFoundError, PermissionError) as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        DecodeError,
        EOFError,
        KeyError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise Flaw(f"it is damaged ({str(error)[:_SHOWN]}). Save or copy it again.") from None
    states += [
        o.solver.SerializeToString(deterministic=True) for o in proto.optimizer if o.solver.states
    ]
    return Contents(proto, parameters, b"".join(states))


def _limit(what: str, size: int, most: int) -> None:
    if size > most:
        raise Flaw(
            f"{what} would take {bytes_text(size)}, and twinrun reads at most {bytes_text(most)}. "
            "Check a smaller network, and keep parameters out of the text by saving a .nnp."
        )


def _merge_text(content: bytes, proto: Any) -> None:
    try:
        text_format.Merge(content.decode("utf-8-sig"), proto)
    except UnicodeDecodeError:
        raise Flaw(
            "it is not UTF-8 text. Save it as UTF-8, or if it is an archive, as .nnp."
        ) from None
    except text_format.ParseError as error:
        raise Flaw(
            f"it is no network in NNabla's text format: {str(error)[:_SHOWN].rstrip('.')}. "
            "Mend that line, or save it again."
        ) from None


def _merge_archive(archive: zipfile.ZipFile, proto: Any) -> dict[str, Saved]:
    # An archive made on a Mac has a hidden twin of each file.
    members = [m for m in archive.infolist() if not Path(m.filename).name.startswith("._")]
    texts = [m for m in members if m.filename.endswith(_TEXTS)]
    _limit("its text", sum(m.file_size for m in texts), _LARGEST_TEXT)
    _limit("its contents", sum(m.file_size for m in members), _LARGEST_VALUES)
    parameters: dict[str, Saved] = {}
    for member in members:
        if member in texts:
            _merge_text(archive.read(member), proto)
        elif member.filename.endswith(".protobuf"):
            proto.MergeFromString(archive.read(member))
        elif member.filename.endswith(".h5"):
            parameters |= _read_h5(archive.read(member))
    return parameters


def _read_h5(content: bytes) -> dict[str, Saved]:
    found: dict[str, Any] = {}
    with h5py.File(io.BytesIO(content)) as file:
        file.visititems(lambda name, item: found.update({name: item}))
        sets = {name: item for name, item in found.items() if isinstance(item, h5py.Dataset)}
        _limit(
            "its parameters", sum(4 * math.prod(s.shape) for s in sets.values()), _LARGEST_VALUES
        )
        for name, item in sets.items():
            if item.external or item.is_virtual or item.dtype.kind not in "biuf":
                raise Flaw(f"the parameter {name} is no array of numbers inside it. Save it again.")
        return {
            name: Saved(np.array(item, np.float32), bool(item.attrs.get("need_grad", True)))
            for name, item in sets.items()
        }
