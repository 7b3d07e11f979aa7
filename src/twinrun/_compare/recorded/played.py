"""A step that has been taken, as a side: running it again plays its tape."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from twinrun._messages import Message
from twinrun._script import Player, Program
from twinrun._side import (
    GRADIENT_OF,
    VALUE_OF,
    Array,
    Call,
    Draw,
    Hook,
    Keep,
    Key,
    ModelStructure,
    OperatorStats,
    Plan,
    Run,
    Seen,
    Site,
    Snapshot,
    Traits,
)
from twinrun._trace.trace import Trace, loaded


@dataclass(frozen=True)
class Tape:
    """A step as it was taken."""

    trace: Trace
    run: Run
    program: Program


@dataclass(frozen=True)
class Played:
    structure: ModelStructure
    state: Snapshot
    script: Player
    tape: Tape | None = None
    elsewhere: bool = False  # this machine's kernels must not stand in for those that it ran
    notes: tuple[Message, ...] = ()
    exact: bool = False
    variants = ()
    engine = None

    @property
    def traits(self) -> Traits:
        return Traits(backward=True, own_step=True, exact=self.exact, by_design=False)

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        return self.state

    def batch(self, step: int, keep: Keep, anew: bool = False) -> Snapshot:
        return Snapshot({})  # the tape holds it

    def show(self, hook: Hook) -> None:
        """Show a hook the values of the step as it was taken."""
        assert self.tape
        informed = _Informed(hook, self.tape.trace, None)
        for site, slots in self.tape.trace.sites.items():
            informed.see(site, Seen({slot: loaded(stored) for slot, stored in slots.items()}))

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        assert self.tape
        taken, informed = self.tape.run, _Informed(hook, self.tape.trace, plan.depth)
        ideal = self.elsewhere and not (plan.upcast or plan.round_to)
        played = self.script.play(self.tape.program, state, plan, informed, ideal)
        stats = {
            path: replace(
                module_stats,
                constants=module_stats.constants
                | played.stats.get(path, OperatorStats()).constants,
                not_upcasted=played.stats.get(path, OperatorStats()).not_upcasted,
            )
            for path, module_stats in taken.stats.items()
        }
        return replace(taken, stats=stats, failure=played.failure, readings=played.readings)


class _Informed:
    """A tape has only the values. The rest of what a hook is told is as it was the first time."""

    def __init__(self, hook: Hook, trace: Trace, depth: int | None) -> None:
        self._hook, self._trace, self._depth = hook, trace, depth

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        trace, keys = self._trace, [Key(site, slot) for slot in seen.arrays]
        at_boundary = site.role in GRADIENT_OF or site.role in VALUE_OF
        depth = len(trace.lineage(site.call)) - 1 if at_boundary else 0
        if self._depth is not None and depth > self._depth:
            return {}
        informed = replace(
            seen,
            caller=trace.callers.get(site.call),
            twins=trace.twins.get(site, {}),
            tracked=frozenset(key.slot for key in keys if key in trace.tracked),
            fixed=frozenset(key.slot for key in keys if key in trace.fixed),
            gradients_on=site.call not in trace.without_gradients,
            optimizer=trace.optimizers.get(site),
        )
        return self._hook.see(site, informed)

    def recall(self, path: str, inputs: Mapping[str, Array]) -> Call | None:
        return self._hook.recall(path, inputs)

    def draw(self, call: Call | None, requested: Draw, fresh: bool) -> Draw:
        return self._hook.draw(call, requested, fresh)


class Both:
    """The hook of a replayed step: one keeps the script's own tensors, and the other steers."""

    def __init__(self, keeper: Hook, guide: Hook) -> None:
        self._keeper, self._guide = keeper, guide

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        self._keeper.see(site, seen)
        return self._guide.see(site, seen)

    def recall(self, path: str, inputs: Mapping[str, Array]) -> Call | None:
        return self._guide.recall(path, inputs)

    def draw(self, call: Call | None, requested: Draw, fresh: bool) -> Draw:
        self._keeper.draw(call, requested, fresh)
        return self._guide.draw(call, requested, fresh)
