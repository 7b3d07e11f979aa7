"""Harmless changes agree and bugs are placed, with no float64."""

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import numpy as np
import pytest
from nets import EXAMPLES, assert_diverges, assert_same, case, compare, places
from nnabla.function import PythonFunction

import twinrun


class Tanh(PythonFunction):
    name = "MyTanh"

    def __init__(self, slope=1.0, adds=True):
        super().__init__(nn.get_current_context())
        self.slope, self.adds = slope, adds

    def min_outputs(self):
        return 1

    def grad_depends_input_data(self, i, j):
        return False

    def grad_depends_output_data(self, i, o):
        return True

    def setup_impl(self, inputs, outputs):
        outputs[0].reset_shape(inputs[0].shape, True)

    def forward_impl(self, inputs, outputs):
        outputs[0].d = np.tanh(inputs[0].d)

    def backward_impl(self, inputs, outputs, propagate_down, accum):
        own = outputs[0].g * (1 - outputs[0].d ** 2) * self.slope
        inputs[0].g = own + inputs[0].g if accum[0] and self.adds else own


def norm(h):
    return PF.layer_normalization(h, name="ln")


def by_hand(h, eps=1e-5):
    with nn.parameter_scope("ln/layer_normalization"):
        beta = nn.parameter.get_parameter_or_create("beta", (1, 16), np.zeros((1, 16)))
        gamma = nn.parameter.get_parameter_or_create("gamma", (1, 16), np.ones((1, 16)))
    centred = h - F.mean(h, 1, keepdims=True)
    return centred / (F.mean(centred**2, 1, keepdims=True) + eps) ** 0.5 * gamma + beta


def as_matmul(h):
    PF.affine(h, 16, name="hidden")
    weight, bias = (nn.parameter.get_parameter(f"hidden/affine/{name}") for name in "Wb")
    flat = F.reshape(h, (1, 8, 64), inplace=False)
    return F.batch_matmul(flat, weight.reshape((1, 64, 16))).reshape((8, 16)) + bias.reshape(
        (1, 16)
    )


HARMLESS = {
    "swish by hand": {"gate": lambda h: (z := norm(h) * 0.5) * F.sigmoid(z)},
    "slope by hand": {"act": lambda h: F.maximum2(h, h * 0.1)},
    "operands swapped": {"join": lambda a, b: b + a},
    "a sum as a difference": {"join": lambda a, b: a - (-b)},
    "a factor in two parts": {"gate": lambda h: F.swish(norm(h) * 5 * 0.1)},
    "an inserted identity": {"act": lambda h: F.leaky_relu(F.identity(h), 0.1)},
    "an inserted pair": {"gate": lambda h: F.swish(norm(h * 3 / 3) * 0.5)},
    "a factor moved past dropout": {"drop": lambda h: F.dropout(h * 3, 0.25) / 3},
    "an idle dropout before": {"act": lambda h: F.leaky_relu(F.dropout(h, 0.0), 0.1)},
    "a norm by hand": {"gate": lambda h: F.swish(by_hand(h) * 0.5)},
    "affine as matmul": {"hidden": as_matmul},
    "a renamed scope": {"hidden": lambda h: PF.affine(h, 16, name="middle")},
}

BUGS = {
    "eps": (
        {"norm": lambda h: PF.batch_normalization(h, eps=1e-6, name="norm")},
        ("forward", "stem.norm.bn"),
    ),
    "an eps that moves no bit": (
        {"gate": lambda h: F.swish(PF.layer_normalization(h, eps=1.0001e-5, name="ln") * 0.5)},
        ("forward", "ln.layer_normalization"),
    ),
    "momentum": (
        {"norm": lambda h: PF.batch_normalization(h, decay_rate=0.99, name="norm")},
        ("state", "stem.norm.bn"),
    ),
    "frozen statistics": (
        {"norm": lambda h: PF.batch_normalization(h, batch_stat=False, name="norm")},
        ("forward", "stem.norm.bn"),
    ),
    "slope": ({"act": lambda h: F.leaky_relu(h, 0.1001)}, ("forward", "stem.LeakyReLU")),
    "another activation": ({"act": F.relu}, ("forward", "stem.LeakyReLU")),
    "a removed function": ({"act": lambda h: h}, ("forward", "stem.LeakyReLU")),
    "an inserted function": (
        {"hidden": lambda h: PF.affine(h * 1.0001, 16, name="hidden")},
        ("forward", "hidden.affine"),
    ),
    "padding": (
        {"pool": lambda h: F.average_pooling(h, (3, 3), (2, 2), True, (1, 1), False, False)},
        ("forward", "stem.AveragePooling"),
    ),
    "dropout's rate": ({"drop": lambda h: F.dropout(h, 0.3)}, ("forward", "Dropout")),
    "a sign": ({"join": lambda a, b: a - b}, ("forward", "Add2")),
    "a lost gradient": (
        {"join": lambda a, b: a + F.identity(b).apply(need_grad=False)},
        ("backward", "Add2"),
    ),
    "a frozen layer": (
        {"hidden": lambda h: PF.affine(h, 16, fix_parameters=True, name="hidden")},
        ("backward", "hidden.affine"),
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_agrees(name):
    assert_same(case(), case(HARMLESS[name]))


@pytest.mark.parametrize("name", ["a norm by hand", "affine as matmul"])
def test_a_harmless_change_agrees_the_other_way_round(name):
    assert_same(case(HARMLESS[name]), case(), steps=2)


def test_a_fault_is_reported_once():
    parts, place = BUGS["an inserted function"]
    assert places(compare(case(), case(parts), steps=2)) == [place]


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_placed(name):
    parts, place = BUGS[name]
    report = compare(case(), case(parts))
    assert places(report) == [place], report


@pytest.mark.parametrize("name", ["eps", "slope", "momentum"])
def test_a_refactor_hides_no_bug(name):
    parts, place = BUGS[name]
    refactor = HARMLESS["operands swapped"] | HARMLESS["a factor moved past dropout"]
    report = compare(case(), case(refactor | parts))
    assert places(report) == [place], report


def test_a_wrong_eps_in_a_norm_written_by_hand_is_found():
    assert_diverges(case(), case({"gate": lambda h: F.swish(by_hand(h, 1e-4) * 0.5)}))


def test_the_report_says_what_it_could_test():
    report = compare(case(), case(HARMLESS["swish by hand"]))
    assert report.verdict == "rounding"
    assert report.coverage.formula_sensitivity is None
    assert 1e-7 < report.coverage.kernel_sensitivity < 1e-4
    assert "no float64" in str(report) and "would have found: an error of" in str(report)


def test_cancellation_in_the_reference_is_rounding():
    lossy = case({"join": lambda a, b: (a + 100) + (b - 100)})
    assert compare(lossy, case()).verdict == "rounding"


def test_a_function_written_in_python():
    plain = case({"act": F.tanh})
    assert_same(plain, case({"act": lambda h: Tanh()(h)}))
    report = compare(plain, case({"act": lambda h: Tanh(slope=1.001)(h)}))
    assert places(report) == [("backward", "stem.Tanh")], report


def test_a_backward_that_overwrites_shows_in_the_untouched_run():
    def twice(adds):
        return case({"act": lambda h: Tanh(adds=adds)(h) + F.sin(h) + Tanh(adds=adds)(h)})

    assert_diverges(twice(True), twice(False), phase="backward")


@pytest.mark.parametrize(
    "solver, setting",
    [(lambda: S.Adam(1e-2, eps=1e-7), "eps"), (lambda: S.Adam(1.001e-2), "learning rate")],
)
def test_a_solvers_setting(solver, setting):
    report = compare(case(), case(optimizer=lambda params: solver()))
    assert places(report) == [("update", None)], report
    assert report.findings[0].settings[0].startswith(setting)


def test_another_solver():
    sgd, idle, real = (
        case(optimizer=lambda params, make=make: make())
        for make in (lambda: S.Sgd(0.1), lambda: S.Momentum(0.1, 0), lambda: S.Momentum(0.1, 0.01))
    )
    assert_same(sgd, idle, steps=2)
    assert places(compare(sgd, real, steps=2)) == [("update", None)]


def test_the_loss():
    def logs(output, target):
        return -F.mean(F.sum(F.log_softmax(output) * F.one_hot(target, (5,)), 1))

    assert_same(case(), case(loss=logs))
    report = compare(case(), case(loss=lambda o, t: logs(o, t) * 1.001))
    assert places(report) == [("loss", None)], report


def own_step(decay=1e-3, clip=0.05, zeroes=True):
    def step(model, batch, optimizers):
        solver, loss = (
            optimizers["optimizer"],
            F.mean(F.softmax_cross_entropy(model(batch[0]), batch[1])),
        )
        loss.forward(clear_no_need_grad=True)
        if zeroes:
            solver.zero_grad()
        loss.backward(clear_buffer=True)
        solver.weight_decay(decay)
        solver.clip_grad_by_norm(clip)
        solver.update()
        return loss

    return case(loss=None, step=step)


def test_the_cases_own_step():
    assert compare(own_step(), "repeat", steps=2).verdict == "identical"
    assert_diverges(own_step(), own_step(clip=0.06), phase="backward")
    assert_diverges(own_step(), own_step(decay=2e-3), phase="backward")
    assert compare(own_step(), own_step(zeroes=False), steps=2).findings[0].step == 1


class Block(nn.Module):
    def __init__(self, slope):
        self.slope = slope

    def call(self, x):
        h = PF.batch_normalization(PF.affine(x, 6), batch_stat=self.training)
        return x + F.leaky_relu(h, self.slope)


def modules(slope=0.1, **more):
    return twinrun.Case(
        model=lambda: nn.Sequential(("first", Block(0.1)), ("second", Block(slope))),
        batch=lambda step: (nn.Variable.from_numpy_array(np.random.randn(8, 6)), None),
        **more,
    )


def test_modules_give_their_names_and_lines():
    (finding,) = compare(modules(), modules(0.2)).findings
    assert finding.where == "second.LeakyReLU" and "test_lockstep.py:" in finding.source
    assert_same(modules(), modules(0.2), ignore=["second"])


def test_a_graph_that_runs_as_it_is_built():
    def eager(h):
        with nn.auto_forward():
            return PF.batch_normalization(F.identity(h), name="norm")

    assert_same(case(), case({"norm": eager}))


def test_a_candidate_that_fails():
    assert_diverges(case(), case({"act": lambda h: h.reshape((7,))}), raises="RuntimeError")


def test_a_reference_that_does_not_repeat():
    def noisy():
        return case({"act": lambda h: h * float(np.random.default_rng().random())})

    assert compare(noisy(), "repeat").verdict == "inconclusive"


@pytest.mark.parametrize(
    "more, words",
    [
        ({"model": lambda: nn.Variable(())}, "Return an nn.Module"),
        (
            {"model": lambda: lambda x: F.relu(x).shape, "loss": None, "optimizer": None},
            "no nn.Variable",
        ),
        ({"optimizer": lambda params: None}, "must return a solver"),
        ({"loss": lambda output, target: 1.0}, "Return an nn.Variable"),
        ({"step": lambda model, batch, optimizers: None}, "did not run the model"),
        ({"scheduler": lambda solver: 0.1}, "schedulers"),
    ],
)
def test_a_wrong_case_is_told_what_to_do(more, words):
    with pytest.raises(twinrun.UsageError, match=words):
        compare(case(**more), "repeat")


def test_the_process_is_left_as_it_was():
    before = nn.random.prng, nn.get_auto_forward()
    assert_same(case(), "repeat")
    assert (nn.random.prng, nn.get_auto_forward()) == before
    assert not nn.get_parameters(grad_only=False)


def test_the_command(cli):
    done = cli("check", EXAMPLES / "convnet.py", "--against", EXAMPLES / "convnet_wrong_eps.py")
    assert done.returncode == 1
    assert "block2.bn" in done.stdout and "eps 1e-05 -> 1e-06" in done.stdout


def test_a_schedule_that_the_batch_advances_is_compared():
    def scheduled(rate):
        plain, now = case(), 0

        def batch(step):
            nonlocal now
            now = step
            return plain.batch(step)

        return case(batch=batch, loss=lambda *both: plain.loss(*both) + rate * now)

    assert compare(scheduled(1.0), scheduled(0.0), steps=2).findings[0].step == 1
    assert_same(scheduled(1.0), scheduled(1.0), steps=2)
