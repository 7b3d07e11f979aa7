"""Speed and memory, each as a ratio to a bare job in the same run. `make bench` adds the peers.

python benchmarks/speed/run.py [kernel] [diff] [check] [forward] [decode] [dump] [jit]
    [light] [sharing] [scaling] [help]
"""

import statistics
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import arrays
from models import BILLION_BYTES
from turns import TWINRUN, Job, in_turns

PRETRAINED = ("resnet50", "distilgpt2")


def check(models=(*PRETRAINED, "smollm2", "small-gpt"), ways=("equal", "rounding")):
    print("model       bits      first step  later step  peak memory   (in bare steps, and peaks)")
    for model in models:
        # A short step would find the processor's caches cold after each wait.
        turns, of = (4, 10) if model == "small-gpt" else (6, 1)
        for way in ways:
            bare, own = in_turns(*(Job(model, turns * of, kind, of) for kind in ("bare", way)))
            print(
                f"{model:<12}{way:<10}{own.steps[0] / bare.later:>10.1f}"
                f"{own.later / bare.later:>12.1f}{own.peak / bare.peak:>13.2f}"
                f"   ({bare.later:.3g} s, {own.peak / 1e9:.1f} GB; "
                f"the bare first step {bare.steps[0] / bare.later:.1f})",
                flush=True,
            )


def forward():
    for way in ("sdpa", "rounding"):
        (checked,) = in_turns(Job("billion", 1, way, 1))
        times = checked.peak / BILLION_BYTES
        print(f"1.1 billion bfloat16 weights, {way}: the peak is {times:.2f} times their size")


def decode():
    subprocess.run([sys.executable, Path(__file__).with_name("decoding.py")], check=True)


def dump():
    subprocess.run([sys.executable, Path(__file__).with_name("dumping.py")], check=True)


def jit():
    subprocess.run([sys.executable, Path(__file__).with_name("jitting.py")], check=True)


def light():
    peers = [peer for peer in ("opguard", "msprobe") if find_spec(peer)]
    print("model       " + "".join(f"{name:>10}" for name in ("--light", *peers)))
    for model in (*PRETRAINED, "small-gpt"):
        turns, of = (10, 20) if model == "small-gpt" else (12, 1)
        job = partial(Job, model, turns * of, turn=of)
        bare, *others = in_turns(job("bare"), job("bare", light=True), *map(job, peers))
        figures = "".join(f"{own.later / bare.later:>10.2f}" for own in others)
        print(f"{model:<12}{figures}", flush=True)


def sharing():
    apart, together = in_turns(*(Job("small-gpt", 10, way, 1) for way in ("apart", "together")))
    print(f"five variants in one check take {together.later / apart.later:.2f} of their time apart")


def scaling():
    print("ten times the   bits       time  peak memory")
    pairs = {
        "layers": (("layers-100", 3), ("layers-1000", 3)),
        "steps": (("small-gpt", 5), ("small-gpt", 50)),
    }
    for name, both in pairs.items():
        for way in ("equal", "rounding"):
            tries = [in_turns(*(Job(*own, way, own[1], numba=True) for own in both)) for _ in "123"]
            time = statistics.median(sum(large.steps) / sum(small.steps) for small, large in tries)
            peak = max(large.peak / small.peak for small, large in tries)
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
    "forward": forward,
    "decode": decode,
    "dump": dump,
    "jit": jit,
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
