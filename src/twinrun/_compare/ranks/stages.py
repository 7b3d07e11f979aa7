"""Ranks that each hold another part of the model, as the stages of a pipeline do.

Each stage's modules and tensors are given their names in the whole model. The ranks can then be
joined as any others are.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from twinrun._compare import paths
from twinrun._compare.converted_weights import Link
from twinrun._compare.pairing import Pairing
from twinrun._side import PARTIAL, Call, Entry, Key, ModelStructure, Role, Shape, Site, Snapshot
from twinrun._trace.codec import Step
from twinrun._trace.trace import Trace

_AT_MODULES = (Role.INPUT, Role.OUTPUT, Role.INPUT_GRADIENT, Role.OUTPUT_GRADIENT)


@dataclass(frozen=True)
class Names:
    """The whole model's names for one stage's modules and tensors."""

    modules: Mapping[str, str]
    tensors: Mapping[str, str]

    def site(self, site: Site) -> Site:
        names = self.modules if site.role in _AT_MODULES else self.tensors
        return site._replace(path=names.get(site.path, site.path))

    def entry(self, entry: Entry) -> Entry:
        return entry._replace(name=self.tensors.get(entry.name, entry.name))

    def pairing(self) -> Pairing:
        return Pairing({**self.modules}, {name: Link((new,)) for name, new in self.tensors.items()})

    def structure(self, own: ModelStructure) -> ModelStructure:
        return replace(
            own,
            modules={self.modules[path]: info for path, info in own.modules.items()},
            tensors={
                self.tensors[name]: replace(info, names=(self.tensors[name],))
                for name, info in own.tensors.items()
            },
        )

    def step(self, step: Step) -> Step:
        def call(old: Call) -> Call:
            return old._replace(path=self.modules.get(old.path, old.path))

        def keys(old: Collection[Key]) -> set[Key]:
            return {Key(self.site(site), slot) for site, slot in old}

        own = step.trace
        trace = Trace(
            sites={self.site(site): slots for site, slots in own.sites.items()},
            callers={call(inner): outer and call(outer) for inner, outer in own.callers.items()},
            twins={self.site(site): twins for site, twins in own.twins.items()},
            tracked=keys(own.tracked),
            fixed=keys(own.fixed),
            without_gradients={*map(call, own.without_gradients)},
            optimizers={self.site(site): one for site, one in own.optimizers.items()},
            given=keys(own.given),
            draws=[(maker and call(maker), draw) for maker, draw in own.draws],
            recomputes=own.recomputes,
        )
        state = Snapshot({self.entry(entry): stored for entry, stored in step.state.arrays.items()})
        stats = {self.module(path): stats for path, stats in step.run.stats.items()}
        return replace(step, state=state, trace=trace, run=replace(step.run, stats=stats))

    def module(self, path: str | None) -> str | None:
        return None if path is None else self.modules.get(path, path)


@dataclass(frozen=True)
class Held:
    """A model, or one rank's part of it, with its values."""

    structure: ModelStructure
    state: Snapshot

    @property
    def shapes(self) -> dict[str, Shape]:
        """Give each weight's whole shape."""
        return {
            name: info.shard.whole if info.shard else self.state.arrays[Entry(name)].shape
            for name, info in self.structure.tensors.items()
            if info.is_weight
        }

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def by_digest(self) -> dict[bytes, str]:
        """Give the matrices that no other equals. A bias or a norm starts alike in each layer."""
        found: dict[bytes, list[str]] = {}
        for name, shape in self.shapes.items():
            if len(shape) > 1 and not self.structure.tensors[name].shard:
                found.setdefault(self.state.arrays[Entry(name)].digest, []).append(name)
        return {digest: names[0] for digest, names in found.items() if len(names) == 1}


def names_in(whole: Held, stage: Held) -> Names | None:
    """Find a stage in the whole model, by its values or else its names. None if it is no part."""
    if stage.size >= whole.size:
        return None
    aliases = {
        alias: name for name, info in whole.structure.tensors.items() for alias in info.names
    }
    prefixes, twins = {"": ""}, whole.by_digest()
    for digest, name in stage.by_digest().items():
        if (twin := twins.get(digest)) and aliases.get(name) != twin:
            while name and twin and paths.last(name) == paths.last(twin):
                name, twin = paths.parent(name), paths.parent(twin)
            prefixes[name] = twin
    names = _renamed(stage.structure, prefixes, aliases, whole.structure)
    shapes = whole.shapes
    fits = all(shapes.get(names.tensors[name]) == shape for name, shape in stage.shapes.items())
    return names if fits and len({*names.tensors.values()}) == len(names.tensors) else None


def names_of_stages(stages: Sequence[Held], some_lack_a_loss: bool) -> list[Names] | None:
    """Name the stages of a trace by themselves. None if every rank holds the whole model.

    Ranks whose weights have the same names are stages only if `some_lack_a_loss`.
    """
    kinds = [{(name, digest) for digest, name in stage.by_digest().items()} for stage in stages]
    values = {pair for kind in kinds for pair in kind}
    clash = some_lack_a_loss and len({name for name, _ in values}) < len(values)
    if not clash and all(stage.shapes == stages[0].shapes for stage in stages):
        return None
    roots = [f"stage{kinds.index(kind)}" * clash for kind in kinds]
    moved = [
        _renamed(s.structure, {"": root}, {}, None) for s, root in zip(stages, roots, strict=True)
    ]
    whole = united([names.structure(s.structure) for names, s in zip(moved, stages, strict=True)])
    return [
        _renamed(s.structure, {"": root}, {}, whole) for s, root in zip(stages, roots, strict=True)
    ]


def _renamed(
    own: ModelStructure,
    prefixes: Mapping[str, str],
    aliases: Mapping[str, str],
    whole: ModelStructure | None,
) -> Names:
    def moved(name: str) -> str:
        start = next(outer for outer in paths.outwards(name) if outer in prefixes)
        return paths.join(prefixes[start], name[len(start) :].lstrip("."))

    tensors = {name: aliases.get(moved(name), moved(name)) for name in own.tensors}
    held = {*tensors.values()}
    lacking = (info for name, info in whole.tensors.items() if name not in held) if whole else ()
    weights = (name for info in lacking if info.is_weight for name in info.names)
    partial = {outer for name in weights for outer in paths.outwards(name)}
    modules = {path: moved(path) for path in own.modules}
    return Names(
        {path: paths.join(PARTIAL * (new in partial), new) for path, new in modules.items()},
        tensors,
    )


def united(structures: Sequence[ModelStructure]) -> ModelStructure:
    """Give the whole model, of which each rank has a shard, a stage or a copy."""
    first = structures[0]
    modules = {path: info for each in structures for path, info in each.modules.items()}
    tensors = {name: info for each in structures for name, info in each.tensors.items()}
    return replace(
        first,
        modules={"": next(iter(first.modules.values())), **modules, **first.modules},
        tensors={name: replace(info, shard=None) for name, info in tensors.items()},
    )
