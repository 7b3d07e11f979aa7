"""Where a float model file's weights are not the reference's, once they are paired by value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from twinrun._compare.dumps.counterparts import Counterparts, Pair
from twinrun._dtypes import named_type, rounded
from twinrun._dump import PRECISIONS
from twinrun._judge import limits
from twinrun._judge.distance import size
from twinrun._judge.rounded import rounds_to
from twinrun._side import Array


@dataclass(frozen=True)
class Change:
    """One of the file's constants, which resembles a weight and may not be it."""

    pair: Pair
    held: Array

    @property
    def name(self) -> str:
        return self.pair.form.names[0]

    def difference(self, rescaled: bool = False) -> Array:
        """Give the file's values less the reference's, or zero where rounding explains that.

        With `rescaled`, a factor that most elements share is taken for a folded one.
        """
        whole = np.asarray(self.pair.form.load(), np.float32)
        exact, given = self.pair.reference.of(whole), self.pair.candidate.of(self.held)
        stored, found = _stored_type(given), np.zeros(whole.shape, np.float32)
        with np.errstate(all="ignore"):
            is_near = _is_near(given, exact, stored)
            if rescaled and 2 * is_near.sum() < is_near.size and (exact != 0).any():
                factor = np.median((given / exact)[exact != 0])
                if (
                    factor
                    and 2 * (fits := _is_near(given, exact * factor, stored)).sum() > fits.size
                ):
                    given, is_near = given / factor, fits
            self.pair.reference.of(found)[:] = np.where(is_near, 0, given - exact)
        return found

    def equal_share(self, difference: Array) -> float:
        """Give the share of the weight that the file has too, or 0 if chance may explain that."""
        own = self.pair.reference.of(self.pair.form.load())
        equal = np.count_nonzero((self.pair.reference.of(difference) == 0) & (own != 0))
        by_chance = max(limits.TELLING_ELEMENTS, own.size / limits.TELLING_ELEMENTS)
        return float(equal / own.size) if self.pair.is_telling or equal > by_chance else 0

    def is_rearranged(self) -> bool:
        own, held = (np.sort(a, axis=None) for a in (self.pair.form.load(), self.held))
        return own.size == held.size and bool(rounds_to(held, own, _stored_type(held)).all())


def _is_near(given: Array, exact: Array, stored: np.dtype[np.generic]) -> Array:
    folding = limits.UNHOOKED_FLOORS * limits.FLOAT32
    is_near = np.isclose(given, exact, folding, folding * size(exact).rms, equal_nan=True)
    is_mask = np.maximum(given, exact) <= -limits.MASK_VALUE
    return np.asarray(is_near | is_mask | rounds_to(given, exact, stored))


def _stored_type(values: Array) -> np.dtype[np.generic]:
    """Tell the type from the values, since an engine may show its weights upcast."""
    types = map(named_type, reversed(PRECISIONS))
    with np.errstate(over="ignore"):
        return next(t for t in types if np.array_equal(values.astype(t), values, equal_nan=True))


def _change(pair: Pair, held: Array) -> Change | None:
    change = Change(pair, held)
    is_plain = pair.apart > limits.NOTABLE_LOSS and np.isfinite(held).all()
    is_plain = is_plain and held.min() > -limits.MASK_VALUE
    return change if is_plain or change.difference().any() else None


def changes_of(counterparts: Counterparts, weights: Iterable[tuple[str, Array]]) -> list[Change]:
    """Pair a file's weights. One that resembles none is set beside the nearest that it lacks."""
    changes, strays = [], []
    for alias, stored in weights:
        held = np.asarray(rounded(stored, np.dtype(np.float32)), np.float32)
        found, is_known = counterparts.explain(alias, held, _change)
        changes += found
        strays += [held] * (not is_known and held.size >= limits.TELLING_ELEMENTS)
    for held in strays:
        pairs = counterparts.pairs("", held, limits.FOLDED_FACTOR)
        whole = (p for p in pairs if math.prod(p.form.shape) == held.size)
        lacking = (p for p in whole if p.form.names[0] not in counterparts.found)
        changes += [Change(pair, held) for pair in lacking][:1]
    return changes
