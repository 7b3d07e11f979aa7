"""Which of the candidate's modules and tensors are which of the reference's.

The user's map comes first, then names, then equal starting values, then order and shape.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cached_property

import numpy as np

from twinrun._compare import paths
from twinrun._compare.converted_weights import Link, find_by_value, is_distinctive, transposed
from twinrun._errors import UsageError, suggest
from twinrun._side import BESIDE, Entry, ModelStructure, Snapshot, Stored
from twinrun._trace.trace import arranged

Groups = dict[Hashable, list[str]]


class Model:
    """One side's modules and starting values. `call_order` costs a run, and is seldom needed."""

    def __init__(
        self, structure: ModelStructure, start: Snapshot, call_order: Callable[[], Sequence[str]]
    ) -> None:
        self.beside = [path for path in structure.modules if path.startswith(BESIDE)]
        if self.beside:
            modules = {
                path: m for path, m in structure.modules.items() if not path.startswith(BESIDE)
            }
            structure = replace(structure, modules=modules)
        self.structure, self._start, self.call_order = structure, start, call_order
        self.first_name = {
            alias: n for n, info in structure.tensors.items() for alias in info.names
        }
        self.children = Counter(paths.parent(path) for path in structure.modules if path)

    def value(self, alias: str) -> Stored:
        return self._start.arrays[Entry(self.first_name[alias])]

    def is_weight(self, alias: str) -> bool:
        return self.structure.tensors[self.first_name[alias]].is_weight

    @cached_property
    def _rank(self) -> dict[str, int]:
        return {path: i for i, path in enumerate(dict.fromkeys(self.call_order()))}

    def in_call_order(self, names: list[str]) -> list[str]:
        def rank(name: str) -> int:
            called = (self._rank[p] for p in paths.outwards(name) if p and p in self._rank)
            return next(called, len(self._rank))

        return sorted(names, key=rank)


@dataclass
class Pairing:
    """Two models' modules and tensors, from the candidate's names to the reference's."""

    modules: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, Link] = field(default_factory=dict)
    retied: dict[str, str] = field(default_factory=dict)  # reference's name: what differs
    entangled: bool = False  # the candidate shares memory that the reference does not
    guessed: int = 0  # modules that were not paired by name
    by_chance: set[str] = field(default_factory=set)  # paired only by place, with another class

    def link(self, name: str, reference: ModelStructure) -> Link | None:
        if name in self.tensors:
            return self.tensors[name]
        # A buffer or attribute that first appears during a step. What it holds has its key in
        # brackets, and a dot there is no module's.
        holder, bracket, key = name.partition("[")
        if (owner := self.modules.get(paths.parent(holder))) is not None:
            twin = paths.join(owner, paths.last(holder)) + bracket + key
            return None if twin in reference.tensors else Link((twin,))
        return None

    def nearest(self, path: str) -> str:
        """The reference's name for a module of the candidate, or for the nearest around it."""
        return next(self.modules[outer] for outer in paths.outwards(path) if outer in self.modules)


def pair(reference: Model, candidate: Model, mapping: Mapping[str, str]) -> Pairing:
    """Pair two models. `mapping` goes from the reference's module paths to the candidate's."""
    given = {old: new for old, new in mapping.items() if not old.startswith(BESIDE)}
    pairing = _Pairer(reference, candidate).run(given)
    pairing.modules |= _pair_beside(reference.beside, candidate.beside, mapping)
    return pairing


def _pair_beside(
    reference: Sequence[str], candidate: Sequence[str], mapping: Mapping[str, str]
) -> dict[str, str]:
    """Models that no optimizer holds go by class or by order, and their layers by name."""
    roots = [[path for path in side if "." not in path] for side in (reference, candidate)]
    twins = {root: root for root in roots[1] if root in roots[0]}
    twins |= {new: old for old, new in mapping.items() if old in roots[0] and new in roots[1]}
    loose = (
        [r for r in roots[0] if r not in twins.values()],
        [r for r in roots[1] if r not in twins],
    )
    twins |= dict(zip(loose[1], loose[0], strict=True)) if len({*map(len, loose)}) == 1 else {}
    known, found = {*reference}, {}
    for path in candidate:
        root, dot, rest = path.partition(".")
        if (twin := twins.get(root, "\0") + dot + rest) in known:
            found[path] = twin
    return found


class _Pairer:
    def __init__(self, reference: Model, candidate: Model) -> None:
        self.reference, self.candidate = reference, candidate
        self.modules: dict[str, str] = {}
        self.links: dict[str, Link] = {}  # by alias, on both sides
        self.by_chance: set[str] = set()
        self._taken = {""}

    def run(self, mapping: Mapping[str, str]) -> Pairing:
        self._modules_by_name(self._take_tensors(mapping))
        named = len(self.modules)
        self._tensors_by_name()
        if all(self._loose_tensors()):
            self._tensors_by_value()
        for with_name in (True, False):
            if all(self._loose_tensors()):
                self._tensors_by_order(with_name)
        self._tensors_by_shape()
        for alias, link in self.links.items():
            if (
                len(link.names) == 1
                and not link.permutes
                and self._shape(link) == self.reference.value(link.names[0]).shape
            ):
                self._pair_modules(paths.parent(alias), paths.parent(link.names[0]))
        for guess in (self._leaves_by_order, self._containers_by_content):
            if len(self.modules) < min(
                len(m.structure.modules) for m in (self.reference, self.candidate)
            ):
                guess()
        by_chance = {self.modules[path] for path in self.by_chance if path in self.modules}
        guessed = len(self.modules) - named
        return self._untangle(Pairing(self.modules, guessed=guessed, by_chance=by_chance))

    def _shape(self, link: Link) -> tuple[int, ...] | None:
        try:
            made = arranged([self.reference.value(name) for name in link.names], link.arrange)
            return None if made is None else made.shape
        except ValueError:
            return None

    def _pair_modules(self, candidate: str, reference: str) -> None:
        if candidate not in self.modules and reference not in self._taken:
            self.modules[candidate] = reference
            self._taken.add(reference)

    def _take_tensors(self, mapping: Mapping[str, str]) -> dict[str, str]:
        """Link the entries that name two tensors, and give back the others."""
        rest = dict(mapping)
        for reference, candidate in mapping.items():
            if reference in self.reference.first_name and candidate in self.candidate.first_name:
                shapes = (
                    self.reference.value(reference).shape,
                    self.candidate.value(candidate).shape,
                )
                if shapes[0] != shapes[1]:
                    raise UsageError(
                        f"The map pairs {reference} of shape {list(shapes[0])} with {candidate} of "
                        f"shape {list(shapes[1])}. Pair tensors of one shape."
                    )
                self.links[candidate] = Link((reference,))
                del rest[reference]
        return rest

    def _modules_by_name(self, mapping: Mapping[str, str]) -> None:
        reference, candidate = self.reference.structure.modules, self.candidate.structure.modules
        for pair_ in mapping.items():
            for path, known, who in zip(
                pair_, (reference, candidate), ("reference", "candidate"), strict=True
            ):
                if path not in known:
                    raise UsageError(
                        f"The map names {path!r}, which is no module of the {who}."
                        f"{suggest(path, known)} Write it as REFERENCE=CANDIDATE."
                    )
        self.modules[""] = ""
        taken = self._taken
        # The deepest entry wins, and what lies below an entry follows it by name.
        for start, twin in [*sorted(mapping.items(), key=lambda p: -len(p[1])), ("", "")]:
            for path in candidate:
                if path in self.modules or not (path == twin or paths.is_inside(path, twin)):
                    continue
                other = paths.join(start, path[len(twin) :].lstrip("."))
                trusted = path == twin or self._numbers_hold(path, other, twin)
                if other in reference and other not in taken and trusted:
                    self.modules[path] = other
                    taken.add(other)

    def _numbers_hold(self, candidate: str, reference: str, top: str) -> bool:
        """An index is a name only while its list is as long on both sides."""
        while candidate != top:
            numbered = paths.last(candidate).isdigit()
            candidate, reference = paths.parent(candidate), paths.parent(reference)
            if (
                numbered
                and self.candidate.children[candidate] != self.reference.children[reference]
            ):
                return False
        return True

    def _tensors_by_name(self) -> None:
        mapped = {name for link in self.links.values() for name in link.names}
        for alias in self.candidate.first_name:
            if alias in self.links or (owner := self.modules.get(paths.parent(alias))) is None:
                continue
            twin = paths.join(owner, paths.last(alias))
            if twin not in self.reference.first_name or twin in mapped:
                continue
            candidate, reference = self.candidate.value(alias), self.reference.value(twin)
            if candidate.shape == reference.shape:
                kind = self.candidate.structure.modules[paths.parent(alias)].kind
                turned = (
                    kind != self.reference.structure.modules[owner].kind
                    and len(candidate.shape) == 2
                    and candidate.digest != reference.digest
                    and np.array_equal(candidate.load(), reference.load().T)
                )
                self.links[alias] = transposed(twin) if turned else Link((twin,))

    def _loose_tensors(self) -> tuple[list[str], list[str]]:
        used = {self.reference.first_name[n] for link in self.links.values() for n in link.names}
        linked = {self.candidate.first_name[alias] for alias in self.links}
        return (
            [name for name in self.reference.structure.tensors if name not in used],
            [name for name in self.candidate.structure.tensors if name not in linked],
        )

    def _tensors_by_value(self) -> None:
        reference, candidate = self._loose_tensors()
        candidate = [
            name for name in candidate if is_distinctive(self.candidate.value(name).load())
        ]
        ref_twins = _group(reference, lambda name: self.reference.value(name).digest)
        for digest, names in _group(
            candidate, lambda name: self.candidate.value(name).digest
        ).items():
            if len(names) == len(ref_twins[digest]) == 1:
                self.links[names[0]] = link = Link((ref_twins[digest][0],))
                self._link_siblings(names[0], link, reference)
        reference, loose = self._loose_tensors()
        pool = {name: self.reference.value(name) for name in reference}
        for name in (name for name in loose if name in candidate and name not in self.links):
            if found := find_by_value(self.candidate.value(name).load(), pool):
                self.links[name] = found[0]
                self._link_siblings(name, found[1], reference)

    def _link_siblings(self, name: str, like: Link | None, loose: list[str]) -> None:
        """Biases and statistics start alike everywhere, so they follow their module's weight."""
        for other in self.candidate.structure.tensors if like else ():
            if like and other not in self.links and paths.parent(other) == paths.parent(name):
                is_bias = other == _bias_of(name)
                twins = tuple(
                    _bias_of(n) if is_bias else paths.join(paths.parent(n), paths.last(other))
                    for n in like.names
                )
                link = replace(like, names=twins)
                if (
                    set(twins) <= set(loose)
                    and self._shape(link) == self.candidate.value(other).shape
                ):
                    self.links[other] = link

    def _tensors_by_order(self, with_name: bool) -> None:
        def token(model: Model, name: str) -> Hashable:
            value = model.value(name)
            if with_name:
                return paths.last(name), value.shape
            return value.shape if model.is_weight(name) else value.digest

        reference, candidate = self._loose_tensors()
        reference, candidate = (
            self.reference.in_call_order(reference),
            self.candidate.in_call_order(candidate),
        )
        tokens = (
            [token(self.reference, n) for n in reference],
            [token(self.candidate, n) for n in candidate],
        )
        for i, j in _aligned(*tokens):
            self.links[candidate[j]] = Link((reference[i],))

    def _tensors_by_shape(self) -> None:
        """Pair the one weight of its shape that is left in each of two paired modules."""

        def by_shape(model: Model, names: list[str], twin: Callable[[str], object]) -> Groups:
            weights = [*filter(model.is_weight, names)]
            return _group(weights, lambda n: (twin(paths.parent(n)), model.value(n).shape))

        reference, candidate = self._loose_tensors()
        twins = by_shape(self.reference, reference, str)
        for place, names in by_shape(self.candidate, candidate, self.modules.get).items():
            if len(names) == len(twins[place]) == 1:
                self.links[names[0]] = Link((twins[place][0],))

    def _leaves_by_order(self) -> None:
        def leaves(model: Model) -> list[str]:
            found = [path for path in model.structure.modules if not model.children[path]]
            return model.in_call_order([path for path in found if path not in recut[model]])

        # A layer that was joined with others, or cut in pieces, has no one twin.
        recut: dict[Model, set[str]] = {self.reference: set(), self.candidate: set()}
        for alias, link in self.links.items():
            sizes = (self.candidate.value(alias).shape, self.reference.value(link.names[0]).shape)
            if link.permutes or math.prod(sizes[0]) != math.prod(sizes[1]):
                recut[self.candidate].add(paths.parent(alias))
                recut[self.reference].update(map(paths.parent, link.names))

        reference, candidate = leaves(self.reference), leaves(self.candidate)
        taken = set(self.modules.values())
        ref_tokens = [
            p if p in taken else (self.reference.structure.modules[p].kind,) for p in reference
        ]
        cand_tokens = [
            self.modules.get(p, (self.candidate.structure.modules[p].kind,)) for p in candidate
        ]
        for i, j in _aligned(ref_tokens, cand_tokens, also_replaced=True):
            if ref_tokens[i] != cand_tokens[j] and candidate[j] not in self.modules:
                self.by_chance.add(candidate[j])
            self._pair_modules(candidate[j], reference[i])

    def _containers_by_content(self) -> None:
        def by_content(model: Model, paired: Mapping[str, str]) -> dict[Hashable, list[str]]:
            inside = defaultdict(set)
            for path, name in paired.items():
                for outer in paths.outwards(path)[1:] if not model.children[path] else ():
                    inside[outer].add(name)
            loose = [p for p in model.structure.modules if p in inside and p not in paired]
            return _group(loose, lambda path: frozenset(inside[path]))

        reference = by_content(self.reference, {path: path for path in self.modules.values()})
        for content, candidate in by_content(self.candidate, self.modules).items():
            kinds = [self.reference.structure.modules[path].kind for path in reference[content]]
            own_kinds = [self.candidate.structure.modules[path].kind for path in candidate]
            for i, j in _aligned(kinds, own_kinds):
                self._pair_modules(candidate[j], reference[content][i])
            # A wrapper is outside what it wraps, so the innermost are the likeliest pair.
            for path, twin in zip(reversed(candidate), reversed(reference[content]), strict=False):
                self._pair_modules(path, twin)

    def _untangle(self, pairing: Pairing) -> Pairing:
        """Go from aliases to tensors, and find those that the two sides tie differently."""
        owner_of: dict[tuple[str, ...], str] = {}
        for alias, link in self.links.items():
            name = self.candidate.first_name[alias]
            twins = tuple(self.reference.first_name[n] for n in link.names)
            first = pairing.tensors.setdefault(name, replace(link, names=twins))
            rival = name if link.arrange else owner_of.setdefault(twins, name)
            if first.names != twins:
                text = f"it is tied to {first.names[0]}, and in the reference it is not"
            elif rival != name:
                text = f"in the reference it is tied to {twins[0]}, and here it is not"
            else:
                continue
            pairing.retied[link.names[0]] = text
            for tensor in (name, rival):
                pairing.tensors[tensor] = replace(pairing.tensors[tensor], judged=False)
        self._compare_memory(pairing)
        return pairing

    def _compare_memory(self, pairing: Pairing) -> None:
        """`a.data = b.data` ties two tensors that keep their own names and gradients."""
        twins = {n: link.names[0] for n, link in pairing.tensors.items() if not link.arrange}
        for name, twin in twins.items():
            candidate = self.candidate.structure.tensors[name].memory_of
            reference = self.reference.structure.tensors[twin].memory_of
            if candidate and not reference and candidate in twins:
                pairing.entangled = True
                pairing.retied[twin] = (
                    f"it shares memory with {candidate}, and in the reference it does not"
                )
            elif reference and not candidate and reference in twins.values():
                pairing.retied[twin] = f"in the reference it shares memory with {reference}"


def _bias_of(weight: str) -> str:
    return paths.join(paths.parent(weight), paths.last(weight).replace("weight", "bias"))


def _group(names: list[str], key: Callable[[str], Hashable]) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def _aligned(
    reference: Sequence[Hashable], candidate: Sequence[Hashable], also_replaced: bool = False
) -> Iterator[tuple[int, int]]:
    for tag, i, i_end, j, j_end in SequenceMatcher(
        None, reference, candidate, autojunk=False
    ).get_opcodes():
        if tag == "equal" or (also_replaced and i_end - i == j_end - j):
            yield from zip(range(i, i_end), range(j, j_end), strict=True)
