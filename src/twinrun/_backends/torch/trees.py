"""PyTorch's tensors inside tuples, lists, dicts, dataclasses and model outputs."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from twinrun._backends.shared.trees import MAX_NESTING, Leaf, Trees, Undo, copied
from twinrun._backends.torch import arrays, private
from twinrun._side import Array

__all__ = ["MAX_NESTING", "Leaf", "Undo", "copied"]


def _to_array(tensor: Tensor) -> Array | None:
    plain = arrays.dense(tensor)  # with dispatch switched off, detach() would unwrap a subclass
    return None if plain is None else arrays.to_array(plain)


_TREES = Trees(Tensor, nn.Module, arrays.is_plain, _to_array, private.PYTREE_NODES)
leaves, lists, of_batch, of_call = _TREES.leaves, _TREES.lists, _TREES.of_batch, _TREES.of_call
read, read_all, swap, unswap = _TREES.read, _TREES.read_all, _TREES.swap, _TREES.unswap
tensors: Callable[[Any], Iterator[Tensor]] = _TREES.tensors


def copied_module(model: nn.Module) -> nn.Module:
    """Copy a module, even if it holds a tensor made from its weights, which deepcopy refuses."""
    made = (v for m in model.modules() for v in vars(m).values() if isinstance(v, Tensor))
    return copy.deepcopy(model, {id(t): t.detach().clone() for t in made if not t.is_leaf})
