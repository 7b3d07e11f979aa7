"""Small cases, ways to change them, and what to expect of a report."""

from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import twinrun


def seq(**layers):
    return nn.Sequential(OrderedDict(layers))


class Apply(nn.Module):
    """A module whose forward is `function(self, *args)`, with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def fn(function):
    return Apply(lambda self, *args: function(*args))


def block():
    return Apply(
        lambda self, x: x + self.down(self.act(self.up(self.norm(x)))),
        norm=nn.LayerNorm(16),
        up=nn.Linear(16, 32),
        act=nn.GELU(),
        down=nn.Linear(32, 16),
    )


def net():
    return seq(embed=nn.Linear(8, 16), a=block(), b=block(), head=nn.Linear(16, 4))


def vectors(step):
    return torch.randn(6, 8), torch.randint(4, (6,))


def vectors_in(dtype):
    return lambda step: (torch.randn(6, 8).to(dtype), torch.randint(4, (6,)))


def images(step):
    return torch.randn(4, 3, 12, 12), torch.randint(4, (4,))


def adam(params, **changes):
    return torch.optim.AdamW(params, **{"lr": 1e-2} | changes)


def case(**changes):
    fields = {"model": net, "batch": vectors, "loss": F.cross_entropy, "optimizer": adam}
    return twinrun.Case(**fields | changes)


def inference(**changes):
    return case(**{"loss": None, "optimizer": None} | changes)


def edited(base, *changes):
    """`base`, with each function applied to its model once it is built."""

    def model():
        built = base.model()
        for change in changes:
            change(built)
        return built

    return replace(base, model=model)


def setting(path, **values):
    return lambda model: vars(model.get_submodule(path)).update(values)


def wrap(path, function):
    """The module at `path` computes `function(its old forward, *args)`."""

    def change(model):
        module = model.get_submodule(path)
        kind = type(module)

        def forward(self, *args):
            return function(lambda *inner: kind.forward(self, *inner), *args)

        module.__class__ = type(kind.__name__, (kind,), {"forward": forward})

    return change


def body(path, function):
    return setting(path, function=function)


def split_matmuls(model):
    """A harmless change that moves the bits of every linear layer."""

    def forward(self, x):
        half = x.shape[-1] // 2
        return F.linear(x[..., half:], self.weight[:, half:], self.bias) + F.linear(
            x[..., :half], self.weight[:, :half]
        )

    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = type("Linear", (nn.Linear,), {"forward": forward})


def scale_gradient(x, factor):
    return x.detach() + (x - x.detach()) * factor


def places(report):
    return [(finding.phase, finding.where) for finding in report.findings]


def quiet(reference, candidate, /, **options):
    report = twinrun.compare(reference, candidate, **{"steps": 2} | options)
    assert report.verdict in ("identical", "rounding"), str(report)
    return report


def finds(reference, candidate, /, *expected, **options):
    report = twinrun.compare(reference, candidate, **{"steps": 2} | options)
    assert (report.verdict, places(report)) == ("diverged", list(expected)), str(report)
    return report


def undecided(reference, candidate, words, /, **options):
    report = twinrun.compare(reference, candidate, **{"steps": 2} | options)
    assert report.verdict == "inconclusive" and words in report.reason, str(report)
    assert report.reason_code
    return report


def slow(*values):
    """Parameters that are left to `make corpus`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
