"""before.py with its layers regrouped, which is harmless, and another eps, which is not."""

from before import batch, loss, optimizer  # noqa: F401
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def model():
    return nn.Sequential(nn.Linear(20, 32), Block(32), nn.Linear(32, 5))
