"""Tensors like the weights that a script keeps outside any module, such as their average."""

import gc
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from twinrun._frameworks.torch import arrays
from twinrun._side import BESIDE, Entry, mirrors


def _containers(most: int, flat: int) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Each list, tuple and dict of tensors in the process, and each vector of `flat` elements."""
    for own in gc.get_objects():
        kind = type(own)
        if kind is Tensor:
            yield from [("vector", {0: own})] if own.ndim == 1 and own.numel() == flat else []
        elif issubclass(kind, dict):
            if 0 < dict.__len__(own) <= most:
                items = dict(dict.items(own))
                yield from [("dict", items)] if _are_tensors(items.values()) else []
        elif (kind is list or kind is tuple) and 0 < len(own) <= most and _are_tensors(own):
            yield "list", dict(enumerate(own))


def _are_tensors(values: Any) -> bool:
    return all(issubclass(type(value), Tensor) for value in values)


def _attributes(weights: Mapping[str, Tensor]) -> Iterator[tuple[str, dict[Any, Any]]]:
    """As `weight.average`."""
    for name in dict.fromkeys(name for weight in weights.values() for name in vars(weight)):
        found = {key: vars(w)[name] for key, w in weights.items() if name in vars(w)}
        yield from [("attribute", found)] if _are_tensors(found.values()) else []


def find(model: nn.Module, known: Collection[Tensor]) -> dict[Entry, Tensor]:
    """`known` are the tensors of all models and optimizers."""
    weights = {name: own for name, own in model.named_parameters() if arrays.is_plain(own)}
    shapes = [tuple(t.shape) for t in (*weights.values(), *model.buffers()) if arrays.is_plain(t)]
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    flat = sum(weight.numel() for weight in learning) if learning[1:] else -1
    gradients = (weight.grad for weight in weights.values())
    taken = {own.data_ptr() for own in (*known, *gradients) if arrays.is_plain(own)}
    found: dict[Entry, Tensor] = {}
    counts = dict.fromkeys(("list", "dict", "vector", "attribute"), 0)
    for kind, items in (*_containers(2 * len(shapes), flat), *_attributes(weights)):
        plain = {key: t for key, t in items.items() if arrays.is_plain(t) and t.is_floating_point()}
        # A copy of a state dict may share the tensors that do not learn.
        own = {key: t for key, t in plain.items() if t.data_ptr() not in taken}
        fits = kind == "vector" or mirrors([tuple(t.shape) for t in own.values()], shapes)
        if own and fits:
            taken.update(t.data_ptr() for t in own.values())
            counts[kind] += 1
            name = f"{BESIDE}{kind}" + f"_{counts[kind]}" * (counts[kind] > 1)
            for number, (key, tensor) in enumerate(own.items()):
                is_name = isinstance(key, str) and "[" not in key
                found[Entry(f"{name}[{key if is_name else number}]")] = tensor
    return found
