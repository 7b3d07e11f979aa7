"""Pair two frameworks' models: write both in a common form, pair those, and translate back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from twinrun._compare import paths
from twinrun._compare.converted_weights import Link, reshaped, transposed
from twinrun._compare.pairing import Model, Pairing, pair
from twinrun._opening import Convention
from twinrun._side import Array, Entry, ModelStructure, ModuleInfo, Shape, Snapshot, Stored
from twinrun._trace.trace import Arranged

Conventions = Mapping[str, Convention]


@dataclass(frozen=True)
class _Piece:
    """A tensor of the common form, as a part of a real one."""

    name: str
    index: int
    convention: Convention

    def of(self, parts: Sequence[Array]) -> Array:
        whole = self.convention.to_common(parts[0])
        count = len(self.convention.names)
        return np.split(whole, count)[self.index] if count > 1 else whole


class _Common:
    def __init__(self, model: Model, conventions: Conventions) -> None:
        self.pieces: dict[str, _Piece] = {}
        modules, tensors, arrays = dict(model.structure.modules), {}, dict[Entry, Stored]()

        def convention(name: str) -> Convention:
            return conventions.get(name) or Convention((paths.last(name),))

        def written(name: str) -> list[str]:
            return [paths.join(paths.parent(name), part) for part in convention(name).names]

        for name, info in model.structure.tensors.items():
            for index, common in enumerate(written(name)):
                self.pieces[common] = piece = _Piece(name, index, convention(name))
                aliases = (written(alias)[index:][:1] for alias in info.names)
                names = tuple(alias for found in aliases for alias in found)
                tensors[common] = replace(info, names=names, memory_of=None)
                arrays[Entry(common)] = Arranged([model.value(name)], piece.of)
                for alias in names:
                    modules.setdefault(paths.parent(alias), ModuleInfo("Linear", None, {}))
        owners = {path: rank for rank, path in enumerate(dict.fromkeys(map(paths.parent, tensors)))}
        tensors = dict(sorted(tensors.items(), key=lambda item: owners[paths.parent(item[0])]))
        self.model = Model(ModelStructure(modules, tensors), Snapshot(arrays), model.call_order)


def pair_across(
    models: tuple[Model, Model],
    conventions: tuple[Conventions, Conventions],
    mapping: Mapping[str, str],
) -> Pairing:
    reference, candidate = map(_Common, models, conventions)
    common = pair(reference.model, candidate.model, mapping)
    # Inside two blocks that were paired by order, equal names say more than the order does.
    cand_children, ref_children = _children(candidate.model), _children(reference.model)
    blocks = {
        twin: path
        for path, twin in common.modules.items()
        if path != twin and path in cand_children and cand_children[path] == ref_children.get(twin)
    }
    if blocks:
        common = pair(reference.model, candidate.model, {**blocks, **mapping})
    _link_turned(common, reference.model, candidate.model)
    modules = {
        path: twin
        for path, twin in common.modules.items()
        if path in models[1].structure.modules and twin in models[0].structure.modules
    }
    tensors = {}
    for name in models[1].structure.tensors:
        pieces = {alias: piece for alias, piece in candidate.pieces.items() if piece.name == name}
        if pieces.keys() <= common.tensors.keys():
            links = [common.tensors[alias] for alias in pieces]
            convention, shape = next(iter(pieces.values())).convention, models[1].value(name).shape
            tensors[name] = _translated(links, reference, convention, shape)
    retied = {
        reference.pieces[n].name if n in reference.pieces else n: t
        for n, t in common.retied.items()
    }
    guessed = sum(path != twin for path, twin in modules.items())
    return Pairing(
        modules, tensors, retied, guessed=0 if mapping else guessed, by_chance=common.by_chance
    )


def _children(model: Model) -> dict[str, set[str]]:
    """Give each module's children that have tensors."""
    found: dict[str, set[str]] = {}
    for name in model.structure.tensors:
        for owner in filter(None, paths.outwards(name)[1:]):
            found.setdefault(paths.parent(owner), set()).add(paths.last(owner))
    return found


def _link_turned(pairing: Pairing, reference: Model, candidate: Model) -> None:
    """A weight in the user's own layer has no convention, but its shape may tell."""
    used = {name for link in pairing.tensors.values() for name in link.names}
    for name in (name for name in candidate.structure.tensors if name not in pairing.tensors):
        twin = paths.join(pairing.modules.get(paths.parent(name), "\0"), paths.last(name))
        shape = candidate.value(name).shape
        is_free = twin in reference.structure.tensors and twin not in used
        if is_free and len(shape) == 2 and reference.value(twin).shape == shape[::-1]:
            pairing.tensors[name] = transposed(twin)
        elif is_free and _squeezed(reference.value(twin).shape) == _squeezed(shape):
            pairing.tensors[name] = reshaped(twin, shape)


def _squeezed(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1]


def _translated(
    links: Sequence[Link], reference: _Common, convention: Convention, shape: Shape
) -> Link:
    pieces = [reference.pieces[name] for link in links for name in link.names]
    names = tuple(dict.fromkeys(piece.name for piece in pieces))
    judged = all(link.judged for link in links)
    conventions = convention, *(piece.convention for piece in pieces)
    forms = {(len(c.names), c.axes, c.shape, c.flipped) for c in conventions}
    if (
        len(names) == len(forms) == 1
        and not convention.shape
        and not any(link.arrange for link in links)
    ):
        return Link(names, judged=judged)
    back = partial(convention.from_common, shape=shape)
    return Link(names, partial(_arrange, links, reference, names, back), judged)


def _arrange(
    links: Sequence[Link],
    reference: _Common,
    names: Sequence[str],
    back: Callable[[Array], Array],
    parts: Sequence[Array],
) -> Array:
    given, made = dict(zip(names, parts, strict=True)), []
    for link in links:
        candidate = [
            (piece := reference.pieces[name]).of([given[piece.name]]) for name in link.names
        ]
        made.append(link.arrange(candidate) if link.arrange else candidate[0])
    return back(np.concatenate(made) if len(made) > 1 else made[0])
