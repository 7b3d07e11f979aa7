"""Ranks under torchrun itself: on this host, and on two that are network namespaces."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from scripting import RANKS_SCRIPT

TWINRUN = [sys.executable, "-m", "twinrun"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# In a namespace of the test's own, two hosts with a cable between them and none to anywhere else.
NETWORK = """
set -e
mount -t tmpfs none /run
for n in 0 1; do ip netns add host$n; done
ip link add cable netns host0 type veth peer name cable netns host1
for n in 0 1; do
    ip -n host$n address add 10.99.0.$((n + 1))/24 dev cable
    ip -n host$n link set cable up
    ip -n host$n link set lo up
done
printf '127.0.0.1 localhost\\n10.99.0.1 host0\\n10.99.0.2 host1\\n' > /run/hosts
mount --bind /run/hosts /etc/hosts
"""
ON_BOTH = """
for n in 0 1; do
    mkdir -p tmp$n
    GLOO_SOCKET_IFNAME=cable TMPDIR=$PWD/tmp$n ip netns exec host$n unshare --uts sh -c '
        n=$1; shift; hostname host$n; set +e
        "$@" --node-rank $n $SCRIPT > out$n.txt 2>&1; echo $? > status$n.txt' - $n "$@" &
done
wait
"""
UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount", "sh", "-c"]


def write(name, changes):
    Path(name).write_text(RANKS_SCRIPT.replace("CHANGES", changes))
    return name


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*UNSHARE, NETWORK]):
        pytest.skip("needs network namespaces, and iproute2")

    def run(words, script, each=1):
        launcher = [*TORCHRUN, "--nnodes", "2", "--nproc-per-node", str(each)]
        command = [*TWINRUN, *words, "--", *launcher, "--master-addr", "10.99.0.1"]
        environment = os.environ | {"SCRIPT": script}
        subprocess.run([*UNSHARE, NETWORK + ON_BOTH, "-", *command], env=environment, timeout=300)
        return [
            (int(Path(f"status{n}.txt").read_text()), Path(f"out{n}.txt").read_text())
            for n in (0, 1)
        ]

    return run


def test_record_and_replay_across_two_hosts(hosts):
    for rank, (status, text) in enumerate(hosts(["record", "-o", "trace"], write("a.py", ""))):
        assert status == 0 and f"(0 to 1) on rank {rank} in trace" in text, text
    # It has more steps than the trace, so it must be stopped on both hosts.
    script = write("b.py", "wrap, steps = fsdp, range(9)\nif rank: model[1].eps = 1e-6")
    for status, text in hosts(["replay", "trace"], script):
        assert status == 1 and "step 0, rank 1, forward pass of 1 (LayerNorm" in text, text
        assert "all the others agree" in text and "Traceback" not in text, text
    assert sorted(os.listdir("trace")) == ["manifest.json", "rank-0", "rank-1"]


@pytest.mark.slow
def test_two_hosts_agree_with_fewer_ranks_and_survive_a_kill(hosts):
    hosts(["record", "-o", "trace"], write("a.py", ""))
    for status, text in hosts(["replay", "trace"], write("b.py", "wrap = fsdp"), each=2):
        assert status == 0 and "ROUNDING" in text, text
    dies = "before_update = lambda step: step and rank and os.kill(os.getpid(), signal.SIGKILL)"
    for status, text in hosts(["replay", "trace"], write("c.py", dies)):
        assert status == 1 and "the process of rank 1 died" in text, text


@pytest.mark.slow
def test_a_rank_that_is_killed_under_torchrun(ranks, tmp_path):
    ranks.on(1).record()
    script = write(
        "dies.py",
        """
os.write(1, f"pid {os.getpid()} {os.getppid()}\\n".encode())
def kill(*given):
    if rank == 1 and step == 1:
        os.kill(os.getpid(), signal.SIGKILL)
model[3].register_forward_pre_hook(kill)
""",
    )
    launcher = [*TORCHRUN, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    launcher += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    del environment["GROUP"]
    command = [*TWINRUN, "replay", "trace", "--json", "answer.json", "--", *launcher, script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    (finding,) = json.loads(Path("answer.json").read_text())["reports"][0]["findings"]
    assert (done.returncode, finding["step"], finding["rank"]) == (1, 1, 1), done.stdout
    lines = [line.split()[1:3] for line in done.stdout.splitlines() if line.startswith("pid ")]
    assert lines and not any(psutil.pid_exists(int(pid)) for pids in lines for pid in pids)
