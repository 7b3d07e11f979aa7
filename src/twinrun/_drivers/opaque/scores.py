"""The floats behind integer outputs, such as the logits behind tokens, as outputs of their own.

An argmax comes out the same for most errors in its input, so equal integers clear nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from twinrun._drivers.opaque.listed import listing_of
from twinrun._drivers.tapped.stage import Runner, Stage
from twinrun._drivers.tapped.taps import Listener
from twinrun._drivers.tapped.trial import Trial
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._judge.verdict import Unseen
from twinrun._listing import Listing, Op, Term, picks_behind
from twinrun._side import (
    AFTERWARDS,
    Array,
    Call,
    Draw,
    Plan,
    Role,
    Run,
    Seen,
    Side,
    Site,
    Snapshot,
    Tap,
)
from twinrun._trace.store import digest

SLOT = "scores"
_UNSEEN = Unseen(
    f"output.{SLOT}",
    "the candidate does not show the floats behind its integer outputs. Return those too",
)


@dataclass(frozen=True)
class Scores:
    """The stage at which both sides give their scores, unless there are none to compare."""

    stage: Stage | None = None
    unseen: Unseen | None = None


def scores_behind(trial: Trial) -> Scores:
    """Find what hides behind a trial's integer outputs, if they are equal."""
    stage, outputs = trial.stage, [t.comparison for t in trial.tensors if _is_result(t.key.site)]
    outputs = [c for c in outputs if c.reference and not c.key.slot.endswith(AFTERWARDS)]
    integers = [c for c in outputs if c.reference and not is_float(c.reference.dtype)]
    # After a flip, the two sides go on from other tokens.
    if not integers or not all(_are_equal(c.reference, c.candidate) for c in integers):
        return Scores()
    shown = {c.reference.digest for c in outputs if c.reference}
    listing = listing_of(stage, stage.reference, keeps_values=True)
    if not listing or not (hidden := _hidden(listing, shown, len(integers) == len(outputs))):
        return Scores()
    own = listing_of(stage, stage.candidate, keeps_values=True) or Listing()
    every, wanted = _scores(listing), {}
    # A score that is far off is another tensor, unless the candidate picks as often.
    limit = float("inf") if len(_scores(own)) == len(every) else limits.LARGEST_EXCUSE
    for score in hidden:
        options = [
            (found[0], depth, term.values)
            for depth, term in enumerate(score.origins())
            if term.values is not None and (found := _nearest(own, term.values))
        ]
        close = [option for option in options if option[0] <= limits.SAME_MEANING]
        best = close[0] if close else min(options, key=lambda option: option[0], default=None)
        if best and best[0] <= limit:
            wanted[every.index(score), best[1]] = best[2]
    unseen = _UNSEEN if len(wanted) < len(hidden) else None
    if not wanted:
        return Scores(None, unseen)
    reference, candidate = (
        Runner(cast(Side, _Scored(r.side, wanted, r is stage.reference, trial)), r.state, r.batch)
        for r in (stage.reference, stage.candidate)
    )
    return Scores(replace(stage, reference=reference, candidate=candidate), unseen)


def _is_result(site: Site) -> bool:
    return site.role is Role.OUTPUT


def _are_equal(theirs: Any, own: Any) -> bool:
    return bool(own and own.shape == theirs.shape and (own.load() == theirs.load()).all())


def _scores(listing: Listing) -> list[Term]:
    return list(dict.fromkeys(score for term in listing.terms for score in term.scores))


def _hidden(listing: Listing, outputs: set[bytes], only_integers: bool) -> list[Term]:
    """The scores that lead to these outputs, and are not among them."""

    def is_output(term: Term) -> bool:
        return term.values is not None and digest(term.values) in outputs

    picks = picks_behind(term for term in listing.terms if not term.is_float and is_output(term))
    if only_integers and not picks:  # the way may lead through Python's numbers
        picks = {term for term in listing.terms if term.op is Op.PICK}
    behind = {score for pick in picks for score in pick.scores}
    return [s for s in _scores(listing) if s in behind and not any(map(is_output, s.origins()))]


def _nearest(listing: Listing, wanted: Array) -> tuple[float, Array] | None:
    """The score of this shape that is least far from it, and how far."""
    found = [
        (distance(term.values, wanted).relative, term.values)
        for score in _scores(listing)
        for term in score.origins()
        if term.values is not None and term.values.shape == wanted.shape
    ]
    return min(found, key=lambda pair: pair[0], default=None)


class _Scored:
    """A side whose only outputs are its scores.

    The reference's are known by their number and depth. The candidate's are found by their values.
    """

    def __init__(
        self, side: Side, wanted: Mapping[tuple[int, int], Array], is_reference: bool, main: Trial
    ) -> None:
        self._side, self._wanted, self._is_reference = side, wanted, is_reference
        self._work = main.recording.run.work  # an untouched run notes none of its own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._side, name)

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, tap: Tap) -> Run:
        listing = Listing(keeps_values=True)
        plan = replace(plan, update=False, backward=False, listing=listing)
        run = self._side.run(step, state, batch, plan, _Draws(tap))
        arrays = {
            f"{SLOT}.{number}" if len(self._wanted) > 1 else SLOT: array
            for number, array in enumerate(self._pick(listing))
            if array is not None
        }
        tap.see(Site(Role.INPUT), Seen({}))
        tap.see(Site(Role.OUTPUT), Seen(arrays, fixed=frozenset(arrays)))
        return run if plan.widen else replace(run, work=self._work)

    def _pick(self, listing: Listing) -> Sequence[Array | None]:
        if not self._is_reference:
            nearest = (_nearest(listing, wanted) for wanted in self._wanted.values())
            return [found[1] if found else None for found in nearest]
        values = {
            (number, depth): term.values
            for number, score in enumerate(_scores(listing))
            for depth, term in enumerate(score.origins())
        }
        return [values.get(place) for place in self._wanted]


class _Draws(Listener):
    """Shows a tap nothing, and takes its random numbers."""

    def __init__(self, tap: Tap) -> None:
        super().__init__()
        self._tap = tap

    def draw(self, call: Call | None, own: Draw, fresh: bool) -> Draw:
        return self._tap.draw(None, own, fresh=False)
