"""One more forward pass of a side, for the listing of its operators."""

from collections.abc import Iterator, Sequence

from twinrun._compare import paths
from twinrun._compare.constants import OTHER_FUNCTION, Change, changed_constants
from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.lockstep.runner import Runner
from twinrun._compare.lockstep.stage import Stage
from twinrun._listing import Listing
from twinrun._report import Finding, Phase, module_name, some
from twinrun._side import Plan


def listing_of(stage: Stage, runner: Runner, keeps_values: bool = False) -> Listing | None:
    """List a side's operators, or give None if it fails."""
    listing = Listing(keeps_values)
    plan = Plan(depth=0, update=False, backward=False, listing=listing)
    run = runner.side.run(stage.step, runner.state, runner.batch, plan, Listener(stage.draws))
    return None if run.failure else listing


class Constants:
    """The reference's constants at one step, to compare the candidate's with."""

    def __init__(self, stage: Stage, ignore: tuple[str, ...]) -> None:
        self._stage, self._ignore = stage, ignore
        self._reference = listing_of(stage, stage.reference)
        self.ignored: list[str] = []

    def changes(self, listing: Listing | None = None) -> list[Change] | None:
        """Find the changed constants of the candidate as it is aimed. None if one is not listed."""
        listing = listing or listing_of(self._stage, self._stage.candidate)
        if not (self._reference and listing):
            return None
        found = [(c, c.reference.place or "") for c in changed_constants(self._reference, listing)]
        self.ignored = [place for _, place in found if paths.matches(place, self._ignore)]
        return [change for change, place in found if place not in self.ignored]


def settings_of(changes: Sequence[Change]) -> Iterator[str]:
    """Word each changed constant once, with the modules that it is in."""
    for text in dict.fromkeys(map(str, changes)):
        places = (module_name(c.reference.place or "") for c in changes if str(c) == text)
        yield f"{text} (in {some(places)})"


def constants_finding(step: int, changes: Sequence[Change]) -> Finding:
    first = changes[0]
    here = [change for change in changes if change.reference.place == first.reference.place]
    others = [change for change in changes if change not in here]
    return Finding(
        step=step,
        phase=Phase.FORWARD,
        where=first.reference.place,
        settings=tuple(dict.fromkeys(map(str, here))),
        details=(
            f"{OTHER_FUNCTION}, though this batch shows no more than rounding",
            *(f"also {text}" for text in settings_of(others)),
        ),
    )
