"""An eps or a form of GELU that differs in a graph, by less than rounding shows."""

import math

import numpy as np
import onnx
import pytest
import torch
from graphing import backend, exported, half, small
from helpers import Apply, case, finds, fn, inference, quiet, seq
from onnxruntime.transformers.optimizer import optimize_model
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as F

import twinrun
from twinrun._judge.rounded import is_same_number
from twinrun._judge.verdict import ONLY_ROUNDING, SAME_MATHEMATICS

LOUD = 1e4  # at this size of the activations, no eps shows even in float64


def rms(eps, x):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


NORMS = {
    "layer": lambda eps: nn.LayerNorm(8, eps),
    "rms": lambda eps: nn.RMSNorm(8, eps),
    "by hand": lambda eps: fn(lambda x: rms(eps, x)),
    "group": lambda eps: nn.GroupNorm(2, 4, eps),
    "instance": lambda eps: nn.InstanceNorm1d(4, eps),
    "batch": lambda eps: loud_batch_norm(eps),
    "normalize": lambda eps: fn(lambda x: F.normalize(x, dim=-1, eps=eps)),
}


def loud_batch_norm(eps):
    norm = nn.BatchNorm1d(4, eps)
    norm.running_var.fill_(LOUD**2)
    return norm


def normed(kind="layer", eps=2e-5, act=nn.Tanh):
    torch.manual_seed(0)
    layers = {"fc": nn.Linear(8, 8), "norm": NORMS[kind](eps), "act": act()}
    return seq(**layers, last=nn.LayerNorm(8), head=nn.Linear(8, 4))


def loud(step):
    return torch.randn(3, 4, 8) * LOUD, torch.randn(3, 4, 4)


def replacing(old, new):
    def edit(graph, inputs=None):
        def change(value):
            return new if isinstance(value, float) and value == old else value

        for node in getattr(graph, "graph", graph).nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), change)
        if isinstance(graph, torch.fx.GraphModule):
            graph.recompile()
            return graph

    return edit


def settings(report):
    return [text for finding in report.findings for text in finding.settings]


@pytest.mark.parametrize("kind", NORMS)
def test_a_backend_that_changes_an_eps(kind):
    base = case(model=lambda: normed(kind), batch=loud, loss=F.mse_loss)
    report = finds(base, backend(replacing(2e-5, 3e-5)), ("forward", "norm"), steps=1)
    assert settings(report) == ["eps 2e-05 -> 3e-05"] and "float64" not in str(report)


def test_a_backend_below_autograd_and_a_pass_on_an_export():
    base = inference(model=normed, batch=loud)
    finds(base, backend(aot_autograd(fw_compiler=replacing(2e-5, 0.0))), ("forward", "norm"))
    report = finds(base, ["export", replacing(2e-5, 3e-5)], ("forward", "norm"))
    assert report.findings[0].passes == ("edit",)
    quiet(base, ["export", replacing(2e-5, 3e-5)], ignore=["norm"])


def test_inductors_own_graph_is_read():
    base = inference(model=lambda: seq(a=nn.LayerNorm(8), b=nn.LayerNorm(8, 2e-5)), batch=loud)
    with torch._inductor.config.patch(post_grad_custom_post_pass=replacing(1e-5, 1.000001e-5)):
        report = finds(base, "compile", ("forward", "a"), steps=1)
    assert report.findings[0].passes == ("post_grad_passes.post_grad_custom_post_pass",)


def test_a_gelu_that_is_replaced_where_it_is_nearly_linear():
    def written_out(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=F.gelu):
            node.target, node.kwargs = form, {}
        graph.recompile()
        return graph

    def by_tanh(x):
        return x * torch.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x))

    def by_erf(x):
        return x * (1 + torch.erf(x / 2**0.5)) / 2

    base = inference(model=lambda: seq(up=fn(lambda x: x.abs() + 9), act=nn.GELU()))
    form = by_tanh
    assert settings(finds(base, backend(written_out), ("forward", "act"))) == ["GELU erf -> tanh"]
    form = by_erf
    quiet(base, backend(written_out))


@pytest.mark.parametrize(
    ("kind", "opset"), [*((kind, 14) for kind in NORMS if kind != "rms"), ("layer", 17)]
)
def test_a_file_with_another_eps(tmp_path, kind, opset):
    good, bad = (
        exported(normed(kind, eps), loud(0)[0], tmp_path / f"{eps}.onnx", opset_version=opset)
        for eps in (2e-5, 3e-5)
    )
    base = inference(model=lambda: normed(kind), batch=loud)
    quiet(base, good, steps=1)
    assert settings(finds(base, f"{bad}+onnxruntime", ("forward", "norm"))) == [
        "eps 2e-05 -> 3e-05"
    ]
    (finding,) = twinrun.compare(good, bad, inputs={"x": loud(0)[0].numpy()}).findings
    assert finding.where.startswith("/norm/")


@pytest.mark.parametrize("opset", [14, pytest.param(20, marks=pytest.mark.slow)])
def test_float16_files(tmp_path, opset):
    def save(name, **changes):
        model = normed(**{"eps": 1e-12, "act": nn.GELU} | changes)
        return exported(model, torch.randn(3, 4, 8), tmp_path / name, opset_version=opset)

    def batch(step):
        return torch.randn(3, 4, 8), None

    good, base = (
        save("a.onnx"),
        inference(model=lambda: normed(eps=1e-12, act=nn.GELU), batch=batch),
    )
    assert quiet(good, half(save("b.onnx"))).reason == SAME_MATHEMATICS
    assert quiet(base, tmp_path / "b.onnx").reason == ONLY_ROUNDING
    quiet(good, f"{tmp_path / 'b.onnx'}+onnxruntime")
    for place, changes in {"norm": {"eps": 1e-6}, "act": {"act": lambda: nn.GELU("tanh")}}.items():
        bad = half(save("c.onnx", **changes))
        finds(base, bad, ("forward", place))
        (finding,) = twinrun.compare(good, bad).findings
        assert finding.where.startswith(f"/{place}/")


def test_any_constant_of_a_float16_file_is_held_to_float64(tmp_path):
    body = "a = Mul(x, k)  y = {}(a)"
    good = small(tmp_path / "a.onnx", body.format("Tanh"), k=0.1)
    quiet(good, half(small(tmp_path / "b.onnx", body.format("Tanh"), k=0.1)))
    series = "a = Mul(x, k)  b = Sin(a)  y = Atan(b)"  # tanh(a), but for a**3 / 6
    finds(good, half(small(tmp_path / "c.onnx", series, k=0.1)), ("forward", "y"))


def test_the_runtimes_fused_operators(tmp_path):
    def fused(name, eps, approximate):
        torch.manual_seed(0)
        layers = {"up": nn.Linear(8, 8), "act": nn.GELU(approximate), "norm": nn.LayerNorm(8, eps)}
        model = Apply(lambda s, x: s.norm(x.tanh() * LOUD + s.act(s.up(x))), **layers)
        plain = exported(model, loud(0)[0], tmp_path / f"plain-{name}", opset_version=14)
        optimize_model(plain, opt_level=0).save_model_to_file(str(tmp_path / name))
        return model, plain, str(tmp_path / name)

    model, plain, good = fused("a.onnx", 1e-12, "none")
    kinds = {node.op_type for node in onnx.load(good).graph.node}
    assert {"SkipLayerNormalization", "BiasGelu"} <= kinds
    base, inputs = inference(model=lambda: model, batch=loud), {"x": loud(0)[0].numpy()}
    quiet(base, good)
    quiet(plain, good, inputs=inputs)
    assert "same mathematics" not in str(quiet(plain, good))
    for place, changes in {"norm": (1e-11, "none"), "act": (1e-12, "tanh")}.items():
        bad = fused("b.onnx", *changes)[2]
        finds(base, bad, ("forward", place))
        for reference in (plain, good):
            assert twinrun.compare(reference, bad, inputs=inputs).verdict == "diverged"


@pytest.mark.parametrize(
    "same",
    [
        lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 8 * 2e-5) * 8**0.5,
        lambda x: rms(2e-5 / 16, x / 4),
        lambda x: x / (2e-5 + (x * x).mean(-1, keepdim=True)) ** 0.5,
    ],
)
def test_another_eps_on_another_tensor_is_the_same_function(tmp_path, same):
    base = inference(model=lambda: nn.RMSNorm(8, 2e-5))
    quiet(base, exported(fn(same), torch.randn(6, 8), tmp_path / "a.onnx"))


def test_two_norms_that_trade_their_eps(tmp_path):
    def model(first, second):
        return seq(
            a=nn.LayerNorm(8, first), up=fn(lambda x: x * LOUD / 2), b=nn.LayerNorm(8, second)
        )

    file = exported(model(1e-6, 1e-5), loud(0)[0], tmp_path / "a.onnx")
    finds(inference(model=lambda: model(1e-5, 1e-6), batch=loud), file, ("forward", "a"))


def test_a_factor_that_is_a_little_off_and_one_that_is_merged(tmp_path):
    def model(*factors):
        return seq(scale=fn(lambda x: math.prod(factors, start=x)), flat=fn(lambda x: x + LOUD))

    base, x = inference(model=lambda: model(0.125, 0.99)), torch.randn(6, 8)
    quiet(base, exported(model(0.125 * 0.99), x, tmp_path / "a.onnx"))
    wrong = exported(model(0.124), x, tmp_path / "b.onnx")
    assert settings(finds(base, wrong, ("forward", "scale"))) == ["factor 0.12375 -> 0.124"]


def test_float16_rounding_that_a_mean_or_the_optimizer_magnifies(tmp_path):
    body = """r = Gather(w, i)  n = LayerNormalization(x, g)  a = Constant<value_ints=[1]>()
        m = ReduceMean(n, a)  y = Add(m, r)"""
    given = {"inputs": "float[N, 4] x, int64[N] i", "w": np.arange(40).reshape(10, 4) / 7}
    good, narrow = (small(tmp_path / f"{n}.onnx", body, g=np.ones(4), **given) for n in "ab")
    quiet(good, half(narrow))
    quiet(good, f"{narrow}+onnxruntime")


def test_a_threshold_that_no_value_of_the_batch_meets(tmp_path):
    body, outputs = "y = Greater(x, edge)", "bool[N, 4] y"
    files = (small(tmp_path / f"{k}.onnx", body, outputs=outputs, edge=k) for k in (0.5, 0.50001))
    finds(*files, ("forward", "y"))


def test_a_round_trip_through_float16_in_a_float32_file(tmp_path):
    trip = "a = Tanh(x)  h = Cast<to=10>(a)  b = Cast<to=1>(h)  y = Sin(b)"
    files = small(tmp_path / "a.onnx", "a = Tanh(x)  y = Sin(a)"), small(tmp_path / "b.onnx", trip)
    for pair in (files, files[::-1]):
        assert "a round trip through" in str(finds(*pair, ("forward", "y")))


def test_a_slope_that_no_value_of_the_batch_meets(tmp_path):
    body = "a = Abs(x)  y = LeakyRelu<alpha={}>(a)"
    finds(*(small(tmp_path / f"{k}.onnx", body.format(k)) for k in (0.1, 0.2)), ("forward", "y"))


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        (1e-5, float(np.float16(1e-5)), True),
        (1e-12, 0.0, True),
        (1e-12, float(np.float16(1e-7)), True),
        (1e-6, float(np.float16(1.1e-6)), False),
        (1e-12, 1e-8, False),
    ],
)
def test_only_what_the_type_cannot_hold_is_excused(a, b, same):
    assert is_same_number(a, b, [np.dtype(np.float16)]) is same
    assert not is_same_number(a, b, [np.dtype(np.float32)])


def test_only_a_test_that_ran_is_spoken_of():
    reordered = backend(lambda graph, inputs: lambda *a: [y * 3 / 3 for y in graph(*a)])
    report = quiet(inference(), reordered)
    assert report.reason == ONLY_ROUNDING and "a formula off by" not in str(report)
