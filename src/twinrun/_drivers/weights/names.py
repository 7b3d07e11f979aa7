"""Which name in one file of weights is which in the other."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from twinrun._weights import Weights

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# Of several parts that hold the other file's names, such as a model and its average, these win.
_USUAL = {"state_dict", "model", "model_state_dict", "model_weights"}
_DEEPEST_PREFIX = 4

Parts = tuple[str, ...]


@dataclass(frozen=True)
class Names:
    paired: dict[str, str]  # from the first file's to the second's
    missing: tuple[list[str], list[str]]  # what only the first has, and only the second
    prefixes: tuple[str, str] = ("", "")
    outside: tuple[Sequence[str], Sequence[str]] = ((), ())  # in other parts of a checkpoint


def _parts(name: str) -> Parts:
    parts = re.split(r"[./]", name.lower().removesuffix(":0"))
    return (*(part for part in parts[:-1] if part not in _WRAPPERS), parts[-1])


def pair(files: tuple[Weights, Weights]) -> Names:
    first, second = (list(file.tensors) for file in files)
    if len(first) == len(second) == 1 and "array" in (*first, *second):
        return Names({first[0]: second[0]}, ([], []))
    prefixes = _prefixes(first, second)
    inside = [
        [name for name in names if _parts(name)[: len(prefix)] == prefix]
        for names, prefix in zip((first, second), prefixes, strict=True)
    ]
    paired: dict[str, str] = {}
    keys: list[Callable[[str, int], object]] = [
        lambda name, side: name,
        lambda name, side: _parts(name)[len(prefixes[side]) :],
    ]
    for key in keys[any(prefixes) :]:
        taken, free = set(paired.values()), defaultdict(list)
        for name in (name for name in inside[1] if name not in taken):
            free[key(name, 1)].append(name)
        for name in inside[0]:
            if name not in paired and free[key(name, 0)]:
                paired[name] = free[key(name, 0)].pop(0)
    missing: tuple[list[str], list[str]] = [], []
    outside: tuple[list[str], list[str]] = [], []
    for side, (file, done) in enumerate(zip(files, (paired, set(paired.values())), strict=True)):
        # What lies beside the prefix in one state_dict, such as a head, is a part of the model.
        compared = {file.holders.get(name) for name in inside[side]}
        for name in (name for name in file.tensors if name not in done):
            (missing if file.holders.get(name) in compared else outside)[side].append(name)
    in_order = {name: paired[name] for name in first if name in paired}
    return Names(in_order, missing, (".".join(prefixes[0]), ".".join(prefixes[1])), outside)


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
