"""Which format a file is in, by its content."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from twinrun._backends.checkpoints import arrays, distributed, shards
from twinrun._backends.checkpoints.archives import open_archive
from twinrun._backends.checkpoints.failures import reading, require
from twinrun._backends.checkpoints.pickles import open_pickles
from twinrun._backends.checkpoints.spans import Span, inside
from twinrun._backends.checkpoints.unpickling import is_pickle
from twinrun._errors import UsageError
from twinrun._weights import Unsupported, Weights

KINDS = ".safetensors, .pt, .npz, .npy, .h5, .keras, .onnx, .gguf, .msgpack, .pdparams or pickle"
_LFS = b"version https://git-lfs"
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
# A map whose first key is text; and a model's IR version, then another of its fields.
_MSGPACK = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~]", re.DOTALL)
_ONNX = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")

Opener = Callable[[Path, ExitStack], Weights]


def open_weights(path: Path, stack: ExitStack) -> Weights:
    """Open a file of weights, or an index of shards. `stack` closes it."""
    with reading(path):
        start = _start(path)
        if _JSON.match(start) and not arrays.is_safetensors(start):
            return _open_index(path, stack)
        return open_file(path, stack)


def open_file(path: Path, stack: ExitStack) -> Weights:
    with reading(path):
        _start(path)
        if (opener := opener_of(path)) is None:
            raise Unsupported(
                f"{path} is not a {KINDS} file. If it is a tar or gzip archive, unpack it. "
                "Otherwise save its tensors in one of these formats."
            )
        return opener(path, stack)


def opener_of(path: Path) -> Opener | None:
    """What reads this file, if anything does."""
    span, ending = Span.whole(path), path.suffix.lower()
    start = span.head(64)
    if arrays.is_safetensors(start):
        return lambda path, stack: arrays.open_safetensors(path)
    if start.startswith(b"\x93NUMPY"):
        return lambda path, stack: arrays.open_npy(path)
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return open_archive
    if start.startswith(b"GGUF"):
        return _open_gguf
    if distributed.is_metadata(span):
        return lambda path, stack: distributed.open_distributed(path)
    if is_pickle(span):
        return lambda path, stack: open_pickles(span)
    # HDF5 may begin with a block of the user's own, as MATLAB's files do.
    if start.startswith(b"\x89HDF") or ending in (".h5", ".hdf5"):
        return _open_hdf5
    if _ONNX.match(start) or ending == ".onnx":
        return _open_onnx
    if _MSGPACK.match(start) or ending == ".msgpack":
        return _open_flax
    return None


def _start(path: Path) -> bytes:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is a pipe or a device. Save it as a file first.")
    try:
        start = Span.whole(path).head(64)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if not start:
        raise UsageError(f"{path} is empty. Save or copy it again.")
    if start.startswith(_LFS):
        raise UsageError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    return start


def _open_index(index: Path, stack: ExitStack) -> Weights:
    if (places := shards.read_index(index)) is None:
        raise UsageError(
            f"{index} is no index of shards: it has no weight_map, or is no JSON of under 100 MB. "
            f"Name a folder, or a {KINDS} file."
        )
    names = {inside(index, shard): names for shard, names in places.items()}
    return shards.open_shards(
        [*names],
        lambda shard: shards.check_index(index, shard, names[shard], open_file(shard, stack)),
    )


def _open_hdf5(path: Path, stack: ExitStack) -> Weights:
    require(path, "h5py")
    from twinrun._backends.checkpoints.hdf5 import open_hdf5

    return open_hdf5(Span.whole(path), stack)


def _open_gguf(path: Path, stack: ExitStack) -> Weights:
    require(path, "gguf")
    from twinrun._backends.checkpoints.ggml import open_gguf

    return open_gguf(path)


def _open_onnx(path: Path, stack: ExitStack) -> Weights:
    require(path, "onnx")
    from twinrun._backends.onnx.weights import open_onnx

    return open_onnx(path)


def _open_flax(path: Path, stack: ExitStack) -> Weights:
    require(path, "msgpack")
    from twinrun._backends.checkpoints.flax import open_flax

    return open_flax(path)
