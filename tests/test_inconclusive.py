"""When twinrun cannot tell, it says so and does not agree."""

import os

import pytest
import torch
from helpers import (
    Apply,
    body,
    case,
    edited,
    finds,
    fn,
    inference,
    quiet,
    split_matmuls,
    undecided,
    vectors,
    wrap,
)
from torch import nn

import twinrun

BASE = case()


def entropy():
    return int.from_bytes(os.urandom(3), "big") / 2**24


def test_the_reference_fails():
    broken = edited(BASE, body("b", lambda self, x: x.no_such_method()))
    report = undecided(broken, "repeat", "the reference fails at step 0 in b")
    assert "no_such_method" in report.reason and "test_inconclusive.py" in report.reason


@pytest.mark.parametrize("name", ["model", "batch", "optimizer"])
def test_a_function_of_the_case_fails(name):
    broken = case(**{name: lambda *args: 1 / 0})
    undecided(broken, BASE, "ZeroDivisionError")
    assert twinrun.compare(BASE, broken).verdict == "diverged"


def test_the_reference_is_not_finite():
    broken = edited(BASE, wrap("a.act", lambda old, x: old(x).log()))
    undecided(broken, broken, "the output of a.act")
    undecided(broken, BASE, "not finite")
    undecided(inference(model=broken.model), "repeat", "not finite")


@pytest.mark.parametrize("size", [1e-6, 1.0])
@pytest.mark.parametrize("candidate", ["repeat", "fused-optimizer", BASE])
def test_the_reference_does_not_repeat(size, candidate):
    def noisy(old, x):
        return old(x) + size * torch.tensor([entropy() for _ in range(32)])

    undecided(edited(BASE, wrap("a.act", noisy)), candidate, "does not repeat")


def test_a_model_or_a_batch_that_does_not_repeat():
    undecided(
        edited(BASE, lambda m: m.head.bias.data.add_(entropy())),
        "repeat",
        "model() gave other values",
    )
    undecided(
        case(batch=lambda s: (vectors(s)[0] + entropy(), vectors(s)[1])), "repeat", "batch(0)"
    )


def test_only_the_candidate_is_noisy():
    noisy = edited(BASE, wrap("a.act", lambda old, x: old(x) + entropy()))
    finds(BASE, noisy, ("forward", "a.act"))


def test_a_model_that_refuses_float64():
    def strict(old, x):
        assert x.dtype == torch.float32
        return old(x)

    base = edited(BASE, wrap("embed", strict))
    assert quiet(base, "repeat").verdict == "identical"
    assert quiet(base, edited(base, split_matmuls)).verdict == "rounding"
    in_numpy = wrap("a.act", lambda old, x: (x.detach().numpy(), old(x) / 3 * 3)[1])
    undecided(base, edited(base, in_numpy), "the run in float64 fails")
    finds(base, edited(base, wrap("a.up", lambda old, x: old(x) * 1.1)), ("forward", "a.up"))


def test_a_model_with_no_output():
    undecided(inference(model=lambda: fn(lambda x: None)), "repeat", "nothing was compared")


def test_only_one_side_trains():
    undecided(BASE, inference(), "has a loss or a step")


def test_weights_that_cannot_be_paired():
    def halved(model):
        layer = model.head
        inner = Apply(lambda self, x: nn.functional.linear(x, 2 * self.w.view(4, 16), self.b))
        inner.w, inner.b = nn.Parameter(layer.weight.detach().flatten() / 2), layer.bias
        model.head = inner

    undecided(BASE, edited(BASE, halved), "could not be paired")
