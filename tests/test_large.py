"""The short ways of a large model are taken where they are safe, and nowhere else."""

from dataclasses import replace

import pytest
import torch
from helpers import (
    Apply,
    adam,
    case,
    edited,
    finds,
    fn,
    quiet,
    scale_gradient,
    seq,
    setting,
    split_matmuls,
    undecided,
    vectors_in,
    wrap,
)
from torch import nn
from torch.nn import functional as F

import twinrun
from twinrun._backends.torch import frugal
from twinrun._judge import limits

FAINT = 2e-8  # another formula, which drowns in the rounding of float32


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(limits, "LARGE_MODEL", 0)


def trained(model):
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)


def marked(step):
    """The first element tells a module the step, with no change in its operators."""
    x = torch.randn(64, 8)
    x[0, 0] = step
    return x, torch.randint(4, (64,))


def pair(change=None, **changes):
    base = edited(case(**{"batch": marked} | changes), trained)
    return base, edited(base, split_matmuls, *filter(None, [change]))


def upcasted(runs):
    return sorted(step for step, wide in runs if wide)


def test_equal_bits_take_one_run_of_each_side_from_the_first_step(runs):
    assert quiet(case(), case()).verdict == "identical"
    assert runs == {(0, False): 2, (1, False): 2}


@pytest.mark.parametrize("variant", ["repeat", "recompute"])
def test_a_skimmed_first_step_still_shows_that_the_variant_took_effect(runs, variant):
    assert quiet(case(), variant, steps=1).coverage.evidence
    assert runs == {(0, False): 2}


def test_a_variant_that_does_nothing_is_still_seen_to():
    undecided(case(), "channels-last", "no effect")


@pytest.mark.parametrize(
    "change, place",
    [
        (split_matmuls, None),
        (setting("b.norm", eps=1e-6), ("forward", "b.norm")),
        (wrap("a.act", lambda plain, x: plain(scale_gradient(x, 1.001))), ("backward", "a.act")),
    ],
)
def test_a_first_step_that_differs_is_examined_as_in_a_small_model(monkeypatch, change, place):
    large = twinrun.compare(case(), edited(case(), change), steps=1)
    monkeypatch.setattr(limits, "LARGE_MODEL", 1 << 30)
    assert str(large) == str(twinrun.compare(case(), edited(case(), change), steps=1))
    assert [(f.phase, f.where) for f in large.findings] == [*filter(None, [place])]


def test_gradients_that_make_up_for_each_other_are_not_skimmed_over():
    doubled, halved = (
        wrap(path, lambda plain, x, factor=factor: plain(scale_gradient(x, factor)))
        for path, factor in (("a.down", 2), ("a.act", 0.5))
    )
    report = twinrun.compare(case(), edited(case(), doubled, halved), steps=1)
    assert report.verdict != "identical"


@pytest.mark.parametrize("factor", [2, None])
def test_the_gradient_of_a_leaf_inside_the_model_is_not_skimmed_over(factor):
    def model():
        leaf = lambda x: torch.ones_like(x, requires_grad=True)  # noqa: E731
        return Apply(
            lambda self, x: self.head(x + self.act(leaf(x))), act=nn.Tanh(), head=nn.Linear(8, 4)
        )

    wrong = wrap("act", lambda plain, x: plain(scale_gradient(x, factor) if factor else x.detach()))
    finds(case(model=model), edited(case(model=model), wrong), ("backward", "act"), steps=1)


def test_the_gradient_of_an_input_is_never_skimmed_over():
    learning = case(batch=lambda step: (torch.randn(6, 8).requires_grad_(), torch.randint(4, (6,))))
    wrong = wrap("embed", lambda plain, x: plain(scale_gradient(x, 2)))
    finds(learning, edited(learning, wrong), ("backward", "embed"), steps=1)


def test_rulings_carry_over_to_later_steps(runs):
    report = quiet(*pair(), steps=3)
    assert upcasted(runs) == [0]
    assert runs[1, False] == runs[2, False] == 4
    assert report.verdict == "rounding"
    assert any("float64 was left out at 2 steps" in note for note in report.notes)
    assert 4e-7 < report.coverage.formula_sensitivity < 4e-6


def test_weights_that_start_as_zeros_and_ones_set_no_precedent(runs):
    quiet(case(batch=marked), edited(case(batch=marked), split_matmuls), steps=3)
    assert upcasted(runs) == [0, 1]


def test_a_narrow_type_sets_no_precedent(runs):
    quiet(pair()[0], "bfloat16")
    assert upcasted(runs) == [0, 1]


@pytest.mark.parametrize(
    "change, batch",
    [
        (nn.Module.double, vectors_in(torch.float64)),
        (wrap("a.act", lambda plain, x: plain(x.bfloat16()).float()), marked),
    ],
)
def test_nor_does_float64_or_a_narrow_type_inside_a_module(runs, change, batch):
    quiet(*(edited(side, change) for side in pair(batch=batch)))
    assert upcasted(runs) == [0, 1]


def test_a_skim_that_fails_lets_the_step_clean_up():
    def step(model, batch, optimizers):
        hook = model.head.weight.register_hook(lambda gradient: gradient / 2)
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        hook.remove()

    quiet(*pair(step=step, loss=None), steps=1)


def test_an_update_that_differs_is_always_upcasted(runs):
    base, other = pair()
    quiet(base, replace(other, optimizer=lambda params: adam(params, fused=True)))
    assert upcasted(runs) == [0, 1]


def _by_a_number(plain, x):
    return plain(x) + (FAINT if x.tolist()[0][0] == 2 else 0.0)


def _by_another_operator(plain, x):
    return plain(x) + FAINT if x.tolist()[0][0] == 2 else plain(x)


def _by_a_made_tensor(plain, x):
    return plain(x) + torch.tensor(FAINT if x.tolist()[0][0] == 2 else 0.0)


def _by_the_data(plain, x):
    step = x[0, 0]
    return plain(x) * (1 + 1.5e-6 * step * (step - 1))


@pytest.mark.parametrize(
    "late", [_by_a_number, _by_another_operator, _by_a_made_tensor, _by_the_data]
)
def test_a_formula_that_changes_at_a_later_step_is_found_there(runs, late):
    report = twinrun.compare(*pair(wrap("embed", late)), steps=3)
    assert (report.findings[0].step, report.findings[0].where) == (2, "embed")
    # A number that only one side adds may be an eps, so that sets no precedent.
    assert (1 in upcasted(runs)) == (late in (_by_a_number, _by_a_made_tensor))


def test_a_threshold_that_only_a_later_step_reaches_is_found():
    def growing(step):
        return torch.randn(64, 8) * (1 + 3 * (step == 2)), None

    def of(function):
        return case(model=lambda: seq(act=fn(function)), batch=growing, loss=None, optimizer=None)

    plain, cut = of(lambda x: F.softplus(x) * (1 / 3)), of(lambda x: F.softplus(x, 1, 12) / 3)
    assert finds(plain, cut, ("forward", "act"), steps=3).findings[0].step == 2


@pytest.mark.parametrize("eps", [lambda: 1e-12, lambda: torch.tensor(1e-12)])
def test_an_eps_that_matters_only_at_a_later_step_is_found(eps):
    def of(norm):
        batch = lambda step: (torch.randn(64, 8) * (1.5e-3 if step == 2 else 1), None)  # noqa: E731
        return twinrun.Case(model=lambda: seq(norm=fn(norm)), batch=batch)

    plain = of(lambda x: x / x.square().mean(-1, True).sqrt())
    guarded = of(lambda x: x * (x.square().mean(-1, True) + eps()).rsqrt())
    assert finds(plain, guarded, ("forward", "norm"), steps=3).findings[0].step == 2


def test_a_constant_that_drifts_in_a_tensor_is_found():
    def drifting(model):
        model.embed.shift = shift = torch.zeros(16, dtype=torch.float64)

        def forward(plain, x):
            result = plain(x) + shift.float()
            shift.add_(FAINT)
            return result

        wrap("embed", forward)(model)

    assert finds(*pair(drifting), ("forward", "embed")).findings[0].step == 1


def test_a_mask_of_ones_sets_no_precedent_for_one_that_masks():
    def masking(leak):
        def forward(self, x, mask):
            return self.head(x * (mask + (1 - mask) * leak))

        def batch(step):
            mask = torch.ones(64, 8)
            mask[:, : 4 * step] = 0
            return (torch.randn(64, 8), mask), torch.randint(4, (64,))

        return case(model=lambda: Apply(forward, head=nn.Linear(8, 4)), batch=batch)

    leaking = edited(masking(1e-7), split_matmuls)
    assert twinrun.compare(masking(0.0), leaking, steps=2).findings[0].step == 1


@pytest.mark.parametrize("scratches", [(None, {}), ({}, None)])
def test_a_late_fault_in_place_is_found_though_the_rulings_carry_over(scratches):
    def sharing(scratch):
        def act(x):
            spare = torch.empty_like(x)
            late = scratch is not None and x.tolist()[0][0] in (2, 4)
            return (scratch.setdefault(0, spare) if late else spare).copy_(x.tanh())

        def model():
            both = lambda self, x: self.head(self.act(x) + self.act(2 * x))  # noqa: E731
            return Apply(both, act=fn(act), head=nn.Linear(8, 4))

        return case(model=model, batch=marked)

    reference, candidate = map(sharing, scratches)
    report = twinrun.compare(reference, edited(candidate, split_matmuls), steps=3)
    assert report.findings[0].step == 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_only_what_float32_holds_exactly_is_halved(layout):
    tensor = torch.randn(2, 8, 64, 64).double().contiguous(memory_format=layout)
    whole = frugal._halved(tensor).double()
    assert torch.equal(whole, tensor) and whole.stride() == tensor.stride()
    tensor[1, 3, 5, 7] += 1e-12
    assert frugal._halved(tensor) is None


def convolving():
    def model():
        layers = {"conv": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8), "act": nn.ReLU(True)}
        return seq(**layers, pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten())

    return case(model=model, batch=lambda step: (torch.randn(4, 3, 66, 66), torch.arange(4)))


def test_another_layout_sets_a_precedent(runs):
    quiet(convolving(), "channels-last", steps=4)
    assert 3 not in upcasted(runs)


def test_halving_changes_no_ruling(monkeypatch):
    images = convolving()
    large = quiet(images, "channels-last", steps=1)
    monkeypatch.setattr(limits, "LARGE_MODEL", 1 << 30)
    assert large == quiet(images, "channels-last", steps=1)


def test_torch_func_runs_in_float64():
    def slope(plain, x):
        return plain(x) + torch.func.grad(lambda own: own.sin().sum())(x)

    base = edited(case(), wrap("a.act", slope))
    quiet(base, edited(base, split_matmuls), steps=1)
