"""The candidates of one check share the reference's runs, and get the reports they would alone."""

import json
from collections import Counter
from pathlib import Path

import pytest
from helpers import slow

from twinrun._backends.torch.side import TorchSide
from twinrun._compare.lockstep import remembered
from twinrun._judge import spreading

CANDIDATES = [
    "repeat",
    "fused-optimizer",
    "wrong.py",
    "eval",
    "accumulate:2",
    "recompute",
    "float64",
]
WRONG = """
def model():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16, 1e-6), nn.Tanh(), nn.Linear(16, 4))
"""
ROUNDING = """
nn.Tanh.forward = lambda self, x: 2 * (2 * x).sigmoid() - 1
"""
STATEFUL = """
def scheduler(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1)

calls = 0

def loss(output, target):
    global calls
    calls += 1
    return nn.functional.cross_entropy(nn.functional.dropout(output, 0.2), target) * calls
"""
ITERATOR = """
batches = iter([(torch.randn(6, 8), torch.randint(4, (6,))) for _ in range(3)])

def batch(step):
    return next(batches)
"""
REFILLED = """
rows, labels = torch.empty(6, 8), torch.arange(6) % 4

def batch(step):
    return rows.normal_(), labels
"""
HIDDEN = """
class Settings:
    count = 0

def batch(step):
    Settings.count = {}
    return torch.randn(6, 8), torch.randint(4, (6,))

def loss(output, target):
    return nn.functional.cross_entropy(output * Settings.count, target)
"""
IN_GLOBALS = """
now = 0

def optimizer(params):
    global schedule
    schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(params, 0.1), 1)
    return schedule.optimizer

def batch(step):
    global now
    now += {}
    return torch.randn(6, 8), torch.randint(4, (6,))

def step(model, batch, optimizers):
    optimizers["optimizer"].zero_grad()
    nn.functional.cross_entropy(model(batch[0]) * (1 + now), batch[1]).backward()
    optimizers["optimizer"].step()
    schedule.step()

del loss
"""
KINDS = {
    "stateful": STATEFUL,
    "iterator": ITERATOR,
    "refilled": REFILLED,
    "a scheduler in a global": IN_GLOBALS.format(0),
    "a global that batch counts": IN_GLOBALS.format(1),
    "set by batch": HIDDEN.format("step + 1"),
    "counted by batch": HIDDEN.format("Settings.count + 1"),
}


def reports(cli, *candidates):
    against = [word for candidate in candidates for word in ("--against", candidate)]
    cli("check", "case.py", *against, "--json", "out.json")
    return json.loads(Path("out.json").read_text())["reports"]


@pytest.mark.parametrize("kind", [*[*KINDS][::2], *slow(*[*KINDS][1::2])])
def test_each_report_is_the_one_that_its_candidate_gets_alone(write, cli, kind, monkeypatch):
    # Numba, which may be loaded at any point, adds in another order than NumPy.
    monkeypatch.setattr(spreading, "_WORTH_LOADING", float("inf"))
    write("case.py", KINDS[kind]), write("wrong.py", KINDS[kind] + WRONG)
    candidates = (
        CANDIDATES if kind == "stateful" else ["repeat", "recompute", "wrong.py", "float64"]
    )
    together = reports(cli, *candidates)
    assert together == [reports(cli, candidate)[0] for candidate in candidates]
    assert {"diverged", "rounding", "identical"} <= {report["verdict"] for report in together}


def test_other_data_beside_an_iterator_that_runs_out(write, cli):
    write("case.py", ITERATOR.replace("range(3)", "range(1)")), write("other.py")
    assert "does not repeat: batch(0)" in reports(cli, "other.py")[0]["reason"]


@pytest.fixture
def references(monkeypatch):
    """How often the reference has run a whole step, in float64 or not."""
    counts, plain = Counter(), TorchSide.run

    def run(side, step, state, batch, plan, hook):
        counts[bool(plan.upcast)] += plan.backward and not side.variants
        return plain(side, step, state, batch, plan, hook)

    monkeypatch.setattr(TorchSide, "run", run)
    return counts


def test_more_candidates_take_no_more_runs_of_the_reference(write, cli, references):
    write("case.py"), write("other.py", ROUNDING)
    other = "other.py+fused-optimizer"
    assert reports(cli, other)[0]["verdict"] == "rounding"
    alone = dict(references)
    references.clear()
    reports(cli, other, f"{other}+threads:2", f"{other}+recompute")
    assert references == alone and alone[True]


def test_without_room_the_reference_runs_again(write, cli, references, monkeypatch):
    write("case.py", STATEFUL)
    shared = reports(cli, "fused-optimizer", "float64")
    with_room = references.total()
    references.clear()
    monkeypatch.setattr(remembered, "_MOST_BYTES", 10_000)
    assert reports(cli, "fused-optimizer", "float64") == shared
    assert references.total() > with_room
