"""Ranks that should hold equal weights or gradients, beside each other."""

from collections.abc import Iterator
from dataclasses import dataclass

from twinrun._compare import paths
from twinrun._compare.ranks.joined import ByRank, Joined
from twinrun._judge import limits
from twinrun._judge.distance import is_near
from twinrun._report import Finding, Phase, rank_names
from twinrun._side import Entry, Key, Role, Site

_WHAT = {
    Phase.STATE: "{} as the step begins",
    Phase.BACKWARD: "the gradient of {}",
    Phase.UPDATE: "{} after the update",
}
_PHASES = {Role.APPLIED_GRADIENT: Phase.BACKWARD, Role.FINAL: Phase.UPDATE}


def unequal(joined: Joined, name: str, given: ByRank, exactly: bool = False) -> list[int]:
    """Two ranks whose copies differ by more than rounding, if there are such."""
    for first, *others in joined.copies(name, given):
        a = given[first]
        for rank, b in ((rank, given[rank]) for rank in others):
            if (a and a.digest) == (b and b.digest):
                continue
            if exactly or not (a and b and is_near(b.load(), a.load(), limits.SAME_TENSOR_UNITS)):
                return [first, rank]
    return []


def _copies(joined: Joined) -> Iterator[tuple[Phase, str, ByRank]]:
    for name in (site.path for site in joined.parties if site.role is Role.FINAL):
        states = (step.state.arrays.get(Entry(name)) for step in joined.steps)
        given = {rank: stored for rank, stored in enumerate(states) if stored or not joined.names}
        yield Phase.STATE, name, given
    for site in (site for site in joined.parties if site.role in _PHASES):
        yield _PHASES[site.role], site.path, joined.by_rank(Key(site))


def drifting(joined: Joined) -> list[str]:
    """The weights whose copies, or whose gradients' copies, differ in any bit."""
    return [name for _, name, given in _copies(joined) if unequal(joined, name, given, True)]


@dataclass(frozen=True)
class ReplicaMismatch:
    """The first tensor on which the reference's own ranks disagree."""

    phase: Phase
    name: str
    ranks: list[int]
    given: ByRank

    def __str__(self) -> str:
        what = _WHAT[self.phase].format(self.name)
        return f"in the reference, {rank_names(self.ranks)} disagree on {what}"

    def finding(self, step: int) -> Finding:
        where = paths.parent(self.name) if self.phase is Phase.STATE else None
        details = str(self), "record the other script and replay this one, to learn the cause"
        return Finding(step=step, phase=self.phase, where=where, tensor=self.name, details=details)

    def is_shared_by(self, candidate: Joined) -> bool:
        """Whether the candidate's ranks disagree in the same way, as under local SGD."""
        site = Site(
            Role.APPLIED_GRADIENT if self.phase is Phase.BACKWARD else Role.FINAL, self.name
        )
        mine = candidate.by_rank(Key(site)) if site in candidate.parties else {}
        pairs = ((self.given[rank], mine.get(rank)) for rank in self.ranks)
        return all(
            a and b and is_near(b.load(), a.load(), limits.SAME_TENSOR_UNITS) for a, b in pairs
        )


def replica_mismatch(joined: Joined) -> ReplicaMismatch | None:
    for phase, name, given in _copies(joined):
        if ranks := unequal(joined, name, given):
            return ReplicaMismatch(phase, name, ranks, given)
    return None
