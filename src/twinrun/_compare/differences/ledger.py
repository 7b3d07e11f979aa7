"""The gradients at one point, and how the tensors move around it."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twinrun._compare.differences.accounts import Account, Accounts, Term, Variable, weight_key
from twinrun._compare.differences.moves import (
    Direction,
    Runs,
    mirrored,
    reach,
    scattered,
    scattered_by_value,
)
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._judge.slopes import DERIVATIVE, ROUGHNESS, STENCIL, Slope, rms
from twinrun._side import GRADIENT_OF, Array, Key, Role, Site, Stored
from twinrun._trace.store import Store
from twinrun._trace.trace import Trace

# A tensor whose gradient is small moves further, so that it counts; by this factor at most.
_BALANCE = 8
_FLOW, _SIZE, _VALUE = range(3)
# For each term: its movement times its gradient, that product's size, and the size of the values
# that moved times their gradient.
Flows = Mapping[Term, Array]


@dataclass(frozen=True)
class Spot:
    """A point at which to differentiate: the case's own values, or a little way off."""

    away: float = 0.0
    zeros_move: bool = True
    seed: int = 0
    ties_stay: bool = False


@dataclass(frozen=True)
class Setting:
    """What holds for all spots of one step."""

    runs: Runs
    accounts: Accounts
    trace: Trace  # of the real run
    still: Mapping[str, tuple[int, ...]]  # rows of weights that do not move
    unit: float  # of the real run
    symmetric: Collection[Variable] = ()  # matrices that must stay so


class Ledger:
    def __init__(
        self,
        setting: Setting,
        spot: Spot,
        bridged: Collection[Key] = (),
        muted: Mapping[Key, Array] | None = None,
    ) -> None:
        self.setting, self.spot, self.accounts = setting, spot, setting.accounts
        self._bridged, self._store = bridged, Store()
        self._loud: Mapping[Variable, Array] = {}
        self._offset = self._away()
        self._base, self._passed = Trace(), Trace()

        def keep(key: Key, made: Array, passed: Array) -> None:
            if is_float(made.dtype) and key.site.role is not Role.FINAL:
                self._base.put(key, self._store.keep(made))
                self._passed.put(key, None if passed is made else self._store.keep(passed))

        self.run = setting.runs.run([(spot.away, self._offset)], keep, True, bridged, muted)
        self._parts: dict[Key, list[tuple[Stored, int]]] = defaultdict(list)
        for key, part, sign in self.accounts.gradient_parts(self._base):
            self._parts[key] += [(stored, sign)] if (stored := self._base.get(part)) else []
        self._balance = self._balanced(self.accounts.variables())

    def _away(self) -> Direction:
        setting, spot = self.setting, self.spot
        found = {}
        for number, variable in enumerate(setting.accounts.variables() if spot.away else ()):
            sizes = self._reach(variable, setting.trace)
            found[variable] = self._allowed(variable, scattered(sizes, spot.seed, number))
        return found

    def _allowed(self, variable: Variable, moves: Array) -> Array:
        moves = np.where(self._loud[variable], 0.0, moves) if variable in self._loud else moves
        return mirrored(moves) if variable in self.setting.symmetric else moves

    @property
    def is_faint(self) -> bool:
        return bool(self._loud)

    def fainter(self) -> "Ledger | None":
        """Give a ledger that perturbs only the elements with small gradients, if there are any."""
        slopes = {}
        for variable in filter(self.has, self.accounts.variables()):
            sizes, gradient = self._reach(variable, self._base), self.gradient_of(variable)
            sizes_of_gradient = (
                np.zeros_like(sizes) if gradient is None else np.abs(gradient * sizes)
            )
            slopes[variable] = np.where(
                self._loud.get(variable, False) | (sizes == 0), -1, sizes_of_gradient
            )
        line = limits.FAINT_SHARE * max((slope.max() for slope in slopes.values()), default=0)
        loud = {variable: ~((slope >= 0) & (slope < line)) for variable, slope in slopes.items()}
        if all(mask.all() for mask in loud.values()):
            return None
        twin = copy.copy(self)
        twin._loud, twin._balance = loud, {}
        vars(twin).pop("magnitudes", None)
        return twin

    def key_of(self, variable: Variable) -> Key:
        first = self.accounts.passes.numbers[0]
        return weight_key(variable, first) if isinstance(variable, str) else variable

    def _reach(self, variable: Variable, trace: Trace) -> Array:
        stored = trace.get(self.key_of(variable))
        assert stored
        sizes = reach(stored.load(), self.spot.zeros_move)
        for row in self.setting.still.get(variable, ()) if isinstance(variable, str) else ():
            sizes[row] = 0
        return sizes

    def _raw_gradient(self, key: Key) -> Array | None:
        if key.site.role is Role.LOSS:
            return np.ones(())
        parts = self._parts.get(key)
        if not parts:
            return None
        with np.errstate(all="ignore"):
            return np.asarray(sum(sign * part.load().astype(np.float64) for part, sign in parts))

    def _gradient(self, key: Key) -> Array | None:
        found = self._raw_gradient(key)
        return None if found is None else np.where(np.isfinite(found), found, 0.0)

    def gradient_of(self, variable: Variable) -> Array | None:
        numbers = self.accounts.passes.numbers
        keys = (
            [weight_key(variable, n) for n in numbers] if isinstance(variable, str) else [variable]
        )
        parts = [part for key in keys if (part := self._raw_gradient(key)) is not None]
        return np.asarray(sum(parts)) if parts else None

    def has(self, variable: Variable) -> bool:
        stored = self._base.get(self.key_of(variable))
        return stored is not None and math.prod(stored.shape) > 0

    def is_finite(self, variable: Variable) -> bool:
        gradient = self.gradient_of(variable)
        return gradient is None or bool(np.isfinite(gradient).all())

    def count_elements(self) -> int:
        found = (self._base.get(self.key_of(variable)) for variable in self.accounts.variables())
        return sum(math.prod(stored.shape) for stored in found if stored)

    def _balanced(self, variables: Sequence[Variable]) -> dict[Variable, float]:
        sizes = {}
        for variable in filter(self.has, variables):
            gradient = self.gradient_of(variable)
            size = 0 if gradient is None else _norm(gradient * self._reach(variable, self._base))
            sizes[variable] = size if 0 < size < math.inf else 0.0
        middle = float(np.median([size for size in sizes.values() if size] or [0]))
        return {v: min(max(middle / s, 1 / _BALANCE), _BALANCE) for v, s in sizes.items() if s}

    def direction(self, number: int, variables: Iterable[Variable] | None = None) -> Direction:
        """A variable's part is the same whichever others are asked for."""
        wanted = self.accounts.variables() if variables is None else variables
        seeds, found = (self.spot.seed, self.setting.runs.stage.step, number + 1), {}
        for variable in filter(self.has, wanted):
            sizes, stored = self._reach(variable, self._base), self._base.get(self.key_of(variable))
            if stored and self.spot.ties_stay:
                moves = scattered_by_value(sizes, stored.load(), *seeds)
            else:
                sizes = sizes * self._balance.get(variable, 1.0)
                moves = scattered(sizes, *seeds, self._numbers[variable])
            found[variable] = self._allowed(variable, moves)
        return found

    def is_symmetric(self, variable: Variable) -> bool:
        """Say whether a matrix and its gradient are symmetric, as a Cholesky factor needs them."""
        stored, gradient = self._base.get(self.key_of(variable)), self.gradient_of(variable)
        if not stored or gradient is None or gradient.ndim < 2:
            return False
        if gradient.shape[-1] != gradient.shape[-2] or not np.triu(gradient, 1).any():
            return False
        both = stored.load(), gradient
        return all(
            distance(slope.swapaxes(-1, -2), slope).relative
            <= limits.START_UNITS * self.setting.unit
            for slope in both
        )

    @cached_property
    def _numbers(self) -> dict[Variable, int]:
        every = self.accounts.in_backward_order()
        return {variable: number for number, variable in enumerate(every)}

    def _moved(self, key: Key, now: Array, trace: Trace) -> Array | None:
        """Give a moved tensor, or None if it has another shape. Infinite masks do not move."""
        before = trace.get(key)
        if before is None or before.shape != now.shape:
            return None
        start = before.load().astype(np.float64, copy=False)
        with np.errstate(all="ignore"):
            return np.where(np.isfinite(start), now.astype(np.float64, copy=False) - start, 0.0)

    def flows(self, direction: Direction, by: float, alone: bool = False) -> Flows:
        """`alone` holds every tensor at a boundary still, but for what `direction` adds to it."""
        found: dict[Term, Array] = {}
        still = {key: self._base.get(key) for key in self.accounts.boundaries if alone}

        def look(key: Key, made: Array, passed: Array) -> None:
            if key not in self._keys or (gradient := self._gradient(key)) is None:
                return
            if (moved := self._moved(key, made, self._base)) is None:
                return
            found[Term(key)] = _flow(gradient, moved, made)
            if passed is not made:
                whole = self._moved(
                    key, passed, self._passed if self._passed.get(key) else self._base
                )
                found[Term(key, added=True)] = _flow(gradient, np.asarray(whole) - moved, passed)

        self.setting.runs.run([(self.spot.away, self._offset), (by, direction)], look, still=still)
        # What the run did not reach, or reached in another shape, makes its accounts unknown.
        lost = (key for key in self._keys if Term(key) not in found)
        return found | {Term(key): np.full(3, math.nan) for key in lost}

    @cached_property
    def _keys(self) -> set[Key]:
        every = {term.key for terms in self.accounts.terms.values() for term in terms}
        return {key for key in every if key.site.role is Role.LOSS or self._parts.get(key)}

    def measure(
        self, directions: Iterable[Direction], step: float, alone: bool = False
    ) -> "Measure":
        runs = [
            [self.flows(direction, times * step, alone) for times in STENCIL]
            for direction in directions
        ]
        return Measure(self, step, runs)

    def unit_of(self, accounts: Collection[Account]) -> float:
        """How finely their code rounds in these runs."""
        stats = self.run.stats
        narrow = any(account in stats and stats[account].not_upcasted for account in accounts)
        if not self.setting.runs.plan.upcast:
            return self.setting.unit
        return max(limits.FLOAT32, self.setting.unit) if narrow else limits.FLOAT64

    @cached_property
    def magnitudes(self) -> dict[Key, tuple[float, float, float]]:
        """The sizes of each tensor times its gradient, of one element, and of the gradient."""
        found = {}
        for key in self._keys:
            stored, gradient = self._base.get(key), self._gradient(key)
            if stored and gradient is not None and gradient.shape == stored.shape:
                values = stored.load().astype(np.float64)
                values = np.where(np.abs(values) < limits.LARGEST_VALUE, values, 0)
                moving = values[~self._loud[key]] if key in self._loud else values
                found[key] = _norm(gradient * values), rms(moving), _norm(gradient)
        return found

    def gets_only_zeros(self, account: Account) -> bool:
        made = (term.key for term, sign in self.accounts.terms[account].items() if sign > 0)
        sizes = [self.magnitudes[key][2] for key in made if key in self.magnitudes]
        return bool(sizes) and not any(sizes)

    def moving(self, keys: Collection[Key], step: float) -> set[Key]:
        """Those that follow the variables."""
        found = set()

        def look(key: Key, made: Array, passed: Array) -> None:
            if key in keys and (moved := self._moved(key, made, self._base)) is not None:
                found.update([key] if moved.any() else [])

        self.setting.runs.run([(self.spot.away, self._offset), (step, self.direction(0))], look)
        return found

    def muting(
        self, keys: Collection[Key], directions: Sequence[Direction], step: float
    ) -> tuple["Ledger", int]:
        """Its twin with no gradient at the elements that cross a kink, and their number."""
        masks: dict[Key, Array] = {}
        for direction in directions:
            sums: dict[Key, Array] = {}
            for times, weights in zip(STENCIL, ROUGHNESS.T, strict=True):

                def look(key: Key, made: Array, _: Array, weights: Array = weights) -> None:
                    if key in keys and (moved := self._moved(key, made, self._base)) is not None:
                        sums[key] = sums.get(key, 0) + np.multiply.outer(weights, moved)  # noqa: B023

                moves = [(self.spot.away, self._offset), (times * step, direction)]
                self.setting.runs.run(moves, look)
            for key, both in ((key, both) for key, both in sums.items() if both.size):
                rough = np.abs(both).sum(0)
                usual = np.quantile(np.nan_to_num(rough), 0.9)
                at = Key(Site(GRADIENT_OF[key.site.role], *key.site.call), key.slot)
                masks[at] = masks.get(at, False) | ~(rough <= limits.ROUGH_FACTOR * usual)
        twin = Ledger(self.setting, self.spot, self._bridged, masks)
        return twin, sum(int(mask.sum()) for mask in masks.values())


def _norm(values: Array) -> float:
    return rms(values) * math.sqrt(values.size)


def _flow(gradient: Array, moved: Array, values: Array) -> Array:
    with np.errstate(all="ignore"):
        counts = (gradient != 0) & (moved != 0)
        product = np.where(counts, gradient * moved, 0.0)
        held = np.where(counts, gradient * values.astype(np.float64, copy=False), 0.0)
        return np.array([product.sum(), _norm(product), _norm(held)])


@dataclass(frozen=True)
class Measure:
    """The flows at each point of the stencil, for each direction."""

    ledger: Ledger
    step: float
    runs: Sequence[Sequence[Flows]]

    def _table(self, terms: Iterable[Term]) -> Array:
        """Its axes are direction, point, term and kind."""
        terms, zeros = list(terms), np.zeros(3)
        table = [[[flows.get(t, zeros) for t in terms] for flows in runs] for runs in self.runs]
        return np.array(table).reshape(len(self.runs), len(STENCIL), len(terms), 3) / self.step

    def claimed(self, terms: Iterable[Term]) -> Array:
        """The slopes that the gradients of these terms give."""
        return np.asarray(self._table(terms)[..., _FLOW].sum(2) @ DERIVATIVE)

    def slope(self, accounts: Collection[Account]) -> Slope:
        terms = self.ledger.accounts.together(accounts)
        if not terms:
            return Slope(np.zeros(len(self.runs)), 0.0, 0.0, 0.0, 0.0, 0.0, moved=0.0)
        table, observed = self._table(terms), np.array([*terms.values()])
        nearest = table[:, 1:3].reshape(-1, len(terms), 3)
        sizes, held = (np.array([*map(rms, nearest[..., kind].T)]) for kind in (_SIZE, _VALUE))
        known = np.array([self.ledger.magnitudes.get(term.key, (0, 0, 0)) for term in terms])
        unit, made, taken = self.ledger.unit_of(accounts), observed > 0, observed < 0
        with np.errstate(all="ignore"):
            balance = table[..., _FLOW] @ observed
            roughness = rms(balance @ ROUGHNESS.T) * math.sqrt(len(ROUGHNESS))
            # A result that stands still may have moved by less than its rounding.
            lost = min(unit * _norm(known[made, 0]) / self.step, _norm(sizes[taken]))
            rounding = max(unit * _norm(held) / 2, lost * self.ledger.is_faint)
            return Slope(
                gaps=balance @ DERIVATIVE,
                noise=float(np.maximum(roughness, rounding)),
                size=max(_norm(sizes[made]), _norm(sizes[taken])),
                unit=unit,
                whole=_norm(known[:, 0]),
                plain=float(known[taken, 1].max(initial=0)) * _norm(known[made, 2]),
                moved=_norm(sizes[made]),
            )
