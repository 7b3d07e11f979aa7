"""What a narrow type must lose, and what only an unsound use of it loses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import blocks, distance, ratio
from twinrun._side import Array

_SAMPLE = 1 << 18


def _bulk(first: Array, second: Array) -> float:
    """The error that all but the worst elements stay within. A flipped top-k moves only a few."""
    picked = np.random.default_rng(0).integers(first.size, size=_SAMPLE)
    a, b = (array.reshape(-1)[picked if first.size > _SAMPLE else ...] for array in (first, second))
    with np.errstate(all="ignore"):
        errors = np.abs(np.subtract(a, b, dtype=np.float64))
    return float(np.quantile(np.nan_to_num(errors, nan=0, posinf=0), limits.BULK))


def times_the_least_loss(
    sides: tuple[Array, Array], exact: Array, moved: Sequence[Array], share: float, allowed: float
) -> float:
    """How far apart two sides are, in what any sound implementation in a narrow type loses.

    Args:
        sides: One tensor from each side.
        exact: The tensor in float64.
        moved: The same, from runs whose inputs and weights were moved as rounding moves them.
        share: What one rounding to the narrow type typically loses.
        allowed: Up to this many times, the answer need not be exact.
    """
    found = distance(*sides)
    if np.abs(exact).max(initial=0) <= limits.FLOAT32 * found.error.rms:
        return 0.0  # it cancels to zero, so it has no size of which to lose a share
    rounding = share * found.size.rms
    floor = max([rounding, *(distance(array, exact).error.rms for array in moved)])
    if (times := ratio(found.error.rms, floor)) <= allowed:
        return times
    return min(
        times, ratio(_bulk(*sides), max([rounding, *(_bulk(array, exact) for array in moved)]))
    )


def wrong_factor(
    error: Array, effects: Sequence[Array], noises: Iterable[Array]
) -> tuple[int, float] | None:
    """Find a weight on which a factor explains more of an error than rounding can.

    Args:
        error: The candidate's tensor less the reference's, both in float64.
        effects: What each weight adds to the tensor when it grows by one rounding unit.
        noises: What rounding the weights adds, in several draws. They are costly, and seldom read.

    Returns:
        The weight's number, and the units by which it would have to grow.
    """
    sizes = [float(np.linalg.norm(effect)) for effect in effects]

    def along(change: Array, number: int) -> float:
        return float(np.vdot(change, effects[number])) / sizes[number]

    parts = {number: along(error, number) for number, size in enumerate(sizes) if size}
    # Rounding does lean where it drops an adapter that is smaller than the weight's last place.
    least = limits.MEAN_ROUNDING * max(sizes, default=0)
    suspects = [n for n in parts if abs(parts[n]) > max(limits.FACTOR_UNITS * sizes[n], least)]
    if not suspects:
        return None
    best = max(suspects, key=lambda number: abs(parts[number]))
    chance = np.sqrt(np.mean([along(noise, best) ** 2 for noise in noises]))
    is_sure = abs(parts[best]) > limits.FACTOR_DEVIATIONS * chance
    return (best, parts[best] / sizes[best]) if is_sure else None


@dataclass
class Updates:
    """The updates of weights that one side keeps in a narrower type than the other."""

    meant: float = 0.0  # the sum of the squares of the wider side's changes
    made: float = 0.0  # the sum of their products with the narrower side's

    def add(self, before: Array, wide: Array, narrow: Array) -> None:
        """The weight before the update, and after it on each side."""
        with np.errstate(all="ignore"):
            for old, rounded, a, b in blocks(before, before.astype(narrow.dtype), wide, narrow):
                meant, made = (np.nan_to_num(x, posinf=0, neginf=0) for x in (a - old, b - rounded))
                self.meant += float(np.einsum("i,i->", meant, meant))
                self.made += float(np.einsum("i,i->", meant, made))

    @property
    def lost(self) -> float:
        """The share that rounding has taken. Stochastic rounding takes none, on average."""
        return min(1 - self.made / self.meant, 1.0) if self.meant else 0.0
