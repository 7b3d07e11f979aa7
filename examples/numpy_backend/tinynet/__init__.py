"""A few layers in NumPy. Weights are passed in, and each backward pass is written by hand."""

from dataclasses import dataclass

import numpy as np


class Layer:
    """`backward` gives the gradient of the input, and those of the weights by name."""

    def weights(self):
        return {}


@dataclass
class Linear(Layer):
    inputs: int
    outputs: int

    def weights(self):
        weight = np.random.randn(self.inputs, self.outputs) / self.inputs**0.5
        return {"weight": weight, "bias": np.zeros(self.outputs)}

    def forward(self, x, weight, bias):
        return x @ weight + bias

    def backward(self, gradient, x, weight, bias):
        return gradient @ weight.T, {"weight": x.T @ gradient, "bias": gradient.sum(0)}


class Tanh(Layer):
    def forward(self, x):
        return np.tanh(x)

    def backward(self, gradient, x):
        return gradient * (1 - np.tanh(x) ** 2), {}


@dataclass
class SGD:
    lr: float

    def update(self, weight, gradient):
        return weight - self.lr * gradient


def squared_error(output, target):
    """The loss, and its gradient."""
    return np.mean((output - target) ** 2), 2 * (output - target) / output.size
