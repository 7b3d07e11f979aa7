"""From nested data to named entries. Every format that nests goes through here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from twinrun._backends.checkpoints import labels
from twinrun._backends.checkpoints.failures import lazily
from twinrun._side import Array
from twinrun._weights import LONE_ARRAY, Entry, Read, Role, Unsupported, Weights

# An optimizer's state is 4 deep, and a whole saved model about 12.
DEEPEST = 32
MOST_ENTRIES = 1_000_000
_MOST_EXPLAINED = 6 * DEEPEST  # an object may stand for another, and that for a third
_EXACT_IN_A_FLOAT = 2**53

Pairs = Sequence[tuple[str, Any]]
Scalar = str | bytes | int | float | complex | np.generic


@dataclass(frozen=True)
class Node:
    """What a format's own object stands for.

    Attributes:
        value: Plain data or an `Entry`, which gets the object's own name.
        children: What it holds, by key.
        settings: Likewise, but not all formats keep these. They are of `family`.
        is_model: Its children are one model's layers, and no separate parts of a checkpoint.
    """

    value: Any = None
    children: Pairs = ()
    settings: Pairs = ()
    family: str | None = None
    is_model: bool = False


@dataclass(frozen=True)
class Label:
    """Marks plain data, and all that it holds, as deciding no verdict."""

    value: Any


def add_tree(
    weights: Weights,
    path: Path,
    root: Any,
    meaning: Callable[[Any], Any] | None = None,
    separator: str = ".",
) -> None:
    """Add all that `root` holds.

    Args:
        meaning: For each object that is not plain data, gives a `Node`, an `Entry` or plain data.
    """
    branch = _Resolver(path, meaning).resolve(root, ())
    _Namer(weights, path, separator).add(branch, (), Role.VALUE, None, "")


def plain(path: Path, value: Any) -> Read:
    """What reads a number, a text, or a list of those."""
    return lazily(path, _as_array, value)


def _as_array(value: Any) -> Array:
    """Text and long integers stay Python's objects, since NumPy would cut or round them."""
    items = value if isinstance(value, list | tuple) else [value]
    exact = any(
        isinstance(item, str | bytes) or (isinstance(item, int) and abs(item) > _EXACT_IN_A_FLOAT)
        for item in items
    )
    return np.array(value, object if exact else None)


def _too_large(path: Path) -> Unsupported:
    return Unsupported(
        f"{path} is nested over {DEEPEST} deep, or has over {MOST_ENTRIES:,} entries. "
        "Save the part that you want to compare by itself."
    )


@dataclass
class _Branch:
    """A value with all its objects explained. One that is held twice is one branch."""

    leaf: Any = None
    below: list[tuple[str, "_Branch", Role, str | None]] = field(default_factory=list)
    family: str | None = None
    is_model: bool = False
    is_label: bool = False
    size: int = 1


class _Resolver:
    def __init__(self, path: Path, meaning: Callable[[Any], Any] | None) -> None:
        self._path, self._meaning = path, meaning
        # Each is kept with its object, whose id another could otherwise take.
        self._done: dict[int, tuple[Any, _Branch]] = {}
        self._open: list[int] = []
        self._on_a_cycle: set[int] = set()

    def resolve(self, value: Any, keys: tuple[str, ...]) -> _Branch:
        if value is None or isinstance(value, Scalar | Entry):
            return _Branch(value)
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open:
            inner = self._open[self._open.index(id(value)) + 1 :]
            self._on_a_cycle.update(inner)
            return _Branch(f"the object that lies {len(inner) + 1} above")
        if len(keys) > DEEPEST or len(self._open) > _MOST_EXPLAINED:
            raise _too_large(self._path)
        self._open.append(id(value))
        branch = self._branch(value, keys)
        self._open.pop()
        # The paths through objects that all refer to each other are too many to follow each.
        again = (
            _Branch(f"the object at {'.'.join(keys)}") if id(value) in self._on_a_cycle else None
        )
        self._done[id(value)] = value, again or branch
        return branch

    def _branch(self, value: Any, keys: tuple[str, ...]) -> _Branch:
        if isinstance(value, Label):
            return replace(self.resolve(value.value, keys), is_label=True)
        if isinstance(value, dict):
            value = Node(children=keyed(value.items()))
        elif isinstance(value, set | frozenset):
            value = sorted(value, key=repr)
        if isinstance(value, list | tuple):
            if all(isinstance(item, int | float) for item in value) or all(
                isinstance(item, str) for item in value
            ):
                return _Branch(value)
            items = self._branch(Node(children=keyed(enumerate(value))), keys)
            leaves = [inner.leaf for _, inner, _, _ in items.below]
            # NumPy's numbers are objects in a pickle, and show as numbers only now.
            is_numbers = all(isinstance(leaf, int | float | np.number) for leaf in leaves)
            return _Branch(leaves) if is_numbers and items.size == len(value) + 1 else items
        if not isinstance(value, Node):
            if self._meaning is None:
                raise TypeError(f"it holds a {type(value).__name__}")
            return self.resolve(self._meaning(value), keys)
        resolved = self.resolve(value.value, keys)
        branch = replace(
            resolved, below=[*resolved.below], is_model=resolved.is_model or value.is_model
        )
        branch.family = value.family or resolved.family
        for pairs, role in ((value.children, Role.VALUE), (value.settings, Role.SETTING)):
            for key, child in pairs:
                inner = self.resolve(child, (*keys, key))
                branch.below.append((key, inner, role, value.family))
                branch.size += inner.size
                if branch.size > MOST_ENTRIES:
                    raise _too_large(self._path)
        return branch


def keyed(pairs: Iterable[tuple[Any, Any]]) -> Pairs:
    """Pairs with text for keys. A key that is an object is compared as well, under its number."""
    found: list[tuple[str, Any]] = []
    for number, (key, value) in enumerate(pairs):
        parts = key if isinstance(key, tuple) else (key,)
        if all(part is None or isinstance(part, Scalar) for part in parts):
            found.append((str(key), value))
        else:
            found += [(f"{number}.key", key), (str(number), value)]
    return found


class _Namer:
    def __init__(self, weights: Weights, path: Path, separator: str) -> None:
        self._weights, self._path, self._separator = weights, path, separator

    def add(
        self, branch: _Branch, keys: tuple[str, ...], role: Role, family: str | None, holder: str
    ) -> None:
        role = Role.LABEL if branch.is_label or (keys and keys[-1] in labels.RECORDS) else role
        name = self._separator.join(keys) or LONE_ARRAY
        if branch.family:
            self._weights.families.add(branch.family)
        if branch.leaf is not None:
            entry = self._entry(name, branch.leaf, role, family)
            self._weights.add(name, replace(entry, holder=holder if len(keys) > 1 else ""))
        for key, inner, own_role, own_family in branch.below:
            part = holder if keys or branch.is_model else key
            inner_role = own_role if role is Role.VALUE else role
            inner_family = own_family if own_role is Role.SETTING else family
            self.add(inner, (*keys, key), inner_role, inner_family, part)

    def _entry(self, name: str, leaf: Any, role: Role, family: str | None) -> Entry:
        if isinstance(leaf, Entry):
            keeps_own = leaf.role is Role.SETTING and role is not Role.LABEL
            return leaf if keeps_own else replace(leaf, role=role, family=family)
        item = leaf.item() if isinstance(leaf, np.generic) else leaf
        is_label = labels.is_label(name, item, is_setting=role is Role.SETTING)
        return Entry(plain(self._path, leaf), Role.LABEL if is_label else role, family=family)
