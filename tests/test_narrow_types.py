"""16-bit types, where a noise floor is wide enough to hide real bugs."""

from functools import partial

import pytest
import torch
from helpers import Apply, case, finds, quiet, seq, vectors_in
from torch import nn

from twinrun._drivers.tapped import examine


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


def test_a_16_bit_part_of_a_float32_model_is_widened_in_untouched_runs_too(monkeypatch):
    def of(norm):
        part = Apply(lambda self, x: norm(x.bfloat16(), 1 + x.bfloat16().square()).float())
        return case(model=lambda: seq(norm=part, head=nn.Linear(8, 4)))

    monkeypatch.setattr(examine, "taps_change_nothing", lambda *trials: False)
    report = quiet(of(lambda x, v: x / v.sqrt()), of(lambda x, v: x * v.rsqrt()), steps=1)
    assert report.verdict == "rounding"
