"""Settle every account: by other step sizes first, and then at other points."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from twinrun._compare.differences.accounts import Account
from twinrun._compare.differences.ledger import Ledger, Measure, Setting, Spot
from twinrun._compare.differences.moves import Direction
from twinrun._judge import limits
from twinrun._judge.slopes import Outcome, Ruling, Slope, rms, rule
from twinrun._side import Key, Role

# Few directions do where the margin is a thousandfold.
_DIRECTIONS = dict.fromkeys(limits.FINE_STEPS, 2) | dict.fromkeys(limits.COARSE_STEPS, 4)
_FAINT_DIRECTIONS = dict.fromkeys((limits.FINE_STEPS[0], limits.COARSE_STEPS[1]), 2)
_NEAR, _FAR = limits.OFF_KINK
# Tried in this order. At the edge of a domain, as for a root of zero, zeros must stay.
_SPOTS = (Spot(_NEAR, seed=1), Spot(_FAR, seed=2), Spot(0, False, 3), Spot(_NEAR, False, 4))
_MUTED_SPOTS = Spot(_FAR, seed=5), Spot(_FAR, seed=6), Spot(_FAR, seed=7)
_TIED = Spot(0, False, 8, ties_stay=True)
_PAIRS = 3


@dataclass(frozen=True)
class Evidence:
    ledger: Ledger
    step: float
    slope: Slope
    only_here: bool = False  # the gradient is right a little way off
    faint: bool = False  # it shows only while the larger elements are held still


@dataclass
class Survey:
    """`first` is the ledger at the case's own values."""

    first: Ledger
    bridged: Collection[Key]
    cleared: dict[Account, Evidence] = field(default_factory=dict)
    guilty: dict[Account, Evidence] = field(default_factory=dict)
    muted: int = 0  # the most elements that were left out at one point
    _suspects: dict[Account, Evidence] = field(default_factory=dict)
    _coarse: set[Account] = field(default_factory=set)

    @property
    def _setting(self) -> Setting:
        return self.first.setting

    @property
    def pending(self) -> list[Account]:
        return [
            a for a in self.first.accounts.terms if a not in self.cleared and a not in self.guilty
        ]

    def run(self) -> None:
        self._coarse = {a for a in self.pending if self.first.unit_of([a]) > limits.FLOAT64}
        rulings = self._climb(self.first, self.pending)
        self._weigh(self.first, rulings)
        self._coarse |= {a for a, ruling in rulings.items() if ruling.step in limits.COARSE_STEPS}
        self._mute_kinks({a for a in self.pending if a in self._coarse and a not in self._suspects})
        for spot in _SPOTS:
            wanted = [a for a in self.pending if spot.away != _NEAR or a not in self._coarse]
            # Zeros that stay could hide what an earlier point has shown.
            wanted = [a for a in wanted if spot.zeros_move or not self._was_suspect_of_all(a)]
            if wanted and not (ledger := Ledger(self._setting, spot, self.bridged)).run.failure:
                self._weigh(ledger, self._climb(ledger, wanted))
        self._move_ties_together()

    def _move_ties_together(self) -> None:
        """However a tie is broken, the gradients of the tied elements must add up."""
        wanted = [a for a, evidence in self.cleared.items() if evidence.ledger is not self.first]
        wanted = [account for account in wanted if account not in self._coarse]
        if not wanted or (ledger := Ledger(self._setting, _TIED, self.bridged)).run.failure:
            return
        step = limits.FINE_STEPS[0]
        for account, slope in self._slopes(ledger.measure([ledger.direction(0)], step), wanted):
            evidence = Evidence(ledger, step, slope, only_here=True)
            if slope.disagrees and _has_derivative(account, evidence):
                self._convict(account, evidence)

    def look_closer(self) -> None:
        """Move the elements whose slopes the others drown. A fault must show at two points."""
        spots = dict.fromkeys(evidence.ledger for evidence in self.cleared.values())
        for ledger in spots:
            wanted = [a for a, evidence in self.cleared.items() if evidence.ledger is ledger]
            found = self._faint_suspects(ledger, [a for a in wanted if a not in self._coarse])
            other = replace(ledger.spot, away=_NEAR, seed=9)
            if found and not (twin := Ledger(self._setting, other, self.bridged)).run.failure:
                for account in self._faint_suspects(twin, [*found]):
                    self._convict(account, found[account])

    def _faint_suspects(self, start: Ledger, wanted: list[Account]) -> dict[Account, Evidence]:
        found: dict[Account, Evidence] = {}
        ledger: Ledger | None = start
        for _ in range(limits.FAINT_ROUNDS):
            wanted = [account for account in wanted if account not in found]
            if not (wanted and ledger and (ledger := ledger.fainter())):
                break
            for account, ruling in self._climb(ledger, wanted, _FAINT_DIRECTIONS).items():
                if ruling.outcome is Outcome.SUSPECT:
                    found[account] = Evidence(ledger, ruling.step, ruling.slope, faint=True)
        return found

    def _convict(self, account: Account, evidence: Evidence) -> None:
        del self.cleared[account]
        self.guilty[account] = evidence

    def _was_suspect_of_all(self, account: Account) -> bool:
        earlier = self._suspects.get(account)
        return bool(earlier and earlier.ledger.spot.zeros_move and earlier.ledger.spot.away)

    def _climb(
        self, ledger: Ledger, accounts: Sequence[Account], steps: Mapping[float, int] = _DIRECTIONS
    ) -> dict[Account, Ruling]:
        slopes: dict[Account, dict[float, Slope]] = defaultdict(dict)
        rulings: dict[Account, Ruling] = {}
        for step, number in steps.items():
            unsettled = [a for a in accounts if a not in rulings or not rulings[a].final]
            able = [a for a in unsettled if step in limits.COARSE_STEPS or a not in self._coarse]
            if not able:
                continue
            measure = ledger.measure(map(ledger.direction, range(number)), step)
            for account, slope in self._slopes(measure, able):
                slopes[account][step] = slope
                rulings[account] = rule(slopes[account])
        return rulings

    def _slopes(
        self, measure: Measure, accounts: Sequence[Account]
    ) -> Iterator[tuple[Account, Slope]]:
        """A tied weight, or a tensor kept in an attribute, unbalances accounts that then cancel."""
        slopes = {account: measure.slope([account]) for account in accounts}
        unsure = [account for account, slope in slopes.items() if not slope.is_sharp]
        wrong = [account for account in unsure if slopes[account].disagrees]
        wholes = (measure.slope(group) for group in (wrong, unsure) if wrong and len(group) > 1)
        whole = next((slope for slope in wholes if slope.agrees), None)
        for account, slope in slopes.items():
            explained = whole and account in wrong and whole.allowed < slope.gap / 2
            yield account, slope.as_part_of(whole) if whole and explained else slope

    def _weigh(self, ledger: Ledger, rulings: dict[Account, Ruling]) -> None:
        for account, ruling in rulings.items():
            evidence, earlier = (
                Evidence(ledger, ruling.step, ruling.slope),
                self._suspects.get(account),
            )
            if ruling.outcome is Outcome.SUSPECT and earlier:
                at_first = earlier.ledger is self.first and earlier.slope.is_smooth
                self.guilty[account] = earlier if at_first else evidence
            elif ruling.outcome is Outcome.SUSPECT:
                self._suspects[account] = evidence
            elif ruling.outcome is Outcome.CLEAR:
                if earlier and earlier.ledger is self.first and _has_derivative(account, earlier):
                    self.guilty[account] = Evidence(self.first, earlier.step, earlier.slope, True)
                else:
                    self.cleared[account] = evidence

    def _mute_kinks(self, accounts: set[Account]) -> None:
        """A coarse step crosses kinks everywhere, so the outputs that meet one are left out.

        That is done at two points, where they are different ones.
        """
        books = self.first.accounts
        outputs = {k: books.sides_of(k) for k in books.boundaries if k.site.role is Role.OUTPUT}
        accounts -= {taker for maker, taker in outputs.values() if maker in accounts}
        keys = {key for key, (maker, _) in outputs.items() if maker in accounts}
        step, votes = limits.COARSE_STEPS[0], defaultdict[Account, list[Outcome]](list)
        for spot in _MUTED_SPOTS:
            if not accounts or (plain := Ledger(self._setting, spot, self.bridged)).run.failure:
                break
            directions = [plain.direction(number) for number in range(_DIRECTIONS[step])]
            ledger, muted = plain.muting(keys, directions, step)
            measure = ledger.measure(directions, step)
            for account in [*accounts]:
                ruling = rule({step: measure.slope([account])})
                votes[account].append(ruling.outcome)
                if ruling.outcome is Outcome.UNDECIDED:
                    accounts.remove(account)
                elif votes[account].count(ruling.outcome) > 1:
                    is_clear = ruling.outcome is Outcome.CLEAR
                    # One element's fault is not seen where that element is left out.
                    if not (is_clear and Outcome.SUSPECT in votes[account]):
                        found = self.cleared if is_clear else self.guilty
                        found[account] = Evidence(ledger, step, ruling.slope)
                    self.muted = max(self.muted, muted)
                    accounts.remove(account)


def _has_derivative(account: Account, evidence: Evidence) -> bool:
    """At a tie of three, a median has steady slopes in all directions, but they do not add up."""
    ledger, slope = evidence.ledger, evidence.slope
    if not slope.is_smooth:
        return False
    for pair in range(_PAIRS):
        a, b = ledger.direction(2 * pair), ledger.direction(2 * pair + 1)
        both: list[Direction] = [{v: a[v] + sign * b[v] for v in a} for sign in (1, -1)]
        gaps = ledger.measure([a, b, *both], evidence.step).slope([account]).gaps
        apart = gaps[2:] - [gaps[0] + gaps[1], gaps[0] - gaps[1]]
        if not rms(apart) <= limits.SMOOTH_SHARE * slope.gap:
            return False
    return True
