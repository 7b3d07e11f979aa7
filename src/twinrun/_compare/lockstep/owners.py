"""Whose own code made each tensor, in the reference's naming. None is code outside the model."""

from collections import defaultdict
from collections.abc import Mapping

from twinrun._compare import paths
from twinrun._compare.lockstep.follower import Comparison, Follower
from twinrun._report import Phase
from twinrun._side import OUTSIDE, Call, ModelStructure, OperatorStats, Role
from twinrun._trace.trace import Trace


class Owners:
    def __init__(self, reference: Trace, structure: ModelStructure, follower: Follower) -> None:
        self._reference, self._structure, self._follower = reference, structure, follower
        self._first_call: dict[str, Call] = {}
        for call in reference.callers:
            self._first_call.setdefault(call.path, call)
        self._first_shared = {call.path: call for call in sorted(follower.shared, reverse=True)}
        matched, off = follower.calls.matched, follower.trace.without_gradients
        self._off = reference.without_gradients | {matched[call] for call in off if call in matched}

    def place(self, comparison: Comparison) -> tuple[Phase, str | None]:
        site = comparison.source.key.site
        role, caller = site.role, self._reference.callers.get(site.call)
        if role is Role.INPUT:
            is_batch = site.call == next(iter(self._reference.callers))
            is_batch |= comparison.source.key in self._reference.given
            return Phase.DATA if is_batch else Phase.FORWARD, self.of_call(caller)
        if role is Role.OUTPUT:
            return Phase.FORWARD, self.of_call(site.call)
        if role is Role.OUTPUT_GRADIENT:
            return Phase.BACKWARD, self.of_call(caller, backward=True)
        if role is Role.INPUT_GRADIENT:
            return Phase.BACKWARD, self.of_call(site.call, backward=True)
        if role in (Role.LOSS, Role.TOTAL_LOSS):
            return Phase.LOSS, None
        replaced = self._follower.steered and not self._follower.calls.on_ranks
        if role in (Role.CARRIED_GRADIENT, Role.APPLIED_GRADIENT) and replaced:
            return Phase.BACKWARD, None
        if role in (Role.GRADIENT, Role.APPLIED_GRADIENT):
            return Phase.BACKWARD, self.of_weight(site.path)
        info = self._structure.tensors.get(site.path)
        is_update = role is Role.AFTER_UPDATE or (info and info.is_weight)
        owner = None if site.path.startswith(OUTSIDE) else paths.parent(site.path)
        return Phase.UPDATE if is_update else Phase.STATE, owner

    def of_call(self, call: Call | None, backward: bool = False) -> str | None:
        """The innermost boundary around a call. Who switches gradients off answers for them."""
        shared, off = self._follower.shared, self._off
        lineage = self._reference.lineage(call)
        return next((c.path for c in lineage if c in shared and not (backward and c in off)), None)

    def of_weight(self, name: str) -> str | None:
        for path in () if name.startswith(OUTSIDE) else paths.outwards(paths.parent(name)):
            if call := self._first_shared.get(path) or self._first_call.get(path):
                return self.of_call(call, backward=True)
        return None

    def of_module(self, path: str) -> str | None:
        """The innermost boundary around a module, or the module itself if it is one."""
        return next((outer for outer in paths.outwards(path) if outer in self._first_shared), None)

    def enclosing(self, path: str) -> list[str]:
        """The modules within whose calls this one runs, from the inside out."""
        call = self._first_shared.get(path) or self._first_call.get(path)
        return [c.path for c in self._reference.lineage(call)[1:] if c in self._follower.shared]

    def reference_stats(
        self, stats: Mapping[str | None, OperatorStats]
    ) -> dict[str | None, OperatorStats]:
        return _gather(stats, {(c.path, self.of_call(c)) for c in self._reference.callers})

    def candidate_stats(
        self, stats: Mapping[str | None, OperatorStats]
    ) -> dict[str | None, OperatorStats]:
        trace, matched = self._follower.trace, self._follower.calls.matched

        def owner(call: Call) -> str | None:
            return self.of_call(
                next((matched[c] for c in trace.lineage(call) if c in matched), None)
            )

        return _gather(stats, {(call.path, owner(call)) for call in trace.callers})


def _gather(
    stats: Mapping[str | None, OperatorStats], owners: set[tuple[str, str | None]]
) -> dict[str | None, OperatorStats]:
    """Add the work of modules that are no boundary to that of the one around them."""
    total: dict[str | None, OperatorStats] = defaultdict(OperatorStats)
    for path, owner in [*owners, (None, None)]:
        if path in stats:
            total[owner].add(stats[path])
    return total
