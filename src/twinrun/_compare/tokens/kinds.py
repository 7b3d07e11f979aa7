"""The tensors that have no value for each token, told by their shapes on the two sides.

One side's shapes cannot tell, since an encoder's length may equal the tokens' by chance.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from twinrun._compare.tokens.alignment import Grids, Tokens
from twinrun._compare.tokens.placement import ABSENT, Placement
from twinrun._side import GRADIENT_OF, Call, Key, Role, Shape
from twinrun._trace.trace import Trace

CACHE = re.compile(r"cache|past|layers\.\d")  # in the name of a tensor inside an object
LOSS = "loss"  # among a model's results


class Kind(Enum):
    ROWS = auto()  # one row for each sequence, as an encoder's results have
    LAST = auto()  # the same, and each piece makes it anew, as a recurrent state
    CACHE = auto()  # it follows the layout, and shows in what the next piece makes of it
    NUMBER = auto()  # a result of the model for the whole batch


@dataclass(frozen=True)
class Layout:
    """Where one side's tensors have their tokens."""

    tokens: Tokens
    grids: Grids
    kinds: Mapping[Key, Kind]

    def place(self, piece: Call, key: Key, shape: Shape) -> Placement | None:
        kind, grid = self.kinds.get(key), self.grids[piece]
        if kind is Kind.NUMBER:
            every = np.arange(self.tokens.sequences[-1] + 1)
            return Placement((), (0 * every,), every, by_token=False)
        return None if kind is Kind.CACHE else grid.rows(shape) if kind else grid.place(shape)


def layouts(
    tokens: Tokens, traces: tuple[Trace, Trace], paths: Mapping[str, str], has_loss: bool
) -> tuple[Layout, Layout]:
    """Lay out both sides. `paths` gives the reference's name for the candidate's modules."""
    kinds: list[dict[Key, Kind]] = [
        {key: Kind.CACHE for key in trace.fixed if CACHE.search(key.slot)} for trace in traces
    ]
    grids = [next(iter(side.values())).tokens.shape for side in tokens.grids]
    if is_continued := any(map(_is_continued, tokens.grids)):
        grids = [[*side.values()][-1].tokens.shape for side in tokens.grids]
    are_comparable = grids[0][0] == grids[1][0] and grids[0][1] != grids[1][1]
    are_whole = all(len(side) == 1 for side in tokens.grids)
    latest = [_latest(trace) for trace in traces]
    for site, slots in traces[1].sites.items():
        twin = site._replace(path=paths.get(site.path, "\0"))
        for slot, stored in slots.items() if site.role in GRADIENT_OF else ():
            keys = Key(twin, slot), Key(site, slot)
            if not (stored and (other := traces[0].get(keys[0]))) or keys[1] in kinds[1]:
                continue
            last = [
                shapes[key.site.role, key.site.path, slot]
                for shapes, key in zip(latest, keys, strict=True)
            ]
            is_repeated = is_continued and last[0][0] != last[1][0]
            is_result = site.role is Role.OUTPUT and traces[1].callers[site.call] is None
            if other.shape != stored.shape:
                kind = Kind.CACHE if is_repeated and last[0][1] == last[1][1] else None
            elif not stored.shape:
                # A step may rescale the loss that its model returns. It is judged when it is final.
                is_judged_later = has_loss and slot == LOSS
                kind = Kind.NUMBER if is_result and are_whole and not is_judged_later else None
            elif tokens.inherits:
                kind = Kind.CACHE if max(grids[0][1], grids[1][1]) in stored.shape[1:] else None
            else:
                kind = (Kind.LAST if is_repeated else Kind.ROWS) if are_comparable else None
            if kind:
                kinds[0][keys[0]] = kinds[1][keys[1]] = kind
    return Layout(tokens, tokens.grids[0], kinds[0]), Layout(tokens, tokens.grids[1], kinds[1])


def _is_continued(grids: Grids) -> bool:
    """Whether some sequence goes on from one piece to the next."""
    rows = [n for grid in grids.values() if grid.sequences is not None for n in grid.sequences]
    rows = [number for number in rows if number != ABSENT]
    return len({*rows}) < len(rows)


def _latest(trace: Trace) -> dict[tuple[Role, str, str], tuple[int, Shape]]:
    """Give the number of each module's last call, and the shapes in it."""
    return {
        (site.role, site.path, slot): (site.number, stored.shape)
        for site, slots in trace.sites.items()
        for slot, stored in slots.items()
        if stored
    }
