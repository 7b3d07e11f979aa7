"""The variant `dump`, and the files that it reads."""

import re
from contextlib import ExitStack
from pathlib import Path

from twinrun._backends.settings import Settings
from twinrun._dump import PRECISIONS, Dump
from twinrun._errors import UsageError
from twinrun._side import Array, Stored
from twinrun._spec import Spec
from twinrun._trace.store import glance
from twinrun._weights import Role

_MOST_TENSORS = 20_000


class DumpSettings(Settings):
    usage = "dump:PATH"
    summary = "the tensors that any engine wrote for batch(0), as .safetensors, .npz or .npy files"
    options = ("precision",)
    sweep = "dump:tensors.npz"
    hooked = False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.path, given = Path(spec.argument or ""), spec.options.get("precision")
        self._precision = given and self.choice(given, PRECISIONS)

    def open(self, stack: ExitStack) -> Dump:
        """Read the dump. `stack` closes its files."""
        path = self.path
        if not path.is_dir():
            tensors = _read(path, stack)
        elif files := {file.relative_to(path): file for file in path.rglob("[!.]*.npy")}:
            tensors = {
                ".".join(name.with_suffix("").parts): tensor
                for name, file in files.items()
                for tensor in _read(file, stack).values()
            }
        else:
            raise UsageError(f"{path} holds no .npy file. Name such a folder, or one file.")
        # Only a .npz keeps the order in which its tensors were written.
        names = [*tensors] if path.suffix == ".npz" else sorted(tensors, key=_by_numbers)
        return Dump(str(path), {name: tensors[name] for name in names}, self._precision)


def _read(path: Path, stack: ExitStack) -> dict[str, Stored]:
    from twinrun._backends.checkpoints.opening import open_weights

    entries = open_weights(path, stack).entries
    if len(entries) > _MOST_TENSORS:
        raise UsageError(f"{path} has over {_MOST_TENSORS:,} tensors. Dump fewer modules.")
    return {
        name: glance(_native(entry.read()))
        for name, entry in entries.items()
        if entry.read and entry.role is Role.VALUE and not entry.unread
    }


def _native(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _by_numbers(name: str) -> list[tuple[int, str]]:
    parts = re.split(r"(\d+)", name)
    return [(len(part) * part.isdigit(), part) for part in parts]
