"""The grammar of a candidate: `[file+]name[:argument][,key=value]...[+name...]`."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from twinrun._errors import UsageError

_FILE_ENDINGS = (".py", ".onnx", ".nnp", ".nntxt", ".xml", ".gguf")
_JOIN = re.compile(r"\+(?=[A-Za-z])")
HUB = "hf:"  # begins the name or folder of a model of transformers
_GRAMMAR = "Write name[:argument][,key=value], and join several with +."


@dataclass(frozen=True)
class Spec:
    """One variant as it was written."""

    text: str
    name: str
    argument: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    functions: tuple[Callable[..., Any], ...] | None = None  # a list of passes from Python


def parse(text: str) -> tuple[Path | Spec | None, tuple[Spec, ...]]:
    """The case file or the model from the hub that `text` starts with, and its variants."""
    words = _JOIN.split(text.strip())
    if words[0].startswith(HUB):
        return _parse_one(words[0], text), _parse_all(words[1:], text)
    # A file's own name may hold a "+", so the longest run of words that names one is taken.
    for end in range(len(words), 0, -1):
        head = "+".join(words[:end])
        is_file = head.lower().endswith(_FILE_ENDINGS) and not head.startswith("dump:")
        if is_file and (end == 1 or os.path.exists(head)):
            return Path(head), _parse_all(words[end:], text)
    return None, _parse_all(words, text)


def _parse_all(words: list[str], text: str) -> tuple[Spec, ...]:
    specs = tuple(_parse_one(word, text) for word in words)
    names = [spec.name for spec in specs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"{text!r} names the variant {twice!r} twice. Keep one.")
    return specs


def _parse_one(word: str, text: str) -> Spec:
    if word.lower().endswith(_FILE_ENDINGS) and not word.startswith("dump:"):
        raise UsageError(
            f"{text!r}: no such file, or a file after a variant. "
            "The file comes first, as in after.py+channels-last."
        )
    head, *pairs = word.split(",")
    name, colon, argument = head.partition(":")
    if not name or (colon and not argument):
        raise UsageError(f"{text!r} is not a variant. {_GRAMMAR}")
    options: dict[str, str] = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        if not key or not value:
            raise UsageError(f"{text!r}: {pair!r} is not key=value. {_GRAMMAR}")
        options[key] = f"{options[key]},{value}" if key in options else value
    return Spec(word, name, argument or None, options)
