"""A batch in parts. What is as long as the batch is cut, and all else goes whole to each part."""

from collections.abc import Iterator
from typing import Any

from twinrun._backends.shared import parts as shared
from twinrun._backends.shared.parts import Parts, not_splittable
from twinrun._backends.torch import trees


def batch_size(batch: Any, axis: int) -> int:
    size = shared.batch_size([tensor.shape for tensor in trees.tensors(batch[0])], axis)
    targets = {t.shape[axis] for t in trees.tensors(batch[1]) if t.ndim > axis}
    for items in trees.lists(batch[0]):
        lengths = {t.shape[axis] for t in trees.tensors(items) if t.ndim > axis}
        if lengths and len(items) > 1 and targets == {len(items)} != lengths:
            raise not_splittable(
                "the batch cannot be split: an input is a list with a tensor for each row. Pad "
                "them to one tensor"
            )
    return size


def cut_slots(batch: Any, axis: int) -> list[str]:
    size, leaves = batch_size(batch, axis), trees.leaves({"inputs": batch[0], "target": batch[1]})
    return [slot for slot, t, _ in leaves if t.ndim and t.shape[min(axis, t.ndim - 1)] == size]


def split(batch: Any, parts: Parts) -> Iterator[tuple[Any, float]]:
    """Give each part of the batch, and the share of the loss that it carries."""
    if parts.number == 1:
        yield batch, 1.0
        return
    for rows, share in parts.rows(size := batch_size(batch, parts.axis)):
        cut: dict[int, Any] = {}
        for tensor in trees.tensors(batch):
            along = parts.along(tensor.shape, size)
            part = tensor if along is None else tensor.narrow(along, rows.start, len(rows)).clone()
            cut[id(tensor)] = part
        for side, items in ((n, items) for n in (0, 1) for items in trees.lists(batch[n])):
            # Among the targets, a list may have each row's boxes or masks.
            tensors = [*trees.tensors(items)]
            of_rows = not tensors or (side and any(cut[id(t)] is t for t in tensors))
            if len(items) == size and of_rows:
                cut[id(items)] = items[rows.start : rows.stop]
        yield trees.copied(batch, cut), share
