"""Float64 is left out, or run on one segment, where that is safe and nowhere else."""

import ctypes

import numpy as np
import pytest
import torch
from helpers import (
    Apply,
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
    wrap,
)
from torch import nn
from torch.nn import functional as F

import twinrun
from twinrun._backends.torch.segments import TorchSegments
from twinrun._compare.lockstep import driver, examine, judging

FAINT = 2e-8  # another formula, which drowns in the rounding of float32


@pytest.fixture
def segments(monkeypatch):
    """The paths of the tensors that each evaluation of a segment was for."""
    made, plain = [], TorchSegments.evaluate

    def evaluate(self, keys, *rest):
        made.append({key.site.path for key in keys})
        return plain(self, keys, *rest)

    monkeypatch.setattr(TorchSegments, "evaluate", evaluate)
    return made


def the_long_way(monkeypatch):
    monkeypatch.setattr(judging, "has_segments", lambda trial: False)
    monkeypatch.setattr(driver, "may_compare_hashes", lambda stage: False)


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
def test_a_first_step_by_hashes_still_shows_that_the_variant_took_effect(runs, variant):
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
def test_a_step_that_differs_gets_the_findings_of_the_long_way(monkeypatch, change, place):
    short = twinrun.compare(case(), edited(case(), change), steps=1)
    the_long_way(monkeypatch)
    long = twinrun.compare(case(), edited(case(), change), steps=1)
    assert (short.verdict, short.findings) == (long.verdict, long.findings)
    assert [(f.phase, f.where) for f in short.findings] == [*filter(None, [place])]


def test_gradients_that_make_up_for_each_other_are_not_missed_by_hashes():
    doubled, halved = (
        wrap(path, lambda plain, x, factor=factor: plain(scale_gradient(x, factor)))
        for path, factor in (("a.down", 2), ("a.act", 0.5))
    )
    report = twinrun.compare(case(), edited(case(), doubled, halved), steps=1)
    assert report.verdict != "identical"


@pytest.mark.parametrize("factor", [2, None])
def test_the_gradient_of_a_leaf_inside_the_model_is_not_missed_by_hashes(factor):
    def model():
        leaf = lambda x: torch.ones_like(x, requires_grad=True)  # noqa: E731
        return Apply(
            lambda self, x: self.head(x + self.act(leaf(x))), act=nn.Tanh(), head=nn.Linear(8, 4)
        )

    wrong = wrap("act", lambda plain, x: plain(scale_gradient(x, factor) if factor else x.detach()))
    finds(case(model=model), edited(case(model=model), wrong), ("backward", "act"), steps=1)


def test_the_gradient_of_an_input_is_never_missed_by_hashes():
    learning = case(batch=lambda step: (torch.randn(6, 8).requires_grad_(), torch.randint(4, (6,))))
    wrong = wrap("embed", lambda plain, x: plain(scale_gradient(x, 2)))
    finds(learning, edited(learning, wrong), ("backward", "embed"), steps=1)


def test_other_sums_are_tested_once_for_each_form_and_the_step_is_not_run_in_float64(
    runs, segments
):
    base = case(model=lambda: seq(**{name: nn.Linear(8, 8) for name in "abcde"}), batch=marked)
    report = quiet(base, edited(base, split_matmuls), steps=3)
    assert (report.verdict, upcasted(runs)) == ("rounding", [])
    # The first layer's input needs no gradient, so it has a form of its own.
    assert segments == 2 * [{"a", "a.weight", "a.bias"}] + 2 * [{"b", "b.weight", "b.bias"}]
    assert [runs[step, False] for step in range(3)] == [4, 3, 3]


@pytest.mark.parametrize("variant", ["bfloat16", "float64", "fused-optimizer"])
def test_other_types_and_updates_go_by_segment_too(runs, segments, variant):
    quiet(pair()[0], variant)
    assert segments and not upcasted(runs)


def test_a_fault_that_is_known_takes_no_more_runs_of_the_step_in_float64(runs):
    finds(*pair(setting("b.norm", eps=1e-3)), ("forward", "b.norm"), steps=3)
    assert upcasted(runs) == [0]


def test_hashes_that_differ_let_the_step_clean_up():
    def step(model, batch, optimizers):
        hook = model.head.weight.register_hook(lambda gradient: gradient / 2)
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        hook.remove()

    quiet(*pair(step=step, loss=None), steps=1)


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
def test_a_formula_that_changes_at_a_later_step_is_found_there(late):
    report = twinrun.compare(*pair(wrap("embed", late)), steps=3)
    assert (report.findings[0].step, report.findings[0].where) == (2, "embed")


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


def test_a_mask_of_ones_does_not_vouch_for_one_that_masks():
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
def test_a_late_fault_in_place_is_found_though_earlier_steps_were_cleared(scratches):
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


def convolving():
    def model():
        layers = {"conv": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8), "act": nn.ReLU(True)}
        return seq(**layers, pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten())

    return case(model=model, batch=lambda step: (torch.randn(4, 3, 66, 66), torch.arange(4)))


def test_the_same_operators_in_another_layout_need_no_float64(runs, segments):
    assert quiet(convolving(), "channels-last").verdict == "rounding"
    assert not upcasted(runs)
    assert not any({"conv", "norm"} & paths for paths in segments)


def _in_numpy(result, factor):
    result.detach().numpy()[...] *= factor
    return result


def _by_its_address(result, factor):
    kind = ctypes.c_float if result.dtype == torch.float32 else ctypes.c_double
    np.ctypeslib.as_array((kind * result.numel()).from_address(result.data_ptr()))[...] *= factor
    return result


def _by_a_native_kernel(result, factor):
    torch._C.TensorBase.numpy(result.detach())[...] *= factor
    return result


def _through_a_view(result, factor):
    result[:, :3].mul_(factor)
    return result


def _by_new_data(result, factor):
    result.data = result.data * factor
    return result


@pytest.mark.parametrize(
    "scaled", [_in_numpy, _by_its_address, _by_a_native_kernel, _through_a_view, _by_new_data]
)
def test_a_faint_change_in_place_is_not_taken_for_the_same_operators(scaled):
    def of(factor):
        return edited(case(), wrap("embed", lambda plain, x: scaled(plain(x) + 0, factor)))

    finds(of(1.0), of(1 + 4e-7), ("forward", "embed"))


@pytest.mark.parametrize("faint", [lambda: torch.tensor(FAINT), lambda: torch.full((16,), FAINT)])
def test_a_faint_constant_gets_no_allowance_for_its_rounding(faint):
    finds(*pair(wrap("embed", lambda plain, x: plain(x) + faint())), ("forward", "embed"))


def test_a_layer_of_zeros_does_not_vouch_for_the_next():
    def of(*changes):
        def model():
            layers = seq(a=nn.Linear(8, 8), b=nn.Linear(8, 8))
            layers.a.bias.data.zero_(), layers.b.bias.data.mul_(1e-6)
            return layers

        return edited(case(model=model, loss=None, optimizer=None), *changes)

    def twice(model):
        for layer in model:
            layer.forward = lambda x, of=layer: x @ of.weight.T + of.bias + of.bias

    finds(of(split_matmuls), of(twice), ("forward", "b"))


@pytest.mark.parametrize("steps", [1, 3])
def test_a_hook_on_a_tensor_that_lockstep_would_confine_is_found(steps):
    def of(scale):
        def model():
            both = lambda self, x: self.head((y := self.embed(x)) + self.act(y))  # noqa: E731
            act = fn(lambda y: scale(y).tanh())
            return Apply(both, embed=nn.Linear(8, 8), act=act, head=nn.Linear(8, 4))

        return case(model=model)

    def hooked(y):
        y.register_hook(lambda gradient: gradient * 2)
        return y

    wrong = edited(of(hooked), split_matmuls)
    assert (
        twinrun.compare(of(lambda y: scale_gradient(y, 2)), wrong, steps=steps).verdict
        == "diverged"
    )


@pytest.mark.parametrize("rounds", [[], [split_matmuls]])
@pytest.mark.parametrize("wrong", [0, 1])
@pytest.mark.parametrize("error, first", [(0.3, 1), (4e-6, 0)])
def test_new_data_for_a_modules_input_reaches_its_caller(rounds, wrong, error, first):
    def of(rebinds):
        def quantize(y, step):
            made = y.detach() * (1 + error * (step >= first))
            if rebinds:
                y.data = made
            return made + (y - y.detach())

        def forward(self, x):
            y = self.embed(x)
            return self.head(self.quantize(y, x[0, 0]) + y)

        parts = lambda: {"embed": nn.Linear(8, 8), "head": nn.Linear(8, 4)}  # noqa: E731
        inner = lambda: Apply(lambda self, y, step: quantize(y, step))  # noqa: E731
        return case(model=lambda: Apply(forward, quantize=inner(), **parts()), batch=marked)

    report = twinrun.compare(of(wrong == 0), edited(of(wrong == 1), *rounds), steps=3)
    assert (report.verdict, report.findings[0].step) == ("diverged", first)


@pytest.mark.parametrize("wrong", [0, 1])
@pytest.mark.parametrize("effect", [lambda y: 2 * y, lambda y: scale_gradient(y, 2)])
def test_code_that_asks_for_its_very_input_from_a_later_step_on_is_not_cleared(wrong, effect):
    def of(asks):
        def forward(self, x):
            y = self.embed(x)
            is_same = (z := self.skip(y)) is y
            return self.head(effect(z) if x.tolist()[0][0] == 2 and is_same and asks else z)

        parts = lambda: {"embed": nn.Linear(8, 8), "head": nn.Linear(8, 4)}  # noqa: E731
        return case(model=lambda: Apply(forward, skip=nn.Identity(), **parts()), batch=marked)

    report = twinrun.compare(of(wrong == 0), edited(of(wrong == 1), split_matmuls), steps=3)
    assert report.verdict in ("diverged", "inconclusive")


def test_a_model_that_returns_its_loss_and_its_logits_takes_the_short_way(runs):
    def forward(self, x, labels):
        logits = self.head(self.embed(x).tanh())
        return F.cross_entropy(logits, labels), logits

    base = case(
        model=lambda: Apply(forward, embed=nn.Linear(8, 8), head=nn.Linear(8, 4)),
        batch=lambda step: (marked(step), None),
        loss=lambda output, target: output[0],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(examine, "agrees_untouched", lambda main, untouched: False)
        quiet(base, edited(base, split_matmuls), steps=1)
    assert runs == {(0, False): 5}


def test_a_mask_of_zeros_and_ones_does_not_vouch_for_a_soft_one():
    def of(function):
        def batch(step):
            mask = (torch.rand(64, 1) < 0.7).float()
            return (torch.randn(64, 8), mask * (1 - 5e-7 * step)), None

        forward = lambda self, x, mask: function(x, mask, self.layer.weight)  # noqa: E731
        return twinrun.Case(model=lambda: Apply(forward, layer=nn.Linear(8, 8)), batch=batch)

    once, twice = of(lambda x, m, w: (x @ w) * m), of(lambda x, m, w: (x * m * m) @ w)
    assert finds(once, twice, ("forward", "")).findings[0].step == 1


def test_a_generator_that_is_put_back_is_found_though_all_bits_are_equal():
    def forked(plain, x):
        with torch.random.fork_rng():
            return F.dropout(plain(x))

    plain = edited(case(), wrap("embed", lambda plain, x: F.dropout(plain(x))))
    assert twinrun.compare(plain, edited(case(), wrap("embed", forked))).verdict == "diverged"


def test_torch_func_runs_in_float64():
    def slope(plain, x):
        return plain(x) + torch.func.grad(lambda own: own.sin().sum())(x)

    base = edited(case(), wrap("a.act", slope))
    quiet(base, edited(base, split_matmuls), steps=1)
