"""A batch in parts. What is as long as the batch is cut, and all else goes whole to each part."""

from collections.abc import Iterator
from typing import Any

from twinrun._backends.torch import trees
from twinrun._backends.torch.job import Parts
from twinrun._errors import Unavailable
from twinrun._messages import Reason


def batch_size(batch: Any, axis: int) -> int:
    sizes = [t.shape[axis] for t in trees.tensors(batch[0]) if t.ndim > axis]
    if not sizes:
        raise Unavailable(
            Reason.BATCH_NOT_SPLITTABLE(
                f"the batch cannot be split: no input is a tensor with an axis {axis}"
            )
        )
    targets = {t.shape[axis] for t in trees.tensors(batch[1]) if t.ndim > axis}
    for items in trees.lists(batch[0]):
        lengths = {t.shape[axis] for t in trees.tensors(items) if t.ndim > axis}
        if lengths and len(items) > 1 and targets == {len(items)} != lengths:
            raise Unavailable(
                Reason.BATCH_NOT_SPLITTABLE(
                    "the batch cannot be split: an input is a list with a tensor for each row. Pad "
                    "them to one tensor"
                )
            )
    return sizes[0]


def cut_slots(batch: Any, axis: int) -> list[str]:
    size, leaves = batch_size(batch, axis), trees.leaves({"inputs": batch[0], "target": batch[1]})
    return [slot for slot, t, _ in leaves if t.ndim and t.shape[min(axis, t.ndim - 1)] == size]


def split(batch: Any, parts: Parts) -> Iterator[tuple[Any, float]]:
    """Give each part of the batch, and the share of the loss that it carries."""
    number, axis = parts.number, parts.axis
    if number == 1:
        yield batch, 1.0
        return
    if (size := batch_size(batch, axis)) < number:
        raise Unavailable(
            Reason.BATCH_NOT_SPLITTABLE(f"a batch of {size} cannot be split into {number} parts")
        )
    start = 0
    for index in range(number):
        length = size // number + (index < size % number)
        cut: dict[int, Any] = {}
        for tensor in trees.tensors(batch):
            along = min(axis, tensor.ndim - 1)
            whole = tensor.ndim == 0 or tensor.shape[along] != size
            cut[id(tensor)] = tensor if whole else tensor.narrow(along, start, length).clone()
        for side, items in ((n, items) for n in (0, 1) for items in trees.lists(batch[n])):
            # Among the targets, a list may have each row's boxes or masks.
            tensors = [*trees.tensors(items)]
            of_rows = not tensors or (side and any(cut[id(t)] is t for t in tensors))
            if len(items) == size and of_rows:
                cut[id(items)] = items[start : start + length]
        yield trees.copied(batch, cut), 1.0 if parts.summed else length / size
        start += length
