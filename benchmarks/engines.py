"""Compilers and exports on the corpus's networks: false alarms, cost, and compilations to place.

python benchmarks/engines.py quiet [--seeds 3] [--against compile]
python benchmarks/engines.py cost [--only gpt]
python benchmarks/engines.py placing
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

import twinrun

sys.path.insert(0, str(Path(__file__).with_name("corpus")))
from zoo import ZOO

STEPS = 3
MOST_COST = 1.5
# torch.compile leaves all of a model uncompiled if its forward calls an LSTM, so plain `compile`
# is inconclusive there.
IN_PARTS = {("compile", "lstm"): "compile,only=embed,only=head"}


def quiet(args):
    wrong = 0
    for variant in args.against or ("compile", "onnxruntime", "export"):
        for name in args.names:
            case = twinrun.Case(**vars(ZOO[name]))
            way = IN_PARTS.get((variant, name), variant)
            reports = [twinrun.compare(case, way, seed=seed) for seed in range(args.seeds)]
            loud = [report for report in reports if report.verdict not in ("identical", "rounding")]
            print(f"{way} {name}:", *(report.verdict for report in reports), flush=True)
            print(*loud, sep="\n", end="\n" * bool(loud))
            wrong += len(loud)
    print(f"false alarms: {wrong}")
    return wrong


def bare(args):
    recipe = ZOO[args.names[0]]
    model = recipe.model()
    optimizer, compiled = recipe.optimizer(model.parameters()), torch.compile(model)
    for step in range(STEPS):
        inputs, target = recipe.batch(step)
        optimizer.zero_grad()
        recipe.loss(compiled(inputs), target).backward()
        optimizer.step()


def checked(args):
    twinrun.assert_same(twinrun.Case(**vars(ZOO[args.names[0]])), "compile", steps=STEPS)


def seconds(job, name):
    """In a new process with an empty cache, so that each really compiles."""
    with tempfile.TemporaryDirectory() as cache:
        start = time.monotonic()
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        subprocess.run([sys.executable, __file__, job, "--only", name], env=environment, check=True)
        return time.monotonic() - start


def cost(args):
    seconds("bare", "mlp")  # Inductor keeps its precompiled headers outside the cache
    over = 0
    for name in (name for name in args.names if ("compile", name) not in IN_PARTS):
        plain, whole = seconds("bare", name), seconds("checked", name)
        print(
            f"{name}: {whole / plain:.2f} times ({whole:.0f} s against {plain:.0f} s)", flush=True
        )
        over += whole / plain > MOST_COST
    return over


class Culprit(nn.Module):
    def forward(self, x):
        return x.sin()


def compilations_to_place(modules, at):
    """With a backend that mistakes the one sine in a chain of layers for a tanh."""
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph)
        for node in graph.graph.find_nodes(op="call_method", target="sin"):
            node.target = "tanh"
        graph.recompile()
        return graph

    def model():
        layers = (Culprit() if n == at else nn.LayerNorm(8) for n in range(modules))
        return nn.Sequential(OrderedDict((f"layer{n}", layer) for n, layer in enumerate(layers)))

    name = f"faulty_{modules}_{at}"
    torch._dynamo.register_backend(backend, name)
    case = twinrun.Case(model=model, batch=lambda step: (torch.randn(4, 8), None))
    report = twinrun.compare(case, f"compile:{name}")
    assert [finding.where for finding in report.findings] == [f"layer{at}"], str(report)
    return len(compiled)


def placing(args):
    for modules in (8, 64, 512):
        counts = [compilations_to_place(modules, at) for at in (0, modules // 3, modules - 1)]
        print(f"{modules} modules: at most {max(counts)} compilations", flush=True)


def main():
    jobs = {job.__name__: job for job in (quiet, cost, placing, bare, checked)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--only", help="comma-separated names of networks")
    parser.add_argument("--against", action="append")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    args.names = args.only.split(",") if args.only else list(ZOO)
    return int(bool(jobs[args.job](args)))


if __name__ == "__main__":
    sys.exit(main())
