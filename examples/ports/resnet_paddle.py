"""The port of resnet_torch.py."""

import numpy as np
import paddle
from paddle import nn
from paddle.nn.functional import relu


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2D(8, 16, 3, stride=2, padding=1, bias_attr=False)
        self.bn1 = nn.BatchNorm2D(16, momentum=0.9)
        self.conv2 = nn.Conv2D(16, 16, 3, padding=1, bias_attr=False)
        self.bn2 = nn.BatchNorm2D(16)
        self.pool = nn.AvgPool2D(3, stride=2, padding=1, exclusive=False)
        self.shortcut = nn.Conv2D(8, 16, 1)
        self.head = nn.Linear(16, 16)

    def forward(self, x):
        y = self.bn2(self.conv2(relu(self.bn1(self.conv1(x)))))
        return self.head(relu(y + self.shortcut(self.pool(x))).mean([2, 3]))


def model():
    return Block()


def batch(step):
    images = np.random.randn(4, 8, 12, 12).astype("float32")
    return paddle.to_tensor(images), paddle.to_tensor(np.random.randint(16, size=4))


def loss(output, target):
    return nn.functional.cross_entropy(output, target)


def optimizer(params):
    return paddle.optimizer.Momentum(0.05, 0.9, parameters=params, weight_decay=1e-4)
