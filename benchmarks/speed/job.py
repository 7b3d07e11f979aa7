"""One measured job, in a process of its own. It prints the time of each step, and its peak memory.

python benchmarks/speed/job.py MODEL STEPS WAY [--numba]

WAY is bare, opguard, msprobe, equal, rounding, apart or together. --numba loads Numba first, which
a short check would not.
"""

import json
import os
import resource
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from models import MODELS, rounding_differently


def train(parts, steps, watcher):
    torch.manual_seed(0)
    model = parts["model"]().train()
    optimizer, times = parts["optimizer"](model.parameters()), []
    around = watcher(model)
    for step in range(steps):
        times.append(time.perf_counter())
        with around():
            inputs, target = parts["batch"](step)
            optimizer.zero_grad()
            output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
            loss = parts["loss"](output, target)
            del output
            loss.backward()
            optimizer.step()
    return [*times, time.perf_counter()]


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


def check(name, parts, steps, way):
    import twinrun
    from twinrun._check.request import make_candidate, make_request
    from twinrun._check.running import report_on

    other = parts if way == "equal" else rounding_differently(parts)
    is_layout = way == "rounding" and name == "resnet50"
    candidate = make_candidate("channels-last" if is_layout else twinrun.Case(**other))
    request, begun = make_request(twinrun.Case(**parts), steps, 0, None, (), None), {}
    report = report_on(
        request, candidate, lambda step, _: begun.setdefault(step, time.perf_counter())
    )
    assert report.verdict == ("identical" if way == "equal" else "rounding"), report
    return [*begun.values(), time.perf_counter()]


def variants(parts, steps, way):
    """Some variants, three times over, with or without a reference in common."""
    from dataclasses import replace

    import twinrun
    from twinrun._check.request import make_candidate, make_request
    from twinrun._check.running import report_on
    from twinrun._check.sharing import sharing

    names = "repeat", "recompute", "fused-optimizer", "accumulate:2", "float64"
    request, times = make_request(twinrun.Case(**parts), steps, 0, None, (), None), []
    for _ in range(3):
        times.append(time.perf_counter())
        with sharing(len(names) if way == "together" else 1, steps) as shared:
            for name in names:
                report = report_on(replace(request, shared=shared), make_candidate(name))
                assert report.verdict in ("identical", "rounding"), report
    return [*times, time.perf_counter()]


def peak():
    """On Linux, getrusage would give the peak of the process that started this one, if higher."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def main():
    name, steps, way = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    watchers = {"bare": lambda model: nullcontext, "opguard": opguard, "msprobe": msprobe}
    parts = MODELS[name]()
    if "--numba" in sys.argv:
        from twinrun._judge import distance, spreading

        spreading.loops_for(1 << 40)
        distance.size(torch.ones(2).numpy())
    if way in watchers:
        times = train(parts, steps, watchers[way])
    elif way in ("apart", "together"):
        times = variants(parts, steps, way)
    else:
        times = check(name, parts, steps, way)
    print("\nRESULT", json.dumps({"steps": [b - a for a, b in pairwise(times)], "peak": peak()}))


if __name__ == "__main__":
    main()
