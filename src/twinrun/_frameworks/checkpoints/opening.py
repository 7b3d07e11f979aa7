"""Which kind of file this is, and its shards if it has some."""

import json
import zipfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from twinrun._errors import UsageError
from twinrun._frameworks.checkpoints import arrays
from twinrun._weights import Weights

KINDS = ".safetensors, .pt, .pth, .bin, .ckpt, .npz, .npy or .h5"
_LFS = b"version https://git-lfs"
_LARGEST_INDEX = 100 << 20
_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")


def open_weights(path: Path, stack: ExitStack) -> Weights:
    """A file, an index of shards, or a folder with one of those. `stack` closes it."""
    path = _in_folder(path) if path.is_dir() else path
    if not (start := _start(path)).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") or _is_safe(
        start
    ):
        return _open_file(path, stack)
    found = Weights({})
    for shard, names in _shards(path).items():
        part = _open_file(shard, stack)
        if lost := [name for name in names if name not in part.tensors]:
            raise UsageError(
                f"{path} says that {shard.name} holds {lost[0]}, and it does not. "
                "Copy the index and its shards from one checkpoint."
            )
        found.tensors.update((name, part.tensors[name]) for name in names)
    return found


def _in_folder(folder: Path) -> Path:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    for chosen in (
        [path for path in files if path.name.lower().endswith(".safetensors.index.json")],
        [path for path in files if path.name.lower().endswith(".index.json")],
        *([path for path in files if path.name.lower() == name] for name in _USUAL_NAMES),
        [path for path in files if path.suffix.lower() == ".safetensors"],
    ):
        if len(chosen) == 1:
            return chosen[0]
    raise UsageError(
        f"{folder} is a folder with no one index of shards or file of weights. Name the file."
    )


def _start(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is a pipe or a device. Save it as a file first.")
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if not start:
        raise UsageError(f"{path} is empty. Save or copy it again.")
    if start.startswith(_LFS):
        raise UsageError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    return start


def _is_safe(start: bytes) -> bool:
    """A safetensors file begins with its header's length, whose last bytes are zeros."""
    return start[5:9] == b"\0\0\0{"


def _shards(index: Path) -> dict[Path, list[str]]:
    try:
        with index.open("rb") as file:
            places = json.loads(file.read(_LARGEST_INDEX))["weight_map"].items()
    except (ValueError, KeyError, AttributeError, RecursionError):
        raise UsageError(
            f"{index} is no index of shards: it has no weight_map, or is damaged or over 100 MB. "
            f"Name a {KINDS} file."
        ) from None
    shards: dict[Path, list[str]] = {}
    for name, shard in places:
        if not isinstance(shard, str) or Path(shard).name != shard or "\0" in shard:
            raise UsageError(f"{index} names {shard!r}, which is no file in its own folder.")
        shards.setdefault(index.parent / shard, []).append(name)
    return shards


def _require(path: Path, package: str) -> None:
    if find_spec(package) is None:
        raise UsageError(f"{path} needs {package}. Install it with `pip install {package}`.")


def _open_file(path: Path, stack: ExitStack) -> Weights:
    start = _start(path)
    with arrays.reading(path):
        if _is_safe(start):
            return arrays.open_safetensors(path)
        if start.startswith(b"\x93NUMPY"):
            return arrays.open_npy(path)
        if start.startswith(b"\x89HDF") or path.suffix.lower() in (".h5", ".hdf5"):
            _require(path, "h5py")
            return arrays.open_hdf5(path, stack)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                if all(name.endswith(".npy") for name in archive.namelist()):
                    return arrays.open_npz(path, stack)
        elif not start.startswith(b"\x80"):
            raise UsageError(f"{path} is not a {KINDS} file, or its start is damaged.")
        _require(path, "torch")
        from twinrun._frameworks.torch.checkpoints import open_pickle

        return open_pickle(path, zipped=start.startswith(b"PK"))
