"""torch.compile. Planted faults use a backend of their own, which needs no C++ compiler."""

import math
from dataclasses import replace

import engines
import graphing
import numpy as np
import pytest
import torch
from helpers import (
    Apply,
    block,
    case,
    edited,
    finds,
    fn,
    inference,
    net,
    quiet,
    seq,
    setting,
    undecided,
    vectors_in,
)
from torch import nn
from torch.nn import functional as F

import twinrun


def backend(edit):
    """A variant whose backend calls `edit(node, graph)` on each node."""

    def lower(graph, inputs):
        for node in list(graph.graph.nodes):
            edit(node, graph.graph)
        graph.recompile()
        return graph

    return graphing.backend(lower)


def swapping(old, new):
    def edit(node, graph):
        if node.target is old:
            node.target = new

    return backend(edit)


def silu_net():
    return seq(embed=nn.Linear(8, 16), a=block(), gate=nn.SiLU(), b=block(), head=nn.Linear(16, 4))


def wrong_silu(factor):
    return swapping(F.silu, lambda x, inplace: F.silu(x) * factor)


def noisy():
    layers = {"a": nn.Linear(8, 16), "norm": nn.BatchNorm1d(16), "drop": nn.Dropout(0.3)}
    return seq(**layers, noise=fn(lambda x: x + torch.randn_like(x)), head=nn.Linear(16, 4))


@pytest.mark.parametrize(
    "variant",
    ["compile", "compile,dynamic=true,optimizer=true", "compile:aot_eager+recompute+accumulate:2"],
)
def test_a_healthy_model_is_quiet(variant):
    report = quiet(case(), variant, steps=3)
    assert "compiled by" in str(report) and "update" in report.coverage.phases


def test_dropout_and_buffers():
    assert quiet(case(model=noisy), "compile").verdict == "rounding"


@pytest.mark.parametrize("variant", ["bfloat16", "autocast", "float64", "eval"])
def test_with_another_variant(variant):
    assert len(quiet(case(), f"{variant}+compile:aot_eager").coverage.evidence) == 2


@pytest.mark.parametrize("factor", [1.1, 1.00002])
def test_a_forward_fault_is_placed(factor):
    finds(inference(model=silu_net), wrong_silu(factor), ("forward", "gate"))


def test_a_fault_under_the_rounding_of_bfloat16():
    base = inference(model=lambda: silu_net().bfloat16(), batch=vectors_in(torch.bfloat16))
    assert "float64" in str(finds(base, wrong_silu(1.01), ("forward", "gate")))


def test_a_backward_fault_is_placed():
    def silu(x, inplace):
        return F.silu(x) + 0.01 * (x - x.detach())

    finds(case(model=silu_net), swapping(F.silu, silu), ("backward", "gate"))


def test_a_buffer_that_is_not_updated():
    def batch_norm(x, mean, variance, *rest):
        return F.batch_norm(x, mean.clone(), variance.clone(), *rest)

    finds(case(model=noisy), swapping(F.batch_norm, batch_norm), ("state", "norm"))


def test_nan_and_a_crash_are_placed():
    base = inference(model=silu_net)
    assert "NaN" in str(finds(base, wrong_silu(math.nan), ("forward", "gate")))
    crash = swapping(F.silu, lambda x, inplace: x[99])
    assert "IndexError" in str(finds(base, crash, ("forward", "gate")))


def test_a_fault_behind_graph_breaks_in_the_second_of_two_equal_modules():
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.act = nn.Linear(8, 8), nn.SiLU()

        def forward(self, x):
            x = self.fc(x)
            torch._dynamo.graph_break()
            return self.act(x) + 100

    def model():
        return Apply(lambda self, x: self.b(self.a(x)), a=Broken(), b=Broken())

    large_only = swapping(F.silu, lambda x, inplace: F.silu(x).clamp(max=20))
    finds(inference(model=model), large_only, ("forward", "b.act"))


def test_a_model_that_ran_uncompiled_is_inconclusive():
    def skipped():
        model = net()
        model.forward = torch.compiler.disable(model.forward)
        return model

    undecided(case(model=skipped), "compile:eager", "ran uncompiled")

    def broken(x):
        torch._dynamo.graph_break()
        return x.tanh()

    chain = case(model=lambda: seq(a=nn.Linear(8, 8), b=fn(broken), c=nn.Linear(8, 4)))
    undecided(chain, "compile:eager", "uncompiled")


def test_a_recurrent_model_is_compiled_only_in_parts():
    def model():
        return Apply(
            lambda self, x: self.head(self.gru(x)[0]), gru=nn.GRU(8, 8), head=nn.Linear(8, 4)
        )

    undecided(case(model=model), "compile:eager", "RNN, GRU,")
    assert "compiled by eager" in str(quiet(case(model=model), "compile:eager,only=head"))
    finds(case(model=silu_net), f"{wrong_silu(1.1)},only=gate,only=a", ("forward", "gate"))


def test_a_fault_inside_a_checkpointed_block_is_placed_at_the_block():
    def edit(node, graph):
        if node.op == "get_attr":
            body = getattr(graph.owning_module, node.target)
            for inner in body.graph.find_nodes(op="call_function", target=F.gelu):
                inner.kwargs = {"approximate": "tanh"}
            body.recompile()

    finds(case(), f"recompute:b+{backend(edit)}", ("forward", "b"))


def test_a_backend_that_fails_is_inconclusive():
    undecided(case(), backend(lambda node, graph: 1 / 0), "ZeroDivisionError")


def test_a_refactor_and_a_compiler_are_judged_apart():
    base = case(model=silu_net)
    wrong_eps = edited(base, setting("a.norm", eps=1e-6))
    name = wrong_silu(1.1).partition(":")[2]

    def compiled(case, backend):
        return replace(case, model=lambda: torch.compile(case.model(), backend=backend))

    assert "own torch.compile" in str(quiet(base, compiled(base, "aot_eager")))
    finds(base, compiled(wrong_eps, "eager"), ("forward", "a.norm"))
    finds(base, compiled(base, name), ("forward", "gate"))


def test_a_compiled_loss_is_not_vouched_for():
    base = case(model=lambda: torch.compile(net(), backend="eager"))

    def loss(*given):
        return torch.compile(lambda y, t: F.cross_entropy(y, t), backend="eager")(*given)

    step = replace(base, loss=loss)
    undecided(case(), step, "outside its model")


def test_a_compiled_reference():
    base = inference(model=silu_net)
    assert "in the reference" in str(quiet(base, "float64", reference="compile:eager"))
    report = finds(base, "repeat", ("forward", "gate"), reference=wrong_silu(1.1))
    assert "about the reference" in str(report)


def test_placing_takes_few_compilations():
    assert engines.compilations_to_place(64, 21) <= 14


def test_passes_are_listed_and_can_be_switched_off(cli, write):
    write("case.py")
    listed = cli("passes", "case.py", "compile").stdout
    assert "* lowerings.aten.tanh" in listed and "  post_grad_passes." in listed
    done = cli("check", "case.py", "--against", "compile,off=lowerings.aten.tan")
    assert done.returncode == 2 and "Did you mean 'lowerings.aten.tanh'?" in done.stderr


def test_compiler_settings_of_a_case_do_not_leak(write):
    more = "import torch._functorch.config as c\nc.activation_memory_budget = 0.5"
    quiet(write("case.py", more), "repeat")
    assert torch._functorch.config.activation_memory_budget == 1


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ("compile:inductr", "Did you mean 'inductor'"),
        ("compile,mode=fast", "Choose from default"),
        ("compile+export", "cannot be joined"),
        ("compil", "Did you mean 'compile'"),
    ],
)
def test_a_misspelt_option(variant, words):
    with pytest.raises(twinrun.UsageError, match=words):
        twinrun.compare(case(), variant)


def test_every_kind_of_draw_is_shared():
    def forward(self, x):
        y = torch.distributions.Normal(self.fc(x), 1.0).rsample()
        return F.gumbel_softmax(y) + F.rrelu(y, training=True) + torch.empty(4).uniform_(1, 2)

    quiet(case(model=lambda: Apply(forward, fc=nn.Linear(8, 4))), "compile:aot_eager")


def test_numpys_draws_are_shared():
    def forward(self, x):
        return self.fc(x) + torch.from_numpy(np.random.rand(4)).float()

    quiet(case(model=lambda: Apply(forward, fc=nn.Linear(8, 4))), "compile:eager")


def test_a_lost_write_to_an_input_is_found():
    def forward(self, x, cache):
        cache.copy_(y := self.fc(x))
        return y

    def edit(node, graph):
        if node.target == "copy_":
            graph.erase_node(node)

    base = inference(
        model=lambda: Apply(forward, fc=nn.Linear(8, 4)),
        batch=lambda step: ((torch.randn(6, 8), torch.zeros(6, 4)), None),
    )
    quiet(base, "compile:aot_eager")
    assert "after the call" in str(finds(base, backend(edit), ("forward", "")))
