"""Weights that a function closes over. Their gradients are among its results."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from twinrun._backends.torch import arrays, trees
from twinrun._trace.store import digest


def _leaves_behind(output: Any, ends: Collection[Any]) -> Iterator[Tensor]:
    waiting, seen = [tensor.grad_fn for tensor in trees.tensors(output)], {None, *ends}
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


def _variables(function: Any) -> Iterator[tuple[str, Tensor]]:
    found = inspect.getclosurevars(function) if inspect.isfunction(function) else None
    for name, value in {**found.globals, **found.nonlocals}.items() if found else ():
        if isinstance(value, nn.Module):
            yield from value.named_parameters(name)
        elif isinstance(value, Tensor):
            yield name, value


def closed_over(function: Any, output: Any, ends: Collection[Any]) -> dict[str, Tensor]:
    """Find the weights that one call's output depends on, by the names of their variables.

    `ends` are the autograd nodes of that call's inputs.
    """
    names = {id(tensor): name.replace(".", "_") for name, tensor in _variables(function)}
    leaves = filter(arrays.is_plain, _leaves_behind(output, ends))
    return {names.get(id(leaf), f"weight_{n}"): leaf for n, leaf in enumerate(leaves)}


def contents(weights: Mapping[str, Tensor]) -> dict[str, bytes]:
    return {name: digest(arrays.to_array(weight)) for name, weight in weights.items()}


def twins(reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor]) -> dict[str, str]:
    """The candidate's name for each weight of the reference that it holds too, or a copy of."""
    found = {
        a: b for a, first in reference.items() for b, second in candidate.items() if first is second
    }
    waiting = {
        name: held for name, held in contents(candidate).items() if name not in found.values()
    }
    for name, content in contents(reference).items():
        alike = [other for other in waiting if waiting[other] == content]
        if name not in found and alike:
            found[name] = name if name in alike else alike[0]
            del waiting[found[name]]
    return found
