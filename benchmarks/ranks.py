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
from pathlib import Path

import twinrun

sys.path.insert(0, str(Path(__file__).with_name("corpus")))
from zoo import ZOO

WIDTH, DEPTH, ROWS, STEPS = 1024, 8, 48, 2
WEIGHTS = DEPTH * 2 * WIDTH * 4 * WIDTH
PEAK = """
import atexit, os

@atexit.register
def note_peak():
    kilobytes = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
    if "RANK" in os.environ:
        with open(os.environ["PEAKS"], "a") as peaks:
            print(kilobytes, file=peaks)
"""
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


def measured(name, command, folder):
    """Gives the largest peak of a rank, in bytes."""
    peaks, answer = folder / "peaks", folder / "answer.json"
    for path in (peaks, answer):
        path.unlink(missing_ok=True)
    # A replay would undo the file, unless it is reached as one that is open already.
    with peaks.open("a") as file:
        more = {"PEAKS": f"/proc/{os.getpid()}/fd/{file.fileno()}", "GLOO_SOCKET_IFNAME": "lo"}
        start = time.monotonic()
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | more, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    verdict = json.loads(answer.read_text())["reports"][0]["verdict"] if answer.exists() else ""
    peak = 1024 * max(map(int, peaks.read_text().split()))
    print(
        f"{name:28} a rank {peak / 1e9:.2f} GB, the largest process "
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB, {time.monotonic() - start:4.0f} s {verdict}",
        flush=True,
    )
    return peak


def memory(args):
    with tempfile.TemporaryDirectory() as scratch:
        folder, answer = Path(scratch), ["--json", "answer.json"]
        (folder / "case.py").write_text(PEAK + CASE)
        (folder / "script.py").write_text(SCRIPT)
        print(f"{WEIGHTS / 1e6:.0f} million weights, {STEPS} steps of AdamW")
        measured("the script on 2 ranks", torchrun(2), folder)
        measured(
            "record on 2 ranks", [*TWINRUN, "record", "-o", "trace", "--", *torchrun(2)], folder
        )
        size = sum(path.stat().st_size for path in (folder / "trace").rglob("*.*"))
        print(f"the trace has {size / WEIGHTS / STEPS:.1f} bytes for each weight and step")
        check = [*TWINRUN, "check", "case.py", "--steps", str(STEPS), *answer, "--against"]
        commands = {
            "check --against fsdp:{}": lambda n: [*check, f"fsdp:{n}"],
            "replay on {} ranks": lambda n: [
                *TWINRUN,
                "replay",
                "trace",
                *answer,
                "--",
                *torchrun(n),
            ],
        }
        falls = True
        for name, command in commands.items():
            peaks = [measured(name.format(n), command(n), folder) for n in (1, 2, 3, 4)]
            print("as shares of one rank's:", *(f"{peak / peaks[0]:.2f}" for peak in peaks))
            falls &= peaks == sorted(peaks, reverse=True)
    return not falls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quiet", "memory"])
    parser.add_argument("--only", default="", help="part of a network's name")
    args = parser.parse_args()
    return int(bool({"quiet": quiet, "memory": memory}[args.what](args)))


if __name__ == "__main__":
    sys.exit(main())
