"""A small residual network. after.py is a refactor of it, with one mistake.

twinrun check examples/before.py --against examples/after.py
"""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def model():
    return nn.Sequential(nn.Linear(20, 32), Block(32), nn.Linear(32, 5))


def batch(step):
    return torch.randn(16, 20), torch.randint(5, (16,))


def loss(output, target):
    return nn.functional.cross_entropy(output, target)


def optimizer(params):
    return torch.optim.AdamW(params, lr=1e-3)
