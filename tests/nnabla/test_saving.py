"""`reload` and `resume`."""

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import numpy as np
import pytest
from nets import EXAMPLES, case
from nnabla.utils.learning_rate_scheduler import ExponentialScheduler

import twinrun


def scheduled(**more):
    return case(scheduler=lambda solver: ExponentialScheduler(1e-2, 0.9), **more)


@pytest.mark.parametrize("kind", ["h5", "protobuf"])
def test_a_saved_network_runs_at_another_batch_size(kind):
    parts = {"hidden": lambda h: PF.affine(h.reshape((h.shape[0], -1)), 16, name="hidden")}
    report = twinrun.compare(case(parts), f"reload,format={kind}")
    assert report.verdict == "identical", report
    (evidence,) = report.coverage.evidence
    assert ".nnp" in evidence and kind in evidence and "batch size 4" in evidence


@pytest.mark.parametrize("kind", ["h5", "protobuf"])
def test_a_resume_at_step_5_of_10(kind):
    report = twinrun.compare(scheduled(), f"resume:5,format={kind}", steps=10)
    assert (report.verdict, report.coverage.steps) == ("identical", 5), report


def checkpointed(states=True, rate=True):
    def save(folder, model, optimizers):
        nn.save_parameters(str(folder / "p.h5"))
        optimizers["optimizer"].save_states(str(folder / "s.h5"))
        np.save(folder / "rate.npy", optimizers["optimizer"].learning_rate())

    def load(folder, model, optimizers):
        nn.load_parameters(str(folder / "p.h5"))
        if states:
            optimizers["optimizer"].load_states(str(folder / "s.h5"))
        if rate:
            optimizers["optimizer"].set_learning_rate(np.load(folder / "rate.npy"))

    return scheduled(save=save, load=load)


def test_the_cases_own_checkpoint():
    assert twinrun.compare(checkpointed(), "resume:5,format=own", steps=10).verdict == "identical"


@pytest.mark.parametrize(
    "lost, words",
    [("states", "Adam's state was reset"), ("rate", "learning rate was not restored")],
)
def test_what_a_resume_drops_is_named(lost, words):
    report = twinrun.assert_diverges(checkpointed(**{lost: False}), "resume:5", steps=10)
    assert (report.findings[0].step, report.findings[0].phase) == (5, "state")
    assert words in str(report)


def test_format_own_needs_the_code():
    report = twinrun.compare(case(), "resume:1,format=own")
    assert report.verdict == "inconclusive" and "save(folder" in report.reason


def module_case(**more):
    class Net(nn.Module):
        def call(self, x):
            return {"y": PF.affine(F.tanh(PF.affine(x, 4, name="a")), 2, name="b")}

    return twinrun.Case(
        model=lambda: nn.Sequential(Net()),
        batch=lambda step: (np.random.randn(6, 3), np.random.randn(6, 2)),
        loss=lambda output, target: F.squared_error(output["y"], target),
        optimizer=lambda params: S.Momentum(0.01),
        **more,
    )


def test_a_module_reloads():
    assert twinrun.compare(module_case(), "reload").verdict == "identical"


def test_a_solver_that_is_left_with_the_old_parameters():
    stale = module_case(
        save=lambda folder, model, _: model.save_parameters(str(folder / "p.h5")),
        load=lambda folder, model, _: model.load_parameters(str(folder / "p.h5")),
    )
    assert "still updates the old" in str(twinrun.assert_diverges(stale, "resume:1"))


def test_a_constant_that_a_network_file_loses():
    table = {"act": lambda h: h * nn.Variable.from_numpy_array(np.full((1, 4, 1, 1), 0.5))}
    assert "has no values for" in str(twinrun.assert_diverges(case(table), "reload"))


def test_a_looped_file_reloads():
    assert twinrun.compare(EXAMPLES / "looped.nntxt", "reload").verdict == "identical"
