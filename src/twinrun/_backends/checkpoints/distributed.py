"""The folders of `torch.distributed.checkpoint`, whose tensors are joined from their shards."""

import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from twinrun._backends.checkpoints.failures import lazily
from twinrun._backends.checkpoints.objects import items_of
from twinrun._backends.checkpoints.pickled_tensors import sizes
from twinrun._backends.checkpoints.pickles import meanings_for, zipped_pickle
from twinrun._backends.checkpoints.spans import Span, inside
from twinrun._backends.checkpoints.torch_archives import main_pickle
from twinrun._backends.checkpoints.tree import add_tree
from twinrun._backends.checkpoints.unpickling import unpickle
from twinrun._errors import UsageError
from twinrun._side import Array
from twinrun._weights import Entry, Weights

# Each rank writes one of its own where the ranks save without collectives.
METADATA = re.compile(r"(__\d+)?\.metadata")
_CLASS = b"torch.distributed.checkpoint.metadata"


@dataclass(frozen=True)
class _Shard:
    offsets: tuple[int, ...]
    span: Span
    is_plain: bool  # as torch.save wrote it, and not compressed or in another format


def is_metadata(span: Span) -> bool:
    return _CLASS in span.head(64)


def open_distributed(path: Path) -> Weights:
    """Open a distributed checkpoint by its `.metadata`, or by one rank's."""
    ranks = sorted(path.parent.glob("__*.metadata")) if path.name.startswith("__") else [path]
    weights, kinds, keys = Weights(companions={*ranks}), dict[str, Any](), dict[str, Any]()
    shards: dict[str, dict[tuple[int, ...], _Shard]] = defaultdict(dict)
    for file in ranks:
        metadata = unpickle(Span.whole(file)).content.state
        kinds.update(items_of(metadata["state_dict_metadata"]))
        keys.update(items_of(metadata.get("planner_data") or {}))
        for index, place in items_of(metadata["storage_data"]):
            shard = _shard(path, index.state, place.state)
            shards[index.state["fqn"]][shard.offsets] = shard
            weights.companions.add(shard.span.path)
    for name, kind in kinds.items():
        ordered, found = [shard for _, shard in sorted(shards[name].items())], Weights()
        if not all(shard.is_plain for shard in ordered):
            why = "it is stored compressed, or in another form than that of torch.save"
            found.add(name, Entry(lazily(path, _bytes, ordered), unread=why))
        elif kind.name.endswith("TensorStorageMetadata"):
            found.add(name, Entry(lazily(path, _joined, path, name, kind.state["size"], ordered)))
        else:
            add_tree(found, path, {name: _content(ordered[0].span)}, meanings_for(ordered[0].span))
        weights.families |= found.families
        outer, *inner = keys.get(name, [name])
        for key, entry in found.entries.items():
            weights.add(key, replace(entry, holder=str(outer) if inner or key != name else ""))
    return weights


def _shard(path: Path, index: dict[str, Any], place: dict[str, Any]) -> _Shard:
    whole = Span.whole(inside(path, place["relative_path"]))
    span = whole.part(place["offset"], place["length"])
    is_plain = not place.get("transform_descriptors") and span.head(4) == b"PK\3\4"
    # In the safetensors form, the offsets say nothing.
    span = span if is_plain or place.get("transform_descriptors") else whole
    return _Shard(tuple(sizes(index.get("offset") or ())), span, is_plain)


def _bytes(shards: Sequence[_Shard]) -> Array:
    return np.concatenate([shard.span.array() for shard in shards])


def _content(span: Span) -> Any:
    archive = zipfile.ZipFile(span.open())  # it holds no open file
    return zipped_pickle(span, archive, main_pickle(archive) or "data.pkl").content


def _joined(path: Path, name: str, size: Any, shards: Sequence[_Shard]) -> Array:
    shape, whole, filled = sizes(size), None, 0
    for shard in shards:
        part: Array = meanings_for(shard.span)(_content(shard.span)).read()
        if len(shards) == 1 and part.size >= math.prod(shape):
            return part
        if part.size:
            whole = np.zeros(shape, part.dtype) if whole is None else whole
            ends = zip(shard.offsets, part.shape, strict=True)
            whole[tuple(slice(start, start + length) for start, length in ends)] = part
            filled += part.size
    if filled < math.prod(shape):
        raise UsageError(
            f"{path.parent} holds {filled:,} of the {math.prod(shape):,} elements of {name}. "
            "Copy every rank's files into it."
        )
    return np.zeros(shape) if whole is None else whole
