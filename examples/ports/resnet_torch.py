"""A ResNet block in PyTorch. resnet_paddle.py is its port.

twinrun check examples/ports/resnet_torch.py --against examples/ports/resnet_paddle.py
"""

import numpy as np
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(8, 16, 3, stride=2, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16, momentum=0.1)
        self.conv2 = nn.Conv2d(16, 16, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(16)
        self.pool = nn.AvgPool2d(3, stride=2, padding=1)
        self.shortcut = nn.Conv2d(8, 16, 1)
        self.head = nn.Linear(16, 16)

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return self.head((y + self.shortcut(self.pool(x))).relu().mean((2, 3)))


def model():
    return Block()


def batch(step):
    images = np.random.randn(4, 8, 12, 12).astype("float32")
    return torch.from_numpy(images), torch.from_numpy(np.random.randint(16, size=4))


def loss(output, target):
    return nn.functional.cross_entropy(output, target)


def optimizer(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=1e-4)
