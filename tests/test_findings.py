"""Bugs of every phase are found, placed and explained."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import (
    Apply,
    adam,
    body,
    case,
    edited,
    finds,
    fn,
    images,
    inference,
    net,
    quiet,
    scale_gradient,
    seq,
    setting,
    split_matmuls,
    undecided,
    vectors,
    vectors_in,
    wrap,
)
from torch import nn
from torch.nn import functional as F

import twinrun

BASE = case()


def test_the_same_case_is_identical():
    report = quiet(BASE, case())
    assert report.verdict == "identical"
    assert report.coverage.tensors == report.coverage.identical_tensors > 200
    assert report.coverage.phases == ("data", "state", "forward", "loss", "backward", "update")


def test_an_agreeing_report_says_what_it_would_have_found():
    report = quiet(BASE, edited(BASE, split_matmuls))
    assert report.verdict == "rounding"
    assert "would have found" in str(report)
    sensitivity = report.coverage.formula_sensitivity
    faint = wrap("a.up", lambda old, x: old(x) * (1 + 100 * sensitivity))
    finds(BASE, edited(BASE, split_matmuls, faint), ("forward", "a.up"))


def test_a_finding_explains_itself():
    report = finds(BASE, edited(BASE, setting("b.norm", eps=1e-6)), ("forward", "b.norm"))
    finding = report.findings[0]
    assert (finding.step, finding.tensor, finding.module_class) == (0, "b.norm.output", "LayerNorm")
    assert finding.settings == ("eps 1e-05 -> 1e-06",)
    assert "helpers.py:" in finding.source
    assert 1e-6 < finding.error < 1e-4 and finding.floors > 24
    assert len(str(report).splitlines()) < 10


def test_independent_bugs_each_get_a_finding_in_order():
    broken = edited(
        case(
            optimizer=partial(adam, eps=1e-6), loss=partial(F.cross_entropy, label_smoothing=0.01)
        ),
        split_matmuls,
        setting("b.act", approximate="tanh"),
        setting("a.norm", eps=1e-6),
        wrap("a.down", lambda old, x: old(scale_gradient(x, 1.01))),
        lambda model: model.b.up.weight.requires_grad_(False),
    )
    finds(
        BASE,
        broken,
        ("forward", "a.norm"),
        ("forward", "b.act"),
        ("loss", None),
        ("backward", "b.up"),
        ("backward", "a.down"),
        ("update", None),
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y * 1.002, "constant factor, 1.002"),
        (lambda y: y + 0.01, "plus a constant"),
        (
            lambda y: y.index_put((torch.tensor(2), torch.tensor(5)), y.new_tensor(9.0)),
            "element [2, 5]",
        ),
        (lambda y: torch.cat([y[:5], y[5:].flip(1)]), "one row"),
        (lambda y: y.half().to(y.dtype), "rounded to float16"),
        (lambda y: y.bfloat16().to(y.dtype), "rounded to bfloat16"),
        (lambda y: y.flip(1), "another order"),
        (lambda y: y.log(), "NaN"),
        (lambda y: y / (1 - torch.eye(6, 32)), "infinity in 6 of 192"),
    ],
)
def test_patterns(change, words):
    broken = edited(BASE, wrap("a.up", lambda old, x: change(old(x))))
    report = finds(BASE, broken, ("forward", "a.up"))
    assert words in report.findings[0].pattern


def test_a_transposed_weight_is_a_state_finding():
    base = case(model=lambda: seq(a=nn.Linear(8, 8), head=nn.Linear(8, 4)))

    def turn(model):
        return setattr(model.a.weight, "data", model.a.weight.data.T.contiguous())

    report = finds(base, edited(base, turn), ("state", "a"))
    assert "transpose" in report.findings[0].pattern


def test_nan_in_backward_is_placed():
    broken = edited(BASE, wrap("b.act", lambda old, x: old(x) + 0 * (x - x).sqrt()))
    assert "NaN" in finds(BASE, broken, ("backward", "b.act")).findings[0].pattern


def test_a_fault_of_the_float32_kernel_alone():
    def kernel(old, x):
        return old(x) * (1.0001 if x.dtype == torch.float32 else 1)

    report = finds(BASE, edited(BASE, wrap("a.up", kernel)), ("forward", "a.up"))
    assert "in float64 the two agree" in str(report)


def test_a_bug_that_starts_in_a_later_step():
    def counted(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return x * (1.01 if self.calls == 3 else 1) + self.down(self.act(self.up(self.norm(x))))

    report = finds(BASE, edited(BASE, body("a", counted)), ("forward", "a"), steps=4)
    assert report.findings[0].step == 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: x + s.down(s.act(s.up(s.norm(x)))).detach(),
        lambda s, x: x + s.down(s.act(s.up(s.norm(x)).detach())),
        lambda s, x: x.detach() + s.down(s.act(s.up(s.norm(x)))),
        lambda s, x: x + s.down(torch.no_grad()(s.act)(s.up(s.norm(x)))),
        lambda s, x: x + torch.no_grad()(s.down)(s.act(s.up(s.norm(x)))),
    ],
)
def test_a_cut_gradient_blames_only_who_cut_it(forward):
    cut = edited(BASE, body("b", forward))
    finds(BASE, cut, ("backward", "b"))
    finds(cut, BASE, ("backward", "b"))


def test_a_wrong_shape_is_placed_where_it_starts():
    def model(padding=1):
        pool = fn(lambda x: x.mean((2, 3)))
        convs = {"a": nn.Conv2d(3, 4, 3, padding=padding), "b": nn.Conv2d(4, 4, 3)}
        return seq(**convs, pool=pool, head=nn.Linear(4, 4))

    base = case(model=model, batch=images)
    report = finds(base, replace(base, model=partial(model, 0)), ("forward", "a"))
    assert "shape [4, 4, 10, 10]" in str(report) and "padding" in str(report)


def test_a_candidate_that_fails_shows_its_frames():
    def broken(self, x):
        raise KeyError("no such expert")

    report = finds(BASE, edited(BASE, body("b", broken)), ("forward", "b"))
    assert "no such expert" in str(report) and "test_findings.py" in str(report)
    assert "boundaries.py" not in str(report)


def test_an_in_place_change_that_breaks_backward():
    base = case(model=lambda: seq(a=nn.Linear(8, 4), act=nn.Tanh(), last=fn(lambda x: x * 2)))
    report = twinrun.compare(base, edited(base, body("last", lambda s, x: x.mul_(2))))
    assert report.verdict == "diverged" and report.findings[0].phase == "backward", str(report)


def test_only_the_untouched_run_shows_a_fault_of_identity():
    def forward(self, x):
        y = self.same(x)
        return self.head(y * (2 if self.careless and y is x else 1))

    def model():
        inner = Apply(forward, same=nn.Identity(), head=nn.Linear(16, 4))
        inner.careless = False
        return seq(embed=nn.Linear(8, 16), outer=seq(inner=inner))

    base = case(model=model)
    report = finds(
        base, edited(base, setting("outer.inner", careless=True)), ("forward", "outer.inner")
    )
    assert "untouched" in str(report)


def test_a_mask_does_not_hide_an_error_beside_it():
    def model(factor=1.0):
        mask = fn(lambda x: (x * factor).masked_fill(torch.arange(8) > 5, -1e9))
        return seq(a=nn.Linear(8, 8), mask=mask, softmax=nn.Softmax(-1), head=nn.Linear(8, 4))

    finds(case(model=model), case(model=partial(model, 1.0001)), ("forward", "mask"))


def test_a_wrong_eps_in_bfloat16():
    base = case(model=lambda: net().bfloat16(), batch=vectors_in(torch.bfloat16))
    quiet(base, edited(base, split_matmuls))
    finds(base, edited(base, split_matmuls, setting("a.norm", eps=1e-6)), ("forward", "a.norm"))
    finds(base, edited(base, setting("a.norm", eps=1.01e-5)), ("forward", "a.norm"))


def test_a_float64_model():
    base = case(model=lambda: net().double(), batch=vectors_in(torch.float64))
    assert quiet(base, edited(base, split_matmuls)).verdict == "rounding"
    leak = wrap("a.act", lambda old, x: old(x).float().double())
    finds(base, edited(base, leak), ("forward", "a.act"))


def test_a_dropped_upcast_is_lost_accuracy():
    def model(upcast):
        def norm(x):
            y = x.float() if upcast else x
            return (y * y.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)

        return seq(a=nn.Linear(8, 64), norm=fn(norm), head=nn.Linear(64, 4)).bfloat16()

    base = case(model=partial(model, True), batch=vectors_in(torch.bfloat16))
    report = quiet(base, replace(base, model=partial(model, False)))
    assert "accuracy lost: bfloat16 in place of float32 inside norm" in report.notes


def test_data_findings():
    shifted = case(batch=lambda step: (lambda x, y: (x, y.roll(step)))(*vectors(step)))
    finding = finds(BASE, shifted, ("data", None)).findings[0]
    assert (finding.step, finding.tensor) == (1, "target")
    smaller = case(batch=lambda step: tuple(t[:4] for t in vectors(step)))
    assert "shape [4, 8]" in str(finds(BASE, smaller, ("data", None)))


def test_a_batch_computed_another_way_is_rounding():
    def batch(scale):
        return lambda step: (scale(torch.randint(256, (6, 8))), torch.randint(4, (6,)))

    report = quiet(case(batch=batch(lambda x: x / 255)), case(batch=batch(lambda x: x * (1 / 255))))
    assert report.verdict == "rounding"


def test_a_buffer_that_the_state_dict_omits():
    def model(base):
        scale = Apply(lambda self, x: x * self.table)
        scale.register_buffer("table", base ** -(torch.arange(8) / 8), persistent=False)
        return seq(scale=scale, head=nn.Linear(8, 4))

    finds(case(model=partial(model, 100.0)), case(model=partial(model, 101.0)), ("state", "scale"))


def test_a_missing_bias():
    without = edited(BASE, lambda model: setattr(model.a.up, "bias", None))
    assert "only the reference has a.up.bias" in str(finds(BASE, without, ("state", "a.up")))
    finds(without, BASE, ("state", "a.up"))


def test_weights_drawn_in_another_order_are_one_finding():
    def model():
        torch.rand(1)
        return net()

    assert "another order" in str(finds(BASE, case(model=model), ("state", "embed")))


def test_a_weight_left_out_of_the_optimizer():
    finds(BASE, case(optimizer=lambda params: adam(list(params)[:-1])), ("update", "head"))


def test_a_scheduler_that_differs():
    def scheduled(gamma):
        return case(scheduler=lambda o: torch.optim.lr_scheduler.ExponentialLR(o, gamma))

    finding = finds(scheduled(0.5), scheduled(0.6), ("update", None)).findings[0]
    assert (finding.step, finding.settings) == (1, ("lr 0.005 -> 0.006",))
    closed = case(scheduler=lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda n: 0.6**n))
    quiet(scheduled(0.6), closed, steps=4)


def test_ignore():
    broken = edited(BASE, setting("a.norm", eps=1e-3), setting("b.norm", eps=1e-3))
    finds(BASE, broken, ("forward", "b.norm"), ignore=["a"])
    report = quiet(BASE, broken, ignore=["*.norm", "typo"])
    assert "a.norm.output" in str(report) and "'typo'" in str(report)
    undecided(BASE, broken, "nothing was compared", ignore="*")


def test_outputs_that_are_no_tensors_are_compared():
    def model(factor, pack):
        return Apply(lambda self, x: pack(self.a(x) * factor), a=nn.Linear(8, 4))

    for pack in (
        lambda y: torch.distributions.Normal(y, 1.0),
        lambda y: y.sum().item(),
        lambda y: y.numpy(),
        lambda y: {"deep": [(y.tolist(),)]},
    ):
        base = inference(model=partial(model, 1, pack))
        finds(base, inference(model=partial(model, 1.01, pack)), ("forward", ""))
        quiet(base, edited(base, split_matmuls))


def test_an_output_that_went_missing():
    def model(count):
        return Apply(lambda self, x: (self.a(x), x + 1)[:count], a=nn.Linear(8, 4))

    finds(inference(model=partial(model, 2)), inference(model=partial(model, 1)), ("forward", ""))


def test_an_error_that_does_not_reach_the_outputs_is_still_a_finding():
    base = inference(model=lambda: seq(a=nn.Linear(8, 4), softmax=nn.Softmax(-1)))
    report = finds(base, edited(base, wrap("a", lambda old, x: old(x) + 1)), ("forward", "a"))
    assert "does not reach the model's outputs" in str(report)


def test_assert_same():
    assert twinrun.assert_same(BASE, "repeat").verdict == "identical"
    with pytest.raises(AssertionError, match=r"forward pass of a\.norm") as raised:
        twinrun.assert_same(BASE, edited(BASE, setting("a.norm", eps=1e-6)))
    assert raised.value.report.verdict == "diverged"
    with pytest.raises(twinrun.Disagreement, match="INCONCLUSIVE"):
        twinrun.assert_same(BASE, "channels-last")


def test_a_tensor_between_two_modules_is_ignored_by_its_own_name():
    def stretched(self, x):
        return x + self.down(self.act(self.up(self.norm(x)) * 1.1))

    changed = edited(case(), body("a", stretched))
    for glob in ("a.act", "a.act.*"):
        finds(case(), changed, ("forward", "a"), ignore=[glob])
    for glob in ("a.act.input", "*.act.input", "a"):
        report = quiet(case(), changed, ignore=[glob])
        assert report.note_codes == ("ignored",) and "apart from what was ignored" in report.reason
