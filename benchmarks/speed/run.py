"""Speed and memory, each as a ratio to a bare job in the same run. `make bench` adds the peers.

python benchmarks/speed/run.py [kernel] [diff] [check] [gpt2] [light] [sharing] [scaling] [help]
"""

import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import arrays

TWINRUN = [sys.executable, "-m", "twinrun"]
PRETRAINED = ("resnet50", "distilgpt2")


def job(model, steps, way, record=None, numba=False):
    """The first step's time, the median of the later ones, the time of all, and the peak memory."""
    command = [sys.executable, Path(__file__).with_name("job.py"), model, str(steps), way]
    command += ["--numba"] if numba else []
    with tempfile.TemporaryDirectory() as folder:
        before = [] if record is None else [*TWINRUN, "record", "-o", "trace", *record, "--"]
        done = subprocess.run([*before, *command], capture_output=True, text=True, cwd=folder)
    if done.returncode:
        sys.exit(f"{model} {way} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    found = json.loads(done.stdout.rpartition("RESULT")[2].splitlines()[0])
    first, *later = found["steps"]
    return {"first": first, "step": statistics.median(later), "all": first + sum(later)} | found


def check(models=(*PRETRAINED, "small-gpt"), ways=("equal", "rounding")):
    print("model       bits      first step  later step  peak memory   (in bare steps, and peaks)")
    for model in models:
        plain = partial(job, model, 40 if model == "small-gpt" else 5, "bare")
        after = plain()
        for way in ways:
            # The machine's speed drifts, so the bare job runs before and after.
            before, own, after = after, job(model, 10 if model == "small-gpt" else 4, way), plain()
            bare = {key: (before[key] + after[key]) / 2 for key in ("step", "peak")}
            print(
                f"{model:<12}{way:<10}{own['first'] / bare['step']:>10.1f}"
                f"{own['step'] / bare['step']:>12.1f}{own['peak'] / bare['peak']:>13.2f}"
                f"   ({bare['step']:.3g} s, {own['peak'] / 1e9:.1f} GB)",
                flush=True,
            )


def light():
    peers = [peer for peer in ("opguard", "msprobe") if find_spec(peer)]
    print("model       " + "".join(f"{name:>10}" for name in ("--light", *peers)))
    for model in (*PRETRAINED, "small-gpt"):
        steps = 200 if model == "small-gpt" else 5
        # In turn, and by the quickest step: a machine's speed drifts by more than is measured.
        ways = (None, ["--light"]) * 2
        times = [min(job(model, steps, "bare", record)["steps"]) for record in ways]
        found = [min(times[1::2]), *(min(job(model, steps, peer)["steps"]) for peer in peers)]
        print(
            f"{model:<12}" + "".join(f"{own / min(times[::2]):>10.2f}" for own in found), flush=True
        )


def sharing():
    apart, together = (job("small-gpt", 10, way)["step"] for way in ("apart", "together"))
    print(f"five variants in one check take {together / apart:.2f} of their time apart")


def scaling():
    print("ten times the   bits       time  peak memory")
    pairs = {
        "layers": (("layers-100", 3), ("layers-1000", 3)),
        "steps": (("small-gpt", 5), ("small-gpt", 50)),
    }
    for name, both in pairs.items():
        for way in ("equal", "rounding"):
            small, large = (job(*own, way, numba=True) for own in both)
            time, peak = (large[key] / small[key] for key in ("all", "peak"))
            print(f"{name:<16}{way:<9}{time:>6.1f}{peak:>13.2f}", flush=True)


def start_up():
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    commands = [*TWINRUN, "--help"], [sys.executable, "-c", "pass"]
    ours, bare = (arrays.best(partial(run, command), 20) for command in commands)
    print(f"twinrun --help takes {ours / bare:.1f} times python -c pass ({ours:.2f} s)")


PARTS = {
    "kernel": arrays.kernel,
    "diff": arrays.diff,
    "check": check,
    "gpt2": partial(check, ["gpt2"], ["rounding"]),
    "light": light,
    "sharing": sharing,
    "scaling": scaling,
    "help": start_up,
}

if __name__ == "__main__":
    if not {*sys.argv[1:]} <= PARTS.keys():
        sys.exit(__doc__)
    for part in sys.argv[1:] or PARTS:
        print(f"\n== {part}", flush=True)
        PARTS[part]()
