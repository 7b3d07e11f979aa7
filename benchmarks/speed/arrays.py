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
from safetensors.torch import save_file
from turns import TWINRUN

from twinrun._backends.torch.arrays import to_array
from twinrun._judge import spreading
from twinrun._judge.distance import distance

BY_TORCH = """
import contextlib, sys, torch
from safetensors.torch import load_file
reference, candidate = map(load_file, sys.argv[1:])
for name in reference:
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(candidate[name], reference[name])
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


def _own_memory(command):
    """The peak of a command's memory, without the files' pages in the cache."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as job, suppress(psutil.NoSuchProcess):
        while job.poll() is None:
            memory = job.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.005)
    return peak


def diff():
    changes = {
        "equal": lambda tensor: tensor,
        "one last place off": lambda tensor: tensor.nextafter(tensor * 2),
        "all differ": lambda tensor: tensor + 1e-3 * tensor.flip(0),
    }

    run = partial(subprocess.run, capture_output=True, text=True)
    print("files of 1 GB        verdict    x a script of assert_close  own memory")
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"{name}.safetensors")) for name in "ab"]
        ours, script = [*TWINRUN, "diff", *paths], [sys.executable, "-c", BY_TORCH, *paths]
        torch.manual_seed(0)
        weights = {f"layers.{n}.weight": torch.randn(1024, 4096) for n in range(60)}
        save_file(weights, paths[0])
        for name, change in changes.items():
            save_file({key: change(tensor) for key, tensor in weights.items()}, paths[1])
            verdict = run(ours).stdout.split()[0].lower()
            seconds = best(partial(run, ours), 3)
            speed = best(partial(run, script, check=True), 3) / seconds
            memory = _own_memory(ours) / 1e6
            print(f"{name:<21}{verdict:<11}{speed:>26.1f}{memory:>9.0f} MB   ({seconds:.2f} s)")
