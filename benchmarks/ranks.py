"""Several ranks: false alarms on the corpus's networks, and the memory, disk and time they take.

python benchmarks/ranks.py quiet [--only gpt]
python benchmarks/ranks.py memory
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import twinrun

sys.path.insert(0, str(Path(__file__).with_name("corpus")))
from zoo import ZOO

WIDTH, DEPTH, ROWS, STEPS = 1024, 8, 48, 2
WEIGHTS = DEPTH * 2 * WIDTH * 4 * WIDTH
CASE = f"""
import torch
from torch import nn

class Block(nn.Sequential):
    def __init__(self):
        up, down = nn.Linear({WIDTH}, {4 * WIDTH}, False), nn.Linear({4 * WIDTH}, {WIDTH}, False)
        super().__init__(nn.LayerNorm({WIDTH}), up, nn.GELU(), down)

    def forward(self, x):
        return x + super().forward(x)

def model():
    return nn.Sequential(*(Block() for _ in range({DEPTH})))

def batch(step):
    return torch.randn(2, {ROWS}, {WIDTH}, generator=torch.Generator().manual_seed(step)).unbind()

loss = nn.functional.mse_loss
optimizer = lambda params: torch.optim.AdamW(params, lr=1e-4)
"""
# As a large model is built: each block is sharded before the next is made.
SCRIPT = f"""
import os
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from case import *

distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()
mesh = init_device_mesh("cpu", (ranks,))
torch.manual_seed(0)
net = nn.Sequential(*(fully_shard(Block(), mesh=mesh) for _ in range({DEPTH})))
fully_shard(net, mesh=mesh)
adam = optimizer(net.parameters())
for step in range({STEPS}):
    x, y = (whole[rank::ranks] for whole in batch(step))
    adam.zero_grad()
    loss(net(x), y).backward()
    adam.step()
distributed.barrier()
distributed.destroy_process_group()
"""
TWINRUN = [sys.executable, "-m", "twinrun"]


def quiet(args):
    checks = [
        (name, f"{kind}:{ranks}", None, [])
        for name in ZOO.keys() - {"seresnext"}
        for kind in ("ddp", "zero", "fsdp")
        for ranks in (2, 4)
    ]
    checks += [("seresnext", "zero:2", "ddp:2", []), ("seresnext", "ddp:2", None, ["stem.1"])]
    wrong, checks = 0, [check for check in sorted(checks, key=str) if args.only in check[0]]
    for name, variant, reference, culprit in checks:
        report = twinrun.compare(twinrun.Case(**vars(ZOO[name])), variant, reference=reference)
        first = [finding.where for finding in report.findings[:1]]
        right = first == culprit and report.verdict != "inconclusive"
        print(name, variant, f"against {reference or 'one process'}:", report.verdict, *first)
        print(report if not right else "", end="\n" * (not right), flush=True)
        wrong += not right
    print(f"right: {len(checks) - wrong}/{len(checks)}")
    return wrong or not checks


def torchrun(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    local = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr"]
    # As in twinrun's own workers, freed tensors go back to the system.
    return ["env", f"MALLOC_MMAP_THRESHOLD_={1 << 20}", *launcher, *local, "127.0.0.1", "script.py"]


def note_peaks(parent, peaks):
    with suppress(psutil.Error, OSError, IndexError):  # a process may end at any moment
        for process in (parent, *parent.children(recursive=True)):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks[process.pid] = 1024 * int(status.partition("VmHWM:")[2].split()[0])


def measured(name, command, folder):
    """Give the peak of the largest process that a command starts, in bytes."""
    answer, peaks, start = folder / "answer.json", {}, time.monotonic()
    answer.unlink(missing_ok=True)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        note_peaks(process, peaks)
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{name} failed")
    verdict = json.loads(answer.read_text())["reports"][0]["verdict"] if answer.exists() else ""
    print(
        f"{name:34} the largest process {max(peaks.values()) / 1e9:.2f} GB, the first "
        f"{peaks[process.pid] / 1e9:.2f} GB, {time.monotonic() - start:4.0f} s {verdict}",
        flush=True,
    )
    return max(peaks.values())


def memory(args):
    with tempfile.TemporaryDirectory() as scratch:
        folder, answer = Path(scratch), ["--json", "answer.json"]
        (folder / "case.py").write_text(CASE)
        (folder / "script.py").write_text(SCRIPT)
        print(f"{WEIGHTS / 1e6:.0f} million weights, {STEPS} steps of AdamW")
        measured("the script on 2 ranks", torchrun(2), folder)
        measured(
            "record on 2 ranks", [*TWINRUN, "record", "-o", "trace", "--", *torchrun(2)], folder
        )
        size = sum(path.stat().st_size for path in (folder / "trace").rglob("*.*"))
        print(f"the trace has {size / WEIGHTS / STEPS:.1f} bytes for each weight and step")
        check = [*TWINRUN, "check", "case.py", "--steps", str(STEPS), *answer]
        replay = [*TWINRUN, "replay", "trace", *answer, "--"]
        commands = {
            "check of accumulate:2": (
                [*check, "--against", "accumulate:2"],
                [*check, "--reference", "fsdp:4", "--against", "fsdp:4+accumulate:2"],
            ),
            "replay": ([*replay, *torchrun(1)], [*replay, *torchrun(4)]),
        }
        shares = []
        for name, (alone, on_ranks) in commands.items():
            whole = measured(f"{name}, one process", alone, folder)
            shares.append(measured(f"{name}, 4 ranks", on_ranks, folder) / whole)
            print(f"as a share of one process's: {shares[-1]:.2f}")
        measured("check of fsdp:4 against one process", [*check, "--against", "fsdp:4"], folder)
    return max(shares) > 0.6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quiet", "memory"])
    parser.add_argument("--only", default="", help="part of a network's name")
    args = parser.parse_args()
    return int(bool({"quiet": quiet, "memory": memory}[args.what](args)))


if __name__ == "__main__":
    sys.exit(main())
