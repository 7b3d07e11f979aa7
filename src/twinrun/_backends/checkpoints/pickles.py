"""Files of pickles: plain ones, Paddle's, and PyTorch's in its zip and its legacy format."""

import re
import sys
import zipfile
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from twinrun._backends.checkpoints.failures import lazily
from twinrun._backends.checkpoints.objects import Meanings
from twinrun._backends.checkpoints.pickled_tensors import Storage, storage_type
from twinrun._backends.checkpoints.spans import Span, member
from twinrun._backends.checkpoints.tree import Node, add_tree
from twinrun._backends.checkpoints.unpickling import Global, Pickle, unpickle
from twinrun._dtypes import named_type
from twinrun._weights import Entry, Weights

_LEGACY_MARK = 0x1950A86A20F9469CFC6C
_PADDLE_ENDINGS = (".pdparams", ".pdopt", ".pdema", ".pdstates")
_PADDLE_NAMES, _PADDLE_SLICES = "StructuredToParameterName@@", "UnpackBigParamInfor@@"


def open_pickles(span: Span) -> Weights:
    """A file of one pickle, or of several that were written one after another."""
    found = [_next_pickle(span)]
    while found[-1].rest.size:
        found.append(_next_pickle(found[-1].rest))
    content = found[0].content if len(found) == 1 else [opcode.content for opcode in found]
    is_paddle = span.path.suffix.lower() in _PADDLE_ENDINGS or (
        isinstance(content, dict) and _PADDLE_NAMES in content
    )
    meanings, weights = meanings_for(span, is_paddle), Weights()
    if is_paddle and isinstance(content, dict):
        _tidy_paddle(span, content, meanings)
    effects = [call for opcode in found for call in opcode.effects]
    add_tree(weights, span.path, with_effects(Pickle(content, effects, span), meanings), meanings)
    return weights


def meanings_for(span: Span, is_paddle: bool = False) -> Meanings:
    # Paddle has no uint16, and hands bfloat16 to NumPy as that.
    retyped = {np.dtype(np.uint16): named_type("bfloat16")} if is_paddle else {}
    return Meanings(span.path, lambda inner: _next_pickle(inner).content, retyped)


def with_effects(found: Pickle, meanings: Meanings) -> Any:
    """A pickle's content, and the calls by which it would go on to change that."""
    calls = [("__calls__", meanings.code(found.effects))] if found.effects else []
    return Node(found.content, settings=calls, family="calls")


def zipped_pickle(span: Span, archive: zipfile.ZipFile, name: str) -> Pickle:
    """A pickle in PyTorch's zip format. The storages of `x/data.pkl` are in `x/data/`."""
    order = f"{name.partition('/')[0]}/byteorder"
    is_big = order in archive.namelist() and archive.read(order) == b"big"
    # A compressed storage is unpacked whole, and many tensors in a row may be views of it.
    locate = lru_cache(1)(partial(member, span, archive))

    def storage(key: Any) -> Storage:
        _, kind, number, *_ = _persistent_id(key)
        content = partial(locate, f"{name.removesuffix('.pkl')}/{number}")
        return Storage(
            f"{span.start} {name} {number}", kind.short, content, is_big != (sys.byteorder == "big")
        )

    return unpickle(member(span, archive, name), storage)


def _persistent_id(key: Any) -> Any:
    """Protocol 0 writes it as text."""
    if not isinstance(key, str):
        return key
    found = re.match(r"\('(\w+)', <class '([\w.<>]+)'>(?:, '(\w+)', '[^']*', (\d+))?", key)
    if not found:
        raise ValueError(f"{key[:60]} names no storage")
    return found[1], Global(found[2]), found[3], None, int(found[4] or 0), None


def _next_pickle(span: Span) -> Pickle:
    first = unpickle(span)
    if not isinstance(first.content, int) or first.content != _LEGACY_MARK:
        return first
    # Then come a version, facts of the system, the content, its storages' keys, and the storages.
    kinds: dict[str, str] = {}
    spans: dict[str, Span] = {}

    def storage(key: Any) -> Any:
        word, kind, *rest = _persistent_id(key)
        if word == "module":
            return kind
        name, _, _, view = rest
        kinds[name] = kind.short
        skipped = view[1] * storage_type(kind.short).itemsize if view else 0
        return Storage(
            f"{span.start} {name} {skipped}",
            kind.short,
            lambda: spans[name].part(skipped),
            sys.byteorder == "big",
        )

    found = unpickle(unpickle(unpickle(first.rest).rest).rest, storage)
    keys = unpickle(found.rest)
    rest = keys.rest
    for name in keys.content:
        size = int.from_bytes(rest.head(8), "little") * storage_type(kinds[name]).itemsize
        spans[name], rest = rest.part(8, size), rest.part(8 + size)
    return Pickle(found.content, found.effects, rest)


def _tidy_paddle(span: Span, content: dict[Any, Any], meanings: Callable[[Any], Any]) -> None:
    """Drop the names that Paddle numbers by process, and join what protocol 2 made it slice."""
    content.pop(_PADDLE_NAMES, None)

    def joined(slices: list[Any], shape: tuple[int, ...]) -> Any:
        return np.concatenate([meanings(part).read() for part in slices]).reshape(shape)

    for name, facts in content.pop(_PADDLE_SLICES, {}).items():
        slices = [content.pop(part) for part in facts["slices"]]
        content[name] = Entry(lazily(span.path, joined, slices, facts["OriginShape"]))
