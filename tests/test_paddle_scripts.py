"""`record` and `replay` of Paddle scripts."""

import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
from paddling import EXAMPLES
from scripting import Scripts

from twinrun._check.scripts import inside

SAMPLES = Path(__file__).with_name("samples")
SCRIPT = """\
import numpy as np, paddle
from paddle import nn
from paddle.nn import functional as F

paddle.seed(0)
model = nn.Sequential(
    nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 4)
)
options, steps, loss_of = {}, range(3), F.cross_entropy

def batch(step):
    own = np.random.RandomState(step)
    return paddle.to_tensor(own.randn(8, 8), "float32"), paddle.to_tensor(own.randint(4, size=8))

def train(step, x, y):
    loss_of(model(x), y).backward()
    optimizer.step()
    optimizer.clear_grad()

def after():
    pass

CHANGES
rate = paddle.optimizer.lr.ExponentialDecay(1e-2, 0.9)
optimizer = paddle.optimizer.AdamW(rate, parameters=model.parameters(), **options)
for step in steps:
    train(step, *batch(step))
    rate.step()
after()
"""
FUNCTION = """
class Tanh(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := 2 * F.sigmoid(2 * x) - 1)
        return y
    @staticmethod
    def backward(context, gradient):
        return gradient * (1 - context.saved_tensor()[0] ** 2) * FACTOR
model[3].forward = Tanh.apply
"""
HARMLESS = {
    "a norm by hand": """
        def norm(x, own=model[1]):
            x = x - x.mean(-1, keepdim=True)
            return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * own.weight + own.bias
        model[1].forward = norm
    """,
    "the loss by hand": "loss_of = lambda o, y: -(F.log_softmax(o) * F.one_hot(y, 4)).mean() * 4",
    "a PyLayer": FUNCTION.replace("FACTOR", "1"),
    "accumulation": """
        def train(step, x, y):
            for part in (slice(4), slice(4, 8)):
                (loss_of(model(x[part]), y[part]) / 2).backward()
            optimizer.step()
            optimizer.clear_grad()
    """,
    "recomputation": """
        from paddle.distributed.fleet.utils import recompute
        plain = model[3].forward
        model[3].forward = lambda x: recompute(lambda x: 2 * F.sigmoid(2 * x) - 1, x)
    """,
}
BUGS = {
    "eps": ("model[1]._epsilon = 1e-6", "forward", "1"),
    "a factor in backward": (FUNCTION.replace("FACTOR", "1.00001"), "backward", "3"),
    "a detach": ("model[3].forward = lambda x: x.tanh().detach()", "backward", "3"),
    "smoothing": ("loss_of = lambda *a: F.cross_entropy(*a, label_smoothing=1e-3)", "loss", None),
    "clipping": ("options = {'grad_clip': nn.ClipGradByGlobalNorm(0.1)}", "backward", None),
    "a beta": ("options = {'beta1': 0.8}", "update", None),
    "the batch": ("plain = batch; batch = lambda step: plain(step + 1)", "data", None),
}


@pytest.fixture
def scripts(cli, forked, monkeypatch):
    monkeypatch.setattr(inside, "attach", partial(inside.attach, framework="paddle"))
    monkeypatch.setattr(Scripts, "script", SCRIPT)
    return Scripts(cli)


def test_a_recording_leaves_the_numbers_alone_and_replays_as_identical(scripts):
    show = "def after(): print('sum', sum(float(w.sum()) for w in model.parameters()).hex())"
    scripts.record(show, options=("--steps", "0:1"), trace="first")
    scripts.record(show)
    scripts.record(show, options=("--light",), trace="light")
    assert len({line for line in scripts.output.splitlines() if line.startswith("sum")}) == 1
    scripts.replay(show).is_("identical", "3 training steps")


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_is_rounding(scripts, name):
    scripts.against("", HARMLESS[name]).is_("rounding")


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_placed(scripts, name):
    change, *place = BUGS[name]
    answer = scripts.against("", change).is_("diverged")
    assert [[f["phase"], f["where"]] for f in answer.report["findings"]] == [place], answer.text


def test_another_seed_is_named_and_the_draws_are_handed_over(scripts):
    scripts.against("", "paddle.seed(1)").is_("diverged", "the generator is in another state")
    scripts.replay("paddle.seed(1)", options=("--ignore", "generator")).is_("rounding")


def test_a_model_under_to_static_is_never_cleared_without_a_test(scripts):
    static = "paddle.jit.to_static(model, full_graph=True)"
    scripts.against(static, "").is_("identical")
    scripts.replay("model[1]._epsilon = 1e-6", static).is_("inconclusive", "not possible")


def test_paddles_own_fit_is_followed(scripts):
    fit = """
    def after():
        trainer = paddle.Model(model)
        trainer.prepare(optimizer, nn.CrossEntropyLoss())
        trainer.fit(paddle.io.TensorDataset(batch(0)), batch_size=4, shuffle=False, verbose=0)
    steps = ()
    """
    scripts.against(fit, HARMLESS["a norm by hand"]).is_("rounding", "2 training steps")


def test_a_resume_through_paddles_own_load(scripts):
    fit = """
    def after():
        trainer = paddle.Model(model)
        trainer.prepare(optimizer, nn.CrossEntropyLoss())
        START
        data = paddle.io.TensorDataset(batch(0))
        trainer.fit(data, batch_size=8, epochs=2, shuffle=False, verbose=0, save_dir="out")
    steps, model[2].p = (), 0
    """
    scripts.record(fit.replace("START", ""))
    scripts.replay(fit.replace("START", "trainer.load('out/0')")).is_("identical")
    reset = fit.replace("START", "trainer.load('out/0', reset_optimizer=True)")
    scripts.replay(reset).is_("diverged", "moments were reset")


def test_light_traces_show_the_first_step_that_differs(scripts, cli):
    scripts.record(options=("--light",), trace="a")
    scripts.record("options = {'beta2': 0.9}", options=("--light",), trace="b")
    assert cli("diff", "a", "a").returncode == 0 and cli("diff", "a", "b").returncode == 1


# The script that the sample was recorded from.
TINY = """
    model, steps = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5), nn.LayerNorm(2)), range(2)
    batch = lambda step: (paddle.to_tensor([[1.0, 2], [3, step]]), paddle.to_tensor([0, 1]))
"""


def test_the_sample_of_format_1_replays(scripts):
    trace = str(SAMPLES / "paddle_trace_format_1")
    scripts.replay(TINY, trace=trace).agrees()
    wrong = scripts.replay(TINY, "model[2]._epsilon = 1e-3", trace=trace)
    wrong.finds((0, "forward", "2"), words="stays in float64")


def test_a_trace_of_pytorch_is_refused(scripts, cli):
    shutil.copytree(SAMPLES / "trace_format_1", "trace")
    done = cli("replay", "trace", *scripts.write())
    assert done.returncode == 2 and "The trace is of PyTorch" in done.stderr


def test_the_example_in_a_real_process_loses_its_optimizer(cli, write):
    command = "--", sys.executable, str(EXAMPLES / "paddle/train.py")
    assert cli("record", "-o", "trace", *command).returncode == 0
    done = cli("replay", "trace", *command, "--resume")
    assert done.returncode == 1 and "step 3" in done.stdout and "moments were reset" in done.stdout


AVERAGE = """
    import copy
    average = copy.deepcopy(model)
    average = KEPT
    def train(step, x, y, plain=train):
        plain(step, x, y)
        owns = average if isinstance(average, list) else average.parameters()
        for own, weight in zip(owns, model.parameters()):
            own.set_value(own * DECAY + weight * (1 - DECAY))
"""


@pytest.mark.parametrize("kept", ["average", "[w.detach().clone() for w in model.parameters()]"])
def test_an_average_of_the_weights_is_compared(scripts, kept):
    right, wrong = (AVERAGE.replace("KEPT", kept).replace("DECAY", d) for d in ("0.9", "0.5"))
    scripts.against(right).is_("identical")
    scripts.replay(wrong).is_("diverged", "average of the weights")
