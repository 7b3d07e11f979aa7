"""Where a PyTorch script may keep tensors like its weights."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from twinrun._backends.shared.copies import Held, are_all, containers, like_the_weights, of_arrays
from twinrun._backends.torch import arrays
from twinrun._side import Entry


def _attributes(weights: Mapping[str, Tensor]) -> Iterator[Held]:
    """List the tensors that are attributes of weights, as `weight.average` is."""
    for name in dict.fromkeys(name for weight in weights.values() for name in vars(weight)):
        found = {key: vars(w)[name] for key, w in weights.items() if name in vars(w)}
        yield from [("attribute", found)] if are_all(Tensor, found.values()) else []


def _in_numpy(most: int) -> Iterator[Held]:
    for kind, items in of_arrays(most):
        yield (
            kind,
            {key: tensor for key, array in items.items() for tensor in arrays.sharing(array)},
        )


def _address(tensor: Any) -> int | None:
    return tensor.data_ptr() if arrays.is_plain(tensor) and tensor.is_floating_point() else None


def find(model: nn.Module, known: Collection[Tensor]) -> dict[Entry, Tensor]:
    """Find the copies of the weights. `known` are the tensors of all models and optimizers."""
    weights = {name: weight for name, weight in model.named_parameters() if arrays.is_plain(weight)}
    shapes = [tuple(t.shape) for t in (*weights.values(), *model.buffers()) if arrays.is_plain(t)]
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    flat = sum(weight.numel() for weight in learning) if learning[1:] else -1
    held = (*containers(Tensor, shapes, flat), *_attributes(weights), *_in_numpy(2 * len(shapes)))
    return like_the_weights(held, shapes, [*known, *(w.grad for w in weights.values())], _address)
