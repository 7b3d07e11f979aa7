"""Settings in JSON, less what differs between two saves of one model."""

import json
from pathlib import Path
from typing import Any

from twinrun._backends.checkpoints.tree import Label, Node, add_tree, keyed
from twinrun._weights import Unsupported, Weights

LARGEST = 100 << 20  # the largest tokenizers have a third of this

# PEFT writes these from sets, in an order that changes with the process.
_SETS = ("target_modules", "exclude_modules", "target_parameters")
# The tensors show their own types.
_STORED_TYPES = ("dtype", "torch_dtype")
_KERAS_LINKS = ("keras_history", "inbound_nodes", "input_layers", "output_layers")


def read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return json.loads(file.read(LARGEST))
    except (ValueError, RecursionError):
        raise Unsupported(f"{path} is no JSON, or is over {LARGEST >> 20} MB.") from None


def open_json(path: Path) -> Weights:
    weights, content = Weights(), _tidied(read_json(path))
    pairs = content.items() if isinstance(content, dict) else [("content", content)]
    add_tree(weights, path, Node(settings=keyed(pairs), family="JSON"))
    return weights


def of_text(text: str | bytes) -> Any:
    """What a text says in JSON, or else the text. Formats that keep only text hold much JSON."""
    try:
        return _tidied(json.loads(text))
    except (ValueError, RecursionError):
        return text


def _tidied(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    if "class_name" in content and "config" in content:
        return _KerasNames(content).replaced(content)
    tidied = {}
    for key, value in content.items():
        if key in _SETS and isinstance(value, list):
            value = sorted(value, key=repr)
        if key == "merges" and isinstance(value, list):  # as older tokenizers write each pair
            value = [" ".join(map(str, item)) if isinstance(item, list) else item for item in value]
        is_type = key in _STORED_TYPES and isinstance(value, str) and "float" in value
        tidied[key] = Label(value) if is_type else _tidied(value)
    return tidied


class _KerasNames:
    """Keras names a layer by how many the process has made. Here it gets its order instead."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._numbers: dict[str, str] = {}
        self._collect(config)

    def _collect(self, value: Any) -> None:
        if isinstance(value, dict):
            config = value.get("config")
            name = config.get("name") if isinstance(config, dict) else None
            # A policy's name is its type, as in mixed_float16.
            if isinstance(name, str) and "Policy" not in str(value.get("class_name")):
                self._numbers.setdefault(name, f"number {len(self._numbers)}")
        if isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                self._collect(inner)

    def replaced(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            is_link = key in _KERAS_LINKS[2:]
            return {
                subkey: self.replaced(v, key if is_link else subkey) for subkey, v in value.items()
            }
        if isinstance(value, list):
            return [self.replaced(inner, key) for inner in value]
        is_name = isinstance(value, str) and key in ("name", *_KERAS_LINKS)
        return self._numbers.get(value, value) if is_name else value
