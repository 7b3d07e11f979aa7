"""Several ranks as one side. To the hook, their forward passes are the parts of a split batch."""

import select
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from twinrun._backends.registry import Backend
from twinrun._check import systems
from twinrun._check.ranks import TIMEOUT
from twinrun._check.remote import store
from twinrun._check.remote.process import started
from twinrun._check.remote.side import FarSide, ask_to_open
from twinrun._check.remote.wire import Gone, Lent, Reply, Request
from twinrun._compare import paths
from twinrun._opening import Opening, Rank
from twinrun._report import Phase
from twinrun._side import (
    GRADIENT_OF,
    Array,
    Call,
    Draw,
    Failed,
    Failure,
    Hook,
    Keep,
    OperatorStats,
    Plan,
    Role,
    Run,
    Seen,
    Site,
    Snapshot,
    on_rank,
    within_rank,
)
from twinrun._trace.store import digest

_LOSSES = (Role.LOSS, Role.TOTAL_LOSS)
_JOINT = (*_LOSSES, Role.APPLIED_GRADIENT, Role.BEFORE_UPDATE, Role.AFTER_UPDATE, Role.FINAL)
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class _RankHook:
    """One rank's calls, under numbers of their own."""

    def __init__(self, hook: Hook, rank: int) -> None:
        self._hook, self._rank = hook, rank

    def _own(self, call: Call | None) -> Call | None:
        return call and Call(call.path, on_rank(call.number, self._rank))

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        if site.role not in GRADIENT_OF:
            return {}  # healthy ranks carry scaled gradients
        site = site._replace(number=on_rank(site.number, self._rank))
        return self._hook.see(site, replace(seen, caller=self._own(seen.caller)))

    def recall(self, path: str, inputs: Mapping[str, Array]) -> Call | None:
        call = self._hook.recall(path, inputs)
        return call and Call(call.path, within_rank(call.number))

    def draw(self, call: Call | None, requested: Draw, fresh: bool) -> Draw:
        return self._hook.draw(self._own(call), requested, fresh)


class _Round:
    """One run. The ranks take turns at the hook, and meet at what they hold in common."""

    def __init__(self, ranks: Sequence[FarSide], hook: Hook) -> None:
        self._peers, self._hook = [rank.process.peer for rank in ranks], hook
        self.hooks = [_RankHook(hook, number) for number in range(len(ranks))]
        self._waiting: dict[int, Request] = {}
        self.runs: dict[int, Run] = {}
        self.flaws: list[Failure] = []
        self.latest = 0  # the rank that was last heard from

    def serve(self) -> None:
        """Answer the ranks until all have ended, or one has failed."""
        while len(self.runs) < len(self._peers):
            apart = [r for r in range(len(self._peers)) if not self._is_met(r)]
            if not apart:
                self._meet()
            elif apart[0] in self._waiting:
                self._peers[apart[0]].answer(self._waiting.pop(apart[0]))
            else:
                self._listen()
            if any(run.failure for run in self.runs.values()):
                return

    def _is_met(self, rank: int) -> bool:
        request = self._waiting.get(rank)
        is_joint = bool(request and request.method == "see" and request.args[0].role in _JOINT)
        return is_joint or rank in self.runs

    def _listen(self) -> None:
        streams = {p.incoming: r for r, p in enumerate(self._peers) if r not in self.runs}
        if not (ready := select.select([*streams], [], [], TIMEOUT)[0]):
            raise Failed(
                Failure(Phase.BACKWARD, None, f"the ranks hang: none moved for {TIMEOUT} s")
            )
        self.latest = rank = streams[ready[0]]
        message = self._peers[rank].receive()
        if isinstance(message, Reply):
            self.runs[rank] = message.result()
        elif message.target is self.hooks[rank] and _takes_turns(message):
            self._waiting[rank] = message
        else:
            self._peers[rank].answer(message)

    def _meet(self) -> None:
        sites = {request.args[0] for request in self._waiting.values()}
        if self.runs or len(sites) > 1:
            raise Failed(Failure(Phase.UPDATE, None, "the ranks take different steps"))
        site, copies = sites.pop(), [self._waiting[r].args[1] for r in range(len(self._peers))]
        seen = copies[0]
        if site.role in _LOSSES:
            means = {s: np.mean([c.arrays[s] for c in copies], axis=0) for s in seen.arrays}
            seen = replace(seen, arrays={slot: np.asarray(mean) for slot, mean in means.items()})
        elif site.role in (Role.APPLIED_GRADIENT, Role.AFTER_UPDATE) and not self.flaws:
            self._compare(site, copies)
        answer = self._hook.see(site, seen)
        for rank in self._waiting:
            self._peers[rank].send(Reply(answer))
        self._waiting = {}

    def _compare(self, site: Site, copies: Sequence[Seen]) -> None:
        prints = [[a is not None and digest(a) for a in copy.arrays.values()] for copy in copies]
        if rank := next((r for r, fingerprint in enumerate(prints) if fingerprint != prints[0]), 0):
            is_update = site.role is Role.AFTER_UPDATE
            what = f"{site.path} after the update" if is_update else f"gradients of {site.path}"
            text = f"ranks 0 and {rank} hold different {what}: look for no_sync(), or a rank's own"
            phase = Phase.UPDATE if is_update else Phase.BACKWARD
            self.flaws.append(Failure(phase, paths.parent(site.path), f"{text} setting"))


def _takes_turns(request: Request) -> bool:
    """Say whether a request waits its turn. In backward none may, as a collective may await it."""
    if request.method != "see":
        return request.method == "draw" and bool(request.args[2])
    site, seen = request.args
    return site.role in _JOINT or (site.role in GRADIENT_OF and not seen.again)


class Team:
    engine = None

    def __init__(self, ranks: Sequence[FarSide]) -> None:
        self._ranks, first = ranks, ranks[0]
        self.structure, self.variants = first.structure, first.variants
        self.traits, self.notes = first.traits, first.notes
        self._failure: Failure | None = None  # after which the others may be stuck for good

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        return _joined([rank.start(keep, anew) for rank in self._ranks])

    def batch(self, step: int, keep: Keep, anew: bool = False) -> Snapshot:
        return _joined([rank.batch(step, keep, anew) for rank in self._ranks])

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        turn = _Round(self._ranks, hook)
        try:
            for number, rank in enumerate(() if self._failure else self._ranks):
                parts = (Snapshot(whole.arrays, whole.private[number]) for whole in (state, batch))
                arguments = step, *parts, plan, Lent(turn.hooks[number])
                turn.latest = number
                rank.process.peer.send(Request(rank.far, "run", arguments))
            if not self._failure:
                turn.serve()
        except Gone:
            words = self._ranks[turn.latest].process.last_words()
            self._failure = Failure(Phase.FORWARD, None, f"on rank {turn.latest}, {words}")
        except Failed as error:
            self._failure = error.failure
        runs = [turn.runs[number] for number in sorted(turn.runs)]
        self._failure = self._failure or next((run.failure for run in runs if run.failure), None)
        if self._failure:
            for rank in self._ranks:
                rank.process.child.kill()
            return Run("float32", {}, frozenset(), self._failure)
        stats: dict[str | None, OperatorStats] = {}
        for path, done in (item for run in runs for item in run.stats.items()):
            stats.setdefault(path, OperatorStats()).add(done)
        after = _joined([run.after for run in runs if run.after]) if runs[0].after else None
        return replace(runs[0], stats=stats, after=after, flaws=tuple(turn.flaws))


def _joined(parts: Sequence[Snapshot]) -> Snapshot:
    return Snapshot(parts[0].arrays, [part.private for part in parts])


@contextmanager
def open_team(framework: Backend, opening: Opening, size: int) -> Iterator[Any]:
    systems.require_for_variant()
    variables = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        port = stack.enter_context(store.served())
        processes = [stack.enter_context(started(None, variables)) for _ in range(size)]
        for number, process in enumerate(processes):
            ask_to_open(process, framework, replace(opening, rank=Rank(number, size, port)))
        # A rank that fails leaves the others waiting, so whichever answers first is heard first.
        waiting, ranks = {p.peer.incoming: n for n, p in enumerate(processes)}, {}
        while waiting:
            if not (ready := select.select([*waiting], [], [], TIMEOUT)[0]):
                raise Failed(Failure(Phase.STATE, None, f"the ranks did not meet in {TIMEOUT} s"))
            number = waiting.pop(ready[0])
            ranks[number] = FarSide(processes[number])
        yield Team([ranks[number] for number in range(size)])
