"""Pairs on which plain lockstep gives the wrong answer. Score with `score.py --pairs hard_pairs`."""

from collections import OrderedDict
from functools import partial

import torch
import torch.nn.functional as F
import zoo
from edits import optimizer_edit, rewrite, setting
from pairs import Pair
from torch import nn


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.fc = nn.ReLU(), nn.Linear(32, 32, bias=False)

    def forward(self, x):
        return x + self.fc(self.act(x) * 0.5)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.tanh = nn.Linear(32, 32), nn.Linear(32, 32), nn.Tanh()

    def forward(self, x):
        first = self.tanh(self.a(x))
        return first * self.tanh(self.b(x))


class Masked(nn.Module):
    fill = -1e9

    def __init__(self):
        super().__init__()
        self.softmax = nn.Softmax(-1)

    def forward(self, x):
        return self.softmax(x.masked_fill(torch.arange(32, device=x.device) >= 24, self.fill))


def model():
    embed = nn.Linear(16, 32, bias=False)
    nn.init.normal_(embed.weight, std=2e-4)
    layers = OrderedDict(embed=embed, norm=nn.RMSNorm(32), residual=Residual(), gated=Gated())
    return nn.Sequential(layers | {"masked": Masked(), "head": nn.Linear(32, 10)})


def other_order(self, x):
    second = self.tanh(self.b(x))
    return self.tanh(self.a(x)) * second


ZOO = {
    "small": zoo.Recipe(
        model, zoo.images(8, 16), F.cross_entropy, partial(zoo.adamw, lr=1e-4, weight_decay=0.01)
    )
}

PAIRS = [
    # The insides differ, and the enclosing module computes the same thing.
    Pair("scale-moved-across-a-layer", "small", rewrite("residual", lambda self, x: x + self.fc(self.act(x)) * 0.5)),
    Pair("shared-module-called-in-another-order", "small", rewrite("gated", other_order)),
    Pair("another-mask-value", "small", setting("masked", fill=-1e4)),
    # RMSNorm takes its default eps from the type, so a naive float64 shadow is another function.
    Pair("eps-beside-a-default-that-follows-the-type", "small", setting("norm", eps=1e-6), "forward", "norm"),
    # The change is smaller than a few rounding units of the weight.
    Pair("weight-decay-lost", "small", optimizer_edit(weight_decay=0.0), "update"),
    # A tap that copies its tensor mends this one.
    Pair("in-place-activation-spoils-the-residual", "small", setting("residual.act", inplace=True), "forward"),
]  # fmt: skip
