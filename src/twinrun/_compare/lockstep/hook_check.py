"""Check that the hooks change nothing on either side. Then they can hide no fault (rule 7)."""

from collections.abc import Iterable, Mapping

from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.hooks import Listener, Recorder
from twinrun._compare.lockstep.runner import Runner
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float, is_near
from twinrun._judge.ruling import Context, Sample, judge_by_units
from twinrun._report import Phase
from twinrun._side import GRADIENT_OF, VALUE_OF, Array, Draw, Key, Plan, Role, Seen, Site, Stored
from twinrun._trace.store import Store, glance


def _is_unchanged(
    hooked: Stored | None, untouched: Stored | None, tensor: Tensor, trial: Trial
) -> bool:
    """Bit for bit, except that a hook may change the order in which gradients are added."""
    if not (hooked and untouched) or hooked.digest == untouched.digest:
        return bool(hooked) == bool(untouched)
    if (
        tensor.phase is not Phase.BACKWARD
        or hooked.shape != untouched.shape
        or not is_float(untouched.dtype)
    ):
        return False
    found, share = distance(hooked.load(), untouched.load()), limits.KERNEL_FLOORS * limits.FLOAT32
    if found.misplaced or found.error.times(found.size * share) <= 1:
        return not found.misplaced
    return found.error.times(trial.scale(tensor.phase, tensor.owner) * share) <= 1


class _ReplaceByCopies(Listener):
    """Replaces some tensors, each by a copy of itself."""

    def __init__(
        self,
        copied: Iterable[Key],
        expected: dict[Key, tuple[Stored | None, Tensor]],
        untouched: Trial,
        draws: dict[int, Draw] | None,
        recalls: bool,
    ) -> None:
        super().__init__(draws, recalls)
        self._untouched, self._unconfirmed = untouched, expected
        self._copied = {key for key in copied if key.site.role in (*GRADIENT_OF, *VALUE_OF)}

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        for slot, array in () if seen.again or seen.partial else seen.arrays.items():
            if expected := self._unconfirmed.get(Key(site, slot)):
                hooked = None if array is None else glance(array)
                if _is_unchanged(hooked, *expected, self._untouched):
                    del self._unconfirmed[Key(site, slot)]
        return {
            slot: array for slot, array in seen.arrays.items() if Key(site, slot) in self._copied
        }

    def confirms(self, runner: Runner) -> bool:
        """Whether the run gives what was expected."""
        plan = Plan(update=False, backward=self._untouched.scope.backward)
        run = runner.side.run(self._untouched.stage.step, runner.state, runner.batch, plan, self)
        return not (run.failure or self._unconfirmed)


def agrees_untouched(main: Trial, untouched: Trial) -> bool:
    """Whether the two untouched runs are so near each other that no floor need be measured."""
    if main.precision > limits.FLOAT32 or untouched.follower.misfits:
        return False
    terms = max(max(stats.forward_terms, stats.backward_terms) for stats in main.run.stats.values())
    context = Context(main.precision, terms=terms, floors=limits.UNHOOKED_FLOORS)
    pairs = (t.comparison for t in untouched.tensors if not t.comparison.identical)
    return all(
        pair.reference
        and pair.candidate
        and judge_by_units(Sample(pair.reference.load(), pair.candidate.load()), context)
        for pair in pairs
    )


def hooks_change_nothing(main: Trial, untouched: Trial) -> bool:
    """Whether each side gives the same with hooks as without.

    Then what lockstep has found of each module holds for the two untouched runs too.
    """
    follower, stage = main.follower, main.stage
    if main.scope != Scope() or not follower.steered or follower.loss_moved:
        return False
    # A result that only the reference gives, such as attention weights, takes no part in it.
    if any(misfit.candidate for misfit in follower.misfits) or untouched.follower.misfits:
        return False
    for tensor in untouched.tensors:
        hooked = tensor.comparison.source.read(main.recording.trace)
        if not _is_unchanged(hooked, tensor.comparison.reference, tensor, untouched):
            return False
    stage.progress("the candidate, with copies")
    copied = (comparison.key for comparison in follower.comparisons if not comparison.identical)
    expected = {
        tensor.comparison.key: (tensor.comparison.candidate, tensor) for tensor in untouched.tensors
    }
    hook = _ReplaceByCopies(copied, expected, untouched, stage.draws, follower.trace.recomputes)
    return hook.confirms(stage.candidate)


def floors_are_rounding(main: Trial, untouched: Trial) -> bool:
    """The reference's float64 run is fed copies. If those change it, its floors hide a fault."""
    stage = main.stage
    stage.progress("the reference, with copies")
    copied = frozenset(key for source in main.follower.forced.values() for key in source.keys)
    expected = {
        key: (untouched.recording.trace.get(key), tensor)
        for tensor in untouched.tensors
        for key in tensor.comparison.source.keys
    }
    hook = _ReplaceByCopies(copied, expected, untouched, None, main.recording.trace.recomputes)
    if not stage.remembered:
        return hook.confirms(stage.reference)
    way = stage.step, copied, frozenset(expected)
    return stage.remembered.passes(stage.reference, way, hook.confirms)


def hooks_change_outputs(stage: Stage) -> bool:
    """Whether hooks change what a side computes, even though they replace nothing."""

    def outputs(runner: Runner, depth: int | None) -> list[Stored]:
        hook, plan = Recorder(Store()), Plan(depth=depth, update=False, backward=False)
        runner.side.run(stage.step, runner.state, runner.batch, plan, hook)
        sites = (Site(Role.OUTPUT, *call) for call, by in hook.trace.callers.items() if by is None)
        return [
            stored for site in sites for stored in hook.trace.sites.get(site, {}).values() if stored
        ]

    return any(
        not is_near(hooked.load(), plain.load(), limits.PLAUSIBLE_UNITS)
        for runner in (stage.reference, stage.candidate)
        for plain, hooked in zip(outputs(runner, 0), outputs(runner, None), strict=False)
    )
