"""Kill recordings of a script at random moments, and replay what they have left.

python benchmarks/scripts.py kills [--times 20]
python benchmarks/scripts.py train --only gpt    # the script: a network of the corpus, or a pair
"""

import argparse
import importlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).with_name("corpus")))

STEPS = 3
TWINRUN = [sys.executable, "-m", "twinrun"]


def recipe_of(corpus, label):
    """A network by its name, or changed by a pair as `network/name`."""
    for pair in corpus.PAIRS:
        if label == f"{pair.network}/{pair.name}":
            return pair.edit(corpus.ZOO[pair.network])
    return corpus.ZOO[label]


def train(args):
    """The script itself, which knows nothing of twinrun."""
    recipe = recipe_of(importlib.import_module(args.pairs), args.only)
    torch.manual_seed(args.seed)
    model = recipe.model()
    optimizer = recipe.optimizer(model.parameters())
    for step in range(args.steps):
        inputs, target = recipe.batch(step)
        optimizer.zero_grad()
        recipe.loss(model(inputs), target).backward()
        optimizer.step()


def script(args, label, steps=STEPS):
    options = ["--only", label, "--pairs", args.pairs, "--seed", str(args.seed)]
    return ["--", sys.executable, __file__, "train", *options, "--steps", str(steps)]


def replayed(trace, command):
    answer = trace.with_suffix(".json")
    answer.unlink(missing_ok=True)
    words = [*TWINRUN, "replay", trace, "--json", answer, *command]
    done = subprocess.run(words, capture_output=True, text=True)
    report = json.loads(answer.read_text())["reports"][0] if answer.exists() else None
    return report, done.stdout + done.stderr


def kills(args):
    """Kill the command and the script together, at a moment after the trace's folder appears."""
    chance, opened = random.Random(args.seed), 0
    for _ in range(args.times):
        with tempfile.TemporaryDirectory() as scratch:
            trace = Path(scratch, "trace")
            words = [*TWINRUN, "record", "-o", trace, "--steps", "999", *script(args, "gpt", 999)]
            environment = os.environ | {"TMPDIR": scratch}
            process = subprocess.Popen(
                words, start_new_session=True, stderr=subprocess.DEVNULL, env=environment
            )
            while not any(trace.glob("tensors-*")) and process.poll() is None:
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 2))
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            report, text = replayed(trace, script(args, "gpt", 999))
            steps = len(json.loads((trace / "manifest.json").read_text())["steps"])
            good = report and (report["verdict"], report["coverage"]["steps"]) == (
                "identical" if steps else "inconclusive",
                steps,
            )
            opened += bool(good)
            print(f"{steps} steps kept: {'ok' if good else text}", flush=True)
    print(f"killed recordings that replay whole: {opened}/{args.times}")
    return opened < args.times


def main():
    jobs = {job.__name__: job for job in (kills, train)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--only", default="")
    parser.add_argument("--pairs", default="pairs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--times", type=int, default=20)
    args = parser.parse_args()
    return int(bool(jobs[args.job](args)))


if __name__ == "__main__":
    sys.exit(main())
