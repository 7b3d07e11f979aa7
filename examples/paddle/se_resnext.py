"""A small SE-ResNeXt in Paddle.

twinrun check examples/paddle/se_resnext.py --against to-static --against resume:2
"""

import paddle
from paddle import nn


def convolution(before, after, size, **options):
    return nn.Sequential(
        nn.Conv2D(before, after, size, padding=size // 2, bias_attr=False, **options),
        nn.BatchNorm2D(after),
    )


class Bottleneck(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.reduce = convolution(width, width // 2, 1)
        self.grouped = convolution(width // 2, width // 2, 3, groups=4)
        self.expand = convolution(width // 2, width, 1)
        self.gate = nn.Sequential(
            nn.Linear(width, width // 4), nn.ReLU(), nn.Linear(width // 4, width), nn.Sigmoid()
        )

    def forward(self, x):
        y = self.expand(nn.functional.relu(self.grouped(nn.functional.relu(self.reduce(x)))))
        return nn.functional.relu(x + y * self.gate(y.mean([2, 3])).unsqueeze([2, 3]))


def model():
    return nn.Sequential(
        convolution(3, 32, 3, stride=2),
        nn.ReLU(),
        nn.MaxPool2D(3, 2, 1),
        Bottleneck(32),
        Bottleneck(32),
        nn.AdaptiveAvgPool2D(1),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32, 10),
    )


def batch(step):
    return paddle.randn([8, 3, 32, 32]), paddle.randint(0, 10, [8])


def loss(output, target):
    return nn.functional.cross_entropy(output, target)


def optimizer(params):
    rate = paddle.optimizer.lr.CosineAnnealingDecay(0.05, T_max=10)
    return paddle.optimizer.Momentum(rate, 0.9, parameters=params, weight_decay=1e-4)
