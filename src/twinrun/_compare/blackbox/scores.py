"""The floats behind integer outputs, such as the logits behind tokens, as outputs of their own.

An argmax comes out the same for most errors in its input, so equal integers clear nothing.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from twinrun._compare.blackbox.listed import listing_of
from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Trial
from twinrun._compare.state import Given
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._judge.verdict import Unseen
from twinrun._listing import KEEPS_ORDER, Listing, Op, Term, picks_behind
from twinrun._side import (
    AFTERWARDS,
    Array,
    Call,
    Draw,
    Hook,
    OperatorStats,
    Plan,
    Role,
    Run,
    Seen,
    Shape,
    Side,
    Site,
    Snapshot,
)
from twinrun._trace.store import digest

_SLOT = "scores"
_UNSEEN = Unseen(
    f"output.{_SLOT}",
    "the candidate does not show the floats behind its integer outputs. Return those too",
)
_SAMPLED = 1024  # elements by which a score is recognised


@dataclass(frozen=True)
class Scores:
    """The stage at which both sides give their scores, unless there are none to compare."""

    stage: Stage | None = None
    unseen: Unseen | None = None


def scores_behind(trial: Trial) -> Scores:
    """Find what hides behind a trial's integer outputs."""
    stage, results = trial.stage, (t.comparison for t in trial.tensors)
    outputs = [
        (c.reference, c.candidate)
        for c in results
        if c.reference and c.key.site.role is Role.OUTPUT and not c.key.slot.endswith(AFTERWARDS)
    ]
    integers = [Given("", *both) for both in outputs if not is_float(both[0].dtype)]
    if not integers and (stage.step or not _dead_ends(listing_of(stage, stage.reference))):
        return Scores()
    if not (listing := listing_of(stage, stage.reference, keeps_values=True)):
        return Scores()
    if (
        not listing.terms
        and len(integers) == len(outputs)
        and stage.reference.side.structure.tensors
    ):
        # A model with weights has computed, so its framework lists nothing.
        return Scores(None, _UNSEEN)
    hidden = _hidden(listing, {both[0].digest for both in outputs}, len(integers) == len(outputs))
    if not integers:
        ends = _dead_ends(listing)
        hidden = [score for score in _picked(listing) if score in ends]
    # After a flip, the two sides go on from other tokens.
    if not (hidden := hidden if all(given.agrees() for given in integers) else hidden[:1]):
        return Scores()
    own = listing_of(stage, stage.candidate, keeps_values=True) or Listing()
    # A score that is far off is another tensor, unless the candidate picks as often.
    picks_as_often = integers and len(_picked(own)) == len(_picked(listing))
    limit = math.inf if picks_as_often else limits.LARGEST_EXCUSE
    pool = _Pool(own)
    wanted = [found for score in hidden if (found := _shared(score, pool, limit)) is not None]
    # Inside a model, an engine may have folded a pick away, as of a table of positions.
    unseen = _UNSEEN if integers and len(wanted) < len(hidden) else None
    if not wanted:
        return Scores(None, unseen)
    reference, candidate = (
        replace(runner, side=cast(Side, _Scored(runner.side, wanted, trial.recording.run.stats)))
        for runner in (stage.reference, stage.candidate)
    )
    return Scores(replace(stage, reference=reference, candidate=candidate), unseen)


def _picked(listing: Listing) -> list[Term]:
    """Every float that is picked from. Generated code does not show how it came by one."""
    operands = (x for term in listing.terms if term.op is Op.PICK for x in term.operands)
    return list(dict.fromkeys(x for x in operands if x.is_float and x.values is not None))


def _dead_ends(listing: Listing | None) -> set[Term]:
    """The scores that reach what follows only as integers, as in looking up a codebook."""
    terms = listing.terms if listing else []
    floats = (term for term in terms if term.is_float and term.op not in KEEPS_ORDER)
    used = {earlier for term in floats for x in term.operands for earlier in x.origins()}
    return {s for term in terms for s in term.scores if not term.is_float and s not in used}


def _hidden(listing: Listing, outputs: set[bytes], only_integers: bool) -> list[Term]:
    """The scores that lead to these outputs, and are not among them."""

    def is_output(term: Term) -> bool:
        return term.values is not None and digest(term.values) in outputs

    picks = picks_behind(term for term in listing.terms if not term.is_float and is_output(term))
    if only_integers and not picks:  # the way may lead through Python's numbers
        picks = {term for term in listing.terms if term.op is Op.PICK}
    behind = {score for pick in picks for score in pick.scores}
    return [s for s in _picked(listing) if s in behind and not any(map(is_output, s.origins()))]


def _shared(score: Term, pool: "_Pool", limit: float) -> Array | None:
    """The last form of a score that the candidate has too. It may leave out a softmax."""
    forms = [term.values for term in score.origins() if term.values is not None]
    twins = [(form, twin) for form in forms if (twin := pool.nearest(form)) is not None]
    apart = [max(distance(twin, form).relative, limits.SAME_MEANING) for form, twin in twins]
    return twins[apart.index(min(apart))][0] if twins and min(apart) <= limit else None


class _Pool:
    """The scores of one run, in all their forms, to be found by their values."""

    def __init__(self, listing: Listing) -> None:
        self._arrays: dict[Shape, list[Array]] = defaultdict(list)
        for term in dict.fromkeys(t for score in _picked(listing) for t in score.origins()):
            if term.values is not None:
                self._arrays[term.values.shape].append(term.values)
        self._samples = {s: np.stack([*map(_sample, array)]) for s, array in self._arrays.items()}

    def nearest(self, wanted: Array) -> Array | None:
        if wanted.shape not in self._samples:
            return None
        errors = np.abs(self._samples[wanted.shape] - _sample(wanted)).sum(1)
        return self._arrays[wanted.shape][int(errors.argmin())]


def _sample(array: Array) -> Array:
    part = array.reshape(-1)[:: array.size // _SAMPLED + 1].astype(np.float64)
    return np.nan_to_num(part).clip(-limits.MASK_VALUE, limits.LARGEST_VALUE)


class _Scored:
    """A side whose only outputs are its scores nearest to those that are `wanted`."""

    def __init__(
        self, side: Side, wanted: Sequence[Array], stats: Mapping[str | None, OperatorStats]
    ) -> None:
        """`stats` is that of the step's main run, since an untouched run notes none."""
        self._side, self._wanted, self._stats = side, wanted, stats

    def __getattr__(self, name: str) -> Any:
        return getattr(self._side, name)

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        listing = Listing(keeps_values=True)
        plan = replace(plan, update=False, backward=False, listing=listing)
        run = self._side.run(step, state, batch, plan, _Drawing(hook))
        arrays = {
            f"{_SLOT}.{number}" if len(self._wanted) > 1 else _SLOT: array
            for number, array in enumerate(map(_Pool(listing).nearest, self._wanted))
            if array is not None
        }
        hook.see(Site(Role.INPUT), Seen({}))
        hook.see(Site(Role.OUTPUT), Seen(arrays, fixed=frozenset(arrays)))
        return run if plan.upcast else replace(run, stats=self._stats)


class _Drawing(Listener):
    """Takes its random numbers from another hook, and shows it nothing."""

    def __init__(self, hook: Hook) -> None:
        super().__init__()
        self._hook = hook

    def draw(self, call: Call | None, requested: Draw, fresh: bool) -> Draw:
        return self._hook.draw(None, requested, fresh=False)
