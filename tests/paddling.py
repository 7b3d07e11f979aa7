"""Small Paddle cases, and ways to change them."""

from pathlib import Path

import paddle
from paddle import nn
from paddle.nn import functional as F

import twinrun

EXAMPLES = Path(__file__).parent.parent / "examples"


class Apply(nn.Layer):
    """A layer whose forward is `function(self, x)`, with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)


def fn(function):
    return Apply(lambda self, x: function(x))


def net(**changes):
    layers = {
        "embed": nn.Linear(8, 16),
        "relu": nn.ReLU(),
        "norm": nn.LayerNorm(16),
        "drop": nn.Dropout(0.2),
        "act": nn.GELU(),
        "head": nn.Linear(16, 4),
    }
    return nn.Sequential(*(layers | {name: make() for name, make in changes.items()}).items())


def adam(params, rate=1e-2, **changes):
    return paddle.optimizer.AdamW(rate, parameters=params, **changes)


def case(layers=None, **changes):
    fields = {
        "model": lambda: net(**layers or {}),
        "batch": lambda step: (paddle.randn([6, 8]), paddle.randint(0, 4, [6])),
        "loss": F.cross_entropy,
        "optimizer": adam,
    }
    return twinrun.Case(**fields | changes)


def with_gradient_times(factor):
    class Tanh(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x.tanh())
            return x.tanh()

        @staticmethod
        def backward(context, gradient):
            return gradient * (1 - context.saved_tensor()[0] ** 2) * factor

    return lambda: fn(Tanh.apply)


def own_step(clears=True, after=None):
    def step(model, batch, optimizers):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        if after:
            after(model)
        optimizers["optimizer"].step()
        if clears:
            optimizers["optimizer"].clear_grad()
        return loss

    return step


def edited(example, folder, *changes):
    """A copy of an example, with each old text replaced by the new one after it."""
    text = (EXAMPLES / example).read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    (path := folder / Path(example).name).write_text(text)
    return path
