"""The operators of one forward pass, in terms that no framework owns.

A fused norm and one that is written out by hand come out alike here, so that their constants can
be compared.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Op(Enum):
    OTHER = auto()
    SAME = auto()  # a view, a copy or a cast of its first operand
    ADD = auto()
    MAX = auto()  # also a clamp from below
    MUL = auto()
    DIV = auto()
    POW = auto()
    ROOT = auto()  # a square root, or its reciprocal
    LOG = auto()
    MEAN = auto()  # also a variance
    ERF = auto()
    TANH = auto()
    SIGMOID = auto()
    GELU = auto()
    ORDER = auto()  # it keeps or reverses the order of its first operand, as softmax does
    PICK = auto()  # it makes integers or booleans of floats: an argmax, a comparison, a cast


# What these make stands for their first operand, where only an index or a sign is taken from it.
KEEPS_ORDER = frozenset({Op.SAME, Op.ORDER, Op.SIGMOID})


class Gelu(Enum):
    ERF = "erf"
    TANH = "tanh"
    SIGMOID = "sigmoid"


@dataclass(eq=False, repr=False)
class Term:
    """A tensor or a number, and the operator that made it."""

    op: Op = Op.OTHER
    operands: Sequence["Term"] = ()
    place: str | None = None  # a module's path, or a node's name
    name: str | None = None  # the tensor's, where tensors have names
    is_float: bool = True
    number: float | None = None  # its value, if it is a constant of one element
    size: float | None = None  # its root mean square, where that is known and needed
    values: NDArray[Any] | None = None
    form: Gelu | None = None

    def origins(self) -> Iterator["Term"]:
        """This term, and each earlier one that has the same order."""
        term = self
        yield term
        while term.op in KEEPS_ORDER and term.operands and term.operands[0].is_float:
            yield (term := term.operands[0])

    @property
    def scores(self) -> list["Term"]:
        """The computed floats that it picks from."""
        floats = (term for term in self.operands if term.is_float and term.number is None)
        return [t for t in floats if self.op is Op.PICK and t.is_computed]

    @property
    def is_computed(self) -> bool:
        """Whether it is more than an input, a weight or a mask in another shape or type."""
        *_, first = self.origins()
        return any(term.is_float and term.number is None for term in first.operands)


def picks_behind(terms: Iterable[Term]) -> set[Term]:
    """The operators at which floats became these integers."""
    seen, waiting = set[Term](), list(terms)
    while waiting:
        if (term := waiting.pop()) not in seen and not term.is_float:
            seen.add(term)
            waiting += term.operands
    return {term for term in seen if term.scores}


@dataclass(eq=False)
class Listing:
    """The terms of one run, in the order in which they were made.

    Attributes:
        keeps_values: Integers keep their values, and so do the floats that they were picked from.
        types: The float types in use, to which a constant may have been rounded.
        branches: Whether the run took it, for each branch or loop body that some input may reach.
    """

    keeps_values: bool = False
    terms: list[Term] = field(default_factory=list)
    types: set[np.dtype[Any]] = field(default_factory=set)
    branches: dict[str, bool] = field(default_factory=dict)

    def add(self, op: Op, operands: Sequence[Term], place: str | None) -> Term:
        if op is Op.POW and abs(operands[1].number or 0) == 0.5:
            op, operands = Op.ROOT, operands[:1]
        term = Term(op, operands, place, number=operands[0].number if op is Op.SAME else None)
        self.terms.append(term)
        return term

    def add_norm(self, eps: float, variance: NDArray[Any] | None, place: str | None) -> None:
        """Write a fused norm out. `variance` is what it adds `eps` to, if that can be known."""
        total = self.add(Op.ADD, [Term(size=size_of(variance)), Term(number=eps)], place)
        self.add(Op.ROOT, [total], place)

    def add_gelu(self, form: Gelu, given: NDArray[Any] | None, place: str | None) -> None:
        self.add(Op.GELU, [Term(size=size_of(given))], place).form = form


def needs_sizes(op: Op | None, operands: Sequence[Term]) -> bool:
    """Whether a constant may be recognised by the size of one of an operator's operands."""
    if op in (Op.ADD, Op.MAX, Op.MUL, Op.POW):
        return any(t.number is not None for t in operands) or len(set(operands)) < len(operands)
    return op in (Op.DIV, Op.LOG, Op.ROOT)


def size_of(array: NDArray[Any] | None) -> float | None:
    if array is None or not array.size:
        return None
    with np.errstate(all="ignore"):
        return float(np.sqrt(_mean_squares(array.reshape(1, -1))[0]))


def variance(array: NDArray[Any], length: int, centred: bool = True) -> NDArray[Any] | None:
    """The variance, or else the mean square, of each run of `length` elements."""
    if not array.size or length < 1 or array.size % length:
        return None
    rows = _at_least_float32(array).reshape(-1, length)
    with np.errstate(all="ignore"):
        return _mean_squares(rows - rows.mean(1, keepdims=True) if centred else rows)


def _at_least_float32(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def _mean_squares(rows: NDArray[Any]) -> NDArray[Any]:
    rows = _at_least_float32(rows)
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64) / rows.shape[1])
