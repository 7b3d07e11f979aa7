"""Which of the candidate's tokens are which of the reference's."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from twinrun._compare.lockstep.repacked import continues
from twinrun._compare.lockstep.rows import split_axis
from twinrun._compare.tokens.placement import ABSENT, Grid
from twinrun._side import Array, Call, Role, Shape, Site
from twinrun._trace.trace import Trace

_NO_TOKENS = re.compile(r"mask|pos|label|target|type|len|seq")  # in the name of an argument

Grids = Mapping[Call, Grid]


@dataclass(frozen=True)
class Tokens:
    """The tokens that both sides have, numbered through the reference's sequences.

    Attributes:
        grids: For each side, the calls that begin a piece: a part of the batch, or a decoding step.
        sequences: The number of each token's sequence.
        positions: Its place in that sequence.
        ids: Its id, if the model takes ids.
        inherits: One side takes the earlier tokens from a cache that another step has filled.
        filler: The id that was taken for padding, where no mask told.
    """

    grids: tuple[Grids, Grids]
    sequences: Array
    positions: Array
    ids: Array | None = None
    inherits: bool = False
    filler: int | None = None


@dataclass(frozen=True)
class _Pieces:
    """One side's ids, laid end to end."""

    ids: Array
    unmasked: Array | None  # None if the model is given no mask
    places: Mapping[Call, Array]  # of each call's ids among them

    def rows(self, stitched: bool) -> list[Array]:
        """List the places in each row. `stitched` takes each call to go on from the last."""
        places = [*self.places.values()]
        if not stitched:
            return [row for place in places for row in place]
        return [*np.hstack(places)] if len(places) > 1 == len({*map(len, places)}) else []

    def real(self, filler: int | None) -> Array:
        """Tell tokens from padding: by the mask, or else as runs of `filler` at the rows' ends."""
        if self.unmasked is not None:
            return self.unmasked
        real = np.ones(len(self.ids), bool)
        for place in self.places.values():
            pads = self.ids[place] == filler
            edges = (
                np.minimum.accumulate(pads, 1) | np.minimum.accumulate(pads[:, ::-1], 1)[:, ::-1]
            )
            # One token at the end of every row is more likely to end a sequence.
            real[place] = ~edges | (edges.sum(1) == 1).all()
        return real


def _id_slots(trace: Trace, call: Call) -> list[str]:
    return [
        slot
        for slot, stored in trace.inputs(call).items()
        if stored.dtype.kind in "iu" and len(stored.shape) == 2 and not _NO_TOKENS.search(slot)
    ]


def _streams(trace: Trace) -> Iterator[_Pieces]:
    """Give each argument of ids that the model takes, such as an encoder's and a decoder's."""
    calls = [call for call, by in trace.callers.items() if by is None and _id_slots(trace, call)]
    for slot in _id_slots(trace, calls[0]) if calls else ():
        ids, unmasked, places, start = [], [], {}, 0
        for call in (c for c in calls if c.path == calls[0].path and slot in _id_slots(trace, c)):
            given = trace.inputs(call)
            piece = np.asarray(given[slot].load())
            mask = given.get("decoder_" * slot.startswith("decoder_") + "attention_mask")
            fits = mask and len(mask.shape) == 2 and mask.shape[0] == len(piece)
            shown = np.asarray(mask.load())[:, -piece.shape[1] :] if mask and fits else None
            has_mask = shown is not None and shown.shape == piece.shape
            unmasked += [np.ravel(shown != 0)] if has_mask else []
            ids.append(piece.ravel())
            places[call] = start + np.arange(piece.size).reshape(piece.shape)
            start += piece.size
        masks = np.concatenate(unmasked) if len(unmasked) == len(ids) else None
        yield _Pieces(np.concatenate(ids), masks, places)


def align(reference: Trace, candidate: Trace, may_inherit: bool = False) -> Tokens | None:
    """Align two runs by the ids that their models are given. None unless only the layout differs.

    With `may_inherit`, one side may have only the last of the other's tokens.
    """
    for sides in product(_streams(reference), _streams(candidate)):
        first, second = ([side.ids[place] for place in side.places.values()] for side in sides)
        if len(first) == len(second) and all(map(np.array_equal, first, second)):
            continue
        if may_inherit and len(first) == len(second) == 1 and continues(first[0], second[0]):
            width = max(first[0].shape[1], second[0].shape[1])
            common = min(first[0].shape[1], second[0].shape[1])
            ends = ([row[-common:] for row in side.rows(False)] for side in sides)
            return _numbered(sides, [*zip(*ends, strict=True)], width - common)
        for filler, rows in _readings(sides):
            if pairs := _matched(sides, *rows):
                return replace(_numbered(sides, pairs), filler=filler)
    return None


def _readings(sides: Sequence[_Pieces]) -> Iterator[tuple[int | None, list[list[Array]]]]:
    """Give the ways to read both sides' rows without their padding, the likeliest first."""
    edges = Counter(
        int(side.ids[place]) for side in sides for row in side.rows(False) for place in row[[0, -1]]
    )
    fillers = [None, *(filler for filler, _ in edges.most_common(3))]
    for filler in fillers:
        real = [side.real(filler) for side in sides]
        for stitched in product((True, False), repeat=2) if real[0].sum() == real[1].sum() else ():
            yield (
                filler,
                [
                    [row[kept[row]] for row in side.rows(joins) if kept[row].any()]
                    for side, kept, joins in zip(sides, real, stitched, strict=True)
                ],
            )


def _matched(
    sides: Sequence[_Pieces], reference: list[Array], candidate: list[Array]
) -> list[tuple[Array, Array]]:
    """Cut both sides' rows into the sequences that they share. A packed row holds several."""
    pairs = []
    while reference:
        found = (
            (number, other)
            for number, row in enumerate(reference)
            if (other := _begins_alike(sides, row, candidate)) is not None
        )
        if (numbers := next(found, None)) is None:
            return []
        row, other_row = reference.pop(numbers[0]), candidate.pop(numbers[1])
        size = min(len(row), len(other_row))
        pairs.append((row[:size], other_row[:size]))
        reference[:0] = [row[size:]] * (size < len(row))
        candidate[:0] = [other_row[size:]] * (size < len(other_row))
    return [] if candidate else sorted(pairs, key=lambda pair: pair[0][0])


def _begins_alike(sides: Sequence[_Pieces], row: Array, candidate: list[Array]) -> int | None:
    """Choose the candidate's row that has the most of this one, or begins with all of it."""
    ids = sides[0].ids[row]
    overlaps = [
        (min(len(row), len(other)), len(other) == len(row), -number)
        for number, other in enumerate(candidate)
        if np.array_equal(ids[: len(other)], sides[1].ids[other[: len(row)]])
    ]
    return -max(overlaps)[2] if overlaps else None


def _numbered(
    sides: Sequence[_Pieces], pairs: Sequence[tuple[Array, Array]], cached: int = 0
) -> Tokens:
    lengths = [len(row) for row, _ in pairs]
    sequences = np.repeat(np.arange(len(pairs)), lengths)
    places = [np.concatenate(rows) for rows in zip(*pairs, strict=True)]
    tables = []
    for side, place in zip(sides, places, strict=True):
        numbers = np.full(len(side.ids), ABSENT)
        numbers[place] = np.arange(len(place))
        tables.append({call: numbers[piece] for call, piece in side.places.items()})
    rows = (row[row != ABSENT] for table in tables for piece in table.values() for row in piece)
    is_packed = any(len(np.unique(sequences[row])) > 1 for row in rows)

    # In a narrower piece, a result that is one column short looks like one for the whole row.
    are_wide = all(piece.shape[1] > 2 for table in tables for piece in table.values())
    ends = np.diff(sequences, append=len(pairs)) > 0 if are_wide else None

    def grid(tokens: Array) -> Grid:
        last = tokens.max(1)
        rows = None if is_packed else np.where(last < 0, ABSENT, sequences[last])
        return Grid(tokens, rows, ends)

    first, second = ({call: grid(tokens) for call, tokens in table.items()} for table in tables)
    positions = cached + np.concatenate([np.arange(length) for length in lengths])
    return Tokens((first, second), sequences, positions, sides[0].ids[places[0]], cached > 0)


def align_loop(reference: Trace, candidate: Trace, paths: Mapping[str, str]) -> Tokens | None:
    """Align a model that decodes in a loop of its own with one that takes all tokens at once.

    `paths` gives the reference's name for each module of the candidate.
    """
    roots = [[call for call, by in t.callers.items() if by is None] for t in (reference, candidate)]
    given = reference.inputs(roots[0][0]) if [*map(len, roots)] == [1, 1] else {}
    if (batch := next((s for s in given.values() if len(s.shape) > 1), None)) is None:
        return None
    height, width = batch.shape[:2]
    numbers = np.arange(height * width).reshape(height, width)
    grids = [{calls[0]: Grid(numbers, np.arange(height))} for calls in roots]
    for path in dict.fromkeys(call.path for call in candidate.callers if call.path in paths):
        calls = [
            [call for call in trace.callers if call.path == name]
            for trace, name in ((reference, paths[path]), (candidate, path))
        ]
        whole, cut = sorted((0, 1), key=lambda side: len(calls[side]))
        traces = reference, candidate
        if len(calls[whole]) != 1 or len(calls[cut]) < 2:
            continue
        shape = _output_shape(traces[whole], calls[whole][0])
        pieces = [_output_shape(traces[cut], call) for call in calls[cut]]
        axis = split_axis(pieces[0], shape)
        if axis is None or any(split_axis(piece, shape) != axis for piece in pieces):
            continue
        ends = np.cumsum([piece[axis] for piece in pieces])
        if ends[-1] == shape[axis] == width:
            for call, piece in zip(calls[cut], np.split(numbers, ends[:-1], 1), strict=True):
                grids[cut][call] = Grid(piece, np.arange(height))
            sequences, positions = np.divmod(numbers.ravel(), width)
            is_ids = batch.dtype.kind in "iu" and len(batch.shape) == 2
            ids = np.ravel(batch.load()) if is_ids else None
            return Tokens((grids[0], grids[1]), sequences, positions, ids)
    return None


def _output_shape(trace: Trace, call: Call) -> Shape:
    outputs = trace.sites.get(Site(Role.OUTPUT, *call), {}).values()
    return next((stored.shape for stored in outputs if stored), ())
