"""On macOS and Windows, a command that cannot work says so at once. Both are only imitated."""

import os
import subprocess
import sys

import pytest

# PyTorch, psutil and the standard library have chosen their own ways by the time these names go.
LIKE_WINDOWS = """
import os, psutil, select, signal, sys, torch, torch._dynamo
sys.modules["fcntl"] = sys.modules["resource"] = None
for module, names in {
    os: "fork register_at_fork setpgid killpg getuid pread pwrite sched_getaffinity O_PATH",
    select: "poll",
    signal: "SIGKILL SIGHUP SIGUSR1",
}.items():
    for name in names.split():
        delattr(module, name)
from twinrun._cli import main
main()
"""


def test_check_works_on_windows_and_names_what_it_leaves_out(write):
    against = [word for v in ("float64", "ddp:2", "resume:1") for word in ("--against", v)]
    command = [sys.executable, "-c", LIKE_WINDOWS, "check", write("case.py"), *against]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3, done.stdout + done.stderr
    assert "rounding" in done.stdout.lower() and done.stdout.count("WSL") >= 2


@pytest.mark.parametrize("words", [["record", "-o", "trace"], ["replay", "trace"]])
def test_scripts_are_refused_on_windows(cli, monkeypatch, tmp_path, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(os, "fork")
    done = cli(*words, "--", sys.executable, "train.py")
    assert done.returncode == 2 and "WSL" in done.stderr and not [*tmp_path.iterdir()]


def test_a_replay_on_macos_is_refused_before_its_trace_is_read(cli, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    command = "--", sys.executable, "train.py"
    assert "--allow-writes /" in cli("replay", "absent", *command).stderr
    assert "absent" in cli("replay", "absent", "--allow-writes", "/", *command).stderr
