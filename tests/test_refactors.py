"""Refactors that keep the function are quiet, and a bug among them is still placed."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import (
    Apply,
    block,
    body,
    case,
    edited,
    finds,
    fn,
    net,
    quiet,
    scale_gradient,
    seq,
    setting,
    split_matmuls,
    wrap,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import twinrun

BASE = case()


def renamed():
    def layer():
        def forward(self, x):
            return x + self.mlp(self.ln(x))

        mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        return Apply(forward, mlp=mlp, ln=nn.LayerNorm(16))

    return seq(
        first=nn.Linear(8, 16), layers=nn.Sequential(layer(), layer()), last=nn.Linear(16, 4)
    )


def test_renamed_modules_are_matched():
    report = quiet(BASE, edited(case(model=renamed), split_matmuls))
    assert report.coverage.unmatched == tuple(
        f"candidate: {path}" for path in ("layers", "layers.0.mlp", "layers.1.mlp")
    )
    broken = edited(
        case(model=renamed),
        setting("layers.1.ln", eps=1e-6),
        setting("layers.0.mlp.1", approximate="tanh"),
    )
    report = finds(BASE, broken, ("forward", "a.act"), ("forward", "b.norm"))
    assert "in the candidate it is layers.1.ln" in str(report)
    finds(broken, BASE, ("forward", "layers.0.mlp.1"), ("forward", "layers.1.ln"))


def test_a_wrapped_model():
    wrapped = case(model=lambda: Apply(lambda self, x: self.module(x), module=net()))
    assert quiet(BASE, wrapped).verdict == "identical"
    finds(BASE, edited(wrapped, setting("module.a.norm", eps=1e-6)), ("forward", "a.norm"))
    finds(edited(wrapped, setting("module.a.norm", eps=1e-6)), BASE, ("forward", "module.a.norm"))


def test_a_wrapped_layer():
    def enclose(model):
        model.a.up = seq(base=model.a.up, drop=nn.Identity())

    assert quiet(BASE, edited(BASE, enclose)).verdict == "identical"


def test_an_inserted_layer_shifts_the_numbers():
    def model(*extra):
        layers = [m for _ in range(3) for m in (nn.Linear(8, 8), nn.LayerNorm(8))]
        return nn.Sequential(*extra, *layers)

    shifted = case(model=lambda: model(nn.Identity(), nn.Flatten()))
    quiet(case(model=model), shifted)
    finds(case(model=model), edited(shifted, setting("5", eps=1e-3)), ("forward", "3"))


def test_a_dropped_layer():
    def model(*middle):
        return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 4))

    finds(case(model=lambda: model(nn.Tanh())), case(model=model), ("forward", ""))


def attention(fused, eps=1e-5):
    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1) if fused else (self.q(x), self.k(x), self.v(x))
        return self.out(self.norm((q @ k.T).softmax(-1) @ v))

    parts = {name: nn.Linear(8, 8) for name in "qkv"}
    rest = {"norm": nn.LayerNorm(8, eps), "out": nn.Linear(8, 4)}
    if fused:
        whole = nn.Linear(8, 24)
        whole.weight.data = torch.cat([part.weight.data for part in parts.values()])
        whole.bias.data = torch.cat([part.bias.data for part in parts.values()])
        parts = {"qkv": whole}
    return Apply(forward, **parts, **rest)


@pytest.mark.parametrize("fused", [False, True])
def test_fused_and_split_projections(fused):
    base = case(model=partial(attention, not fused))
    quiet(base, edited(case(model=partial(attention, fused)), split_matmuls), steps=3)
    finds(base, case(model=partial(attention, fused, 1e-6)), ("forward", "norm"))


@pytest.mark.parametrize("width", [8, 12])
def test_a_weight_stored_transposed(width):
    class Turned(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.weight, self.bias = nn.Parameter(layer.weight.data.T.contiguous()), layer.bias

        def forward(self, x):
            return x @ self.weight + self.bias

    base = case(model=lambda: seq(a=nn.Linear(8, width), head=nn.Linear(width, 4)))
    quiet(base, edited(base, lambda model: setattr(model, "a", Turned(model.a))), steps=3)


def test_an_explicit_map():
    def model(first, second, eps=1e-5):
        norms = {first: nn.LayerNorm(8), second: nn.LayerNorm(8, eps)}

        def forward(s, x):
            return s.head(getattr(s, second)(s.mid(getattr(s, first)(x))))

        return Apply(forward, **norms, mid=nn.Linear(8, 8), head=nn.Linear(8, 4))

    base, swapped = case(model=partial(model, "a", "b")), case(model=partial(model, "b", "a"))
    assert twinrun.compare(base, swapped).verdict == "diverged"
    assert quiet(base, swapped, mapping={"a": "b", "b": "a"}).verdict == "identical"
    broken = case(model=partial(model, "b", "a", 1e-3))
    finds(base, broken, ("forward", "b"), mapping={"a": "b", "b": "a"})
    with pytest.raises(twinrun.UsageError, match=r"'hed', which is no module.*Did you mean 'head'"):
        twinrun.compare(base, swapped, mapping={"hed": "head"})


def moved(self, x):
    return x + self.down(self.act(self.up(self.norm(x))) * 2) - self.down.bias


def moved_further(self, x):
    return x + 2 * (self.down(self.act(self.up(self.norm(x)))) - self.down.bias)


def test_a_moved_factor_is_a_note():
    report = quiet(edited(BASE, body("a", moved)), edited(BASE, body("a", moved_further)))
    assert any(note.endswith("same outputs and gradients: a") for note in report.notes)


@pytest.mark.parametrize("where", ["a.norm", "b.norm"])
def test_a_bug_beside_a_moved_factor(where):
    broken = edited(BASE, body("a", moved_further), setting(where, eps=1e-6))
    finds(edited(BASE, body("a", moved)), broken, ("forward", where))


def test_a_bug_in_a_module_and_another_in_its_child():
    def forward(s, x):
        return x * 1.001 + s.down(s.act(s.up(s.norm(x))))

    broken = edited(BASE, body("a", forward), setting("a.norm", eps=1e-6))
    finds(BASE, broken, ("forward", "a.norm"), ("forward", "a"))


def test_a_factor_moved_into_a_child():
    base = edited(BASE, body("a", lambda s, x: x + s.down(s.act(s.up(s.norm(x)) * 3))))
    quiet(base, edited(BASE, wrap("a.up", lambda old, x: old(x) * 3)))


def test_a_child_replaced_by_a_function():
    inline = body(
        "a", lambda s, x: x + F.linear(F.gelu(s.up(s.norm(x))), s.down.weight, s.down.bias)
    )
    quiet(BASE, edited(BASE, inline, split_matmuls))
    wrong = body(
        "a", lambda s, x: x + F.linear(F.silu(s.up(s.norm(x))), s.down.weight, s.down.bias)
    )
    finds(BASE, edited(BASE, wrong), ("forward", "a"))


def test_another_shape_at_an_inner_boundary():
    folded = body("a", lambda s, x: x + s.down(s.act(s.up(s.norm(x).view(2, 3, 16)))).view(6, 16))
    assert quiet(BASE, edited(BASE, folded, split_matmuls)).coverage.skipped_tensors


def test_a_harmless_in_place_activation():
    def model(inplace):
        return seq(a=nn.Linear(8, 16), act=nn.ReLU(inplace), head=nn.Linear(16, 4))

    for first in (False, True):
        cases = case(model=partial(model, first)), case(model=partial(model, not first))
        assert quiet(*cases).verdict == "identical"


def test_a_constant_cut_short_is_rounding():
    def gelu(root):
        return wrap("a.act", lambda old, x: 0.5 * x * (1 + torch.erf(x * root)))

    quiet(BASE, edited(BASE, gelu(0.70710678)))
    finds(BASE, edited(BASE, gelu(0.7071)), ("forward", "a.act"))


def test_a_table_made_ahead_of_time_is_rounding():
    def table():
        return (torch.arange(8) / 3).exp()

    def model(ahead):
        scale = Apply(lambda s, x: x * (1 / s.table) if ahead else x / table())
        if ahead:
            scale.register_buffer("table", table(), persistent=False)
        return seq(a=nn.Linear(8, 8), scale=scale, head=nn.Linear(8, 4))

    quiet(case(model=partial(model, False)), case(model=partial(model, True)))
    quiet(case(model=partial(model, True)), case(model=partial(model, False)))


def test_a_cache_filled_on_first_use():
    def forward(self, x):
        if getattr(self, "cache", None) is None:
            self.cache = torch.arange(8).div(3).cos()
        return x * self.cache

    base = case(model=lambda: seq(a=nn.Linear(8, 8), scale=Apply(forward), head=nn.Linear(8, 4)))
    quiet(base, edited(base, split_matmuls), steps=3)


def test_state_carried_in_a_plain_attribute():
    def model(decay):
        def forward(self, x):
            y = (F.linear(x, self.a.weight) if decay == 0.5 else self.a(x)) + getattr(self, "h", 0)
            self.h = y.detach() * decay
            return y

        return Apply(forward, a=nn.Linear(8, 4, bias=False))

    base = case(model=partial(model, 0.9))
    quiet(base, edited(base, split_matmuls), steps=3)
    assert finds(base, case(model=partial(model, 0.91)), ("forward", "")).findings[0].step == 1


def two_dropouts(order, rate=0.3):
    def forward(self, x):
        parts = {name: getattr(self, f"drop_{name}")(getattr(self, name)(x)) for name in order}
        return parts["a"] - parts["b"]

    layers = {"a": nn.Linear(8, 4), "b": nn.Linear(8, 4)}
    return Apply(forward, **layers, drop_a=nn.Dropout(rate), drop_b=nn.Dropout(0.3))


def test_dropouts_in_another_order_get_the_same_masks():
    report = quiet(case(model=partial(two_dropouts, "ab")), case(model=partial(two_dropouts, "ba")))
    assert any("another order" in note for note in report.notes)


def test_a_lost_dropout_does_not_blame_the_next():
    base = case(model=partial(two_dropouts, "ab"))
    finds(base, case(model=partial(two_dropouts, "ab", 0.0)), ("forward", "drop_a"))


def test_a_model_that_reseeds_is_not_mended():
    def reseeding(old, x):
        torch.manual_seed(0)
        return old(x)

    base = case(model=partial(two_dropouts, "ab"))
    finds(base, edited(base, wrap("drop_b", reseeding)), ("forward", "drop_b"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_shared_block_with_dropout(reentrant):
    def model(run, **options):
        def forward(self, x):
            x = self.embed(x)
            for _ in range(3):
                x = run(self.block, x, **options)
            return x

        return Apply(
            forward, embed=nn.Linear(8, 16), block=seq(inner=block(), drop=nn.Dropout(0.2))
        )

    base = case(model=partial(model, lambda module, x: module(x)))
    recomputed = partial(model, checkpoint, use_reentrant=reentrant)
    quiet(base, edited(case(model=recomputed), split_matmuls))
    quiet(case(model=recomputed), edited(base, split_matmuls))
    finds(
        base, case(model=partial(recomputed, preserve_rng_state=False)), ("backward", "block.drop")
    )


def test_a_flipped_relu_is_no_bug():
    def model(split):
        def forward(self, x):
            w = self.w.weight
            y = (
                F.linear(x[:, 32:], w[:, 32:]) + F.linear(x[:, :32], w[:, :32])
                if split
                else F.linear(x, w)
            )
            return (y - self.edge).relu()

        layer = Apply(forward, w=nn.Linear(64, 64, bias=False))
        # The threshold sits on one output, between where the two ways of summing put it.
        w, exact = layer.w.weight.data, X.double() @ layer.w.weight.data.double().T
        ways = F.linear(X, w), F.linear(X[:, 32:], w[:, 32:]) + F.linear(X[:, :32], w[:, :32])
        at = ((ways[0] < ways[1]) & (exact < ways[0])).nonzero()[0]
        layer.register_buffer("edge", ways[0][at[0], at[1]].clone())
        return seq(layer=layer, head=nn.Linear(64, 4))

    X = torch.randn(6, 64, generator=torch.Generator().manual_seed(1))

    def batch(step):
        return (X, torch.arange(6) % 4)

    cases = [case(model=partial(model, split), batch=batch) for split in (False, True)]
    gradients = []
    for each in cases:
        torch.manual_seed(0)
        built = each.model()
        built(X).sum().backward()
        gradients.append(built.layer.w.weight.grad)
    assert (gradients[0] - gradients[1]).abs().max() > 1e-3
    quiet(*cases, steps=1)


def test_inputs_of_every_form():
    def model():
        def forward(s, a, b, scale=1.0, names=()):
            return {"y": s.one(a) + s.two(b) * scale * len(names)}

        return Apply(forward, one=nn.Linear(8, 4), two=nn.Embedding(5, 4, sparse=True))

    def pieces():
        return torch.randn(6, 8), torch.randint(5, (6,)), 0.5, ["x", "y"]

    common = {
        "model": model,
        "loss": lambda output, target: F.cross_entropy(output["y"], target["label"]),
        "optimizer": lambda params: torch.optim.SGD(params, lr=0.1),
    }

    def label():
        return {"label": torch.randint(4, (6,))}

    positional = case(batch=lambda step: (pieces(), label()), **common)
    keywords = case(
        batch=lambda step: (
            dict(zip(("a", "b", "scale", "names"), pieces(), strict=True)),
            label(),
        ),
        **common,
    )
    quiet(positional, edited(keywords, split_matmuls))
    finds(
        keywords,
        edited(keywords, wrap("two", lambda old, x: scale_gradient(old(x), 2))),
        ("backward", "two"),
    )


def test_a_module_that_adds_to_its_callers_list():
    def root(self, x):
        found = [self.a(x)]
        self.grow(found)
        return found[0] + found[1]

    def grow():
        return Apply(lambda self, found: found.append(self.b(found[0])), b=nn.Linear(4, 4))

    base = case(model=lambda: Apply(root, a=nn.Linear(8, 4), grow=grow()))
    quiet(base, edited(base, split_matmuls))
    finds(base, edited(base, wrap("grow.b", lambda old, x: old(x) * 1.01)), ("forward", "grow.b"))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        lambda: Apply(lambda s, x: s.rnn(x)[0], rnn=nn.GRU(8, 8, 2, dropout=0.2)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        lambda: nn.LazyLinear(8),
        lambda: nn.RMSNorm(8),
        lambda: nn.RReLU(),
        lambda: fn(lambda x: torch.fft.irfft(torch.fft.rfft(x) * 1j)),
        lambda: seq(a=fn(torch.fft.rfft), b=nn.Linear(5, 8, dtype=torch.cfloat), c=fn(torch.abs)),
        lambda: fn(lambda x: x + torch.randn_like(x) * x.exp() + torch.rand(8)),
        lambda: fn(lambda x: x[torch.randperm(6)] * torch.multinomial(x.softmax(-1), 1)),
        lambda: fn(lambda x: F.gumbel_softmax(x, hard=True)),
        lambda: fn(lambda x: x.float().softmax(-1, dtype=torch.float32) + torch.finfo(x.dtype).eps),
        lambda: Apply(lambda s, x: torch.vmap(s.a)(x), a=nn.Linear(8, 8)),
        lambda: fn(lambda x: x * torch.from_numpy(x.detach().numpy().astype("float32"))),
        lambda: fn(lambda x: torch.cat([x, x[:, :0]], 1) * math.pi),
    ],
)
def test_layers_of_many_kinds(layer):
    base = case(model=lambda: seq(a=nn.Linear(8, 8), layer=layer(), head=nn.Linear(8, 4)))
    quiet(base, edited(base, split_matmuls))
    broken = edited(base, split_matmuls, wrap("head", lambda old, x: old(x) * 1.00001))
    finds(base, broken, ("forward", "head"), steps=1)


def test_a_case_in_eval_mode_can_still_train():
    base = case(model=lambda: seq(a=nn.Linear(8, 4), drop=nn.Dropout(0.5)))
    finds(base, replace(base, mode="eval"), ("forward", "drop"))
    quiet(replace(base, mode="eval"), edited(replace(base, mode="eval"), setting("drop", p=0.1)))


@pytest.mark.parametrize(
    ("builtin", "written"),
    [
        (F.hardsigmoid, lambda x: F.relu6(x + 3) / 6),
        (F.softplus, lambda x: torch.logaddexp(x, torch.zeros_like(x))),
    ],
)
def test_kernels_that_are_no_better_in_float64(builtin, written):
    def using(f):
        return case(model=lambda: seq(a=nn.Linear(8, 64), f=fn(lambda x: f(x * 15))))

    quiet(using(builtin), using(written))


def projections(joined, scale=0.5):
    """Attention with q, k and v apart, joined in one layer, or inside PyTorch's own."""
    stock = nn.MultiheadAttention(8, 1)
    if joined == "stock":
        return seq(attention=Apply(lambda self, x: self.mha(x, x, x)[0], mha=stock))

    def linear(weight):
        layer = nn.Linear(*weight.shape[::-1])
        layer.weight.data, layer.bias.data = weight.detach().clone(), torch.zeros(len(weight))
        return layer

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1) if joined else (self.q(x), self.k(x), self.v(x))
        return self.out((q @ k.T * scale).softmax(-1) @ v)

    weights = dict(zip("qkv", stock.in_proj_weight.chunk(3), strict=True))
    weights = {"qkv": stock.in_proj_weight} if joined else weights
    layers = {name: linear(weight) for name, weight in weights.items()}
    return seq(attention=Apply(forward, **layers, out=linear(stock.out_proj.weight)))


def test_a_bug_beside_joined_layers_is_not_blamed_on_them():
    apart = case(model=lambda: projections(False))
    finds(apart, case(model=lambda: projections(True, 0.51)), ("forward", "attention"))


def test_stock_attention_against_separate_projections():
    quiet(case(model=lambda: projections("stock")), case(model=lambda: projections(False, 8**-0.5)))


def test_weights_that_share_memory_by_mistake():
    def copy(model):
        model.b.up.weight.data = model.a.up.weight.data.clone()

    def alias(model):
        model.b.up.weight.data = model.a.up.weight.data

    report = twinrun.compare(edited(case(), copy), edited(case(), alias))
    assert (report.findings[0].phase, report.findings[0].where) == ("state", "b.up")
    assert all(finding.phase != "forward" for finding in report.findings)
    quiet(edited(case(), alias), "fused-optimizer")


def with_loss(inside, used, smoothing=0.0, gradient=1.0, factor=1.0):
    """A model that can compute its own loss, as Hugging Face's do when they are given labels."""

    def forward(self, x, labels):
        logits = self.body(x) * factor
        return {"logits": logits} | ({"loss": F.cross_entropy(logits, labels)} if inside else {})

    def batch(step):
        labels = torch.randint(4, (6,))
        return (torch.randn(6, 8), labels), labels

    def loss(output, target):
        logits = output["logits"].detach().lerp(output["logits"], gradient)
        return (
            output["loss"] if used else F.cross_entropy(logits, target, label_smoothing=smoothing)
        )

    return case(model=lambda: Apply(forward, body=net()), batch=batch, loss=loss)


@pytest.mark.parametrize("still_inside", [False, True])
def test_a_loss_that_moves_out_of_the_model(still_inside):
    inside, outside = with_loss(True, True), partial(with_loss, still_inside, False)
    quiet(inside, edited(outside(), split_matmuls))
    quiet(outside(), edited(inside, split_matmuls))
    finds(inside, outside(smoothing=0.01), ("loss", None))
    finds(inside, outside(gradient=0.99), ("backward", ""))
    finds(outside(factor=1.01), inside, ("forward", ""))


@pytest.mark.parametrize("result", [lambda loss, logits: (loss, logits), lambda loss, _: (loss,)])
def test_a_loss_takes_the_place_of_the_logits(result):
    def inside(self, x, labels):
        return result(F.cross_entropy(logits := self.body(x), labels), logits)

    def made(forward, loss):
        return replace(with_loss(True, True), model=lambda: Apply(forward, body=net()), loss=loss)

    first = made(inside, lambda output, _: output[0])
    second = made(lambda self, x, _: (self.body(x),), lambda z, y: F.cross_entropy(z[0], y))
    quiet(first, second)
    quiet(second, first)
    finds(first, replace(second, loss=lambda z, y: F.cross_entropy(z[0] / 2, y)), ("loss", None))


def test_a_running_mean_that_is_zero_but_for_rounding():
    def adding_in_float32(bias):
        def forward(norm, x):
            mean = x.permute(1, 3, 2, 0).flatten(1).mean(1) + bias * (x.dtype == torch.float32)
            old, output = norm.running_mean.clone(), nn.BatchNorm2d.forward(norm, x)
            norm.running_mean.data.copy_(0.9 * old + 0.1 * mean.detach())
            return output

        kind = type("BatchNorm2d", (nn.BatchNorm2d,), {"forward": forward})
        return edited(base, lambda model: setattr(model.second, "__class__", kind))

    def model():
        layers = {"first": nn.BatchNorm2d(3), "mix": nn.Conv2d(3, 16, 1, bias=False)}
        return seq(**layers, second=nn.BatchNorm2d(16), flat=nn.Flatten(), head=nn.Linear(256, 4))

    base = case(model=model, batch=lambda step: (torch.randn(8, 3, 4, 4), torch.randint(4, (8,))))
    quiet(base, adding_in_float32(0))
    finds(base, adding_in_float32(1e-4), ("state", "second"))
