"""16-bit types, where a noise floor is wide enough to hide real bugs."""

from functools import partial

import pytest
import torch
from helpers import Apply, case, finds, quiet, seq, vectors_in
from torch import nn


def gated(factor):
    def forward(self, x):
        y = self.inner(x)
        return y * factor if y.dtype == torch.bfloat16 else y

    return seq(a=nn.Linear(8, 16), gate=Apply(forward, inner=nn.Linear(16, 4)))


@pytest.mark.parametrize("variant", ["bfloat16", "autocast"])
def test_a_fault_of_the_16_bit_path_of_a_container(variant):
    quiet(case(model=partial(gated, 1)), variant)
    finds(case(model=partial(gated, 1.3)), variant, ("forward", "gate"))


def test_the_same_between_two_16_bit_cases():
    def half(factor):
        return case(model=lambda: gated(factor).bfloat16(), batch=vectors_in(torch.bfloat16))

    finds(half(1), half(1.3), ("forward", "gate"))


def test_a_type_that_is_too_coarse_is_noted():
    waves = Apply(lambda self, x: x[:, :1] * torch.arange(1024, dtype=x.dtype).sin())
    base = case(model=lambda: seq(a=nn.Linear(8, 8), waves=waves, head=nn.Linear(1024, 4)))
    assert "bfloat16 is too coarse for waves" in str(quiet(base, "bfloat16"))
