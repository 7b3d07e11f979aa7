"""Turn a step into one that is compared token by token."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.lockstep.runner import Recording, Runner
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.tokens.alignment import align_loop
from twinrun._compare.tokens.gathering import ByToken, Gathered
from twinrun._compare.tokens.kinds import Kind, Layout, layouts
from twinrun._report import Phase
from twinrun._side import Array, Key, Plan, Role, Seen, Shape, Side, Site
from twinrun._trace.store import Store, Unkept
from twinrun._trace.trace import Trace


class _Shapes(Listener):
    """Keeps what the model is given, and of all other tensors only the shape."""

    def __init__(self) -> None:
        super().__init__(recalls=False)
        self._store = Store()

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        if not seen.again:
            is_given = site.role is Role.INPUT and seen.caller is None
            keep = self._store.keep if is_given else lambda a: Unkept(b"", a.shape, a.dtype)
            slots = {s: None if a is None else keep(a) for s, a in seen.arrays.items()}
            self.trace.sites[site] = slots
        return {}


def survey(stage: Stage) -> tuple[Trace, Trace] | None:
    """Run both sides forward, to learn their calls and the ids in them. None if one fails."""

    def record(runner: Runner) -> Recording:
        hook, plan = _Shapes(), Plan(update=False, backward=False)
        return Recording(
            hook.trace, runner.side.run(stage.step, runner.state, runner.batch, plan, hook)
        )

    stage.progress("finding the tokens")
    reference, candidate = record(stage.reference), record(stage.candidate)
    failed = reference.run.failure or candidate.run.failure
    return None if failed else (reference.trace, candidate.trace)


def by_token(stage: Stage, layouts: tuple[Layout, Layout]) -> Stage:
    reference, candidate = (
        replace(runner, side=cast(Side, Gathered(runner.side, layout)))
        for runner, layout in zip((stage.reference, stage.candidate), layouts, strict=True)
    )
    stage = replace(stage, reference=reference, candidate=candidate, remembered=None, stats={})
    return replace(stage, calls=ByToken, repacked=True, draws={}, tokens=layouts[0].tokens)


def into_a_decoding_loop(result: Result, examine: Callable[[Stage], Result]) -> Result | None:
    """Place a fault more closely, if one side's model takes its tokens in pieces by itself."""
    trial, stage = result.trial, result.trial.stage
    is_whole = trial.follower.skipped and trial.follower.calls.in_step
    if not (is_whole and result.faults and result.faults[0].phase is Phase.FORWARD):
        return None
    if len(trial.follower.trace.callers) == len(trial.recording.trace.callers):
        return None
    traces, names = survey(stage), stage.pairing.modules
    if not (traces and (tokens := align_loop(*traces, names))):
        return None
    closer = examine(by_token(stage, layouts(tokens, traces, names, has_loss=True)))
    is_placed = any(fault.phase is Phase.FORWARD for fault in closer.faults)
    return closer if is_placed and not closer.failure else None


def unplaced(traces: tuple[Trace, Trace], layouts: tuple[Layout, Layout]) -> dict[str, Shape]:
    """Give the model's results whose shapes do not tell where the tokens lie, by their slots."""
    found = {}
    for trace, layout in zip(traces, layouts, strict=True):
        first, *later = layout.grids
        known = trace.sites.get(Site(Role.OUTPUT, *first), {})
        for call in (first, *later):
            for slot, stored in trace.sites.get(site := Site(Role.OUTPUT, *call), {}).items():
                key = Key(site, slot)
                if not stored or layout.kinds.get(key) is Kind.CACHE:
                    continue
                if not (
                    layout.place(call, key, stored.shape) if call == first else known.get(slot)
                ):
                    found[slot] = stored.shape
    return found
