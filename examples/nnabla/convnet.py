"""A small convolutional network in plain NNabla.

twinrun check examples/nnabla/convnet.py
"""

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import numpy as np
from nnabla.utils.learning_rate_scheduler import CosineScheduler


def block(x, name, eps):
    with nn.parameter_scope(name):
        h = PF.convolution(x, 8, (3, 3), pad=(1, 1))
        h = PF.batch_normalization(h, eps=eps)
        return F.max_pooling(F.leaky_relu(h, 0.1), (2, 2))


def network(x, eps=1e-5):
    h = block(block(x, "block1", 1e-5), "block2", eps)
    return PF.affine(F.dropout(h, 0.25), 10, name="classifier")


def model():
    return network


def batch(step):
    return np.random.randn(8, 3, 16, 16), np.random.randint(10, size=(8, 1))


def loss(output, target):
    return F.mean(F.softmax_cross_entropy(output, target))


def optimizer(params):
    solver = S.Adam(1e-2)
    solver.set_parameters(params)
    return solver


def scheduler(optimizer):
    return CosineScheduler(1e-2, 20)
