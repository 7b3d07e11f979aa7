"""The network of `twinrun demo`, healthy and with one planted bug."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from twinrun._case import Case

CULPRIT = "blocks.1.norm2"
_WIDTH, _INNER, _CLASSES = 32, 16, 10


class Block(nn.Module):
    """A grouped bottleneck with squeeze-and-excitation."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(_WIDTH, _INNER, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(_INNER)
        self.conv2 = nn.Conv2d(_INNER, _INNER, 3, padding=1, groups=4, bias=False)
        self.norm2 = nn.BatchNorm2d(_INNER)
        self.conv3 = nn.Conv2d(_INNER, _WIDTH, 1, bias=False)
        self.norm3 = nn.BatchNorm2d(_WIDTH)
        self.gate = nn.Sequential(
            nn.Linear(_WIDTH, 8), nn.ReLU(), nn.Linear(8, _WIDTH), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(self.conv1(x)).relu()
        y = self.norm3(self.conv3(self.norm2(self.conv2(y)).relu()))
        y = y * self.gate(y.mean((2, 3)))[:, :, None, None]
        return torch.relu(x + y)


class SEResNeXt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, _WIDTH, 3, 2, 1, bias=False), nn.BatchNorm2d(_WIDTH), nn.ReLU()
        )
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(_WIDTH, _CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.stem(images)).mean((2, 3)))
        return logits


def _with_wrong_eps() -> nn.Module:
    model = SEResNeXt()
    vars(model.get_submodule(CULPRIT))["eps"] = 2e-5
    return model


HEALTHY = Case(
    model=SEResNeXt,
    batch=lambda step: (torch.randn(8, 3, 32, 32), torch.randint(_CLASSES, (8,))),
    loss=nn.functional.cross_entropy,
    optimizer=lambda params: torch.optim.AdamW(params, lr=1e-3),
)
FAULTY = replace(HEALTHY, model=_with_wrong_eps)
