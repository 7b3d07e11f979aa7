"""From accounts that do not balance to a module, a tensor and an element, by bisection."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from twinrun._compare.differences.accounts import Account, Accounts, Term, Variable, weight_key
from twinrun._compare.differences.ledger import Ledger
from twinrun._compare.differences.moves import Direction
from twinrun._compare.differences.survey import Evidence
from twinrun._judge.slopes import rms

T = TypeVar("T")

_DIRECTIONS = 3
# A factor must explain all but this share of the error.
_RESIDUE = 0.02


@dataclass(frozen=True)
class Culprit:
    account: Account
    evidence: Evidence
    among: Collection[Account]  # the accounts whose sum shows it


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    gradient: float
    derivative: float
    alone: bool  # all the others are right


@dataclass(frozen=True)
class Place:
    variable: Variable
    error: float  # as a share of the gradient's size
    missing: bool
    factor: float | None = None  # the gradient is the derivative times this
    element: Element | None = None


def culprits(guilty: Mapping[Account, Evidence], accounts: Accounts) -> Iterator[Culprit]:
    """List the culprits, in the order of the backward pass.

    An account may be out of balance only because a tensor passed it by, to another's. So some are
    tried alone, with all else held still: if the sum of all is then right, those are innocent.
    """
    if len(guilty) == 1:
        yield from (Culprit(account, evidence, [account]) for account, evidence in guilty.items())
        return

    def among(some: Sequence[Account], ledger: Ledger, step: float) -> Iterator[Account]:
        variables = [variable for account in some for variable in accounts.sources[account]]
        directions = (ledger.direction(number, variables) for number in range(2))
        if ledger.measure(directions, step, alone=True).slope([*guilty]).agrees:
            return
        if len(some) == 1:
            yield some[0]
            return
        yield from among(some[: len(some) // 2], ledger, step)
        yield from among(some[len(some) // 2 :], ledger, step)

    takers = (accounts.sides_of(key)[1] for key in reversed(accounts.boundaries))
    order = [account for account in dict.fromkeys([*takers, *guilty]) if account in guilty]
    alike: dict[tuple[Ledger, float], list[Account]] = defaultdict(list)
    for account in order:
        alike[guilty[account].ledger, guilty[account].step].append(account)
    found = {account for way, some in alike.items() for account in among(some, *way)}
    yield from (Culprit(a, guilty[a], [*guilty]) for a in order if a in found)


class Search:
    def __init__(self, culprit: Culprit) -> None:
        self._culprit, self._ledger = culprit, culprit.evidence.ledger
        self._step, self._among = culprit.evidence.step, culprit.among
        self._alone = len(culprit.among) > 1
        self._terms = self._ledger.accounts.together(culprit.among)

    def _gap(self, direction: Direction) -> float:
        ends = [self._ledger.flows(direction, by, self._alone) for by in (self._step, -self._step)]
        up, down = (sum(s * end[t][0] for t, s in self._terms.items() if t in end) for end in ends)
        return float(up - down) / (2 * self._step)

    def _worst(self, items: Sequence[T], along: Callable[[Sequence[T]], Direction]) -> T:
        """The gap is linear in the direction, so each halving takes one difference."""
        gap = self._gap(along(items)) if len(items) > 1 else 0.0
        while len(items) > 1:
            first, second = items[: len(items) // 2], items[len(items) // 2 :]
            own = self._gap(along(first))
            items, gap = (first, own) if abs(own) >= abs(gap - own) else (second, gap - own)
        return items[0]

    def place(self, to_element: bool) -> Place | None:
        ledger = self._ledger
        whole = ledger.direction(0, ledger.accounts.sources[self._culprit.account])
        if not whole:
            return None
        variable = self._worst([*whole], lambda some: {v: whole[v] for v in some})
        directions = (ledger.direction(n, [variable]) for n in range(_DIRECTIONS))
        measure = ledger.measure(directions, self._step, self._alone)
        slope, gradient = measure.slope(self._among), ledger.gradient_of(variable)
        if not slope.disagrees:
            return None
        if gradient is None or not gradient.any():
            return Place(variable, 1.0, missing=True)
        numbers = ledger.accounts.passes.numbers
        claimed = measure.claimed(
            [Term(weight_key(variable, number)) for number in numbers]
            if isinstance(variable, str)
            else [Term(variable, added=True)]
        )
        true = claimed + slope.gaps
        factor = float(claimed @ true / (true @ true)) if true.any() else math.inf
        residue = max(_RESIDUE * slope.gap, min(slope.noise, slope.gap / 10))
        if factor < math.inf and rms(claimed - factor * true) <= residue:
            return Place(variable, abs(factor - 1), False, factor)
        size = rms(gradient * whole[variable]) * math.sqrt(gradient.size)
        element = self._element(variable, whole) if to_element else None
        return Place(variable, slope.gap / size if size else math.inf, False, None, element)

    def _element(self, variable: Variable, whole: Direction) -> Element | None:
        ledger, moves = self._ledger, whole[variable]

        def only(span: Sequence[int]) -> Direction:
            part = np.zeros(moves.size)
            part[span[0] : span[-1] + 1] = moves.reshape(-1)[span[0] : span[-1] + 1]
            return {variable: part.reshape(moves.shape)}

        flat = self._worst(range(moves.size), only)
        index, single = tuple(map(int, np.unravel_index(flat, moves.shape))), only([flat])
        slope = ledger.measure([single], self._step, self._alone).slope(self._among)
        gradient = ledger.gradient_of(variable)
        if gradient is None or not slope.disagrees:
            return None
        rest = {variable: moves - single[variable]}
        others = ledger.measure([rest], self._step, self._alone).slope(self._among)
        alone = bool(others.agrees and others.allowed < slope.gap)
        claimed = float(gradient[index])
        return Element(index, claimed, claimed + float(slope.gaps[0] / moves[index]), alone)
