"""Kill twinrun or its script at random moments of a replay that rewrites its checkpoints.

python benchmarks/replay_kills.py [--times 20]
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TWINRUN = [sys.executable, "-m", "twinrun"]
STEPS = 60
SCRIPT = f"""
import os, shutil, sqlite3, subprocess, sys
import h5py, numpy as np, safetensors.torch, torch

torch.manual_seed(0)
model = torch.nn.Linear(256, 256)
optimizer = torch.optim.AdamW(model.parameters())
log = open("log.txt", "a", buffering=1)
for step in range({STEPS}):
    optimizer.zero_grad()
    model(torch.randn(8, 256)).square().mean().backward()
    optimizer.step()
    state = model.state_dict() | {{"stamp": torch.tensor(os.getpid())}}
    torch.save(state, "last.pt")
    shutil.rmtree("best", ignore_errors=True)
    os.mkdir("best")
    safetensors.torch.save_file(state, "best/model.safetensors")
    with h5py.File("weights.h5", "w") as file:
        file["stamp"] = os.getpid()
    np.memmap("table.bin", "int64", "w+", shape=4)[:] = os.getpid()
    with sqlite3.connect("runs.db") as runs:
        runs.execute("create table if not exists steps (step)")
        runs.execute("insert into steps values (?)", [step])
    subprocess.run("cp last.pt partial && mv partial copy.pt", shell=True, check=True)
    print(step, file=log)
    print(os.getpid(), flush=True)
"""
COMMAND = ["--", "bash", "-c", f"{sys.executable} train.py; true"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def has_ended(pid, seconds=10):
    deadline = time.monotonic() + seconds
    while Path(f"/proc/{pid}/fd/1").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return time.monotonic() < deadline


def killed_replay(work, trace, chance, environment):
    """Says who was killed and when, and whether the script then ended."""
    process = subprocess.Popen(
        [*TWINRUN, "replay", trace, *COMMAND],
        cwd=work,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    for _ in range(step := chance.randint(1, STEPS // 2)):
        script = int(process.stdout.readline())
    time.sleep(chance.uniform(0, 0.05))
    who, how = chance.choice(["twinrun", "script"]), chance.choice([signal.SIGKILL, signal.SIGTERM])
    os.kill(process.pid if who == "twinrun" else script, how)
    process.communicate()
    return f"{how.name} to {who} after step {step - 1}", has_ended(script)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, kept = random.Random(args.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        (work := Path(scratch, "work")).mkdir()
        (temporary := Path(scratch, "tmp")).mkdir()
        (work / "train.py").write_text(SCRIPT)
        trace, environment = Path(scratch, "trace"), os.environ | {"TMPDIR": str(temporary)}
        record = [*TWINRUN, "record", "-o", trace, "--steps", str(STEPS), *COMMAND]
        subprocess.run(record, cwd=work, check=True, capture_output=True)
        originals = contents(work)
        for _ in range(args.times):
            what, ended = killed_replay(work, trace, chance, environment)
            intact = contents(work) == originals
            kept += intact and ended
            print(f"{what}: files intact {intact}, script ended {ended}", flush=True)
    print(f"kills that left all {len(originals)} files as they were: {kept}/{args.times}")
    return int(kept < args.times)


if __name__ == "__main__":
    sys.exit(main())
