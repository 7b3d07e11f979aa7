"""Sparse tensors, from the arrays that a checkpoint keeps for them."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from twinrun._backends.torch import arrays
from twinrun._side import Array


def rebuilt(layout: str, parts: Sequence[Array], shape: list[int]) -> Tensor:
    """The tensor of these indices and values, which PyTorch checks before it uses them."""
    *places, elements = map(arrays.new_tensor, parts)
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(places[0], elements, shape, check_invariants=True)
    kind = {
        str(layout_kind): layout_kind
        for layout_kind in vars(torch).values()
        if isinstance(layout_kind, torch.layout)
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that these layouts are in beta
        return torch.sparse_compressed_tensor(
            places[0],
            places[1],
            elements,
            shape,
            layout=kind[f"torch.{layout}"],
            check_invariants=True,
        )


def dense(tensor: Tensor) -> Array:
    return arrays.to_array(tensor.to_dense())


def indices(tensor: Tensor) -> Array:
    return arrays.to_array(tensor.to_sparse_coo().coalesce().indices())


def values(tensor: Tensor) -> Array:
    return arrays.to_array(tensor.to_sparse_coo().coalesce().values())
