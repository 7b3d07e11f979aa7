"""A small network in Paddle.

twinrun check examples/paddle/mlp.py --against eval+graph-passes --dot mlp.dot
"""

import paddle
from paddle import nn


def model():
    return nn.Sequential(
        nn.Linear(64, 32),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(32, 32),
        nn.ReLU(),
        nn.BatchNorm1D(32),
        nn.Linear(32, 10),
    )


def batch(step):
    return paddle.randn([16, 64]), paddle.randint(0, 10, [16])


def loss(output, target):
    return nn.functional.cross_entropy(output, target)


def optimizer(params):
    return paddle.optimizer.Adam(1e-3, parameters=params)
