"""Paddle cases in other processes: a resume, and several ranks."""

import paddle
import psutil
from helpers import finds, quiet
from paddle import nn
from paddling import adam, case, own_step

import twinrun
from twinrun._check.remote import team


def test_a_reload_is_identical_also_at_another_batch_size():
    report = quiet(case({"norm": lambda: nn.BatchNorm1D(16)}), "reload")
    assert report.verdict == "identical" and "batch size 3" in str(report)


def test_a_resume_that_drops_the_optimizer_is_named():
    def save(folder, model, optimizers):
        paddle.save(model.state_dict(), str(folder / "model"))

    def load(folder, model, optimizers):
        model.set_state_dict(paddle.load(str(folder / "model")))

    def optimizer(params):
        return adam(params, paddle.optimizer.lr.ExponentialDecay(1e-2, 0.5))

    text = str(finds(case(save=save, load=load, optimizer=optimizer), "resume:2", ("state", None)))
    assert "moments were reset" in text and "scheduler was not restored" in text


def test_two_ranks_agree_with_one_and_listen_only_on_loopback(monkeypatch):
    plain, addresses = team.Team.start, set()

    def start(*args, **kwargs):
        for process in (me := psutil.Process(), *me.children()):
            addresses.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")
        return plain(*args, **kwargs)

    monkeypatch.setattr(team.Team, "start", start)
    report = quiet(case(), "ddp:2")
    assert "2 ranks" in str(report) and "update" in report.coverage.phases
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def test_gradients_that_are_never_reduced_are_found():
    def step(model, batch, optimizers):
        with model.no_sync() if isinstance(model, paddle.DataParallel) else paddle.enable_grad():
            return own_step()(model, batch, optimizers)

    report = twinrun.compare(case(step=step), "ddp:2", steps=1)
    assert report.verdict == "diverged" and "hold different gradients" in str(report), str(report)
