"""Paddle cases in lockstep: harmless changes, planted bugs, and bad input."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from helpers import finds, quiet, undecided
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional as F
from paddling import EXAMPLES, Apply, adam, case, fn, net, own_step, with_gradient_times

import twinrun
from twinrun import UsageError
from twinrun._backends.paddle import private

FD = "finite-differences"


class HandNorm(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        return (
            centred.astype("float32") / (variance + self._epsilon).sqrt() * self.weight + self.bias
        )


def hand_gelu(x):
    return 0.5 * x * (1 + paddle.erf(x / 2**0.5))


def hand_loss(output, target):
    return -(F.log_softmax(output) * F.one_hot(target, 4)).sum(-1).mean()


HARMLESS = {
    "a norm by hand": case({"norm": lambda: HandNorm(16)}),
    "GELU by hand": case({"act": lambda: fn(hand_gelu)}),
    "the loss by hand": case(loss=hand_loss),
    "a ReLU in place": case({"relu": lambda: fn(F.relu_)}),
    "a step of its own": case(step=own_step()),
    "recomputation": case(
        {"drop": lambda: Apply(lambda self, x: recompute(self.inner, x), inner=nn.Dropout(0.2))}
    ),
}
BUGS = {
    "eps": (case({"norm": lambda: nn.LayerNorm(16, 1e-6)}), "forward", "norm"),
    "GELU's form": (case({"act": lambda: nn.GELU(True)}), "forward", "act"),
    "dropout's mode": (
        case({"drop": lambda: nn.Dropout(0.2, mode="downscale_in_infer")}),
        *("forward", "drop"),
    ),
    "the batch": (
        case(batch=lambda step: (paddle.randn([6, 8]) * 1.001, paddle.randint(0, 4, [6]))),
        *("data", None),
    ),
    "smoothing": (case(loss=lambda *a: F.cross_entropy(*a, label_smoothing=1e-3)), "loss", None),
    "a detach": (case({"act": lambda: fn(lambda x: F.gelu(x).detach())}), "backward", "act"),
    "no clear_grad": (case(step=own_step(clears=False)), "backward", None),
    "clipping": (
        case(optimizer=lambda p: adam(p, grad_clip=nn.ClipGradByGlobalNorm(0.1))),
        *("backward", None),
    ),
    "a beta": (case(optimizer=lambda p: adam(p, beta2=0.99)), "update", None),
    "a schedule": (
        case(scheduler=lambda _: paddle.optimizer.lr.StepDecay(1e-2, 1)),
        "update",
        None,
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_is_quiet(name):
    quiet(case(), HARMLESS[name])


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_placed(name):
    candidate, *place = BUGS[name]
    finds(case(), candidate, tuple(place))


def test_a_wrong_gradient_is_placed_beside_a_twin_and_by_finite_differences():
    right, wrong = (case({"act": with_gradient_times(factor)}) for factor in (1, 1.001))
    quiet(case({"act": nn.Tanh}), right)
    finds(right, wrong, ("backward", "act"))
    quiet(right, FD, steps=1)
    assert "1.001" in str(finds(wrong, FD, ("backward", "act"), steps=1))


def test_a_gradient_that_only_the_candidate_has_is_one_finding():
    finds(BUGS["a detach"][0], case(), ("backward", "act"))


def test_batchnorms_statistics_are_state():
    usual, slow = (case({"norm": lambda m=m: nn.BatchNorm1D(16, m)}) for m in (0.9, 0.99))
    assert "momentum 0.9 -> 0.99" in str(finds(usual, slow, ("state", "norm")))


def test_a_fault_of_the_float32_kernel_alone_is_found():
    def narrow(x):
        return F.gelu(x) * (1.0001 if x.dtype != paddle.float64 else 1)

    assert "kernel" in str(finds(case(), case({"act": lambda: fn(narrow)}), ("forward", "act")))


def test_sparse_gradients_and_groups_of_weights():
    def tokens(sparse, share=0.5):
        def groups(model):
            own = {"params": model.head.parameters(), "learning_rate": share}
            rest = {"params": [*model.embed.parameters(), *model.norm.parameters()]}
            return {"main": paddle.optimizer.SGD(0.1, [own, rest])}

        return case(
            {"embed": lambda: nn.Embedding(20, 16, sparse=sparse)},
            batch=lambda step: (paddle.randint(0, 20, [6]), paddle.randint(0, 4, [6])),
            optimizer=None,
            optimizers=groups,
        )

    quiet(tokens(False), tokens(True))
    finds(tokens(False), tokens(False, 0.6), ("update", "head"))


def test_an_lstm_agrees_with_itself_unrolled():
    def model(fused):
        lstm = nn.LSTM(4, 8)
        lstm.could_use_cudnn = fused
        return Apply(
            lambda self, x: self.lstm(x.reshape([6, 4, 4]))[0][:, -2:].flatten(1), lstm=lstm
        )

    quiet(case({"act": lambda: model(True)}), case({"act": lambda: model(False)}))


def test_a_candidate_that_fails_is_placed_and_a_reference_that_does_is_inconclusive():
    broken = case({"act": lambda: fn(lambda x: x.reshape([5, -1]))})
    assert "fails where the reference runs" in str(finds(case(), broken, ("forward", "act")))
    undecided(broken, "repeat", "the reference fails")


def test_a_check_leaves_the_process_and_the_callers_model_as_they_were():
    model, matmul, call = net(), paddle._C_ops.matmul, nn.Layer.__call__
    before = model.head.weight.numpy()
    paddle.seed(5)
    expected = paddle.rand([]).item()
    paddle.seed(5)
    quiet(case(model=lambda: model), replace(HARMLESS["the loss by hand"], model=lambda: model))
    assert paddle.rand([]).item() == expected and np.array_equal(model.head.weight.numpy(), before)
    assert (paddle._C_ops.matmul, nn.Layer.__call__) == (matmul, call)
    assert paddle.get_default_dtype() == "float32" and paddle.in_dynamic_mode()


def test_a_small_se_resnext_agrees_under_its_variants():
    before = private.threads()
    for variant in ("to-static", "forward-only", "resume:1", "threads:1"):
        assert quiet(EXAMPLES / "paddle/se_resnext.py", variant).coverage.evidence
    assert private.threads() == before >= 1


@pytest.mark.parametrize(
    "own, variant, words",
    [
        (case(), "compile", "no variant 'compile' for PaddlePaddle"),
        (case(), "to-static+inference", "cannot be joined"),
        (case(), "graph-passes,off=fuse_nothing", "fuse_nothing"),
        (case(model=lambda: paddle.ones([1])), "repeat", "not a paddle.nn.Layer"),
        (case(batch=lambda step: (np.ones(8), None)), "repeat", "paddle.to_tensor"),
        (case(loss=lambda output, target: output), "repeat", "not one number"),
        (case(optimizer=lambda params: adam(net().parameters())), "repeat", "none of the model's"),
        (case(), "resume:1,format=own", "needs both save"),
    ],
)
def test_bad_input_is_explained(own, variant, words):
    with pytest.raises(UsageError, match=words):
        twinrun.compare(own, variant)


def test_a_case_in_static_mode_is_refused(write):
    start = (EXAMPLES / "paddle/mlp.py").read_text()
    with pytest.raises(UsageError, match="enable_static"):
        twinrun.compare(write("case.py", "paddle.enable_static()", start), "repeat")
    assert paddle.in_dynamic_mode()


@pytest.mark.parametrize("in_a_tensor", [False, True])
def test_a_schedule_that_the_batch_advances_is_compared(in_a_tensor):
    def scheduled(rate):
        now = paddle.zeros([]) if in_a_tensor else 0

        def batch(step):
            nonlocal now
            now = now.add_(paddle.ones([])) if in_a_tensor else now + 1
            return case().batch(step)

        def loss(output, target):
            return F.cross_entropy(output, target) + rate * (now - 1) * (now - 2)

        return case(batch=batch, loss=loss)

    assert finds(scheduled(1), scheduled(0), ("loss", None), steps=3).findings[0].step == 2
    same = scheduled(1)
    assert quiet(same, same, steps=3).verdict == "identical"
