"""mlp.py with a rewritten tanh, whose backward pass is 0.1% off."""

import numpy as np
import tinynet


class Tanh(tinynet.Layer):
    def forward(self, x):
        return 2 / (1 + np.exp(-2 * x)) - 1

    def backward(self, gradient, x):
        return gradient * (1.001 - self.forward(x) ** 2), {}


def model():
    return {"up": tinynet.Linear(8, 32), "act": Tanh(), "down": tinynet.Linear(32, 2)}


def batch(step):
    return np.random.randn(16, 8), np.random.randn(16, 2)


def loss(output, target):
    return tinynet.squared_error(output, target)


def optimizer(params):
    return tinynet.SGD(lr=0.1)
