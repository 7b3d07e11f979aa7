"""Whose code takes each tensor, and whose makes it.

When the inputs of some code move a little, its outputs move. Weighted by their gradients, the two
movements are equal if its backward pass is right. So each module keeps an account, with a term for
each tensor that crosses its border, and one pair of forward passes checks them all.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from twinrun._compare.lockstep.owners import Owners
from twinrun._judge.distance import is_float
from twinrun._side import GRADIENT_OF, VALUE_OF, Key, Role, Site
from twinrun._trace.trace import Trace

Account = str | None  # a module's path, or None for the code outside the model
Variable = Key | str  # a tensor at a boundary, or the name of a weight


class Term(NamedTuple):
    key: Key
    added: bool = False  # what twinrun adds to a tensor as it passes


def weight_key(name: str, number: int) -> Key:
    return Key(Site(Role.WEIGHT, name, number))


@dataclass(frozen=True)
class Passes:
    """Backward passes in which the same weights learn, so that they can be checked as one."""

    numbers: tuple[int, ...]
    weights: tuple[str, ...]


def passes_in(trace: Trace, learning: Collection[str]) -> list[Passes]:
    """In a GAN's step, each pass is meant to leave the other's weights out."""
    reached: dict[int, set[str]] = {}
    in_closure = False
    for site, slots in trace.sites.items():
        in_closure |= site.role is Role.BEFORE_UPDATE
        if site.role is Role.LOSS:
            if in_closure and reached:
                break  # the optimizer goes on from weights that depend on the gradients
            reached[site.number] = set()
        elif site.role is Role.GRADIENT and (stored := slots[""]):
            carried = trace.get(Key(site._replace(role=Role.CARRIED_GRADIENT)))
            changed = not carried or carried.digest != stored.digest
            reached.setdefault(site.number, set()).update([site.path] if changed else [])
    reached = reached or {0: set()}
    never = set(learning).difference(*reached.values())
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, names in reached.items():
        groups[tuple(name for name in learning if name in names or name in never)].append(number)
    return [Passes(tuple(numbers), weights) for weights, numbers in groups.items()]


class Accounts:
    """`terms` has each account's terms: +1 for what it makes, and -1 for what it takes."""

    def __init__(self, trace: Trace, owners: Owners, passes: Passes) -> None:
        self.passes, self._trace, self._owners = passes, trace, owners
        self.terms: dict[Account, dict[Term, int]] = defaultdict(dict)
        self.sources: dict[Account, list[Variable]] = defaultdict(list)
        self.boundaries = [
            Key(site, slot)
            for site, slots in trace.sites.items()
            for slot, stored in slots.items()
            if site.role in GRADIENT_OF and stored and is_float(stored.dtype)
            if Key(site, slot) not in trace.fixed and slot not in trace.twins.get(site, ())
        ]
        for key in self.boundaries:
            maker, taker = self.sides_of(key)
            if maker != taker:
                self.terms[maker][Term(key)] = 1
                self.terms[taker] |= {Term(key): -1, Term(key, added=True): -1}
                self.sources[taker].append(key)
        for name in passes.weights:
            owner = owners.of_weight(name)
            self.terms[owner] |= {Term(weight_key(name, n)): -1 for n in passes.numbers}
            self.sources[owner].append(name)
        sites = (Site(Role.LOSS, number=number) for number in passes.numbers)
        losses = {Key(site, s): t for site in sites for s, t in trace.sites.get(site, {}).items()}
        self.has_loss = bool(losses) and all(t and not t.shape for t in losses.values())
        if self.has_loss:
            self.terms[None] |= {Term(key): 1 for key in losses}
        else:
            self.terms.pop(None, None)  # what backward starts with is known only at the outputs

    def sides_of(self, key: Key) -> tuple[Account, Account]:
        """Who makes a tensor at a boundary, and who takes it."""
        call = key.site.call
        inner = self._owners.of_call(call, backward=True)
        outer = self._owners.of_call(self._trace.callers[call], backward=True)
        return (outer, inner) if key.site.role is Role.INPUT else (inner, outer)

    def variables(self) -> list[Variable]:
        """The weights, and those of the model's inputs that get a gradient."""
        first = next(iter(self._trace.callers), None)
        given = (k for k in self.boundaries if k.site.role is Role.INPUT and k.site.call == first)
        return [*(key for key in given if key in self._trace.tracked), *self.passes.weights]

    def in_backward_order(self) -> list[Variable]:
        return [*reversed(self.boundaries), *self.passes.weights]

    def together(self, accounts: Collection[Account]) -> Mapping[Term, int]:
        """What passes between them cancels."""
        total: dict[Term, int] = defaultdict(int)
        for account in accounts:
            for term, sign in self.terms[account].items():
                total[term] += sign
        return {term: sign for term, sign in total.items() if sign}

    def gradient_parts(self, trace: Trace) -> Iterator[tuple[Key, Key, int]]:
        """List each tensor, a recorded part of its gradient in these passes, and its sign."""
        for site, slots in trace.sites.items():
            if site.role in VALUE_OF and site.turn[0] - 1 in self.passes.numbers:
                value = Site(VALUE_OF[site.role], *site.call)
                yield from ((Key(value, slot), Key(site, slot), 1) for slot in slots)
            elif site.role in _SIGNS and site.number in self.passes.numbers and slots[""]:
                yield weight_key(site.path, site.number), Key(site), _SIGNS[site.role]


_SIGNS = {Role.GRADIENT: 1, Role.CARRIED_GRADIENT: -1}
