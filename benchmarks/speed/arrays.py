"""The distance kernel and `twinrun diff`, beside other ways to compare arrays."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import load_file, save_file

from twinrun._backends.torch.arrays import to_array
from twinrun._judge import spreading
from twinrun._judge.distance import distance

# Start-up is the imports, Numba's among them, and a first diff that loads its compiled loops.
DIFF = """
import sys, time
from pathlib import Path
from twinrun._check.weight_files import diff_files
from twinrun._judge import spreading
spreading.loops_for(1 << 40)
for _ in range(12):
    start = time.perf_counter()
    report = diff_files(Path(sys.argv[1]), Path(sys.argv[2]), (), lambda share, doing: None)
    print(report.verdict, time.perf_counter() - start)
"""


def best(function, times=7):
    found = []
    for _ in range(times):
        start = time.perf_counter()
        function()
        found.append(time.perf_counter() - start)
    return min(found)


def assert_close(own, theirs):
    with suppress(AssertionError):
        torch.testing.assert_close(own, theirs)


def polygraphy(own, theirs):
    from polygraphy.comparator import CompareFunc, IterationResult
    from polygraphy.logger import G_LOGGER

    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        CompareFunc.simple(atol=1, rtol=1)(
            IterationResult({"x": own}), IterationResult({"x": theirs})
        )


def kernel():
    print("type       GB/s  of torch.dot's speed  x assert_close  x numpy.testing  x Polygraphy")
    spreading.loops_for(1 << 40)
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        theirs = torch.randn((256 << 20) // dtype.itemsize).to(dtype)
        own = theirs * (1 + torch.finfo(dtype).eps)
        arrays = to_array(own), to_array(theirs)
        pairs = [
            (best(partial(distance, *arrays), 3), best(partial(torch.dot, own, theirs), 3))
            for _ in range(20)
        ]
        ours, dot = map(min, zip(*pairs, strict=True))
        ratios = [dot / ours, best(partial(assert_close, own, theirs), 2) / ours]
        if dtype == torch.float32:
            ratios.append(best(partial(np.testing.assert_allclose, *arrays, 1e-5), 2) / ours)
            with suppress(ImportError):
                ratios.append(best(partial(polygraphy, *arrays), 1) / ours)
        figures = "".join(f"{ratio:>16.2f}" for ratio in ratios)
        print(f"{str(dtype)[6:]:<9}{2 * own.nbytes / ours / 1e9:6.1f}      {figures}", flush=True)


def _diff(first, second):
    """Its verdict, its time, and its own memory: that is without the files' pages in the cache."""
    with psutil.Popen([sys.executable, "-c", DIFF, first, second], stdout=subprocess.PIPE) as job:
        peak = 0
        with suppress(psutil.NoSuchProcess):
            while job.poll() is None:
                memory = job.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
                time.sleep(0.005)
        lines = [line.split() for line in job.stdout.read().decode().splitlines()]
    return lines[0][0], min(float(seconds) for _, seconds in lines), peak


def diff():
    changes = {
        "equal": lambda tensor: tensor,
        "one last place off": lambda tensor: tensor.nextafter(tensor * 2),
        "all differ": lambda tensor: tensor + 1e-3 * tensor.flip(0),
    }

    def by_torch(*paths):
        theirs, own = map(load_file, paths)
        for name in theirs:
            assert_close(own[name], theirs[name])

    print(
        "files                verdict    x assert_close  own memory  time and memory of 1 GB to 0.1"
    )
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"{name}.safetensors")) for name in "ab"]
        for name, change in changes.items():
            found = []
            for count in (6, 60):
                torch.manual_seed(0)
                weights = {f"layers.{n}.weight": torch.randn(1024, 4096) for n in range(count)}
                save_file(weights, paths[0])
                save_file({key: change(tensor) for key, tensor in weights.items()}, paths[1])
                del weights
                found.append(_diff(*paths))
            (_, short, little), (verdict, seconds, peak) = found
            print(
                f"{name:<21}{verdict:<11}{best(partial(by_torch, *paths), 3) / seconds:>14.1f}"
                f"{peak / 1e6:>9.0f} MB{seconds / short:>10.1f}{peak / little:>6.2f}"
                f"   ({seconds:.2f} s)",
                flush=True,
            )
