"""Is a gradient the derivative? The ruling on finite differences of one piece of code."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from twinrun._judge import limits
from twinrun._side import Array

# The multiples of a step at which a function is evaluated, besides zero.
STENCIL = (-2, -1, 1, 2)
# A first derivative, right to the fourth order. Then the third and the fourth difference, which
# are as large as its error, whether that comes from rounding, curvature or a kink.
DERIVATIVE = np.array([1, -8, 8, -1]) / 12
ROUGHNESS = np.array([[1, -2, 2, -1], [1, -4, -4, 1]]) / 4
_NONE_TO_FLOAT32 = limits.SLOPE_UNITS * limits.FLOAT32


@dataclass(frozen=True)
class Slope:
    """What one step size shows, along a few directions. Not finite if the step was not possible."""

    gaps: Array  # the true slope less the one that the gradient gives, for each direction
    noise: float
    size: float  # of a typical slope
    unit: float  # of the arithmetic's rounding
    whole: float  # the slope if each tensor moved by its own size
    plain: float  # the slope if the derivative were one
    moved: float  # the slope of its results alone

    @property
    def frozen(self) -> bool:
        return not self.moved

    @property
    def gap(self) -> float:
        return rms(self.gaps)

    @property
    def allowed(self) -> float:
        exact = _NONE_TO_FLOAT32 * self.size
        dust = limits.SLOPE_DUST_UNITS * self.unit * self.whole
        # Where 1 + erf(x) is all cancellation, it stands still though its slope is not zero.
        dust += limits.FLOAT64_NOISE * self.plain * self.frozen
        return limits.SLOPE_NOISES * self.noise + exact + dust

    @property
    def agrees(self) -> bool:
        return self.gap <= self.allowed < math.inf

    @property
    def disagrees(self) -> bool:
        return self.allowed < self.gap < math.inf

    @property
    def sensitivity(self) -> float:
        """The smallest error that would show, as a share of the gradient."""
        if not self.allowed < math.inf:
            return math.inf
        # Huge values, such as a mask, make the whole large and excuse nothing.
        whole = min(self.whole, self.plain or self.whole)
        if self.size <= self.allowed <= _NONE_TO_FLOAT32 * whole:
            return 0.0  # the slope cancels to zero
        return self.allowed / self.size if self.size else math.inf

    @property
    def is_sharp(self) -> bool:
        return self.agrees and self.sensitivity <= limits.SHARP_SLOPE

    @property
    def is_flat(self) -> bool:
        """Say whether there is too little slope to matter, as where a sigmoid is saturated."""
        return self.allowed + self.size <= _NONE_TO_FLOAT32 * (self.whole + self.plain)

    @property
    def is_smooth(self) -> bool:
        """Beside a huge gradient even a jump would seem so, unless the results are asked too."""
        least = min(self.gap, max(self.moved, self.plain))
        return self.noise <= limits.SMOOTH_SHARE * least

    def as_part_of(self, group: "Slope") -> "Slope":
        noise = group.allowed / limits.SLOPE_NOISES
        return replace(self, gaps=group.gaps, noise=noise, moved=self.moved or group.size)


def rms(values: Array) -> float:
    with np.errstate(all="ignore"):
        peak = float(np.abs(values).max(initial=0))
        return peak * math.sqrt(np.mean((values / peak) ** 2)) if 0 < peak < math.inf else peak


class Outcome(Enum):
    CLEAR = auto()
    SUSPECT = auto()
    UNDECIDED = auto()


@dataclass(frozen=True)
class Ruling:
    outcome: Outcome
    step: float  # the size that tells most
    slope: Slope
    final: bool = False  # no further step size would change it


def rule(slopes: Mapping[float, Slope]) -> Ruling:
    """Given what each step size has shown so far."""
    best = min(slopes, key=lambda step: (not slopes[step].agrees, slopes[step].sensitivity))
    # A step too small to move anything agrees with a gradient of zero, and with no other.
    agreeing = {h: s for h, s in slopes.items() if s.agrees and not s.frozen}
    if sharp := next((h for h, s in agreeing.items() if s.is_sharp), None):
        return Ruling(Outcome.CLEAR, sharp, slopes[sharp], final=True)
    bound = min((slope.allowed for slope in agreeing.values()), default=math.inf)
    against = {h: s for h, s in slopes.items() if s.disagrees and s.gap < 2 * bound}
    if against:
        step = min(against, key=lambda h: (against[h].frozen, against[h].allowed / against[h].gap))
        alike = [s for s in against.values() if _alike(s.gap, against[step].gap) and not s.frozen]
        return Ruling(Outcome.SUSPECT, step, against[step], final=len(alike) > 1)
    if slopes[best].agrees and slopes[best].sensitivity <= limits.BLUNT_SLOPE:
        return Ruling(Outcome.CLEAR, best, slopes[best], final=slopes[best].is_sharp)
    # At a kink, the noise is the same at every step size.
    fine = [slope.noise for step, slope in slopes.items() if step in limits.FINE_STEPS]
    at_kink = len(fine) > 1 and _alike(fine[0], fine[1], 1.01)
    is_flat = slopes[best].agrees and slopes[best].is_flat and not at_kink
    return Ruling(Outcome.CLEAR if is_flat else Outcome.UNDECIDED, best, slopes[best], at_kink)


def _alike(first: float, second: float, factor: float = 2) -> bool:
    return first / factor < second < first * factor
