"""A short way through rule 7: if taps change no bit of either side, they can hide nothing."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from twinrun._drivers.tapped.follower import Scope
from twinrun._drivers.tapped.stage import plan_for
from twinrun._drivers.tapped.taps import Listener
from twinrun._drivers.tapped.trial import Trial
from twinrun._side import GRADIENT_OF, VALUE_OF, Array, Draw, Key, Seen, Site
from twinrun._trace.store import digest


class _Echo(Listener):
    """Replaces tensors where lockstep did, but each by a copy of itself."""

    def __init__(self, main: Trial, wanted: Collection[Key], draws: dict[int, Draw]) -> None:
        super().__init__(draws, recalls=main.follower.trace.recomputes)
        self._wanted = wanted
        self._copied = {
            own.key
            for own in main.follower.comparisons
            if not own.identical and own.key.site.role in (*GRADIENT_OF, *VALUE_OF)
        }
        self.found: dict[Key, bytes] = {}

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        present = {slot: own for slot, own in seen.arrays.items() if own is not None}
        for slot in () if seen.again else present:
            if Key(site, slot) in self._wanted:
                self.found[Key(site, slot)] = digest(present[slot])
        return {slot: own for slot, own in present.items() if Key(site, slot) in self._copied}


def taps_change_nothing(main: Trial, untouched: Trial) -> bool:
    """Then what lockstep has found of each module holds for the two untouched runs too."""
    follower, stage, outer = main.follower, main.stage, untouched.follower.comparisons
    if main.scope != Scope() or not follower.steered or follower.misfits or follower.loss_moved:
        return False
    if untouched.follower.misfits or not outer:
        return False
    for own in outer:
        tapped = own.source.read(main.recording.trace)
        if (tapped and tapped.digest) != (own.reference and own.reference.digest):
            return False
    stage.progress("the candidate, with copies")
    wanted, runner = {own.key: own.candidate for own in outer}, stage.candidate
    tap = _Echo(main, wanted, stage.draws)
    plan = replace(plan_for(main.scope), update=False, needed=tap.needs(wanted))
    run = runner.side.run(stage.step, runner.state, runner.batch, plan, tap)
    return not run.failure and tap.found == {k: own.digest for k, own in wanted.items() if own}
