"""PyTorch cases under export, onnxruntime and a list of FX passes."""

import operator

import pytest
import torch
from helpers import (
    Apply,
    case,
    edited,
    finds,
    fn,
    images,
    inference,
    net,
    quiet,
    seq,
    setting,
    undecided,
    vectors,
)
from torch import nn
from torch.fx.experimental.optimization import fuse

import twinrun


def convolutions():
    norm = nn.BatchNorm2d(8)
    norm.running_mean.normal_()
    return seq(conv=nn.Conv2d(3, 8, 3), norm=norm, act=nn.ReLU(), pool=nn.AvgPool2d(2))


@pytest.mark.parametrize("variant", ["export", "onnxruntime", "onnxruntime:disable,dynamic=true"])
def test_a_healthy_model_is_quiet(variant):
    def batch(step):
        return torch.randn(3 + step, 8), torch.randint(4, (3 + step,))

    report = quiet(case(model=lambda: seq(net=net(), drop=nn.Dropout()), batch=batch), variant)
    assert ("backward" in report.coverage.phases) == (variant == "export")


@pytest.mark.parametrize("variant", ["export", "onnxruntime"])
def test_keywords_numbers_and_nested_outputs(variant):
    def forward(self, x, scale, unused=None):
        y = self.fc(x) * scale
        return {"y": y, "more": (y, y.argmax(-1)), "nothing": None}

    def batch(step):
        return {"x": torch.randn(6, 8), "scale": 1.5 + step, "unused": torch.ones(2)}, None

    quiet(inference(model=lambda: Apply(forward, fc=nn.Linear(8, 4)), batch=batch), variant)


@pytest.mark.parametrize("variant", ["export", "onnxruntime"])
def test_what_cannot_be_exported_is_inconclusive(variant):
    branching = inference(model=lambda: fn(lambda x: x if x.sum() > 0 else -x))
    assert "data-dependent" in undecided(branching, variant, "does not support").reason


@pytest.mark.parametrize("variant", ["export", "onnxruntime"])
def test_a_fault_of_the_capture_is_placed(variant):
    two_faced = fn(lambda x: x * (1.01 if torch.compiler.is_exporting() else 1))
    base = inference(model=lambda: seq(net=net(), outer=seq(fc=nn.Linear(4, 4), odd=two_faced)))
    assert not finds(base, variant, ("forward", "outer.odd")).findings[0].passes


@pytest.mark.slow
def test_a_fault_of_the_runtimes_optimizer_in_the_users_names():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.shift = nn.Parameter(torch.rand(6)), nn.Parameter(torch.rand(6))

        def forward(self, x):
            centred = x - x.mean(-1)
            return centred / (centred.pow(2).mean(-1) + 1e-5).sqrt() * self.gain + self.shift

    base = inference(model=lambda: seq(a=nn.Linear(8, 6), norm=Norm(), head=nn.Linear(6, 4)))
    report = finds(base, "onnxruntime", ("forward", "norm"))
    passes = report.findings[0].passes
    assert passes and all("LayerNormFusion" in name for name in passes)
    quiet(base, "onnxruntime" + "".join(f",off={name}" for name in passes))


def test_against_a_file_that_was_exported_elsewhere(tmp_path):
    base, path = inference(), tmp_path / "net.onnx"
    torch.manual_seed(0)
    torch.onnx.export(net().eval(), vectors(0)[:1], path, verbose=False)
    quiet(base, path)
    finds(edited(base, setting("a.act", approximate="tanh")), path, ("forward", "a.act"))
    with pytest.raises(twinrun.UsageError, match="does not fit"):
        twinrun.compare(inference(batch=lambda step: (torch.randn(3, 8), None)), path)


def tidy(graph):
    graph.graph.eliminate_dead_code()


def swap_terms(graph):
    for node in graph.graph.find_nodes(op="call_function", target=operator.add):
        node.args = node.args[::-1]
    return graph


def inline_gelu(graph):
    for node in graph.graph.find_nodes(op="call_module", target="a.act"):
        node.op, node.target = "call_function", nn.functional.gelu


def fast_gelu(graph):
    for node in graph.graph.nodes:
        if node.op == "call_module" and node.target == "b.act":
            graph.get_submodule("b.act").approximate = "tanh"


def spell_gelu(graph):
    for node in graph.graph.find_nodes(op="call_function", target=nn.functional.gelu):
        node.target = gelu_by_erf


def gelu_by_erf(x):
    return x * (1 + torch.erf(x * 0.5**0.5)) / 2


HEALTHY = [tidy, swap_terms, inline_gelu, spell_gelu, tidy]


def plain_net():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.fc, self.act = nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()

        def forward(self, x):
            return x + self.act(self.fc(self.norm(x)))

    return seq(a=Block(), b=Block(), head=nn.Linear(8, 4))


def test_a_bad_pass_among_six_is_named():
    base = case(model=plain_net)
    assert "swap_terms, inline_gelu, spell_gelu" in str(quiet(base, HEALTHY))
    report = finds(base, [*HEALTHY[:3], fast_gelu, *HEALTHY[3:]], ("forward", "b.act"))
    assert report.findings[0].passes == ("fast_gelu",)


def test_a_pass_that_changes_an_eps_is_found_in_float64():
    def smaller_eps(graph):
        for name, module in graph.named_modules():
            if name == "b.norm":
                module.eps = 9.9e-6

    finds(case(model=plain_net), [swap_terms, smaller_eps], ("forward", "b.norm"))


def test_a_pass_that_folds_weights():
    assert quiet(inference(model=convolutions, batch=images), [fuse]).verdict == "rounding"


def test_passes_that_change_nothing_are_inconclusive():
    undecided(case(model=plain_net), [tidy], "no pass of the list changed")


def test_a_pass_that_raises_is_named():
    def broken(graph):
        raise KeyError("no such node")

    report = twinrun.compare(case(model=plain_net), [swap_terms, broken])
    assert report.findings[0].passes == ("broken",) and "no such node" in str(report)
    with pytest.raises(twinrun.UsageError, match="returned a str"):
        twinrun.compare(case(model=plain_net), [lambda graph: "done"])


@pytest.mark.parametrize("way", ["export", "compile:eager", "onnxruntime"])
def test_passes_on_another_graph(way):
    def drop_gelu(graph):
        for node in graph.graph.node if way == "onnxruntime" else ():
            if node.op_type == "Gelu":
                node.op_type = "Relu"
                node.ClearField("attribute")
        for node in () if way == "onnxruntime" else graph.graph.nodes:
            if "gelu" in str(node.target):
                node.target, node.kwargs = torch.relu, {}

    report = finds(inference(model=plain_net), [way, drop_gelu], ("forward", "a.act"))
    assert report.findings[0].passes == ("drop_gelu",)


PASSES = """
def harmless(graph):
    pass

def no_tanh(graph):
    for name, module in list(graph.named_children()):
        if isinstance(module, nn.Tanh):
            setattr(graph, name, nn.Softsign())

passes = [harmless, no_tanh]
"""


def test_passes_from_the_command_line(cli, write, tmp_path):
    write("case.py", PASSES)
    assert cli("passes", "case.py", "passes").stdout.splitlines()[:2] == [
        "  harmless  your own",
        "* no_tanh   your own",
    ]
    done = cli("check", "case.py", "--against", "passes", "--dot", "g.dot", "--repro", "out")
    assert done.returncode == 1 and "was run and fails" in done.stdout
    before, after = (tmp_path / "g.dot").read_text().split("cluster_after")
    assert "CULPRIT\\nTanh" in before and "CULPRIT\\nSoftsign" in after
    assert cli("check", "case.py", "--against", "passes,off=no_tanh").returncode == 0
    assert "no pass 'tanh'" in cli("check", "case.py", "--against", "passes,off=tanh").stderr
    assert "has no list 'mine'" in cli("check", "case.py", "--against", "passes:mine").stderr
    assert "not an empty folder" in cli("check", "case.py", "--repro", "out").stderr


def test_a_folded_refactor_is_judged_by_its_outputs():
    base = inference(model=convolutions, batch=images)

    def folded(eps):
        model = convolutions().eval()
        model.norm.eps = eps
        model.conv = nn.utils.fuse_conv_bn_eval(model.conv, model.norm)
        del model.norm
        return model

    assert "taken as converted" in str(
        quiet(base, inference(model=lambda: folded(1e-5), batch=images))
    )
    assert twinrun.compare(base, inference(model=lambda: folded(1e-4), batch=images)).findings


@pytest.mark.slow
def test_onnx_loses_a_buffers_update():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(6, 8))

        def forward(self, x):
            return self.total.add_(x) * 2

    base = inference(model=lambda: seq(fc=nn.Linear(8, 8), memory=Total()))
    quiet(base, "export")
    finds(base, "onnxruntime", ("state", "memory"))


def test_onnx_cannot_share_draws():
    noisy = inference(model=lambda: fn(lambda x: x + torch.randn_like(x)))
    undecided(noisy, "onnxruntime", "draws random numbers")


def test_frozen_python_state_is_not_blamed_on_a_child():
    def forward(self, x):
        self.calls = vars(self).get("calls", 0) + 1
        return self.fc(x) * self.calls

    counting = inference(model=lambda: Apply(forward, fc=nn.Linear(8, 4)))
    (finding,) = twinrun.compare(counting, "export").findings
    assert finding.where in ("", None) and "Python state" in str(finding)
