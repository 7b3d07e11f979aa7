"""Ways to run a joined step again: by its ranks' tapes, or by reading out what they recorded."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from twinrun._compare.ranks.joined import UNSEEN, Joined, numbered
from twinrun._script import Answers, PlayTogether, Program
from twinrun._side import Array, Hook, Key, OperatorStats, Plan, Run, Seen, Shard, Site, Snapshot
from twinrun._trace import pieces
from twinrun._trace.store import Store, glance


@dataclass(frozen=True)
class MultiRankPlayer:
    joined: Joined
    play_together: PlayTogether

    def play(
        self, program: Program, state: Snapshot, plan: Plan, hook: Hook, ideal: bool = False
    ) -> Run:
        """Play the tapes. Of `state` only the weights are taken, which may have been nudged."""
        joined = self.joined
        moved = {
            entry: stored
            for entry, stored in state.arrays.items()
            if joined.is_weight(entry.name) and not entry.slot
        }
        states = []
        for rank, step in enumerate(joined.as_recorded):
            arrays = dict(step.state.arrays)
            for entry in arrays:
                if whole := moved.get(
                    name := joined.names[rank].entry(entry) if joined.names else entry
                ):
                    arrays[entry] = pieces.cut(whole, joined.shard(name.name, rank))
            states.append(Snapshot(arrays))
        programs = [step.program for step in joined.steps]
        run = self.play_together(
            programs, states, plan, _RanksHook(joined, hook, plan.tries_clipping), ideal
        )
        stats: dict[str | None, OperatorStats] = defaultdict(OperatorStats)
        for path, found in run.stats.items():
            for new in {names.module(path) for names in joined.names or ()} or [path]:
                stats[new].add(found)
        return replace(run, stats=stats)


@dataclass(frozen=True)
class _RanksHook:
    joined: Joined
    hook: Hook
    tries_clipping: bool  # each rank's own gradients are shown then, and every copy counts

    def named(self, site: Site, rank: int) -> Site:
        return self.joined.names[rank].site(site) if self.joined.names else site

    def party(self, site: Site, rank: int) -> Collection[int]:
        is_unseen = site.role in UNSEEN and not self.tries_clipping
        return () if is_unseen else self.joined.parties.get(site, [rank])

    def see(self, site: Site, seen: Mapping[int, Seen]) -> Answers:
        joined = self.joined
        if site not in joined.parties:
            return {
                rank: self.hook.see(numbered(site, rank), shown) for rank, shown in seen.items()
            }
        wholes, whole = {}, joined.averaged if self.tries_clipping else joined.whole
        for slot in joined.trace.sites[site]:
            arrays = (
                (rank, shown.arrays[slot]) for rank, shown in seen.items() if slot in shown.arrays
            )
            given = {rank: None if array is None else glance(array) for rank, array in arrays}
            stored = whole(Key(site, slot), given) if given else None
            wholes[slot] = stored.load() if stored else None
        answer = self.hook.see(site, Seen(wholes))
        return {
            rank: {
                slot: _part(whole, joined.shard(site.path, rank)) for slot, whole in answer.items()
            }
            for rank in seen
        }


def _part(whole: Array | None, shard: Shard | None) -> Array | None:
    if whole is None or shard is None or whole.shape != shard.whole:
        return whole
    return whole[shard.index]


@dataclass(frozen=True)
class RecordedValues:
    """Shows a hook what the ranks really computed, each while it was steered as the hook would."""

    joined: Joined
    store: Store

    def play(
        self, program: Program, state: Snapshot, plan: Plan, hook: Hook, ideal: bool = False
    ) -> Run:
        for site, slots in self.joined.trace.sites.items():
            self.store.adopt(filter(None, slots.values()))
            hook.see(site, Seen({slot: s.load() if s else None for slot, s in slots.items()}))
        return self.joined.run
