"""Play the tapes of one step, of one process or of all its ranks, in this process."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from itertools import product
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.torch import flags
from twinrun._backends.torch.script import collectives
from twinrun._backends.torch.script.buffers import Room
from twinrun._backends.torch.script.player import Join, Look, Player, Unknown, device_for
from twinrun._errors import UsageError
from twinrun._report import Phase
from twinrun._script import Answers, Program, RanksHook
from twinrun._side import Failure, Hook, OperatorStats, Plan, Run, Seen, Site, Snapshot

_LEAST_ROOM = 1 << 26
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


class _Alone:
    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    def named(self, site: Site, rank: int) -> Site:
        return site

    def party(self, site: Site, rank: int) -> Collection[int]:
        return [0]

    def see(self, site: Site, seen: Mapping[int, Seen]) -> Answers:
        return {0: self._hook.see(site, seen[0])}


def play(program: Program, state: Snapshot, plan: Plan, hook: Hook, ideal: bool) -> Run:
    return _play(
        lambda stats: [Player(program, state, plan, ideal, stats, Room())],
        plan,
        _Alone(hook),
        ideal,
    )


def play_together(
    programs: Sequence[Program],
    states: Sequence[Snapshot],
    plan: Plan,
    ranks_hook: RanksHook,
    ideal: bool,
) -> Run:
    def players(stats: dict[str | None, OperatorStats]) -> list[Player]:
        pairs = zip(programs, states, strict=True)
        room = Room(max(_LEAST_ROOM, *map(_bytes_of_weights, states)))
        return [Player(*pair, plan, ideal, stats, room).takes_part_of_batch() for pair in pairs]

    return _play(players, plan, ranks_hook, ideal)


def _bytes_of_weights(state: Snapshot) -> int:
    weights = (stored for entry, stored in state.arrays.items() if not entry.slot)
    return sum(math.prod(stored.shape) * stored.dtype.itemsize for stored in weights)


def _play(
    players: Callable[[dict[str | None, OperatorStats]], list[Player]],
    plan: Plan,
    ranks_hook: RanksHook,
    ideal: bool,
) -> Run:
    stats: dict[str | None, OperatorStats] = defaultdict(OperatorStats)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(flags.generators_kept())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {"cpu", device_for("cuda").type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        wide = {"default_dtype": torch.float64} if plan.upcast or ideal else {}
        stack.enter_context(flags.using(wide))
        try:
            _Turns(ranks := players(stats), ranks_hook).run()
            readings = (reading for rank in ranks for reading in rank.readings.before_update)
            return Run("", stats, frozenset(), readings=tuple(readings))
        except UsageError:
            raise
        except Unknown:
            text = "part of the step ran in a compiled or custom kernel, which cannot be run again"
        except Exception as error:  # too little memory, or a tape that this version cannot follow
            text = f"the step's tape cannot be run: {error!r}"
    return Run("", stats, frozenset(), Failure(Phase.FORWARD, None, text, unsupported=True))


class _Turns:
    """Runs each rank until it needs others. The last of those to arrive serves them all."""

    def __init__(self, players: Sequence[Player], ranks_hook: RanksHook) -> None:
        self._runs = [player.run() for player in players]
        self._ranks_hook = ranks_hook
        self._ready: list[tuple[int, Any]] = [(r, None) for r in reversed(range(len(players)))]
        self._waiting: dict[object, dict[int, Any]] = defaultdict(dict)
        self._joins: Counter[object] = Counter()
        self._sent: dict[object, Tensor | None] = {}
        # A stage receives its first input before its step begins, so both count from the end.
        for player, kind in product(players, (collectives.SEND, collectives.RECEIVE)):
            self._joins.subtract((kind, pair) for pair in player.joins(kind))

    def run(self) -> None:
        while self._ready or self._waiting:
            if not self._ready:  # the tapes do not fit each other, so some go on without the rest
                self._serve(next(iter(self._waiting)))
                continue
            rank, answer = self._ready.pop()
            try:
                request = self._runs[rank].send(answer)
            except StopIteration:
                continue
            self._arrive(rank, request)

    def _arrive(self, rank: int, request: Look | Join) -> None:
        if isinstance(request, Join) and request.kind in (collectives.SEND, collectives.RECEIVE):
            self._hand_over(rank, request)
            return
        if isinstance(request, Look):
            request = request._replace(site=self._ranks_hook.named(request.site, rank))
            party = tuple(self._ranks_hook.party(request.site, rank))
            place: object = request.site, party
        else:
            party = request.group
            self._joins[rank, party] += 1
            place = self._joins[rank, party], party
        if rank not in party:
            self._ready.append((rank, None))
            return
        self._waiting[place][rank] = request
        if len(self._waiting[place]) == len(party):
            self._serve(place)

    def _hand_over(self, rank: int, request: Join) -> None:
        """Pass a tensor from one rank to another. The sender does not wait."""
        self._joins[request.kind, request.group] += 1
        place = request.group, self._joins[request.kind, request.group]
        if request.kind == collectives.SEND:
            self._sent[place] = request.read()
            self._ready.append((rank, None))
        else:
            self._waiting[place][rank] = request
        if place in self._sent and place in self._waiting:
            del self._waiting[place]
            self._ready.append((request.group[1], self._sent.pop(place)))

    def _serve(self, place: object) -> None:
        requests = dict(sorted(self._waiting.pop(place).items()))
        first = next(iter(requests.values()))
        answers: Mapping[int, Any]
        if isinstance(first, Look):
            answers = self._ranks_hook.see(
                first.site, {r: look.seen for r, look in requests.items()}
            )
        else:
            answers = _joined(first, requests)
        self._ready += [(rank, answers.get(rank)) for rank in reversed(requests)]


def _joined(first: Join, requests: Mapping[int, Join]) -> Mapping[int, Tensor]:
    """Give each rank's outputs, end to end. A rank that is left out gets unknown values."""
    group, kind, root = first.group, first.kind, first.root
    if len(requests) < len(group) or any(join[:4] != first[:4] for join in requests.values()):
        return {}
    if kind == collectives.BROADCAST and root is not None:
        sent = requests[group[root]].read()
        return {} if sent is None else dict.fromkeys(group, sent)
    if kind == collectives.ALL_TO_ALL:
        return _all_to_all([requests[rank] for rank in (group if root is None else [group[root]])])
    if kind == collectives.GATHER:
        given = [values for rank in group if (values := requests[rank].read()) is not None]
        if len(given) < len(group):
            return {}
        return dict.fromkeys(group, torch.cat([values.to(given[0].device) for values in given]))
    if (total := _reduced([requests[rank] for rank in group])) is None:
        return {}
    total = total / len(group) if first.reduction == "avg" else total
    if kind == collectives.SCATTER:
        return dict(zip(group, total.split([requests[r].wanted for r in group]), strict=True))
    return dict.fromkeys(group if root is None else [group[root]], total)


def _reduced(requests: Sequence[Join]) -> Tensor | None:
    """Reduce the ranks' inputs, of which only one is in memory at a time."""
    combine, total = _REDUCTIONS.get(requests[0].reduction), requests[0].read()
    for request in requests[1:]:
        if total is None or (values := request.read()) is None or values.shape != total.shape:
            return None
        total = combine and combine(total, values.to(total.device), out=total)
        del values
    return total if combine else None


def _all_to_all(senders: Sequence[Join]) -> Mapping[int, Tensor]:
    """Exchange the inputs, of which each sender has one for each rank."""
    group = senders[0].group
    pieces = [values.split(join.sizes) for join in senders if (values := join.read()) is not None]
    if len(pieces) < len(senders) or any(len(each) != len(group) for each in pieces):
        return {}
    return {r: torch.cat([each[n].cpu() for each in pieces]) for n, r in enumerate(group)}
