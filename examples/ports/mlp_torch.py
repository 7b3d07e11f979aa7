"""A small network, of which mlp_flax.py is a port."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(20, 32)
        self.norm = nn.LayerNorm(32)
        self.down = nn.Linear(32, 5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.norm(self.up(x)).tanh())


def model() -> nn.Module:
    return MLP()


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    random = np.random.default_rng(step)
    x, target = (
        random.standard_normal((16, 20), np.float32),
        random.standard_normal((16, 5), np.float32),
    )
    return torch.from_numpy(x), torch.from_numpy(target)


def loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return ((output - target) ** 2).mean()


def optimizer(params: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=1e-2)
