"""What a conversion's rounding to 16 bits explains, and what it does not.

A weight that was folded or merged has its own rounding, which stays in float64. That error is
scattered. A wrong factor or a wrongly scaled adapter leans one way, and shows far below it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from twinrun._compare import paths
from twinrun._compare.lockstep.float64_runs import as_if_rounded, run_in_float64
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.state import distance_between
from twinrun._judge import limits
from twinrun._judge.distance import Norms, is_float, unit
from twinrun._judge.precision import wrong_factor
from twinrun._judge.ruling import CLEARED, Outcome, Ruling
from twinrun._report import Phase
from twinrun._side import Array, Entry, Stored
from twinrun._trace.trace import Trace

_MOST_RUNS = 16  # a module with more weights has several scaled at once


def has_rounded_weights(trial: Trial, tensor: Tensor) -> bool:
    """Say whether a 16-bit forward pass has made it of converted weights."""
    is_coarse = trial.precision > limits.FLOAT32 and tensor.phase is Phase.FORWARD
    return is_coarse and tensor.owner in trial.with_converted_weights


class RoundedWeights:
    """Runs of the reference in float64, in which only the weights that have no twin are moved."""

    def __init__(self, trial: Trial, tensors: Sequence[Tensor]) -> None:
        self._trial = trial
        sources = (t.comparison.source for t in tensors if has_rounded_weights(trial, t))
        self._wanted = {key for source in sources for key in source.keys}
        self._rounded, self._scaled = cache(self._run_rounded), cache(self._run_scaled)

    @cached_property
    def _weights(self) -> dict[str | None, list[str]]:
        """The converted weights by their modules, with the statistics of a norm that is gone."""
        trial, found = self._trial, defaultdict(list)
        linked = {name for link in trial.stage.pairing.tensors.values() for name in link.names}
        for name, info in trial.structure.tensors.items():
            owner = trial.owners.of_module(holder := paths.parent(name))
            stored = trial.stage.reference.state.arrays.get(Entry(name))
            is_lone = stored and is_float(stored.dtype) and name not in linked
            if is_lone and (info.is_weight or owner != holder):
                found[owner].append(name)
        return found

    @cached_property
    def _unit(self) -> float:
        """The weights' own rounding unit. Under autocast it is finer than the run's."""
        runners = self._trial.stage.reference, self._trial.stage.candidate
        stored = (
            runner.state.arrays.get(Entry(name))
            for runner in runners
            for name, info in runner.side.structure.tensors.items()
            if info.is_weight
        )
        units = (unit(each.dtype) for each in stored if each and is_float(each.dtype))
        return min(max([limits.FLOAT32, *units]), self._trial.precision)

    def _run(self, move: Callable[[int, Array], Array], names: Collection[str]) -> Trace:
        return run_in_float64(self._trial, self._wanted, move, only=names).trace

    def _run_rounded(self, attempt: int) -> Trace:
        move = partial(as_if_rounded, limits.MEAN_ROUNDING * self._unit, attempt + 1)
        return self._run(move, {name for names in self._weights.values() for name in names})

    def _run_scaled(self, turn: int) -> Trace:
        chosen = {name for names in self._weights.values() for name in names[turn::_MOST_RUNS]}
        return self._run(lambda number, values: values * (1 + self._unit), chosen)

    def floor(self, tensor: Tensor) -> Norms | None:
        """Measure what rounding the weights costs. A residual stream has no part in it."""
        moved = tensor.comparison.source.read(self._rounded(0))
        found = distance_between(tensor.wide[0], moved)
        return found.error if found else None

    def rule(self, tensor: Tensor, ruling: Ruling) -> Ruling:
        """Overrule a tensor that was cleared, if its error is that of a factor on one weight."""
        trial, (exact, twin) = self._trial, tensor.wide
        names, passed = self._weights[tensor.owner], (RoundedWeights, trial.scope, tensor.key)
        is_open = ruling.outcome in CLEARED and ruling.formula_error and not trial.scope.untouched
        if not (is_open and exact and twin) or passed in trial.stage.proven:
            return ruling

        def change(moved: Stored | None) -> Array:
            if moved is None or moved.shape != exact.shape:  # routing may follow the values
                return np.zeros(exact.shape)
            with np.errstate(all="ignore"):
                found = np.asarray(moved.load(), np.float64) - np.asarray(exact.load())
            return np.where(np.isfinite(found), found, 0)

        read = tensor.comparison.source.read
        effects = (change(read(self._scaled(turn))) for turn in range(min(len(names), _MOST_RUNS)))
        noises = (change(read(self._rounded(attempt))) for attempt in range(limits.FACTOR_DRAWS))
        if found := wrong_factor(change(twin), [*effects], noises):
            factor = names[found[0]], 1 + found[1] * self._unit
            return replace(ruling, outcome=Outcome.FORMULA, floors=None, factor=factor)
        trial.stage.proven.add(passed)
        return ruling
