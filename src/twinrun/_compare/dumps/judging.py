"""Rule on each matched tensor of a dump, and drop the matches that turn out to be wrong."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from twinrun._compare.dumps.following import Following, Reference
from twinrun._compare.dumps.matching import Match
from twinrun._compare.lockstep.runner import Recording
from twinrun._dump import Quantization
from twinrun._judge import followed, limits
from twinrun._judge.distance import distance, unit
from twinrun._judge.quantized import as_calibrated, is_unlike_noise
from twinrun._judge.ruling import GUILTY, Outcome, Ruling
from twinrun._side import Array, Key, OperatorStats, Stored, is_recurrent

_ROUTES = frozenset({"topk", "argmax", "sort"})
_OPEN = Ruling(Outcome.UNDECIDED)


@dataclass(frozen=True)
class Judged:
    """A match with its ruling. It answers for all that has run since `earlier`."""

    match: Match
    earlier: Key | None
    owner: str | None  # the module that a finding would name
    reference: Stored | None
    candidate: Stored
    ruling: Ruling = _OPEN
    drew: bool = False  # random numbers, which no engine shares

    @property
    def is_guilty(self) -> bool:
        return self.ruling.outcome in GUILTY

    @property
    def identical(self) -> bool:
        return bool(self.reference and self.reference.digest == self.candidate.digest)


@dataclass(frozen=True)
class Judge:
    reference: Reference
    tensors: Mapping[str, Stored]
    precision: np.dtype[Any]  # of the coarser side
    quantization: Quantization | None

    @property
    def unit(self) -> float:
        """The rounding unit of the coarser side. Quantizing costs at least a 16-bit type's."""
        return max(unit(self.precision), limits.QUANTIZED_UNIT * bool(self.quantization))

    def rule(self, following: Following, matches: Sequence[Match]) -> list[Judged]:
        """Rule on matches, which are in the order of the run."""
        plain, items, terms = following.plain, [], {}
        for earlier, match in zip([None, *(m.key for m in matches)], matches, strict=False):
            stats = OperatorStats()
            for call in self.reference.boundaries.calls_between(earlier, match.key):
                stats.add(plain.run.stats.get(call.path, OperatorStats()))
            own, candidate = plain.trace.get(match.key), following.candidate(match)
            own = own if own and own.shape == candidate.shape else None
            items.append(
                Judged(match, earlier, self._owner(earlier, match), own, candidate, drew=stats.drew)
            )
            terms[match] = stats.forward_terms
        differing = [item for item in items if item.reference and not item.identical]
        if self.unit > limits.FLOAT32:
            rulings = self._narrow(following, differing)
        else:
            rulings = self._wide(following, differing, terms)
        return [self._settled(item, rulings.get(item.match), plain) for item in items]

    def _owner(self, earlier: Key | None, match: Match) -> str | None:
        is_own = match.is_named and match.key.site.path == match.name
        return match.name if is_own else self.reference.boundaries.owner(earlier, match.key)

    def _values(self, stored: Stored | None) -> Array:
        assert stored
        return self.reference.boundaries.less_padding(np.asarray(stored.load()))

    def _read(self, run: Recording, item: Judged) -> Array | None:
        stored = run.trace.get(item.match.key)
        return self._values(stored) if stored and stored.shape == item.candidate.shape else None

    def _wide(
        self, following: Following, items: list[Judged], terms: Mapping[Match, int]
    ) -> dict[Match, Ruling | None]:
        def rule(item: Judged, exact: Array | None = None) -> Ruling | None:
            own, candidate = self._values(item.reference), self._values(item.candidate)
            return followed.judge_wide(own, candidate, exact, terms[item.match])

        rulings = {item.match: rule(item) for item in items}
        if rest := [item for item in items if rulings[item.match] is None]:
            run = following.exact(_keys(rest))
            rulings |= {item.match: rule(item, self._read(run, item)) for item in rest}
        return rulings

    def _narrow(self, following: Following, items: list[Judged]) -> dict[Match, Ruling | None]:
        if not items:
            return {}
        plain = following.plain
        is_wide = limits.UNITS[plain.run.precision] <= limits.FLOAT32
        wide = plain if is_wide else following.exact(_keys(items))

        def beside(model: Recording, chosen: list[Judged]) -> Iterator[tuple[Match, Ruling]]:
            for item in chosen:
                exact, modelled = self._read(wide, item), self._read(model, item)
                if exact is not None and modelled is not None:
                    yield item.match, self._beside(item, exact, modelled)

        least = following.modelled(_keys(items), self.precision, self.quantization)
        rulings = dict(beside(least, items))
        guilty = [i for i in items if rulings.get(i.match, _OPEN).outcome in GUILTY]
        if guilty and self.precision.itemsize < 4:
            for match, ruling in beside(
                following.by_operator(_keys(guilty), self.precision), guilty
            ):
                if followed.is_within_operators_rounding(rulings[match], ruling):
                    rulings[match] = ruling
        return {**rulings}

    def _beside(self, item: Judged, exact: Array, modelled: Array) -> Ruling:
        """Rule by the least loss. What a calibration clips is excused, and still counts as lost."""
        candidate = self._values(item.candidate)
        if not self.quantization:
            return followed.judge_narrow(exact, candidate, modelled, self.unit)
        loss = distance(candidate, exact).relative
        if self.quantization.is_static:
            exact, modelled = as_calibrated(exact, candidate, modelled, item.match.is_named)
        ruling = replace(followed.judge_narrow(exact, candidate, modelled, self.unit), error=loss)
        is_notable = ruling.outcome is Outcome.ROUNDING and loss > limits.ENGINE_FLOORS * self.unit
        if is_notable and is_unlike_noise(*followed.by_token(exact, candidate, modelled)):
            return replace(ruling, outcome=Outcome.KERNEL, floors=None)
        return ruling

    def is_recurrent(self, item: Judged) -> bool:
        """Whether its layer may quantize a state of its own at each step, which is not modelled."""
        info = self.reference.runner.side.structure.modules.get(item.owner or "")
        return bool(self.quantization and info and is_recurrent(info))

    def _settled(self, item: Judged, ruling: Ruling | None, plain: Recording) -> Judged:
        if item.identical:
            return replace(item, ruling=Ruling(Outcome.ROUNDING, 0.0))
        if ruling is None:
            return item
        if self.is_recurrent(item) and ruling.outcome in GUILTY:
            is_faint = (ruling.error or math.inf) < limits.NOTABLE_LOSS
            ruling = replace(ruling, outcome=Outcome.UNDECIDED) if is_faint else ruling
        may_flip = self.unit > limits.FLOAT32 and _ROUTES & plain.run.observed
        if ruling.outcome in GUILTY and (item.drew or may_flip):
            arrays = self._values(item.reference), self._values(item.candidate)
            if item.drew or followed.is_in_few_tokens(*arrays, ruling):
                ruling = replace(ruling, outcome=Outcome.UNDECIDED)
        return replace(item, ruling=ruling)

    def without_impostors(self, judged: list[Judged]) -> list[Judged]:
        """Drop what only resembles one of the reference's tensors, as rotated keys do the keys.

        Following a tensor that is really wrong mends what comes after it. Following an impostor
        spoils that.
        """
        matches, results = [item.match for item in judged], self.reference.boundaries.results
        last = {*map(self.reference.boundaries.first.get, results)}
        guessed = (item.match for item in judged if item.is_guilty and not item.match.is_named)
        if not (suspects := {match for match in guessed if match.key not in last}):
            return judged
        unfed = self._again([match for match in matches if match not in suspects], matches)
        changes = [_change(*both) for both in zip(judged, unfed, strict=True)]
        impostors = {
            item.match
            for number, item in enumerate(unfed)
            if item.match in suspects and item.is_guilty
            if next(filter(None, changes[number + 1 :]), 0) < 0
            or self._is_folded(item, judged[number + 1 :], unfed[number + 1 :])
        }
        kept = [match for match in matches if match not in impostors]
        return self._again(kept, kept) if impostors else judged

    def _is_folded(self, item: Judged, fed: list[Judged], unfed: list[Judged]) -> bool:
        """Whether a gross difference changes nothing after it, as a ReLU in a clamp does not."""
        is_gross = self.quantization and (item.ruling.error or 0) > limits.NOTABLE_LOSS
        errors = (
            (a.ruling.error or 0, b.ruling.error or 0) for a, b in zip(fed, unfed, strict=True)
        )
        after = next(((a, b) for a, b in errors if a != b), None)
        line = limits.UNSTEADY_SHARE * (item.ruling.error or 0)
        return bool(
            is_gross and after and after[1] < line and not any(i.is_guilty for i in unfed[:1])
        )

    def with_runners_up(
        self, judged: list[Judged], runner_up: Callable[[Match, Match], Match | None]
    ) -> list[Judged]:
        """Take a later tensor for the one before a fault, if that mends the fault.

        Noise may make a product look nearer to a layer's output than its sum with a faint bias.
        """
        matches = [item.match for item in judged]
        offers = {
            number: other
            for number, (before, item) in enumerate(pairwise(judged))
            if item.is_guilty and (other := runner_up(before.match, item.match))
        }
        if not offers:
            return judged
        tried = [offers.get(number, match) for number, match in enumerate(matches)]
        again = self._again(tried, tried)
        mend = {n for n in offers if not (again[n].is_guilty or again[n + 1].is_guilty)}
        kept = [offers[n] if n in mend else match for n, match in enumerate(matches)]
        return again if kept == tried else self._again(kept, kept) if mend else judged

    def _again(self, fed: Sequence[Match], matches: Sequence[Match]) -> list[Judged]:
        wanted = {match.key for match in matches}
        return self.rule(Following(self.reference, self.tensors, fed, wanted), matches)


def _keys(items: Sequence[Judged]) -> list[Key]:
    return [item.match.key for item in items]


def _change(before: Judged, after: Judged) -> int:
    """Give -1 if a fault has shrunk, 1 if one has grown, and otherwise 0."""
    old, new = before.ruling.error or 0, after.ruling.error or 0
    if not (before.is_guilty or after.is_guilty) or math.isclose(
        old, new, rel_tol=limits.REFACTOR_SHARE
    ):
        return 0
    return 1 if new > old else -1
