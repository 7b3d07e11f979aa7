"""The variant `finite-differences`, on operators and on networks."""

import itertools
from dataclasses import replace

import numpy as np
import operators
import pytest
import torch
import zoo
from faulty import FAULTS, a_thousandth, one_element, with_backward
from helpers import (
    Apply,
    case,
    edited,
    finds,
    fn,
    inference,
    net,
    quiet,
    scale_gradient,
    seq,
    undecided,
    wrap,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import twinrun
from twinrun._backends.torch import versions

FD = "finite-differences"
of = twinrun.Case.from_function
_names = itertools.count()


def randn(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), **options)


def only_float32(forward, backward=lambda right, x, gradient: right):
    """A custom operator that refuses any other type, as a compiled extension may."""

    @torch.library.custom_op(f"tests::narrow{next(_names)}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        return forward(x)

    def differentiate(ctx, gradient):
        x = ctx.saved_tensors[0].detach()
        with torch.enable_grad():
            (right,) = torch.autograd.grad(forward(x.requires_grad_()), x, gradient)
        return backward(right.clone(), x, gradient)

    operator.register_fake(forward)
    operator.register_autograd(
        differentiate, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    return operator


class NumpyTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.from_numpy(np.tanh(x.detach().numpy().astype(np.float32))).to(x.dtype)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_an_operator_is_found(fault):
    finds(of(FAULTS[fault], randn(6, 32)), FD, ("backward", ""))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_network_is_placed(fault):
    broken = edited(case(), lambda model: setattr(model.a, "act", fn(FAULTS[fault])))
    finds(broken, FD, ("backward", "a.act"), steps=1)


@pytest.mark.parametrize(
    "function, values",
    [
        (torch.tanh, randn(100, 1000)),
        (torch.relu, randn(100, 1000)),
        (torch.relu, randn(100, 1000).round()),
        (torch.abs, randn(100, 1000).round()),
        (lambda x: x.amax(1), randn(100, 1000).round()),
        (only_float32(torch.tanh), randn(100, 1000)),
        (only_float32(torch.relu), randn(100, 1000)),
        (NumpyTanh.apply, randn(100, 1000)),
    ],
)
def test_100000_inputs_take_under_200_evaluations(function, values):
    calls = itertools.count()

    def counted(x):
        next(calls)
        return function(x)

    report = quiet(of(counted, values), FD, steps=3)
    assert next(calls) < 200 and report.coverage.formula_sensitivity < 1e-3


@pytest.mark.parametrize("make", [with_backward, only_float32])
@pytest.mark.parametrize("forward", [torch.tanh, F.leaky_relu])
def test_among_100000_a_thousandth_and_one_element_are_told(make, forward):
    x = randn(100, 1000).abs() if make is only_float32 else randn(100, 1000)
    x[33, 333] = 0.5
    (scaled,) = finds(of(make(forward, a_thousandth), x), FD, ("backward", "")).findings
    assert scaled.error == pytest.approx(1e-3, rel=0.1) and "constant factor" in scaled.pattern
    (single,) = finds(of(make(forward, one_element), x), FD, ("backward", "")).findings
    assert "only element [33, 333] is wrong" in single.pattern


def test_a_float32_kernel_with_kinks_is_convicted_too():
    finds(of(only_float32(torch.relu, a_thousandth), randn(100, 300)), FD, ("backward", ""))


@pytest.mark.parametrize(
    "function, values",
    [
        (torch.median, torch.ones(3)),
        (lambda x: x.sort().values, torch.zeros(5)),
        (lambda x: F.max_pool2d(x.relu(), 2), randn(1, 2, 6, 6).round()),
        (lambda x: x.clamp(-1, 1), randn(50).round()),
        (torch.linalg.vector_norm, torch.zeros(4)),
        (torch.round, randn(50)),
        (torch.sign, randn(50)),
        *((torch.special.ndtr, torch.tensor(x)) for x in (-8.2, -7.5, -7.0)),
        (torch.tanh, torch.tensor(15.0)),
        (lambda x: F.softplus(x, 3), torch.tensor(-8.5)),
        (torch.log, torch.logspace(-7, 3, 30)),
        (lambda x: torch.sin(1000 * x), randn(50)),
        (lambda x: x.var(), 1000 + randn(50)),
        (lambda x: x.softmax(0).sum(), randn(9)),
        (lambda x: F.layer_norm(x, [1]), randn(4, 1)),
        (lambda x: torch.linalg.inv(x @ x.T + 1e-3 * torch.eye(6)), randn(6, 5)),
        (lambda x: x.masked_fill(x > 1, -torch.inf).log_softmax(1), randn(6, 9)),
        (lambda x: F.dropout(x, 0.5), randn(50)),
        (lambda x: x**1.5, randn(50).relu()),
        (lambda z: z.exp() * z.conj(), randn(9, dtype=torch.complex64)),
        (F.gelu, randn(50).bfloat16()),
        (F.gelu, randn(50).double()),
        (torch.Tensor.exp_, randn(50)),
        (with_backward(torch.erf, lambda _, x, g: g * 1.128379 * (-x * x).exp()), randn(50)),
    ],
)
def test_a_right_gradient_is_cleared_at_awkward_values(function, values):
    quiet(of(function, values), FD)


def test_a_gradient_that_is_wrong_only_at_zero_is_found():
    def softplus(x):
        return x.relu() + (-x.abs()).exp().log1p()

    report = finds(of(softplus, randn(20).round()), FD, ("backward", ""))
    assert "right a little way off" in str(report)
    quiet(of(softplus, randn(20)), FD)


@pytest.mark.parametrize("scale", [1e-20, 1e-9, 1e9])
def test_the_scale_of_a_function_hides_nothing(scale):
    wrong = with_backward(torch.relu, a_thousandth)
    for values in (randn(30), randn(30).round()):
        quiet(of(lambda x: scale * x.relu(), values), FD)
        finds(of(lambda x: scale * wrong(x), values), FD, ("backward", ""))
        finds(of(wrong, scale * values), FD, ("backward", ""))


def test_the_wrong_input_among_several_is_named():
    wrong = with_backward(torch.clone, a_thousandth)
    given = of(lambda x, w, b: F.linear(x, w, wrong(b)), randn(9, 30), randn(5, 30), randn(5))
    assert finds(given, FD, ("backward", "")).findings[0].tensor == "input.2.grad"


def test_a_forgotten_conjugate_is_found():
    square = with_backward(lambda z: z * z, lambda _, z, gradient: 2 * z * gradient)
    finds(of(square, randn(9, dtype=torch.complex64)), FD, ("backward", ""))


def test_a_sparse_gradient_is_checked():
    def embed(weight, **options):
        return F.embedding(torch.tensor([1, 3, 3]), weight, sparse=True, **options)

    quiet(of(embed, randn(5, 4)), FD)
    finds(of(lambda weight: embed(weight, padding_idx=3), randn(5, 4)), FD, ("backward", ""))


def test_an_output_may_lack_a_gradient_only_by_declaration():
    report = quiet(of(torch.native_layer_norm, randn(3, 8), [8], None, None, 1e-5), FD)
    assert "left out: 1, 2" in str(report)
    detached = of(lambda x: (x.sin(), x.detach().cos()), randn(9))
    finds(detached, FD, ("backward", ""))
    quiet(of(lambda x: (x.sin(), x.detach().cos()), randn(9), outputs=0), FD)


def test_what_cannot_be_checked_is_inconclusive():
    unseeded = np.random.SeedSequence
    undecided(of(torch.sqrt, randn(9).relu()), FD, "edge of the function's domain")
    undecided(of(torch.log, randn(9)), FD, "not finite")
    undecided(of(lambda x: x * (unseeded().entropy % 1000), randn(9)), FD, "does not repeat")
    undecided(of(torch.sin, torch.zeros(0, 3)), FD, "no weight or input has an element")
    undecided(of(np.sin, np.ones(3)), FD, "written in NumPy")
    undecided(inference(), FD, "no backward pass")
    with pytest.raises(twinrun.UsageError, match="is a candidate"):
        twinrun.compare(case(), "repeat", reference=FD)


@pytest.mark.parametrize("name", ["alexnet", "gpt", "moe", "lstm", "seresnext"])
def test_the_zoo_is_cleared(name):
    recipe = zoo.ZOO[name]
    small = replace(recipe, batch=lambda step: [tensor[:4] for tensor in recipe.batch(step)])
    quiet(twinrun.Case(**vars(small)), FD, steps=1)


def tied(*changes):
    """Its embedding is also its head, and its loss reads every weight."""

    def model():
        made = seq(embed=nn.Embedding(9, 16), body=net()[1:3], head=nn.Linear(16, 9, bias=False))
        made.head.weight = made.embed.weight
        return made

    def step(model, batch, optimizers):
        model.zero_grad()
        penalty = sum(weight.square().sum() for weight in model.parameters())
        (F.cross_entropy(model(batch[0]), batch[1]) + 1e-3 * penalty).backward()
        optimizers["optimizer"].step()

    made = case(model=model, batch=lambda step: torch.randint(9, (2, 12)).unbind(), step=step)
    return edited(made, *changes)


def faint(path):
    return wrap(path, lambda old, x: old(scale_gradient(x, 1.001)))


def test_weights_that_are_used_in_several_places_are_quiet():
    quiet(tied(), FD)


@pytest.mark.parametrize("path", ["head", "body.a.up", "body.b"])
def test_a_fault_beside_weights_that_are_used_in_several_places_is_placed(path):
    finds(tied(faint(path)), FD, ("backward", path), steps=1)


def test_independent_faults_are_all_found_in_the_order_of_backward():
    def hook(model):
        model.a.down.bias.register_hook(lambda gradient: gradient * 1.001)

    broken = edited(case(), faint("b.up"), hook)
    report = finds(broken, FD, ("backward", "b.up"), ("backward", "a.down"), steps=1)
    assert report.findings[1].tensor == "a.down.bias.grad"


def test_who_cuts_a_gradient_off_is_named_and_can_be_ignored():
    def detaches(self, x):
        return x + self.down(self.act(self.up(self.norm(x).detach())))

    def switches_off(self, x):
        with torch.no_grad():
            inner = self.up(self.norm(x))
        return x + self.down(self.act(inner))

    for forward in (detaches, switches_off):
        broken = edited(
            case(), lambda model, forward=forward: setattr(model.b, "function", forward)
        )
        finds(broken, FD, ("backward", "b"), steps=1)
        assert "ignored on request: b" in str(quiet(broken, FD, ignore=["b"], steps=1))


def test_a_fault_in_the_loss_is_outside_the_model():
    broken = case(loss=lambda output, target: F.cross_entropy(scale_gradient(output, 2), target))
    finds(broken, FD, ("backward", None), steps=1)


def test_a_fault_that_begins_at_a_later_step_is_found():
    def model():
        made = net()
        made.b.act = Apply(lambda self, x: scale_gradient(x, 1 + self.calls.add_(1).sub(1).item()))
        made.b.act.register_buffer("calls", torch.zeros(()))
        return made

    assert finds(case(model=model), FD, ("backward", "b.act")).findings[0].step == 1


def _with_padding():
    return seq(embed=nn.Embedding(9, 8, padding_idx=0), body=net())


def _frozen():
    made = net()
    made.a.requires_grad_(False)
    return made


def _aside():
    def keeps(self, x):
        self.extra = x.square().mean()
        return x.tanh()

    def adds(self, x):
        return self.body(x) + self.body.a.act.extra

    made = Apply(adds, body=net())
    made.body.a.act = Apply(keeps)
    return made


def _recomputed(reentrant):
    def forward(self, x):
        return self.head(checkpoint(self.a, self.embed(x), use_reentrant=reentrant))

    return lambda: Apply(forward, **dict(net().named_children()))


def _in_place():
    return seq(a=nn.Linear(8, 8), norm=nn.BatchNorm1d(8), act=nn.ReLU(inplace=True), b=net())


def _zeros():
    made = seq(a=nn.Linear(8, 8), act=nn.ReLU(), b=net())
    nn.init.zeros_(made.a.weight), nn.init.zeros_(made.a.bias)
    return made


@pytest.mark.parametrize(
    "changes",
    [
        {"model": _with_padding, "batch": lambda step: (torch.arange(6) % 3, torch.arange(6) % 4)},
        {"model": _frozen},
        {"model": _aside},
        {"model": _recomputed(True)},
        {"model": _recomputed(False)},
        {"model": _in_place},
        {"model": _zeros},
        {"model": lambda: seq(a=nn.Linear(8, 8), op=fn(only_float32(torch.tanh)), b=net())},
        {"optimizer": lambda params: torch.optim.LBFGS(params, max_iter=3)},
        {"optimizer": None},
    ],
)
def test_a_sound_network_is_cleared(changes):
    quiet(case(**changes), FD)


def test_each_pass_of_a_gan_is_checked_for_its_own_weights():
    def step(model, batch, optimizers):
        fake = model["maker"](batch[0])
        for name, given, sign in (("critic", fake.detach(), 1), ("maker", fake, -1)):
            optimizers[name].zero_grad()
            (sign * model["critic"](given).tanh().mean()).backward()
            optimizers[name].step()

    gan = case(
        model=lambda: nn.ModuleDict(
            {"maker": seq(a=nn.Linear(8, 8), act=nn.Tanh()), "critic": net()}
        ),
        optimizer=None,
        optimizers=lambda model: {n: torch.optim.SGD(m.parameters()) for n, m in model.items()},
        step=step,
    )
    quiet(gan, FD)
    finds(edited(gan, faint("maker.act")), FD, ("backward", "maker.act"), steps=1)


def test_it_joins_other_variants():
    def wrong_when_narrow(x):
        return scale_gradient(x, 1.5 if x.dtype == torch.bfloat16 else 1).tanh()

    quiet(case(), f"accumulate:2+{FD}", steps=1)
    quiet(case(), FD, reference="recompute", steps=1)
    assert len(quiet(of(F.gelu, randn(9)), f"compile:aot_eager+{FD}").coverage.evidence) == 2
    finds(of(wrong_when_narrow, randn(9)), FD, ("backward", ""), reference="bfloat16")


@pytest.mark.parametrize("plant", [False, True])
def test_some_of_pytorchs_own_samples(plant):
    names = {"nn.functional.layer_norm", "linalg.cholesky", "prod", "fft.rfft", "max.binary"}
    with versions.switches_thawed():  # or the import would freeze them for the other tests
        chosen = [op for op in operators.operators() if operators.name_of(op) in names]
    assert len(chosen) == len(names)
    for op in chosen:
        cases = (operators.as_case(op, s, plant) for _, s in operators.samples_of(op, 3))
        verdicts = {twinrun.compare(own, FD).verdict for own in cases if own}
        assert "diverged" in verdicts if plant else verdicts == {"rounding"}


def kernel(forward, backward):
    """An operator of several inputs, whose gradients are `backward(the output's, *inputs)`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *gradients):
            return backward(*gradients, *ctx.saved_tensors)

    return Kernel.apply


def masked(x):
    return x.masked_fill(torch.arange(x.shape[-1]) > 12, -1e9)


no_softmax_term = kernel(lambda x: x.log_softmax(-1), lambda g, x: g)
DROWNED = {
    "a mask among the inputs": (no_softmax_term, masked(randn(8, 16))),
    "a mask inside": (lambda x: no_softmax_term(masked(x)), randn(8, 16)),
    "a huge offset": (kernel(lambda x: x.sin() + 1e9, lambda g, x: -g * x.cos()), randn(50)),
    "one huge slope": (
        kernel(torch.reciprocal, lambda g, x: g / x**2 * (x - 1).sign()),
        torch.tensor([1e-4, 2, 3]),
    ),
    "a wide sweep": (
        kernel(torch.exp, lambda g, x: g * x.exp() * (x > 0)),
        torch.linspace(-5, 25, 100),
    ),
    "a faint input": (
        kernel(lambda x, y: x + 1e-6 * y, lambda g, x, y: (g, 1.01e-6 * g)),
        *randn(2, 50),
    ),
    "a faint output": (
        kernel(lambda x: (x[:25] * 1e9, x[25:].sin()), lambda a, b, x: torch.cat([a * 1e9, b])),
        randn(50),
    ),
}


@pytest.mark.parametrize("name", DROWNED)
def test_large_values_hide_no_fault_among_the_small(name):
    finds(of(*DROWNED[name]), FD, ("backward", ""))


@pytest.mark.parametrize(
    "function", [torch.exp, torch.tanh, torch.sigmoid, F.gelu, F.softplus, F.mish, torch.erfc]
)
def test_a_wide_sweep_of_a_right_operator_is_quiet(function):
    quiet(of(function, torch.linspace(-30, 30, 200)), FD)
    quiet(of(lambda x: function(masked(x).log_softmax(-1)), randn(8, 16)), FD)


def test_a_movement_that_the_results_round_away_is_no_fault():
    with versions.switches_thawed():
        (op,) = [op for op in operators.operators() if op.name.endswith("dot_product_attention")]
    for _, sample in operators.samples_of(op, 8):
        quiet(operators.as_case(op, sample, False), FD)


def test_the_gradients_at_a_tie_must_add_up():
    ties = randn(8, 16).round()
    to_each = kernel(
        lambda x: x.amax(-1, keepdim=True), lambda g, x: g * (x == x.amax(-1, keepdim=True))
    )
    assert "ties" in str(finds(of(to_each, ties), FD, ("backward", "")))
    to_both = kernel(torch.maximum, lambda g, x, y: (g * (x >= y), g * (y >= x)))
    finds(of(to_both, *ties.chunk(2)), FD, ("backward", ""))
    quiet(of(torch.amax, ties, -1), FD)
    quiet(of(torch.maximum, *ties.chunk(2)), FD)


@pytest.mark.parametrize("function", [torch.linalg.cholesky, torch.linalg.eigvalsh])
def test_a_symmetric_matrix_stays_symmetric(function):
    matrix = randn(5, 5) @ randn(5, 5).T + torch.eye(5)
    assert "kept symmetric" in str(quiet(of(function, matrix), FD))
    finds(of(with_backward(function, a_thousandth), matrix), FD, ("backward", ""))


def test_a_jump_that_is_finer_than_any_step_is_no_fault():
    quiet(of(F.normalize, randn(4, 8) * torch.arange(4)[:, None]), FD)


def test_a_module_that_gets_only_zero_gradients_is_named():
    gated = edited(case(optimizer=None), wrap("a", lambda plain, x: x + 0 * plain(x)))
    assert "only zero gradients reach a." in str(quiet(gated, FD, steps=1))
