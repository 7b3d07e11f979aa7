"""Two batches that hold the same data in other layouts: padded otherwise, or packed.

Where their tokens cannot be aligned, the loss, the weights' gradients and the update still can.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from twinrun._compare.lockstep.calls import Calls
from twinrun._judge.distance import is_float
from twinrun._messages import Note, Reason
from twinrun._side import Array, Call

OTHER_LAYOUT = "the two sides lay the same data out differently, as padding, packing and a cache do"
NOTE = Note.JUDGED_WHOLE(
    f"{OTHER_LAYOUT}, so only the loss, the weights' gradients and the update were compared"
)
BY_TOKEN = Note.BY_TOKEN(
    "the layouts differ, so tensors were compared token by token, less padding"
)
BY_TOKEN_WITH_CACHE = Note.BY_TOKEN(
    "one side decodes from a cache, so only each step's new tokens were compared, without float64"
)
FILLER = Note.BY_TOKEN("no mask told the padding, so id {} at the ends of rows was taken for it")
UNPLACED = "the two layouts differ, and its shape does not tell where its tokens lie"
OF_EACH_PART = Note.JUDGED_WHOLE(
    "these numbers are for a part of the batch that the other side does not have: {}"
)
NOTHING_SHARED = Reason.OTHER_BATCH_LAYOUT(
    "the two batches have other layouts, and do not hold the same sequences of ids; with no loss "
    "nothing is left to compare\nLook for a token that one side lacks or masks, such as the last."
)


class Unmatched(Calls):
    """Matches no call, so that each side runs freely from its own batch."""

    @property
    def in_step(self) -> bool:
        return False

    def match(self, call: Call, inputs: Mapping[str, Array], digests: Mapping[str, bytes]) -> None:
        pass


def is_repacked(reference: Sequence[Array], candidate: Sequence[Array]) -> bool:
    """Whether two sides' inputs differ only in layout. Each has one array for each part."""
    every = (*reference, *candidate)
    if not (reference and candidate) or min(array.ndim for array in every) < 2:
        return False
    a, b = (np.concatenate([array.ravel() for array in side]) for side in (reference, candidate))
    if a.size == b.size and len({array.ndim for array in every}) == 1:
        uneven = sum(len({*sizes}) > 1 for sizes in zip(*(x.shape for x in every), strict=True))
        if not uneven:
            return _has_moved_padding(a, b)
        if uneven == 1:
            return False  # parts of one batch, which are matched row by row
    values, numbers = np.unique(np.concatenate([a, b]), return_inverse=True)
    counts = [np.bincount(part, minlength=len(values)) for part in np.split(numbers, [a.size])]
    fillers = counts[0] != counts[1]
    # One value pads, and among tokens another may end each sequence.
    most = 1 if is_float(a.dtype) else 2
    return bool(fillers.sum() <= most < (~fillers).sum())


def _has_moved_padding(a: Array, b: Array) -> bool:
    """Say whether padding has moved, as to the left. Rows in another order are another batch."""
    values, counts = np.unique(np.concatenate([a[a != b], b[a != b]]), return_counts=True)
    if not values.size:
        return False
    filler = values[counts.argmax()]
    return bool(np.array_equal(a[a != filler], b[b != filler]))


def continues(first: Array, second: Array) -> bool:
    """Whether one is the end of the other's sequences, as a call that has a cache is given."""
    short, long = sorted((first, second), key=np.size)
    if short.ndim != long.ndim or short.ndim < 2 or not 0 < short.shape[1] < long.shape[1]:
        return False
    return bool(np.array_equal(short, long[:, -short.shape[1] :]))
