"""16-bit types, where a noise floor is wide enough to hide real bugs."""

from functools import partial

import pytest
import torch
from helpers import Apply, adam, case, edited, finds, quiet, seq, vectors_in, wrap
from torch import nn

import twinrun
from twinrun._compare.lockstep import examine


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


def waves(dtype):
    angles = lambda x: torch.arange(1024, dtype=dtype or x.dtype).sin().to(x.dtype)  # noqa: E731
    layer = Apply(lambda self, x: x[:, :1] * angles(x))
    return case(model=lambda: seq(a=nn.Linear(8, 8), waves=layer, head=nn.Linear(1024, 4)))


def test_angles_in_16_bits_are_a_finding_on_whichever_side():
    quiet(waves(torch.float32), "bfloat16")
    assert "the candidate loses" in str(finds(waves(None), "bfloat16", ("forward", "waves")))
    report = finds(waves(None), "threads:2", ("forward", "waves"), reference="bfloat16")
    assert "the reference loses" in str(report)


def running_sum(x):
    return sum(x.unbind(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_running_sum_in_16_bits(dtype):
    x = torch.rand(16, 400, generator=torch.Generator().manual_seed(0)).to(dtype)
    sound = partial(torch.sum, dim=1)
    for first, second in ((sound, running_sum), (running_sum, sound)):
        finds(twinrun.Case.from_function(first, x, backward=False), second, ("forward", ""))
    quiet(twinrun.Case.from_function(sound, x[:, :8], backward=False), running_sum)


def test_a_round_trip_through_float16_in_the_reference(scripts):
    tripped = edited(case(), wrap("a.act", lambda plain, x: plain(x.half().float())))
    assert "passes through float16" in str(finds(tripped, case(), ("forward", "a.act")))
    scripts.record("model[3].forward = lambda x: x.half().float().tanh()")
    scripts.replay().finds((0, "forward", "3"), words="the reference that loses precision")


def test_a_gradient_that_the_reference_rounds_to_float16():
    def forward(plain, x):
        (y := x * 1).register_hook(lambda gradient: gradient.half().to(gradient.dtype))
        return plain(y)

    finds(edited(case(), wrap("a.act", forward)), case(), ("backward", "a.act"), steps=1)


@pytest.mark.parametrize("keep", [setattr, nn.Module.register_buffer])
def test_a_table_that_the_reference_keeps_in_float16(keep):
    def with_table(dtype):
        def change(model):
            model.a.act = Apply(lambda self, x: x * self.table)
            keep(model.a.act, "table", torch.linspace(1, 2, 32).to(dtype))

        return edited(case(), change)

    finds(with_table(torch.float16), with_table(torch.float32), ("forward", "a.act"), steps=1)


def test_an_autocast_inside_the_model_is_quiet_on_either_side():
    inside = edited(case(), wrap("", lambda plain, x: torch.autocast("cpu")(plain)(x).float()))
    quiet(inside, case())
    quiet(case(), inside)


def test_an_update_of_which_most_is_lost():
    def at(rate):
        return case(optimizer=partial(adam, lr=rate))

    assert "of the update is lost" in str(finds(at(1e-5), "bfloat16", ("update", None)))
    finds(at(1e-5), "fused-optimizer", ("update", None), reference="bfloat16")
    assert "% of the update is lost" in str(quiet(at(3e-4), "bfloat16"))
    assert "is lost" not in str(quiet(at(1e-2), "bfloat16")) + str(quiet(at(1e-5), "autocast"))


def test_a_16_bit_part_of_a_float32_model_is_upcasted_in_untouched_runs_too(monkeypatch):
    def of(norm):
        part = Apply(lambda self, x: norm(x.bfloat16(), 1 + x.bfloat16().square()).float())
        return case(model=lambda: seq(norm=part, head=nn.Linear(8, 4)))

    monkeypatch.setattr(examine, "hooks_change_nothing", lambda *trials: False)
    report = quiet(of(lambda x, v: x / v.sqrt()), of(lambda x, v: x * v.rsqrt()), steps=1)
    assert report.verdict == "rounding"
