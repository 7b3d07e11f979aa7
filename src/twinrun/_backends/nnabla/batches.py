"""A case's batch: kept as arrays, and made into new variables for each run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import nnabla as nn
import numpy as np

from twinrun._backends.nnabla import arrays
from twinrun._backends.nnabla.arrays import TREES
from twinrun._side import Array, Entry, Keep, Snapshot, Stored

# NumPy's arrays become variables, so they count as tensors here.
_TREES = replace(TREES, tensor=(nn.Variable, nn.NdArray, np.ndarray))


def _values(tensor: Any) -> Array:
    if isinstance(tensor, nn.Variable):
        if tensor.parent is not None:
            tensor.forward()
        return arrays.read(tensor.data)
    if isinstance(tensor, nn.NdArray):
        return arrays.read(tensor)
    return np.array(tensor, np.float32 if tensor.dtype.kind == "f" else None)


@dataclass(frozen=True)
class Batch:
    given: Any  # as the case returned it
    values: Mapping[str, Array]  # copies, since a case may fill the same variables again

    @classmethod
    def of(cls, given: Any) -> "Batch":
        return cls(given, dict(_read(given)))

    def snapshot(self, keep: Keep) -> Snapshot:
        return Snapshot({Entry(slot): keep(array) for slot, array in self.values.items()}, self)

    def fresh(self, kept: Mapping[Entry, Stored] | None = None) -> Any:
        made = {}
        for slot, tensor, _ in _TREES.of_batch(self.given):
            if isinstance(tensor, _TREES.tensor) and slot in self.values:
                array = self.values[slot]
                values = array if kept is None else kept[Entry(slot)].load().astype(array.dtype)
                made[id(tensor)] = arrays.variable(values, getattr(tensor, "need_grad", False))
        return _TREES.swap(self.given, made)


def _read(given: Any) -> Iterator[tuple[str, Array]]:
    for leaf in _TREES.of_batch(given):
        is_tensor = isinstance(leaf.value, _TREES.tensor)
        values = _values(leaf.value) if is_tensor else TREES.read(leaf)
        if values is not None and values.dtype.kind in "biuf":
            yield leaf.slot, values
