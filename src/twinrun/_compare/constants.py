"""The constants of two listings: each eps, form of GELU and factor, and where they differ.

Such a difference may be far below rounding on one batch, and still be another function.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial

from twinrun._judge import limits
from twinrun._judge.distance import unit
from twinrun._judge.rounded import is_same_number
from twinrun._listing import Gelu, Listing, Op, Term

OTHER_FUNCTION = "the graphs hold other constants, so the two compute different functions"

_CUBIC = Polynomial([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi)
# What each function takes, as a polynomial in x, when it is the gate of a GELU.
_GATES = {
    Op.ERF: [(Polynomial([0, math.sqrt(0.5)]), Gelu.ERF)],
    Op.TANH: [(_CUBIC, Gelu.TANH)],
    Op.SIGMOID: [(2 * _CUBIC, Gelu.TANH), (Polynomial([0, 1.702]), Gelu.SIGMOID)],
}
_ARITHMETIC = (Op.SAME, Op.ADD, Op.MUL, Op.DIV, Op.POW)
_FACTOR = (Op.MUL,)
_DEEPEST = 12  # operators between x and its gate, casts included
_GUARDED = {Op.ROOT: 0, Op.LOG: 0, Op.DIV: 1}  # the operand that must not be zero


@dataclass(frozen=True, eq=False)
class Constant:
    """One eps, GELU or factor. It is recognised by the size of the tensor that it acts on."""

    kind: tuple[Op, ...]
    value: float | Gelu
    place: str | None
    size: float | None
    needs_size: bool = False  # its like is too common to be paired by its kind alone


@dataclass(frozen=True)
class Change:
    reference: Constant
    candidate: Constant

    def __str__(self) -> str:
        old, new = self.reference.value, self.candidate.value
        if isinstance(old, Gelu) and isinstance(new, Gelu):
            return f"GELU {old.value} -> {new.value}"
        return f"{'factor' if self.reference.kind == _FACTOR else 'eps'} {old:.7g} -> {new:.7g}"


def changed_constants(reference: Listing, candidate: Listing) -> list[Change]:
    """Pair the constants of two runs on the same inputs, and give the pairs that differ.

    One that only a side has, as when a norm is folded into a weight, is no difference. Nor are two
    that act on tensors of different sizes, as when a sum takes the place of a mean.
    """
    types = {np.dtype(np.float32), *reference.types, *candidate.types}
    leeway = max(
        limits.START_UNITS * limits.FLOAT32, limits.CONSTANT_FLOORS * max(map(unit, types))
    )

    def is_same(a: Constant, b: Constant) -> bool:
        if isinstance(a.value, Gelu) or isinstance(b.value, Gelu):
            return a.value is b.value
        if a.kind == _FACTOR:  # it may have been inverted or folded after it was rounded
            return math.isclose(a.value, b.value, rel_tol=leeway)
        return is_same_number(a.value, b.value, types)

    kinds: dict[tuple[Op, ...], tuple[list[Constant], list[Constant]]] = defaultdict(
        lambda: ([], [])
    )
    for side, listing in enumerate((reference, candidate)):
        for constant in _read(listing):
            kinds[constant.kind][side].append(constant)
    changes = []
    for ref, cand in kinds.values():
        if len(ref) == len(cand):  # most graphs keep the order, which then tells the place
            pairs = zip(ref, cand, strict=True)
            left = [(a, b) for a, b in pairs if not (is_same(a, b) and _gap(a, b) is not None)]
            ref, cand = [a for a, _ in left], [b for _, b in left]
        _take_pairs(ref, cand, is_same)
        changes += _take_pairs(ref, cand, lambda a, b: not is_same(a, b) and _is_sure(a, b))
    return changes


def _take_pairs(
    reference: list[Constant], candidate: list[Constant], fits: Callable[[Constant, Constant], bool]
) -> list[Change]:
    """Remove the pairs that fit from both lists, each with its nearest. Known sizes go first."""
    pairs = []
    for mine in sorted(candidate, key=lambda constant: constant.size is None):
        gaps = {other: gap for other in reference if (gap := _gap(other, mine)) is not None}
        if found := next((c for c in sorted(gaps, key=gaps.__getitem__) if fits(c, mine)), None):
            reference.remove(found)
            candidate.remove(mine)
            pairs.append(Change(found, mine))
    return pairs


def _gap(a: Constant, b: Constant) -> float | None:
    """How far apart their tensors' sizes are. None if they cannot be one tensor."""
    if a.size is None or b.size is None:
        return limits.SAME_SIZE
    gap = abs(a.size - b.size) / (max(a.size, b.size) or 1)
    return gap if gap < limits.SAME_SIZE else None


def _is_sure(a: Constant, b: Constant) -> bool:
    if a.kind == _FACTOR and isinstance(a.value, float) and isinstance(b.value, float):
        is_near = math.isclose(a.value, b.value, rel_tol=limits.NEAR_FACTOR)
        return is_near and None not in (a.size, b.size)
    return not (a.needs_size or b.needs_size) or None not in (a.size, b.size)


def _read(listing: Listing) -> Iterator[Constant]:
    seen: set[tuple[Op, Term]] = set()
    for term in listing.terms:
        if term.form:
            yield Constant((Op.GELU,), term.form, term.place, term.operands[0].size)
        elif term.op in _GATES:
            yield from _written_gelu(term)
        elif term.op in _GUARDED and term.is_float:
            operand = term.operands[_GUARDED[term.op]]
            if (key := (term.op, _source(operand))) not in seen and operand.number is None:
                seen.add(key)
                yield from _eps(term, operand)
    yield from _factors(listing)


def _factors(listing: Listing) -> Iterator[Constant]:
    """Find each number that a tensor is multiplied by. Several in a row count as their product."""
    found: dict[Term, Constant] = {}
    merged: set[Term] = set()
    for term in (t for t in listing.terms if t.op in (Op.MUL, Op.DIV) and t.is_float):
        tensor, number = term.operands
        if term.op is Op.MUL and tensor.number is not None:
            tensor, number = number, tensor
        if not number.number or tensor.number is not None:
            continue
        factor, size = number.number if term.op is Op.MUL else 1 / number.number, tensor.size
        if (earlier := found.get(_source(tensor))) and isinstance(earlier.value, float):
            merged.add(_source(tensor))
            factor, size = factor * earlier.value, earlier.size
        found[term] = Constant(_FACTOR, factor, term.place, size)
    yield from (constant for term, constant in found.items() if term not in merged)


def _source(term: Term) -> Term:
    while term.op is Op.SAME:
        term = term.operands[0]
    return term


def _eps(user: Term, operand: Term) -> Iterator[Constant]:
    """The small number that keeps the operand of a root, a logarithm or a division from zero."""
    guard = _source(operand)
    if guard.op in (Op.ADD, Op.MAX) and len(guard.operands) == 2:
        for tensor, eps in (guard.operands, guard.operands[::-1]):
            if eps.number is not None and tensor.number is None:
                if 0 <= eps.number <= limits.LARGEST_EPS:
                    yield Constant((user.op, guard.op), eps.number, guard.place, tensor.size)
                return
    is_norm = user.op is Op.ROOT and guard.op is Op.MEAN
    if is_norm or operand.size is not None:
        yield Constant((user.op, Op.ADD), 0.0, user.place, operand.size, needs_size=not is_norm)


def _written_gelu(gate: Term) -> Iterator[Constant]:
    """A GELU that is written out is known by the polynomial that its gate takes."""
    argument = gate.operands[0]
    for x in _ancestors(argument):
        if (found := _polynomial(argument, _source(x), _DEEPEST)) is None:
            continue
        for wanted, form in _GATES[gate.op]:
            coefficients = found.coef, wanted.coef
            if len(found) == len(wanted) and np.allclose(*coefficients, limits.SAME_GATE, 0):
                yield Constant((Op.GELU,), form, gate.place, x.size)
                return


def _ancestors(term: Term) -> Iterator[Term]:
    """The tensors from which arithmetic leads to a term, the nearest first."""
    level = [term]
    for _ in range(_DEEPEST):
        operands = (x for t in level if t.op in _ARITHMETIC for x in t.operands)
        level = list(dict.fromkeys(x for x in operands if x.number is None))
        yield from level


def _polynomial(term: Term, x: Term, depth: int) -> Polynomial | None:
    """A term as a polynomial in `x` of at most the third degree, if it is one."""
    if term is x or term.number is not None:
        return Polynomial([0, 1] if term is x else [term.number or 0])
    if not depth or term.op not in _ARITHMETIC:
        return None
    if (a := _polynomial(term.operands[0], x, depth - 1)) is None or term.op is Op.SAME:
        return a
    if (b := _polynomial(term.operands[1], x, depth - 1)) is None:
        return None
    number = term.operands[1].number
    with np.errstate(all="ignore"):
        if term.op in (Op.ADD, Op.MUL):
            made = a + b if term.op is Op.ADD else a * b
        elif term.op is Op.DIV and number:
            made = a / number
        elif term.op is Op.POW and number in (1, 2, 3):
            made = a ** int(number)
        else:
            return None
    return made if made.degree() <= _CUBIC.degree() else None
