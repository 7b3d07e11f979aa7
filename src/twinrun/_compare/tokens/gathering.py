"""Show a side's tensors token by token, whatever its layout. Padding is left out.

A module's calls on the pieces of a step become one call, and each of its tensors one array with a
row for each token. Both sides are shown so, and lockstep then compares them as it does any others.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from twinrun._compare.lockstep.calls import Calls
from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.tokens.kinds import Kind, Layout
from twinrun._compare.tokens.placement import Placement
from twinrun._judge.distance import is_float
from twinrun._side import (
    GRADIENT_OF,
    VALUE_OF,
    Array,
    Call,
    Hook,
    Key,
    Plan,
    Role,
    Run,
    Seen,
    Side,
    Site,
    Snapshot,
)


class ByToken(Calls):
    """Matches gathered calls by their numbers. Backward is left alone, as for a split batch."""

    @property
    def in_step(self) -> bool:
        return False

    def match(self, call: Call, inputs: Mapping[str, Array], digests: Mapping[str, bytes]) -> None:
        twin = Call(self._pairing.modules.get(call.path, "\0"), call.number)
        if twin in self._reference.callers:
            self.matched[call] = twin


@dataclass
class _Gathered:
    """One site's tensors, as far as the pieces have brought them."""

    seen: Seen
    by_token: dict[str, bool]
    waits: bool  # for the last piece
    arrays: dict[str, Array] = field(default_factory=dict)
    missing: dict[str, Array] = field(default_factory=dict)
    answer: Mapping[str, Array | None] | None = None
    is_shown: bool = False

    def add(self, slot: str, values: Array, numbers: Array, total: int) -> None:
        if slot not in self.arrays:
            self.arrays[slot] = np.zeros((total, *values.shape[1:]), values.dtype)
            self.missing[slot] = np.ones(total, bool)
        if self.arrays[slot].shape[1:] != values.shape[1:]:
            self.drop(slot)
        else:
            self.arrays[slot][numbers] = values
            self.missing[slot][numbers] = False

    def drop(self, slot: str) -> None:
        for table in (self.arrays, self.missing, self.by_token):
            table.pop(slot, None)


class Gathering(Listener):
    """A hook that gathers one side's tensors for `hook`, and scatters its replacements."""

    def __init__(self, hook: Hook, layout: Layout, recalls: bool) -> None:
        super().__init__(recalls=recalls)
        self._hook, self._layout, self._grids, tokens = hook, layout, layout.grids, layout.tokens
        self._last = [*self._grids][-1]
        self._totals = {True: len(tokens.sequences), False: int(tokens.sequences[-1]) + 1}
        self._pieces: dict[Call | None, Call] = {}  # the latest to begin inside each call
        self._piece_of: dict[Call, Call | None] = {}
        self._turns: Counter[object] = Counter()
        self._joined: dict[object, Call] = {}
        self._names: dict[Call | None, Call | None] = {None: None}
        self._sites: dict[Site, _Gathered] = {}

    def _begin(self, call: Call, caller: Call | None) -> None:
        """Name a call by its place in its piece, which is the same in every piece."""
        if call in self._grids:
            self._pieces[caller] = call
        piece = self._piece_of[call] = self._pieces.get(caller) or (
            caller and self._piece_of[caller]
        )
        place = self._names[caller], call.path, self._turns[caller, piece, call.path]
        self._turns[caller, piece, call.path] += 1
        if place not in self._joined:
            self._joined[place] = Call(call.path, self._turns[call.path])
            self._turns[call.path] += 1
        self._names[call] = self._joined[place]

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        if site.role not in GRADIENT_OF:
            return {} if site.role in VALUE_OF else self._hook.see(site, seen)
        if site.role is Role.INPUT and not seen.again:
            self._begin(site.call, seen.caller)
        name, piece = self._names[site.call], self._piece_of[site.call]
        assert name
        joined = Site(site.role, *name)
        gathered = self._sites.get(joined)
        placed = self._placed(site, seen, piece, gathered) if piece else {}
        if gathered is None:
            kinds = self._layout.kinds
            late = frozenset(slot for slot in placed if kinds.get(Key(site, slot)) is Kind.LAST)
            fixed = late | seen.fixed.intersection(placed)
            shown = Seen({}, self._names[seen.caller], fixed=fixed, gradients_on=seen.gradients_on)
            by_token = {slot: placement.by_token for slot, (_, placement) in placed.items()}
            gathered = self._sites[joined] = _Gathered(shown, by_token, waits=bool(late))
        if not (seen.again or gathered.is_shown):
            self._gather(joined, gathered, placed, gathered.waits and piece != self._last)
        return {
            slot: placement.put(array, whole[placement.numbers])
            for slot, (array, placement) in placed.items()
            if (whole := (gathered.answer or {}).get(slot)) is not None
            if whole.shape[1:] == placement.trailing(array.shape)
        }

    def _placed(
        self, site: Site, seen: Seen, piece: Call, earlier: _Gathered | None
    ) -> dict[str, tuple[Array, Placement]]:
        """Place a site's tensors. Masks, positions and labels are meant to differ by layout."""
        found, is_result = {}, site.role is Role.OUTPUT and seen.caller is None
        for slot, array in seen.arrays.items():
            if array is None or not (is_float(array.dtype) or is_result):
                continue
            if earlier is None:
                placement = self._layout.place(piece, Key(site, slot), array.shape)
            elif slot not in earlier.by_token:
                continue
            elif earlier.by_token[slot]:
                placement = self._grids[piece].place(array.shape, by_token=True)
            else:
                placement = self._grids[piece].rows(array.shape)
            if placement:
                found[slot] = array, placement
        return found

    def _gather(
        self,
        site: Site,
        gathered: _Gathered,
        placed: Mapping[str, tuple[Array, Placement]],
        goes_on: bool = False,
    ) -> None:
        for slot, (array, placement) in placed.items():
            total = self._totals[placement.by_token]
            gathered.add(slot, placement.take(array), placement.numbers, total)
        for slot in [slot for slot, left in gathered.missing.items() if left.any()]:
            if slot not in placed:
                gathered.drop(slot)
        is_whole = not (goes_on or any(left.any() for left in gathered.missing.values()))
        if is_whole or gathered.answer is None:
            self._show(site, gathered, is_whole)

    def _show(self, site: Site, gathered: _Gathered, is_whole: bool) -> None:
        seen = replace(gathered.seen, arrays={**gathered.arrays}, partial=not is_whole)
        answer = self._hook.see(site, seen)
        if gathered.answer is None:
            gathered.answer = {s: a for s, a in answer.items() if a is not gathered.arrays.get(s)}
        if is_whole:
            gathered.is_shown, gathered.arrays = True, {}

    def finish(self) -> None:
        """Show the sites that some piece has not passed, without the tensors that it lacks."""
        for site, gathered in self._sites.items():
            if not gathered.is_shown:
                self._gather(site, gathered, {})


@dataclass(frozen=True)
class Gathered:
    """A side whose runs are shown token by token."""

    side: Side
    layout: Layout

    def __getattr__(self, name: str) -> Any:
        return getattr(self.side, name)

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        gathering = Gathering(hook, self.layout, self.side.traits.backward)
        run = self.side.run(step, state, batch, plan, gathering)
        gathering.finish()
        return run
