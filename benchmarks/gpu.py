"""All that twinrun does on a GPU, in one table. `make gpu` runs it, on the stand-in if need be.

python benchmarks/gpu.py [--only tests,corpus,variants,cost]
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch
from torch import nn

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "benchmarks/corpus"))
from edits import on  # noqa: E402
from zoo import ZOO  # noqa: E402

import twinrun  # noqa: E402

IS_REAL = "STANDIN_CUDA" not in os.environ
PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"


class Row(NamedTuple):
    what: str
    outcome: str
    detail: str


def lacks(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return missing and f"{' and '.join(missing)} must be installed"


def python(*words):
    """Two of these run side by side."""
    environment = os.environ | {"OMP_NUM_THREADS": str(max(min(os.cpu_count() // 2, 4), 1))}
    return subprocess.run(
        [sys.executable, *words], cwd=ROOT, env=environment, capture_output=True, text=True
    )


def tests():
    if why := lacks("pytest", "hypothesis"):
        return [Row("the GPU tests", SKIPPED, why)]
    with tempfile.TemporaryDirectory() as folder:
        workers = () if lacks("xdist") else ("-n", str(min(os.cpu_count() // 4, 4)))
        done = python("-m", "pytest", "-q", *workers, "tests/gpu", f"--junitxml={folder}/tests.xml")
        if done.returncode > 1:
            return [Row("the GPU tests", FAILED, done.stdout + done.stderr)]
        cases = ElementTree.parse(f"{folder}/tests.xml").findall(".//testcase")
    outcomes = {"failure": FAILED, "error": FAILED, "skipped": SKIPPED}
    rows = [
        Row(f"  {case.get('name')}", outcomes[part.tag], part.get("message", ""))
        for case in cases
        for part in case
        if part.tag in outcomes
    ]
    detail = f"{len(cases) - len(rows)} of {len(cases)} passed"
    return [Row("the GPU tests", FAILED if done.returncode else PASSED, detail), *rows]


def corpus():
    done = python("benchmarks/corpus/score.py", "--devices", "cpu", "cuda")
    detail = done.stdout.replace("twinrun: ", "") or done.stderr
    return [Row("the corpus, CPU against CUDA", FAILED if done.returncode else PASSED, detail)]


def harmless(network, variant, reference=None):
    recipe = ZOO[network] if variant.startswith("cuda") else on("cuda", ZOO[network])
    report = twinrun.compare(twinrun.Case(**vars(recipe)), variant, reference=reference, steps=2)
    what = f"{network} under {variant}"
    if report.verdict in ("identical", "rounding"):
        return Row(what, PASSED, str(report.verdict))
    is_absent = report.verdict == "inconclusive" and re.match("it cannot run here", report.reason)
    return Row(what, SKIPPED, report.reason) if is_absent else Row(what, FAILED, str(report))


def variants():
    for variant in ("tf32", "autocast", "autocast:float16"):
        yield from (harmless(network, variant) for network in ("gpt", "seresnext"))
    yield harmless("lstm", "device:cpu")
    yield harmless("gpt", "autocast+attention:flash", "autocast+attention:math")
    no_triton = lacks("triton") if IS_REAL else "the stand-in has no Triton"
    yield Row("gpt under compile", SKIPPED, no_triton) if no_triton else harmless("gpt", "compile")
    for ranks in ("ddp", "fsdp"):
        yield harmless("gpt", f"cuda+{ranks}:{min(torch.cuda.device_count(), 2)}")
    if why := lacks("onnxruntime", "onnxscript"):
        yield Row("mlp under onnxruntime,provider=cuda", SKIPPED, why)
    else:
        yield harmless("mlp", "onnxruntime,provider=cuda")


def seconds(work, times=1):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / times


def cost():
    """Of a transformer in training, with its dropout. The stand-in gets a small one."""
    width, depth, rows, length = (768, 4, 16, 256) if IS_REAL else (128, 2, 8, 64)

    def model():
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
        return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False).cuda()

    def bare_step():
        inputs, target = case.batch(0)
        optimizer.zero_grad()
        case.loss(bare(inputs), target).backward()
        optimizer.step()

    case = twinrun.Case(
        model=model,
        batch=lambda step: tuple(torch.randn(2, rows, length, width, device="cuda")),
        loss=lambda output, target: (output - target).square().mean(),
        optimizer=torch.optim.AdamW,
    )
    optimizer = case.optimizer((bare := model()).parameters())
    seconds(bare_step, 3)
    step, steps = seconds(bare_step, 10), 3
    for bits, candidate in (("equal bits", case), ("rounding", "attention:math")):
        start, report = time.perf_counter(), twinrun.compare(case, candidate, steps=steps)
        ratio = (time.perf_counter() - start) / steps / step
        detail = f"{ratio:.0f} bare steps of {step * 1e3:.0f} ms, over {steps}; {report.verdict}"
        detail += "" if IS_REAL else "; the stand-in says nothing of a GPU's speed"
        is_quiet = report.verdict in ("identical", "rounding")
        yield Row(f"a checked step, {bits}", PASSED if is_quiet else FAILED, detail)


def guarded(part):
    """A part that crashes costs the others nothing."""
    rows = []
    print(f"running: {part.__name__}", file=sys.stderr, flush=True)
    try:
        rows.extend(part())
    except Exception as error:
        rows.append(Row(f"the rest of {part.__name__}", FAILED, repr(error)))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="tests,corpus,variants,cost")
    chosen, start = parser.parse_args().only.split(","), time.perf_counter()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. `make gpu` then uses the stand-in")
    warnings.filterwarnings("ignore", "PyTorch was compiled without cuDNN")
    with ThreadPoolExecutor() as pool:
        others = pool.map(guarded, [part for part in (tests, corpus) if part.__name__ in chosen])
        rows = guarded(variants) if "variants" in chosen else []
        rows = [*(row for part in others for row in part), *rows]
    rows += guarded(cost) if "cost" in chosen else []  # alone, since it is timed
    minutes, width = (time.perf_counter() - start) / 60, max(len(row.what) for row in rows)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {minutes:.1f} minutes\n")
    for what, outcome, detail in rows:
        lines = detail.strip().splitlines()
        text = f"\n{'':{width + 11}}".join(lines[: 10 if outcome == FAILED else 1])
        print(f"{what:{width}}  {outcome:7}  {text}")
    return int(any(row.outcome == FAILED for row in rows))


if __name__ == "__main__":
    sys.exit(main())
