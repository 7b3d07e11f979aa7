"""One step of every rank, as the step of one side.

Calls and buffers stay each rank's own, under numbers of their own. Weights, their gradients and
the optimizer's state are whole, however they were sharded or copied, and so is the loss.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from twinrun._compare.ranks.stages import Names, united
from twinrun._judge.distance import distance
from twinrun._side import (
    OUTSIDE,
    Array,
    Call,
    Entry,
    Key,
    ModelStructure,
    OperatorStats,
    Role,
    Run,
    Shard,
    Site,
    Snapshot,
    Stored,
    on_rank,
)
from twinrun._trace import pieces
from twinrun._trace.codec import Step
from twinrun._trace.trace import Arranged, Trace

ByRank = Mapping[int, Stored | None]

# Before the ranks' gradients meet, each has its own, and a wrapper may have reduced them or not.
UNSEEN = (Role.CARRIED_GRADIENT, Role.GRADIENT)
_OF_UPDATES = (Role.APPLIED_GRADIENT, Role.BEFORE_UPDATE, Role.AFTER_UPDATE)


def numbered(site: Site, rank: int) -> Site:
    return site._replace(number=on_rank(site.number, rank))


def _call_on(call: Call | None, rank: int) -> Call | None:
    return call and Call(call.path, on_rank(call.number, rank))


class Joined:
    """Of copies that differ, the one that is farthest from `expected` stands for them all."""

    def __init__(
        self,
        steps: Sequence[Step],
        structures: Sequence[ModelStructure],
        expected: Callable[[Key], Stored | None] | None = None,
        names: Sequence[Names] | None = None,
    ) -> None:
        """With `names`, the ranks are the stages of a pipeline."""
        self.as_recorded, self.names = steps, names
        if names:
            steps = [new.step(step) for new, step in zip(names, steps, strict=True)]
            structures = [new.structure(own) for new, own in zip(names, structures, strict=True)]
        self.steps, self._layouts, self._expected = steps, structures, expected
        self.structure = united(structures)
        self.loss_share = self.loss_shares[0]  # of each rank's loss in the whole batch's
        self._errors: dict[Key, dict[int, float]] = {}

    @property
    def loss_shares(self) -> list[float]:
        """The ranks' losses may average or add up. A pipeline averages its microbatches too."""
        traces = [s.trace for s in self.steps if Site(Role.TOTAL_LOSS) in s.trace.sites]
        roots = (t.get(Key(site)) for t in traces for site in t.sites if site.role is Role.LOSS)
        passes = sum(bool(root and not root.shape) for root in roots)
        return [1 / max(count, 1) for count in [passes] * bool(self.names) + [len(traces), 1]]

    def shard(self, name: str, rank: int) -> Shard | None:
        info = self._layouts[rank].tensors.get(name)
        return info.shard if info else None

    def is_weight(self, name: str) -> bool:
        info = self.structure.tensors.get(name)
        return info.is_weight if info else name.startswith(OUTSIDE)

    @cached_property
    def parties(self) -> Mapping[Site, Sequence[int]]:
        """The ranks behind each site that is whole."""
        found: dict[Site, list[int]] = defaultdict(list)
        for rank, step in enumerate(self.steps):
            for site in step.trace.sites:
                is_final = site.role is Role.FINAL and self.is_weight(site.path)
                if is_final or site.role in (*_OF_UPDATES, Role.TOTAL_LOSS):
                    found[site].append(rank)
        # An owner may send its new weight to the others after the step has ended.
        for site in (site for site in found if site.role is Role.FINAL):
            found[site] = found.get(Site(Role.APPLIED_GRADIENT, site.path), found[site])
        return dict(found)

    def by_rank(self, key: Key) -> ByRank:
        slots = ((rank, self.steps[rank].trace.sites[key.site]) for rank in self.parties[key.site])
        return {rank: found[key.slot] for rank, found in slots if key.slot in found}

    def copies(self, name: str, given: ByRank) -> list[list[int]]:
        """The ranks that hold the same block, for each block."""
        found: dict[Shard | None, list[int]] = defaultdict(list)
        for rank, stored in given.items():
            found[None if stored and not stored.shape else self.shard(name, rank)].append(rank)
        return [*found.values()]

    def errors(self, key: Key) -> Mapping[int, float]:
        """How far each rank's part is from the expected."""
        if key not in self._errors:
            reference = self._expected and self._expected(key)
            self._errors[key] = {
                rank: _apart(
                    stored, reference and pieces.cut(reference, self.shard(key.site.path, rank))
                )
                for rank, stored in self.by_rank(key).items()
            }
        return self._errors[key]

    def _worst(self, key: Key, ranks: Sequence[int]) -> int:
        return max(ranks, key=self.errors(key).__getitem__) if self._expected else ranks[0]

    def whole(self, key: Key, given: ByRank) -> Stored | None:
        """`given` are the recorded tensors, or those of a run of the tapes."""
        if key.site.role is Role.TOTAL_LOSS:
            losses, share = [loss for loss in given.values() if loss], self.loss_share
            if len(losses) < len(given) or (len(given), share) == (1, 1):
                return losses[0] if len(losses) == len(given) else None
            return Arranged(losses, lambda p: (np.sum(p, 0, np.float64) * share).astype(p[0].dtype))
        recorded = self.by_rank(key)

        def speaker(ranks: list[int]) -> int:
            digests = {(stored := recorded.get(rank)) and stored.digest for rank in ranks}
            return ranks[0] if len(digests) == 1 else self._worst(key, ranks)

        chosen = map(speaker, self.copies(key.site.path, given))
        return self._put_together(key.site.path, {rank: given[rank] for rank in chosen})

    def averaged(self, key: Key, given: ByRank) -> Stored | None:
        """Give a whole in which each block is the mean of its copies."""
        means: dict[int, Stored | None] = {}
        for ranks in self.copies(key.site.path, given):
            copies = [stored for rank in ranks if (stored := given[rank])]
            means[ranks[0]] = Arranged(copies, _mean) if len(copies) > 1 else given[ranks[0]]
        return self._put_together(key.site.path, means)

    def _put_together(self, name: str, given: ByRank) -> Stored | None:
        shards = {}
        for rank, stored in given.items():
            shard = self.shard(name, rank)
            if stored is None or shard is None or not stored.shape:
                return stored
            if stored.shape != shard.shape:
                return None  # as a factored moment, whose place in the whole is unknown
            shards[shard] = stored
        return pieces.put_together(shards)

    @cached_property
    def state(self) -> Snapshot:
        """Give the ranks' state, with rank 0's buffers."""
        found: dict[Entry, dict[int, Stored]] = defaultdict(dict)
        for rank, step in enumerate(self.steps):
            for entry, stored in step.state.arrays.items():
                found[entry][rank] = stored
        wholes = {
            entry: self._put_together(
                entry.name, {r[0]: given[r[0]] for r in self.copies(entry.name, given)}
            )
            for entry, given in found.items()
        }
        return Snapshot({entry: stored for entry, stored in wholes.items() if stored})

    @cached_property
    def run(self) -> Run:
        stats: dict[str | None, OperatorStats] = defaultdict(OperatorStats, {None: OperatorStats()})
        for step in self.steps:
            for path, module_stats in step.run.stats.items():
                stats[path].add(module_stats)
        return replace(self.steps[0].run, stats=dict(stats))

    @cached_property
    def trace(self) -> Trace:
        joined, order = Trace(), {}
        for rank, step in enumerate(self.steps):
            self._add_calls(joined, step.trace, rank)
            for place, site in enumerate(s for s in step.trace.sites if s.role not in UNSEEN):
                if site not in self.parties:
                    order[numbered(site, rank)] = place, rank, site
                elif rank in self.parties[site]:
                    order[site] = max(order.get(site, (0, 0, site)), (place, rank, site), key=_when)
        for name, (_, rank, site) in sorted(order.items(), key=lambda item: _when(item[1])):
            if site in self.parties:
                self._add_whole(joined, site)
            else:
                joined.sites[name] = self.steps[rank].trace.sites[site]
                joined.twins[name] = self.steps[rank].trace.twins.get(site, {})
        return joined

    def _add_calls(self, joined: Trace, rank_trace: Trace, rank: int) -> None:
        for call, caller in rank_trace.callers.items():
            named = Call(call.path, on_rank(call.number, rank))
            joined.callers[named] = _call_on(caller, rank)
            joined.without_gradients |= {named} if call in rank_trace.without_gradients else set()
        for name in ("tracked", "fixed", "given"):
            keys = (Key(numbered(site, rank), slot) for site, slot in getattr(rank_trace, name))
            getattr(joined, name).update(keys)
        joined.draws += [(_call_on(maker, rank), draw) for maker, draw in rank_trace.draws]

    def _add_whole(self, joined: Trace, site: Site) -> None:
        ranks = self.parties[site]
        traces = {rank: self.steps[rank].trace for rank in ranks}
        for slot in {slot: None for trace in traces.values() for slot in trace.sites[site]}:
            key = Key(site, slot)
            if (stored := self.whole(key, self.by_rank(key))) or not slot:
                joined.put(key, stored)
        if optimizers := [o for trace in traces.values() if (o := trace.optimizers.get(site))]:
            alike = all(optimizer == optimizers[0] for optimizer in optimizers)
            rank = ranks[0] if alike else self._worst(Key(site), ranks)
            joined.optimizers[site] = traces[rank].optimizers[site]


def _mean(copies: Sequence[Array]) -> Array:
    return np.asarray(np.mean(copies, axis=0, dtype=np.float64), copies[0].dtype)


def _when(seen: tuple[int, int, Site]) -> tuple[int, int]:
    return seen[:2]


def _apart(candidate: Stored | None, reference: Stored | None) -> float:
    if candidate is None or reference is None or candidate.shape != reference.shape:
        return 0.0 if candidate is reference else np.inf
    if candidate.digest == reference.digest:
        return 0.0
    found = distance(candidate.load(), reference.load())
    return np.inf if found.misplaced else found.error.rms
