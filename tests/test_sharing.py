"""The candidates of one check share the reference's runs, and get the reports they would alone."""

import json
from collections import Counter
from pathlib import Path

import pytest

from twinrun._drivers.tapped import remembered
from twinrun._frameworks.torch.side import TorchSide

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


def reports(cli, *candidates):
    against = [word for candidate in candidates for word in ("--against", candidate)]
    cli("check", "case.py", *against, "--json", "out.json")
    return json.loads(Path("out.json").read_text())["reports"]


@pytest.mark.parametrize("more", ["", STATEFUL, ITERATOR], ids=["plain", "stateful", "iterator"])
def test_each_report_is_the_one_that_its_candidate_gets_alone(write, cli, more):
    write("case.py", more), write("wrong.py", more + WRONG)
    candidates = CANDIDATES[more == ITERATOR :]
    together = reports(cli, *candidates)
    assert together == [reports(cli, candidate)[0] for candidate in candidates]
    assert {"diverged", "rounding", "identical"} <= {report["verdict"] for report in together}


@pytest.fixture
def references(monkeypatch):
    """How often the reference has run, in float64 or not."""
    counts, plain = Counter(), TorchSide.run

    def run(side, step, state, batch, plan, tap):
        counts[bool(plan.widen)] += not side.variants
        return plain(side, step, state, batch, plan, tap)

    monkeypatch.setattr(TorchSide, "run", run)
    return counts


def test_more_candidates_take_no_more_runs_of_the_reference(write, cli, references):
    write("case.py")
    reports(cli, "fused-optimizer")
    alone = dict(references)
    references.clear()
    reports(cli, "fused-optimizer", "fused-optimizer+threads:2", "fused-optimizer+recompute")
    assert references == alone and alone[True]


def test_without_room_the_reference_runs_again(write, cli, references, monkeypatch):
    write("case.py", STATEFUL)
    shared = reports(cli, "fused-optimizer", "float64")
    with_room = references.total()
    references.clear()
    monkeypatch.setattr(remembered, "_MOST_BYTES", 10_000)
    assert reports(cli, "fused-optimizer", "float64") == shared
    assert references.total() > with_room
