"""Paddle models as programs: to_static, test clones, graph passes and Paddle Inference."""

import paddle
import pytest
from helpers import finds, quiet, undecided
from paddle import nn
from paddle.nn import functional as F
from paddling import EXAMPLES, case, fn

import twinrun
from twinrun._backends.paddle.engines import program

MLP = str(EXAMPLES / "paddle/mlp.py")
FUSION = "fuse_elewise_add_act_pass"


@pytest.mark.parametrize(
    "variant", ["eval", "eval+graph-passes", f"eval+graph-passes,off={FUSION}"]
)
def test_the_test_clone_agrees_with_fusion_on_and_off_and_writes_its_graph(cli, tmp_path, variant):
    done = cli("check", MLP, "--against", variant, "--dot", str(tmp_path / "mlp.dot"))
    assert done.returncode == 0 and "test clone ran" in done.stdout, done.stdout
    before, after = (tmp_path / "mlp.dot").read_text().split("cluster_after")
    assert "elementwise_add" in before and "in 3" in after and "_grad" not in after
    assert ("fused_elemwise_add_activation" in after) == (variant == "eval+graph-passes")


def test_the_fused_training_program_gives_the_gradients():
    assert "update" in quiet(MLP, "graph-passes").coverage.phases
    undecided(case({"relu": nn.Identity, "act": nn.Identity}), "graph-passes", "no pass found")


@pytest.mark.parametrize("variant, fired", [("graph-passes", FUSION), ("inference", "matmul_add")])
def test_passes_are_listed(cli, variant, fired):
    done = cli("passes", MLP, variant)
    assert done.returncode == 0 and f"* {fired}" in done.stdout and "Running" not in done.stderr


def test_a_faulty_pass_is_named_with_its_place(monkeypatch):
    plain = program._apply_pass

    def faulty(main, startup, name, *args):
        plain(main, startup, name, *args)
        for op in main.global_block().ops if name == "fuse_bn_act_pass" else ():
            if op.type.startswith("layer_norm"):
                op._set_attr("epsilon", 1e-2)

    monkeypatch.setattr(program, "_apply_pass", faulty)
    report = finds(case(), "graph-passes", ("forward", "norm"))
    assert report.findings[0].passes == ("fuse_bn_act_pass",)
    quiet(case(), "graph-passes,off=fuse_bn_act_pass")


class Branching(nn.Layer):
    def forward(self, x):
        return F.dropout(x, 0.5, axis=1, training=self.training)


def test_what_a_test_clone_keeps_of_training_is_placed():
    report = finds(case({"drop": Branching}), "eval", ("forward", "drop"))
    assert report.coverage.steps


class Differs(nn.Layer):
    def forward(self, x):
        return x if paddle.in_dynamic_mode() else x * 1.001


@pytest.mark.parametrize("variant", ["to-static", "inference"])
def test_a_fault_of_the_capture_is_placed(variant):
    assert quiet(case(), variant).coverage.evidence
    finds(case({"act": Differs}), variant, ("forward", "act"))


def test_integer_outputs_alone_do_not_clear_a_program():
    def model():
        return nn.Sequential(nn.Linear(8, 4), fn(lambda x: x.argmax(-1)))

    base = twinrun.Case(model=model, batch=lambda step: (paddle.randn([6, 8]), None))
    undecided(base, "to-static", "output.scores was not compared")


def test_the_cases_own_to_static_is_checked_as_written():
    def translated(layer):
        return case({"act": lambda: paddle.jit.to_static(layer(), full_graph=True)})

    assert "to_static ran" in str(quiet(case(), translated(nn.GELU)))
    finds(case({"act": nn.Identity}), translated(Differs), ("forward", "act"))


def test_a_model_that_is_no_program_is_still_judged_with_hooks():
    branching = case({"act": lambda: fn(lambda x: x * 2 if x.sum() > 0 else x)})
    assert "not checked as a program" in str(quiet(branching, "forward-only"))
    undecided(branching, "graph-passes", "cannot capture the model")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: paddle.matmul(paddle.triu(x @ x.T, 1), x.tanh()) / x.exp().sum(1, keepdim=True),
        lambda x: paddle.maximum(F.softplus(x), F.gelu(x, True) * F.sigmoid(x)) - x.amax(),
        lambda x: paddle.multiply(x.abs().sqrt(), x.sin()) + paddle.erf(x).square(),
    ],
)
def test_functions_that_paddle_has_moved_to_cpp_reach_the_older_program(function):
    assert "pruned to its outputs" in str(
        quiet(case({"act": lambda: fn(function)}), "forward-only")
    )
