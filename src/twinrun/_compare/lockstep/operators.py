"""Pair the functions of two graphs. One without weights has only a count for a name, which shifts
when another is inserted. So it goes by the layer before it, its kind and its settings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from twinrun._compare import paths
from twinrun._compare.pairing import Model, Pairing, pair
from twinrun._side import ModelStructure, ModuleInfo, Snapshot

_LIKENESSES: tuple[Callable[[ModuleInfo], Hashable], ...] = (
    lambda info: (info.kind, repr(info.settings)),
    lambda info: info.kind,
)


def pair_with_operators(
    reference: Model, candidate: Model, starts: Sequence[Snapshot], mapping: Mapping[str, str]
) -> Pairing:
    models = reference, candidate
    counted = [
        _counted(reference.structure) - {*mapping},
        _counted(candidate.structure) - {*mapping.values()},
    ]
    if not all(counted):
        return pair(reference, candidate, mapping)
    structures = [
        replace(
            m.structure, modules={p: i for p, i in m.structure.modules.items() if p not in names}
        )
        for m, names in zip(models, counted, strict=True)
    ]
    first, second = (
        Model(structure, start, model.call_order)
        for structure, start, model in zip(structures, starts, models, strict=True)
    )
    pairing = pair(first, second, mapping)
    anchors = {path: path for path in pairing.modules.values()}, pairing.modules
    runs = [_runs(*side) for side in zip(models, counted, anchors, strict=True)]
    for anchor, run in runs[1].items():
        twins = _aligned(runs[0].get(anchor, []), run, (reference.structure, candidate.structure))
        pairing.modules.update((mine, other) for other, mine in twins)
    return pairing


def without(pairing: Pairing, names: Collection[str]) -> Pairing:
    """Leave some of the reference's modules out of a pairing."""
    return replace(pairing, modules={a: b for a, b in pairing.modules.items() if b not in names})


def _counted(structure: ModelStructure) -> set[str]:
    owners = {paths.parent(name) for info in structure.tensors.values() for name in info.names}
    return {path for path, info in structure.modules.items() if info.operator} - owners


def _runs(
    model: Model, counted: set[str], anchors: Mapping[str, str]
) -> dict[tuple[str, int], list[str]]:
    """The counted functions that follow each call of a paired module."""
    runs: dict[tuple[str, int], list[str]] = defaultdict(list)
    calls, anchor, seen = Counter[str](), ("", 1), set()
    order = model.call_order()
    # A side that fails on the way still has its functions in the layout.
    for path in order if counted <= {*order} else model.structure.modules:
        if path in anchors:
            calls[path] += 1
            anchor = anchors[path], calls[path]
        elif path in counted and path not in seen:
            seen.add(path)
            runs[anchor].append(path)
    return runs


def _aligned(
    reference: Sequence[str],
    candidate: Sequence[str],
    structures: tuple[ModelStructure, ModelStructure],
    level: int = 0,
) -> Iterator[tuple[str, str]]:
    """Equal functions first, then those of one kind in the gaps, then what took another's place."""
    if level == len(_LIKENESSES):
        yield from (
            zip(reference, candidate, strict=True) if len(reference) == len(candidate) else ()
        )
        return
    a, b = (
        [_LIKENESSES[level](structure.modules[path]) for path in side]
        for structure, side in zip(structures, (reference, candidate), strict=True)
    )
    if a == b:
        yield from zip(reference, candidate, strict=True)
        return
    for tag, i, i_end, j, j_end in SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        if tag in ("equal", "replace"):
            yield from _aligned(
                reference[i:i_end], candidate[j:j_end], structures, level + (tag == "replace")
            )
