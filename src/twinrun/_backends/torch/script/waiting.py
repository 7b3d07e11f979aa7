"""Calls whose backward pass is still to come when another model's optimizer steps.

A GAN often makes its fakes once, steps the critic, and only then takes the generator's gradient
through the same fakes. That graph must not be cut in two, so both turns are one step.
"""

from collections import Counter
from typing import Any

import torch
from torch import nn

from twinrun._backends.torch import private, trees
from twinrun._backends.torch.job import held_by


class Waiting:
    """The calls that await backward, in one step of a script with several optimizers."""

    def __init__(self) -> None:
        self._weights: dict[int, set[int]] = {}  # of each such module, all by identity
        self._updated: set[int] = set()
        self._updates: Counter[int] = Counter()

    def called(self, module: nn.Module, result: Any, held: set[int]) -> None:
        """Note a model's call. `held` are the weights of all optimizers."""
        key = id(module)

        def reached(_: Any) -> None:
            if not private.keeps_graph():
                self._weights.pop(key, None)

        if nodes := [tensor.grad_fn for tensor in trees.tensors(result) if tensor.grad_fn]:
            self._weights[key] = {id(w) for w in module.parameters() if w.requires_grad} & held
        for node in nodes:
            node.register_prehook(reached)

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._updates[id(optimizer)] += 1
        self._updated |= held_by([optimizer]).keys()

    def holds_step(self, calling: nn.Module | None = None) -> bool:
        """A model that is called anew waits no more."""
        waiting = {key for key, weight in self._weights.items() if weight - self._updated}
        repeats = max(self._updates.values(), default=0) > 1
        return bool(waiting) and id(calling) not in waiting and not repeats
