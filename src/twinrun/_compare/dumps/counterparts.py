"""Which of the reference's weights a converted model holds, whatever it calls them.

A converter may transpose a matrix, fuse or split some, and fold a BatchNorm into the layer before.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import TypeVar

import numpy as np

from twinrun._compare import paths
from twinrun._compare.dumps.following import Reference
from twinrun._judge import limits
from twinrun._judge.distance import is_float
from twinrun._side import Array, Entry, Role, Shape

_SAMPLE = 256  # elements, by which two weights are told apart
_MOST_OFFSETS = 16  # at which a part is looked for in a fused weight; past that, only at the ends

Fault = TypeVar("Fault")


@dataclass(frozen=True, eq=False)
class Form:
    """One of the reference's weights, as it is or as a converter may hold it.

    Attributes:
        names: The tensors that it is made of. The first gives it its name.
    """

    names: tuple[str, ...]
    shape: Shape
    load: Callable[[], Array]


@dataclass(frozen=True)
class Block:
    """Some rows of a weight, or with `is_turned` some of its columns."""

    is_turned: bool
    rows: range

    def is_whole(self, shape: Shape, rows: Collection[int]) -> bool:
        return len(rows) == table(shape)[self.is_turned]

    def of(self, array: Array) -> Array:
        matrix = array.reshape(table(array.shape))
        return (matrix.T if self.is_turned else matrix)[self.rows.start : self.rows.stop]


@dataclass(frozen=True)
class Pair:
    form: Form
    reference: Block
    candidate: Block
    apart: float  # in a sample, as a share of the reference's size
    is_telling: bool  # it bears that name, or resembles that weight in more than its mean


def table(shape: Shape) -> tuple[int, int]:
    """See a kernel as a matrix, and a vector as one column."""
    lengths = [length for length in shape if length != 1] or [1]
    return lengths[0], math.prod(lengths[1:])


def is_matrix(shape: Shape) -> bool:
    return table(shape)[1] > 1


@cache
def _blocks(own: tuple[int, int], other: tuple[int, int]) -> list[tuple[Block, Block]]:
    """List the ways in which one table may be the other, or some of its rows or columns."""
    found = []
    for turns in product((False, True), repeat=2):
        (rows, width), (others, across) = (
            shape[::-1] if is_turned else shape
            for shape, is_turned in zip((own, other), turns, strict=True)
        )
        if width != across or (turns[0] and rows == others) or (any(turns) and 1 in own + other):
            continue
        length, spare = min(rows, others), abs(rows - others)
        if spare and length * width < limits.TELLING_ELEMENTS:
            continue
        offsets = range(0, spare + 1, math.gcd(rows, others))
        for start in offsets if len(offsets) <= _MOST_OFFSETS else (0, spare):
            starts = start * (rows > others), start * (others > rows)
            first, second = (range(at, at + length) for at in starts)
            found.append((Block(turns[0], first), Block(turns[1], second)))
    return found


@cache
def _chosen(shape: Shape) -> tuple[Array, ...]:
    size = math.prod(shape)
    flat = np.random.default_rng(0).choice(size, min(size, _SAMPLE), replace=False)
    return np.unravel_index(flat, shape)


def _sample(block: Array) -> Array:
    return np.asarray(block[_chosen(block.shape)], np.float64)


class Counterparts:
    """Pairs a candidate's weights with the reference's.

    Attributes:
        own: The reference's floats as they are, by name.
        found: Those of them that `explain` has met in full.
    """

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._tensors = tensors = reference.runner.side.structure.tensors
        stored = ((name, reference.runner.state.arrays.get(Entry(name))) for name in tensors)
        self.own = {
            name: Form((name,), each.shape, each.load)
            for name, each in stored
            if each and is_float(each.dtype) and all(each.shape)
        }
        self._held_by: dict[str, list[Form]] = defaultdict(list)
        for name, form in self.own.items():
            self._held_by[paths.parent(name)].append(form)
        boundaries = reference.boundaries
        self._before = {
            key.site.path: first.site.path
            for key, first in reversed(boundaries.first.items())
            if key.site.role is Role.INPUT and first.site.role is Role.OUTPUT
        }
        self._forms: dict[tuple[int, int], list[Form]] = defaultdict(list)
        for form in (*self.own.values(), *self._folded()):
            self._forms[table(form.shape)].append(form)
        self._samples = cache(self._samples_of)
        self.found, self._rows = set[str](), defaultdict[tuple[Form, bool], set[int]](set)

    def matrices_beside(self, name: str) -> list[str]:
        """List the matrices of a vector's own layer, or else those of the layer just before."""
        path = paths.parent(name)
        layers = (self._held_by[layer] for layer in (path, self._before.get(path, path)))
        found = ([form.names[0] for form in held if is_matrix(form.shape)] for held in layers)
        return next(filter(None, found), [])

    def _folded(self) -> Iterator[Form]:
        modules = self._reference.runner.side.structure.modules
        for path, info in modules.items():
            held = [*self._held_by[path]]
            if "BatchNorm" in info.kind and len(held) in (2, 4):
                eps = float(str(info.settings.get("eps", info.settings.get("epsilon", 1e-5))))
                before = self._before.get(path)
                is_turned = bool(before and "Transpose" in modules[before].kind)
                yield from _fold(held, eps, self._held_by[before] if before else [], is_turned)

    def _samples_of(self, size: tuple[int, int], block: Block) -> Array:
        return np.stack([_sample(block.of(form.load())) for form in self._forms[size]])

    def _is_named(self, form: Form, alias: str) -> bool:
        name = form.names[0]
        return alias in (*self._tensors[name].names, f"*.{paths.last(name)}")

    def explain(
        self, alias: str, held: Array, fault_of: Callable[[Pair, Array], Fault | None]
    ) -> tuple[list[Fault], bool]:
        """Judge one of the candidate's weights. What is any of the reference's is sound.

        Returns:
            The fault of each part that only resembles one, and whether any part is accounted for.
        """
        faults, is_explained = [], np.zeros(held.shape, bool)
        for pair in self.pairs(alias, held):
            if fault := fault_of(pair, held):
                faults += [(pair, fault)] * pair.is_telling
                continue
            pair.candidate.of(is_explained)[:] = True
            (rows := self._rows[pair.form, pair.reference.is_turned]).update(pair.reference.rows)
            if pair.reference.is_whole(pair.form.shape, rows):
                self.found.update(pair.form.names)
        nearest = []
        for pair, fault in faults:
            if not pair.candidate.of(is_explained).all():
                pair.candidate.of(is_explained)[:] = True
                nearest.append(fault)
        return nearest, bool(is_explained.any())

    def in_part(self) -> dict[str, set[int]]:
        """Give the matrices of which `explain` has met only some rows."""
        return {
            form.names[0]: rows
            for (form, is_turned), rows in self._rows.items()
            if not is_turned and is_matrix(form.shape) and form.names[0] not in self.found
        }

    def pairs(self, alias: str, held: Array, within: float = limits.LARGEST_EXCUSE) -> list[Pair]:
        """List what one of the candidate's weights may be, or may hold, with the nearest first."""
        found = []
        for lengths, forms in self._forms.items() if held.size else ():
            for own, other in _blocks(lengths, table(held.shape)):
                exact, given = self._samples(lengths, own), _sample(other.of(held))
                sizes, errors = (np.linalg.norm(a, axis=1) for a in (exact, exact - given))
                spreads = np.linalg.norm(exact - exact.mean(1, keepdims=True), axis=1)
                is_near = np.isclose(given, exact, limits.UNITS["bfloat16"], 0) & (exact != 0)
                measures = sizes, errors, spreads, is_near.mean(1)
                for form, size, error, spread, shared in zip(forms, *measures, strict=True):
                    is_whole = form.shape == held.shape and not (own.is_turned or other.is_turned)
                    is_named = is_whole and self._is_named(form, alias)
                    is_mostly_equal = bool(spread) and 2 * shared > 1 and is_matrix(form.shape)
                    if is_named or is_mostly_equal or error <= within * size:
                        is_like = is_mostly_equal or error < limits.LARGEST_EXCUSE * spread
                        is_like &= len(given) >= limits.TELLING_ELEMENTS
                        apart = error / size if size else 0
                        found.append(Pair(form, own, other, apart, bool(is_named or is_like)))
        return sorted(found, key=lambda pair: pair.apart)


def _fold(
    norm: Sequence[Form], eps: float, layer: Sequence[Form], is_turned: bool
) -> Iterator[Form]:
    """Give a BatchNorm as a factor and a shift, and those folded into the layer before it."""
    *affine, mean, variance = (form.load().astype(np.float32) for form in norm)
    gain, bias = affine or (1, 0)
    factor, names = gain / np.sqrt(variance + eps), tuple(form.names[0] for form in norm)
    shift, channels = bias - mean * factor, factor.shape
    made: Mapping[tuple[str, ...], Array] = {names: factor, (*names[1:], names[0]): shift}
    yield from (Form(its, channels, partial(np.asarray, array)) for its, array in made.items())
    for form in layer:
        if form.shape == channels:
            folded = form.load() * factor + shift
            yield Form((*form.names, *names), channels, partial(np.asarray, folded))
        elif form.shape[is_turned : is_turned + 1] == channels:
            spread = factor.reshape(-1, *[1] * (len(form.shape) - 1 - is_turned))
            yield Form(form.names, form.shape, partial(_times, form, spread))


def _times(form: Form, factor: Array) -> Array:
    return form.load() * factor
