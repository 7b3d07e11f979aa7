"""Which name in one file of weights is which in the other."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from twinrun._weights import LONE_ARRAY, Role, Weights

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# Of several parts that hold the other file's names, such as a model and its average, these win.
_USUAL = {"state_dict", "model", "model_state_dict", "model_weights"}
_DEEPEST_PREFIX = 4

Parts = tuple[str, ...]


@dataclass(frozen=True)
class Names:
    """How two files' names pair up. Each tuple has the reference's and the candidate's.

    Attributes:
        paired: From the reference's name to the candidate's.
        missing: What only this file has.
        prefixes: Under which the two hold the same names.
        outside: What lies in the other parts of a checkpoint, and has no counterpart.
        has_parts: Whether the file has values beside its prefix.
    """

    paired: dict[str, str]
    missing: tuple[list[str], list[str]]
    prefixes: tuple[str, str]
    outside: tuple[list[str], list[str]]
    has_parts: tuple[bool, bool]


def _parts(name: str) -> Parts:
    parts = re.split(r"[./]", name.lower().removesuffix(":0"))
    return (*(part for part in parts[:-1] if part not in _WRAPPERS), parts[-1])


def pair(files: tuple[Weights, Weights]) -> Names:
    values = files[0].names(Role.VALUE), files[1].names(Role.VALUE)
    prefixes = ((), ()) if values[0] == values[1] else _prefixes(*values)
    paired: dict[str, str] = {}
    if len(values[0]) == len(values[1]) == 1 and LONE_ARRAY in (*values[0], *values[1]):
        prefixes, paired = ((), ()), {values[0][0]: values[1][0]}

    def under_prefix(name: str, side: int) -> Parts | None:
        parts, length = _parts(name), len(prefixes[side])
        return parts[length:] if parts[:length] == prefixes[side] else None

    keys: list[Callable[[str, int], object]] = [under_prefix] if any(prefixes) else []
    keys.append(lambda name, side: name)
    if any(values):  # the keys of bare settings, such as a vocabulary's, are exact
        keys.append(lambda name, side: _parts(name))
    for key in keys:
        taken, free = set(paired.values()), defaultdict(list)
        for name in (name for name in files[1].entries if name not in taken):
            free[key(name, 1)].append(name)
        free.pop(None, None)
        for name in files[0].entries:
            if name not in paired and (found := free.get(key(name, 0))):
                paired[name] = found.pop(0)

    missing: tuple[list[str], list[str]] = [], []
    outside: tuple[list[str], list[str]] = [], []
    has_parts = []
    for side, (file, done) in enumerate(zip(files, (paired, set(paired.values())), strict=True)):
        holders = {name: file.entries[name].holder for name in values[side]}
        beside = {name for name in holders if prefixes[side] and under_prefix(name, side) is None}
        # What lies beside the prefix in one state_dict, such as a head, is a part of the model.
        compared = {held for name, held in holders.items() if name not in beside}
        compared |= {held for name, held in holders.items() if held and name in done}
        apart = set(holders.values()) - compared
        for name, entry in file.entries.items():
            if name not in done and entry.role is not Role.LABEL:
                is_apart = entry.holder in apart and (entry.holder or entry.role is Role.VALUE)
                (outside if is_apart else missing)[side].append(name)
        has_parts.append(bool(beside))
    return Names(
        {name: paired[name] for name in files[0].entries if name in paired},
        missing,
        (".".join(prefixes[0]), ".".join(prefixes[1])),
        outside,
        (has_parts[0], has_parts[1]),
    )


def _prefixes(first: Sequence[str], second: Sequence[str]) -> tuple[Parts, Parts]:
    """The parts of two checkpoints that hold the same names, if their own names have none alike."""

    def splits(name: str) -> list[tuple[Parts, Parts]]:
        parts = _parts(name)
        # A number is a layer's place, and never a wrapper.
        ends = range(min(len(parts), _DEEPEST_PREFIX + 1))
        return [(parts[:n], parts[n:]) for n in ends if not any(p.isdigit() for p in parts[:n])]

    by_rest: dict[Parts, list[Parts]] = defaultdict(list)
    for prefix, rest in (split for name in second for split in splits(name)):
        by_rest[rest].append(prefix)
    votes = Counter(
        (prefix, other)
        for name in first
        for prefix, rest in splits(name)
        for other in by_rest.get(rest, ())[:16]
    )

    def merit(pair: tuple[Parts, Parts]) -> tuple[int, int, int]:
        parts = (*pair[0], *pair[1])
        return votes[pair], -sum(part not in _USUAL for part in parts), -len(parts)

    best = max(votes, key=merit, default=((), ()))
    # Either a whole file lies in the other, or both prefixes are of the usual kind. Otherwise two
    # layers of different names would be taken for each other, and the rest left out.
    is_whole = any(not prefix or _USUAL.issuperset(prefix) for prefix in best)
    return best if is_whole and votes[best] > 2 * votes[(), ()] else ((), ())
