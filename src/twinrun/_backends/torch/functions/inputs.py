"""A function's inputs: as a batch, and made anew for each run in the layout that they came in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinrun._backends.torch import arrays, private, trees
from twinrun._errors import UsageError
from twinrun._report import Phase
from twinrun._side import Array, Failure

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)


def mapped(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Apply `change` to all that lies in tuples, lists and dicts."""
    if depth > trees.MAX_NESTING:
        raise UsageError(f"Inputs and outputs may be nested {trees.MAX_NESTING} deep at most.")
    if type(value) is dict:
        return {key: mapped(item, change, depth + 1) for key, item in value.items()}
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [mapped(item, change, depth + 1) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return change(value)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype.kind in "biufc" or _is_narrow(value))


def _is_narrow(array: Array) -> bool:
    return "float" in array.dtype.name and array.dtype.kind != "f"


def as_tensor(value: Any) -> Any:
    if not is_array(value):
        return value
    return arrays.new_tensor(value.astype(value.dtype.newbyteorder("=")))


def can_learn(tensor: Tensor) -> bool:
    return arrays.is_plain(tensor) and (tensor.is_floating_point() or tensor.is_complex())


@dataclass(frozen=True)
class Sparse:
    """A sparse input travels as its values and indices, which can be compared and nudged."""

    layout: torch.layout
    shape: torch.Size
    coalesced: bool

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        values, *indices = parts
        if self.layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(
                indices[0], values, self.shape, check_invariants=False, is_coalesced=self.coalesced
            )
        return torch.sparse_compressed_tensor(
            indices[0], indices[1], values, self.shape, layout=self.layout, check_invariants=False
        )


def _parts(tensor: Tensor) -> tuple[Tensor, ...] | None:
    if tensor.layout is torch.sparse_coo:
        return private.stored_entries(tensor)
    if tensor.layout in _BY_ROWS:
        return tensor.values(), tensor.crow_indices(), tensor.col_indices()
    if tensor.layout in _BY_COLUMNS:
        return tensor.values(), tensor.ccol_indices(), tensor.row_indices()
    return None


class Inputs:
    """The caller's own tensors are read, and never given to the function."""

    def __init__(self, given: tuple[Any, ...]) -> None:
        self.sparse: dict[int, Sparse] = {}
        self.were_arrays = False
        self._made: dict[int, Tensor] = {}
        self._asked: set[int] = set()
        self.values = tuple(self._taken(place, value) for place, value in enumerate(given))
        tensors = {id(leaf.value): leaf.value for leaf in trees.leaves(self.values)}
        self.floats = [tensor for tensor in tensors.values() if can_learn(tensor)]
        # The numbers, among the floats, of those that came with requires_grad.
        self.asked = frozenset(n for n, t in enumerate(self.floats) if id(t) in self._asked)

    def _taken(self, place: int, value: Any) -> Any:
        if isinstance(value, Tensor) and (parts := _parts(value.detach())):
            coalesced = value.is_sparse and value.is_coalesced()
            self.sparse[place] = Sparse(value.layout, value.shape, coalesced)
            self._asked.update([id(parts[0])] if value.requires_grad else [])
            return parts
        return mapped(value, self._detached)

    def _detached(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) or is_array(value)):
            return value
        if id(value) not in self._made:
            self.were_arrays |= is_array(value)
            self._made[id(value)] = made = as_tensor(value).detach()
            if made.is_meta:
                raise UsageError("An input is on the meta device. Give it values.")
            self._asked.update([id(made)] if getattr(value, "requires_grad", False) else [])
        return self._made[id(value)]

    def track(self, numbers: frozenset[int]) -> None:
        for number, tensor in enumerate(self.floats):
            tensor.requires_grad_(number in numbers)

    def fresh(self) -> tuple[Any, ...]:
        plain = (leaf.value for leaf in trees.leaves(self.values) if leaf.replaceable)
        made = {id(t): writable(laid_out(arrays.to_array(t), t), t.requires_grad) for t in plain}
        values: tuple[Any, ...] = trees.copied(self.values, made)
        return values


def _each_element_once(tensor: Tensor) -> tuple[slice, ...] | None:
    """An index that leaves out what strides of zero repeat. None if it has no such layout."""
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    return None if not tensor.numel() or arrays.overlaps(tensor[once]) else once


def laid_out(array: Array, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A kernel may mistake a stride of zero, a gap or an offset, so each stays as it was."""
    if (once := _each_element_once(like)) is None:
        return arrays.made_like(array, like, dtype)
    offset = int(like.storage_offset())
    last = offset + sum((n - 1) * s for n, s in zip(like.shape, like.stride(), strict=True))
    memory = torch.zeros(last + 1, dtype=dtype or like.dtype, device=like.device)
    made = memory.as_strided(like.shape, like.stride(), offset).data
    arrays.write(np.asarray(array[once]), made[once])
    return made


class Gaps:
    """The memory around inputs that `laid_out` made, which holds zeros. Made before the call."""

    def __init__(self, inputs: Any) -> None:
        plain = ((slot, t.detach()) for slot, t, _ in trees.leaves(inputs) if arrays.is_plain(t))
        self._views = {
            slot: (view[once], view.as_strided((length,), (1,), 0))
            for slot, view in plain
            if (once := _each_element_once(view)) is not None
            and (length := view.untyped_storage().nbytes() // view.itemsize) > view[once].numel()
        }

    def flaws(self) -> list[Failure]:
        return [
            Failure(
                Phase.FORWARD, "", f"it writes outside input {slot}, into the tensor that holds it"
            )
            for slot, (view, memory) in self._views.items()
            if (memory != 0).sum() > (view != 0).sum()
        ]


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def writable(tensor: Tensor, tracked: bool) -> Tensor:
    """Autograd lets no operator work in place on a leaf, so a tracked input is made none."""
    if not tracked:
        return tensor
    with torch.enable_grad():
        made: Tensor = _Computed.apply(tensor.requires_grad_())
    return made
