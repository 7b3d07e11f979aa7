"""A bug that acts late, behind a harmless change."""

from pathlib import Path

import pytest
from test_replay import SPLIT_MATMUL

LONG = """
    steps, plain = range(40), batch
    batch = lambda step: (plain(step)[0], plain(step)[1] % 2 + 2 * (step == 30))
"""
LATE = """
    def train(step, x, y, plain=train):
        %s
        plain(step, x, y)
"""


@pytest.mark.parametrize(
    "fault, phase",
    [
        ("x = x * (1 + (step == 25))", "data"),
        ("model[1].eps = 1e-5 if step < 25 else 1", "forward"),
        ("optimizer.param_groups[0]['lr'] = 1e-2 if step < 25 else 1e-1", "update"),
        ("pass", None),
    ],
)
def test_diff_finds_where_light_traces_part_sharply(scripts, fault, phase):
    scripts.record(LONG, trace="a", options=["--light"])
    scripts.record(LONG, SPLIT_MATMUL, LATE % fault, trace="b", options=["--light"])
    findings = scripts.answer("diff", "a", "b").report["findings"]
    assert [(f["step"], f["phase"]) for f in findings[:-1]] == [(25, phase)] * bool(phase)
    assert findings[-1]["step"] == 0


def test_a_slow_parting_gets_a_note(scripts):
    creeps = LATE % "optimizer.param_groups[0]['lr'] = 1e-2 * (1 + 1e-7 * 1.5**step)"
    scripts.record(LONG, trace="a", options=["--light"])
    scripts.record(LONG, SPLIT_MATMUL, creeps, trace="b", options=["--light"])
    scripts.answer("diff", "a", "b").finds((0, "forward", ""), words="with no sharp jump")


KEEP = "--light", "--keep-spike", "spike"


def test_a_spike_is_kept_in_full_and_changes_no_bit(scripts):
    assert "spiked at step 30" in scripts.record(LONG, options=KEEP).stderr
    scripts.record(LONG, trace="plain", options=["--light"])
    scripts.answer("diff", "trace", "plain").is_("identical")
    scripts.replay(LONG, trace="spike").is_("identical")
    wrong = LATE % "model[1].eps = 1e-4 if step == 30 else 1e-5"
    scripts.replay(LONG, wrong, trace="spike").finds((30, "forward", "1"))


def test_a_loss_that_is_not_finite_is_kept(scripts):
    nan = LATE % "x = x / (step != 1)"
    assert "step 1" in scripts.record(nan, options=KEEP).stderr
    scripts.replay(nan, trace="spike").is_("inconclusive", "NaN or infinity first appears")


def test_no_spike_leaves_no_folder_and_none_is_overwritten(scripts):
    assert "did not spike" in scripts.record(options=KEEP).stderr
    Path("spike").mkdir()
    assert "exists" in scripts.record(trace="other", options=KEEP, status=2).stderr
    assert "--light" in scripts.record(trace="other", options=KEEP[1:], status=2).stderr
