"""twinrun check mlp.py --against wrong_gradient.py"""

import numpy as np
import tinynet


def model():
    return {"up": tinynet.Linear(8, 32), "act": tinynet.Tanh(), "down": tinynet.Linear(32, 2)}


def batch(step):
    return np.random.randn(16, 8), np.random.randn(16, 2)


def loss(output, target):
    return tinynet.squared_error(output, target)


def optimizer(params):
    return tinynet.SGD(lr=0.1)
