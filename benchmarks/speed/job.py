"""One measured job, in a process of its own. It prints the time of each step, and its peak memory.

python benchmarks/speed/job.py MODEL STEPS WAY [--numba] [--turns-of N]

WAY is bare, opguard, msprobe, equal, rounding, sdpa, apart or together. --numba loads Numba first,
which a short check would not. With --turns-of, it waits for a line of input before every N steps.
"""

import argparse
import json
import os
import resource
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
from models import MODELS, rounding_differently


class Clock:
    """Times the steps, without the waits for its turn."""

    def __init__(self, turn):
        self.steps, self._turn, self._start = [], turn, None

    def stop(self):
        if self._start is not None:
            self.steps.append(time.perf_counter() - self._start)

    def begin(self, step):
        if self._start is not None and step == len(self.steps):
            return
        self.stop()
        if self._turn and step % self._turn == 0:
            print("\nWAITING", flush=True)
            sys.stdin.readline()
        self._start = time.perf_counter()


def train(parts, steps, watcher, clock):
    torch.manual_seed(0)
    model = parts["model"]().train()
    optimizer, around = parts["optimizer"](model.parameters()), watcher(model)
    for step in range(steps):
        clock.begin(step)
        with around():
            inputs, target = parts["batch"](step)
            optimizer.zero_grad()
            output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
            loss = parts["loss"](output, target)
            del output
            loss.backward()
            optimizer.step()


def opguard(model):
    """Its own wrapper, around each innermost module. Its command would edit PyTorch's sources."""
    os.environ["OPGUARD_TRACE_OUTPUT_BASE"] = os.getcwd()
    from opguard.runtime_tracer import flush_trace_buffer
    from opguard.wrapped_ops import make_wrapper

    for number, layer in enumerate(model.modules()):
        if not [*layer.children()]:
            layer.forward = partial(make_wrapper(type(layer).__name__)(number), layer.forward)

    @contextmanager
    def around():
        yield
        flush_trace_buffer()

    return around


def msprobe(model):
    """Statistics at each module, which is its lightest level."""
    from msprobe.pytorch import PrecisionDebugger

    debugger = PrecisionDebugger(task="statistics", dump_path="dump", level="L0")

    @contextmanager
    def around():
        debugger.start(model)
        yield
        debugger.stop()
        debugger.step()

    return around


def check(name, parts, steps, way, clock):
    import twinrun
    from twinrun._check.request import make_candidate, make_request
    from twinrun._check.running import report_on

    other = parts if way == "equal" else rounding_differently(parts)
    variant = {("resnet50", "rounding"): "channels-last", ("billion", "sdpa"): "attention:sdpa"}
    candidate = make_candidate(variant.get((name, way)) or twinrun.Case(**other))
    request = make_request(twinrun.Case(**parts), steps, 0, None, (), None)
    report = report_on(request, candidate, lambda step, _: clock.begin(step))
    assert report.verdict == ("identical" if way == "equal" else "rounding"), report


def variants(parts, steps, way, clock):
    """Some variants, three times over, with or without a reference in common."""
    from dataclasses import replace

    import twinrun
    from twinrun._check.request import make_candidate, make_request
    from twinrun._check.running import report_on
    from twinrun._check.sharing import sharing

    names = "repeat", "recompute", "fused-optimizer", "accumulate:2", "float64"
    request = make_request(twinrun.Case(**parts), steps, 0, None, (), None)
    for attempt in range(3):
        clock.begin(attempt)
        with sharing(len(names) if way == "together" else 1, steps) as shared:
            for name in names:
                report = report_on(replace(request, shared=shared), make_candidate(name))
                assert report.verdict in ("identical", "rounding"), report


def peak():
    """On Linux, getrusage would give the peak of the process that started this one, if higher."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("steps", type=int)
    parser.add_argument("way")
    parser.add_argument("--numba", action="store_true")
    parser.add_argument("--turns-of", type=int)
    args = parser.parse_args()
    name, steps, way, clock = args.model, args.steps, args.way, Clock(args.turns_of)
    watchers = {"bare": lambda model: nullcontext, "opguard": opguard, "msprobe": msprobe}
    parts = MODELS[name]()
    if args.numba:
        from twinrun._judge import distance, spreading

        spreading.loops_for(1 << 40)
        distance.size(torch.ones(2).numpy())
    if way in watchers:
        train(parts, steps, watchers[way], clock)
    elif way in ("apart", "together"):
        variants(parts, steps, way, clock)
    else:
        check(name, parts, steps, way, clock)
    clock.stop()
    print("\nRESULT", json.dumps({"steps": clock.steps, "peak": peak()}), flush=True)


if __name__ == "__main__":
    main()
