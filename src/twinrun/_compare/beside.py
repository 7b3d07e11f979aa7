"""State beside the model: a teacher, or an average of the weights in a module or a list.

Such state counts if a step calls it or changes it. A list has no name that two scripts would agree
on, so lists are paired by their shapes and values.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from twinrun._compare.lockstep.given import finding_in
from twinrun._compare.state import Given
from twinrun._judge import limits
from twinrun._judge.distance import is_float, is_near, unit
from twinrun._judge.likeness import resembles
from twinrun._judge.verdict import Unseen
from twinrun._report import Finding, Phase
from twinrun._side import BESIDE, Entry, ModelStructure, Snapshot, Stored, mirrors


@dataclass(frozen=True, eq=False)
class _Group:
    """The tensors of one module or container, by what follows its name in theirs."""

    name: str
    tensors: Mapping[str, Stored]
    is_module: bool

    @cached_property
    def digests(self) -> tuple[bytes, ...]:
        return tuple(stored.digest for stored in self.tensors.values())

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return sorted(stored.shape for stored in self.tensors.values())


def _groups(state: Snapshot, structure: ModelStructure) -> list[_Group]:
    found: dict[tuple[str, bool], dict[str, Stored]] = defaultdict(dict)
    for (name, slot), stored in state.arrays.items():
        if slot or name in structure.tensors:
            continue
        if name.endswith("]") and is_float(stored.dtype):
            found[holder := name.rpartition("[")[0], False][name.removeprefix(holder)] = stored
        elif name.startswith(BESIDE) and not name.endswith("]"):
            found[holder := name.partition(".")[0], True][name.removeprefix(holder)] = stored
    shapes = [own.shape for name in structure.tensors if (own := state.arrays.get(Entry(name)))]
    groups = (_Group(name, tensors, is_module) for (name, is_module), tensors in found.items())
    return [
        g for g in groups if g.is_module or g.name.startswith(BESIDE) or mirrors(g.shapes, shapes)
    ]


def _moving(groups: Sequence[_Group], neighbours: Sequence[Sequence[_Group]]) -> set[_Group]:
    """Find the tensors that have taken the place of another, a step earlier or later."""
    now, found = {group.digests for group in groups}, set()
    for other in neighbours:
        gone = [group for group in other if group.digests not in now]
        there = {group.digests for group in other}
        new = (group for group in groups if group.digests not in there)
        found |= {group for group in new if any(old.shapes == group.shapes for old in gone)}
    return found


def _twins(reference: _Group, candidate: _Group) -> list[tuple[Given, Entry]]:
    """Pair tensors by their keys, or else in order."""
    keys = [(key, key) for key in reference.tensors if key in candidate.tensors]
    if not (reference.is_module and candidate.is_module) and len(keys) < len(reference.tensors):
        keys = [*zip(reference.tensors, candidate.tensors, strict=False)]
    return [
        (
            Given(reference.name + a, reference.tensors[a], candidate.tensors[b]),
            Entry(candidate.name + b),
        )
        for a, b in keys
    ]


@dataclass
class Compared:
    compared: list[Given] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unseen: list[Unseen] = field(default_factory=list)
    handed: dict[Entry, Stored] = field(default_factory=dict)  # for the candidate to go on with


class Beside:
    """Follows both sides from step to step. `modules` maps the candidate's to the reference's."""

    def __init__(
        self, structures: tuple[ModelStructure, ModelStructure], modules: Mapping[str, str]
    ) -> None:
        self._layouts, self._modules = structures, modules
        self._earlier: tuple[list[list[_Group]], list[list[_Group]]] = [], []
        self._weights: set[bytes] = set()  # all that either model has held

    def compare(
        self,
        step: int,
        states: tuple[Snapshot, Snapshot],
        when: str,
        called: Callable[[], Collection[str]],
        later: Sequence[Snapshot] = (),
        resumed: bool = False,
    ) -> Compared:
        """Compare the two sides' states at one moment.

        Args:
            step: The step that a finding names.
            states: The reference's and the candidate's.
            when: The moment, in words.
            called: The modules that the reference's step calls.
            later: The reference's states around this one, where they are known.
            resumed: The candidate has loaded this state, so it must have the same bits.
        """
        reference, candidate = (_groups(*side) for side in zip(states, self._layouts, strict=True))
        for state, structure in zip(states, self._layouts, strict=True):
            self._weights |= {
                s.digest for e, s in state.arrays.items() if e.name in structure.tensors
            }
        around = [_groups(state, self._layouts[0]) for state in later]
        moving = _moving(reference, [*self._earlier[0], *around]) | _moving(
            candidate, self._earlier[1]
        )
        outcome, grain = Compared(), _grain(states, self._layouts)

        def agrees(given: Given) -> bool:
            a, b = given.reference, given.candidate
            if given.identical or not (a and b) or (resumed and a.dtype == b.dtype):
                return given.identical
            return is_near(b.load(), a.load(), limits.START_UNITS * grain / limits.FLOAT32)

        pairs = self._pair(reference, candidate, moving, agrees)
        for first, second in pairs:
            twins = _twins(first, second)
            wrong = [given for given, _ in twins if not agrees(given)]
            moves = not moving.isdisjoint((first, second))
            counts = bool(wrong) and (
                (first.is_module and (moves or first.name in called()))
                or (moves and self._follows_weights(first, states[0], self._layouts[0]))
                or (moves and self._follows_weights(second, states[1], self._layouts[1]))
            )
            if counts:
                outcome.findings.append(_finding(step, wrong[0], when, moves, resumed))
            if counts or not wrong:
                outcome.compared += [given for given, _ in twins]
                outcome.handed |= {e: g.reference for g, e in twins if g.reference and g.fits}
        lone = moving - {group for pair in pairs for group in pair}
        outcome.unseen = [*self._unseen(lone, (reference, candidate), states)]
        going_on = Snapshot({**states[1].arrays, **outcome.handed})
        self._earlier = [reference], [_groups(going_on, self._layouts[1])]
        return outcome

    def _pair(
        self,
        reference: Sequence[_Group],
        candidate: Sequence[_Group],
        moving: Collection[_Group],
        agrees: Callable[[Given], bool],
    ) -> list[tuple[_Group, _Group]]:
        def are_twins(a: _Group, b: _Group) -> bool:
            return a.is_module and b.is_module and a.name == self._modules.get(b.name, b.name)

        def are_equal(a: _Group, b: _Group) -> bool:
            return a.shapes == b.shapes and all(agrees(given) for given, _ in _twins(a, b))

        def are_alike(a: _Group, b: _Group) -> bool:
            return a.shapes == b.shapes and (a in moving or b in moving)

        # A checkpoint that was loaded and kept looks like an average, and stands still.
        waiting = [
            sorted(side, key=lambda group: group not in moving) for side in (reference, candidate)
        ]
        pairs = []
        for fit in (are_twins, are_equal, are_alike):
            for first in [*waiting[0]]:
                if second := next((group for group in waiting[1] if fit(first, group)), None):
                    pairs.append((first, second))
                    waiting[0].remove(first)
                    waiting[1].remove(second)
        return pairs

    def _follows_weights(self, group: _Group, state: Snapshot, structure: ModelStructure) -> bool:
        """Tell copies of the weights from gradients, or a batch, that have their shapes."""
        largest = max(group.tensors.values(), key=lambda stored: math.prod(stored.shape))
        named = (name for name, info in structure.tensors.items() if info.is_weight)
        weights = [own for name in named if (own := state.arrays.get(Entry(name)))]
        # A vector of all the weights begins with the first.
        alike = [weight for weight in weights if weight.shape == largest.shape] or weights[:1]
        return any(resembles(largest.load(), weight.load()) for weight in alike)

    def _unseen(
        self,
        lone: Collection[_Group],
        sides: Sequence[Sequence[_Group]],
        states: Sequence[Snapshot],
    ) -> Iterator[Unseen]:
        for who, groups, state, structure in zip(
            ("reference", "candidate"), sides, states, self._layouts, strict=True
        ):
            for group in (group for group in groups if group in lone):
                floats = {s.digest for s in group.tensors.values() if is_float(s.dtype)}
                if not floats <= self._weights and self._follows_weights(group, state, structure):
                    what = "module" if group.is_module else "list or dict of tensors"
                    why = f"only the {who} keeps such a {what}, which changes as the weights do"
                    yield Unseen(group.name.removeprefix(BESIDE), why)


def _grain(states: Sequence[Snapshot], structures: Sequence[ModelStructure]) -> float:
    """The rounding unit of the weights, from which all else is made."""
    held = (
        own
        for state, structure in zip(states, structures, strict=True)
        for name, info in structure.tensors.items()
        if info.is_weight and (own := state.arrays.get(Entry(name))) and is_float(own.dtype)
    )
    return max([limits.FLOAT32, *(unit(stored.dtype) for stored in held)])


def _finding(step: int, wrong: Given, when: str, moves: bool, resumed: bool) -> Finding:
    how = "was not restored" if resumed else "is updated in another way, or was not restored"
    clue = f"state that no optimizer holds, such as an average of the weights, {how}"
    clue = (
        clue if moves else "a model that no optimizer holds, such as a teacher, has other weights"
    )
    named = replace(wrong, name=wrong.name.removeprefix(BESIDE))
    return finding_in(named, step, Phase.STATE, None, f" {when}", clue)
