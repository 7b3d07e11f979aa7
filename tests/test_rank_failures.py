"""A rank that crashes, is killed or hangs is named, and no process or file is left behind."""

import shutil
from pathlib import Path

import psutil
import pytest

PIDS = r"os.write(1, f'pid {os.getpid()}\n'.encode())"
QUICK = ["--timeout", "2"]


def nothing_is_left(ranks):
    pids = [int(line.split()[1]) for line in ranks.output.splitlines() if line.startswith("pid ")]
    assert pids and not any(map(psutil.pid_exists, pids))
    assert not [*Path().glob("twinrun-*"), *Path("trace").glob("replay-*")]


def in_step_one(action):
    return f"""
def act(module, args):
    if rank == 1 and step == 1:
        {action}
model[3].register_forward_pre_hook(act)
"""


ENDINGS = {
    "killed in mid-step": (
        in_step_one("os.kill(os.getpid(), signal.SIGKILL)"),
        (1, "backward", None, [1], "the process of rank 1 died"),
    ),
    "an error": (
        in_step_one("raise KeyError('only here')"),
        (1, "forward", "3", [1], "KeyError: 'only here'", "in act"),
    ),
    "asleep": (
        in_step_one("time.sleep(1000)"),
        (1, "forward", None, [1], "rank 1 hung", "time.sleep(1000)", "for 2 seconds"),
    ),
    "spinning": (in_step_one("while True: step + 1"), (1, "forward", None, [1], "rank 1 hung")),
    "fewer batches": (
        "steps = range(2 - rank)\nafter = lambda: rank and sys.exit()",
        (1, "data", None, [1], "rank 1 ended while the others went on"),
    ),
    "other collectives": (
        "before_update = lambda step: step and dist.recv(torch.ones(1), 1 - rank)",
        (1, "state", None, [0, 1], "wait for each other"),
    ),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_rank_that_ends_a_replay_is_named(ranks, name):
    change, expected = ENDINGS[name]
    answer = ranks.against("", PIDS, change, options=QUICK).blames(*expected)
    assert answer.report["coverage"]["steps"] == 1
    nothing_is_left(ranks)


def test_a_rank_that_waits_for_a_working_one_is_not_stuck(ranks):
    evaluates = """
        def after_update(step):
            until = time.monotonic() + 3 * (rank == step == 0)
            while time.monotonic() < until:
                nn.Tanh()(torch.ones(1))
    """
    ranks.against("", evaluates, options=QUICK).agrees()


def test_a_trace_that_lacks_a_rank_or_mixes_two_recordings_is_refused(ranks):
    ranks.on(2).record()
    ranks.record(trace="other")
    shutil.rmtree("trace/rank-1")
    assert "has nothing of rank 1" in ranks.cli("diff", "trace", "other").stderr
    shutil.copytree("other/rank-1", "trace/rank-1")
    assert "from another recording" in ranks.cli("diff", "trace", "other").stderr
    assert "one rank's part" in ranks.cli("diff", "trace/rank-0", "other").stderr
    assert "is a trace already" in ranks.record(trace="other", status=2).stderr
    ranks.on(1).record(trace="other", options=["--force"])
    assert not [*Path("other").glob("rank-*")]
