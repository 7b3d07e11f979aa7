"""The benchmarks' cases with known answers, on one seed."""

import json
import re
import subprocess
import sys
from pathlib import Path

import architectures
import hard_pairs
import pairs
import pytest
import score
import score_real
from helpers import slow

from twinrun._backends.torch import versions

REAL = Path(score_real.__file__).with_name("real")
BUILT = (
    "checkpoint_",
    "cl_",
    "fused_",
    "noise_accumulation",
    "onednn",
    "noise_export",
    "noise_compile",
    "parallel_",
)
LARGE = ("seresnext", "gpt", "moe")
CASES = json.loads((REAL / "expected.json").read_text())
# Quicker tests of the same kinds, and the recipe for a compiler, stand for these.
SLOW = re.compile(
    r"compile_|noise_compile_|noise_onednn|cl_groupnorm|checkpoint_batchnorm|(noise_)?export_|parallel_"
)


def cases_with(patterns):
    return [
        pytest.param(case, marks=[pytest.mark.slow] if SLOW.match(case["name"]) else [])
        for case in CASES
        if re.search("|".join(patterns), case["name"])
    ]


@pytest.mark.parametrize(
    ("zoo", "pair"),
    [
        pytest.param(corpus.ZOO, pair, id=f"{pair.network}/{pair.name}")
        for corpus in (pairs, hard_pairs)
        for number, pair in enumerate(corpus.PAIRS)
        # `make corpus` scores them all.
        if corpus is hard_pairs or pair.network not in LARGE or number % 7 == 0
    ],
)
def test_pair(zoo, pair):
    answer = score.ask_twinrun(zoo[pair.network], pair.edit(zoo[pair.network]), seed=0)
    assert score.grade(pair, answer) in ("quiet", "placed"), answer


@pytest.mark.parametrize("case", cases_with(BUILT), ids=lambda c: c["name"])
def test_real_case(case, tmp_path):
    if case["name"] == "fused_sgd_bf16" and versions.VERSION >= (2, 14):
        pytest.skip("PyTorch has mended this bug")
    assert score_real.shortfall(case, REAL, tmp_path) is None


@pytest.mark.parametrize("name", ["mixtral", "t5", *slow("llama", "wav2vec2")])
def test_architecture(name):
    assert not list(architectures.shortfalls(architectures.ARCHITECTURES[name], steps=1))


def without_twinrun(folder):
    """Run a reproducer in a process where twinrun cannot be imported."""
    code = "import runpy, sys; sys.modules['twinrun'] = None; runpy.run_path('repro.py')"
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    "case",
    cases_with(("^compile_", "^export_", "^ort_")),
    ids=lambda c: c["name"],
)
def test_a_live_bug_is_placed_and_reproduced(case, tmp_path):
    runs = [*case["runs"][:-1], [*case["runs"][-1], "--repro", "out", "--dot", "graph.dot"]]
    assert score_real.shortfall(case | {"runs": runs}, REAL, tmp_path) is None
    assert (tmp_path / "graph.dot").read_text().split("cluster_after")[0].count("CULPRIT")
    done = without_twinrun(tmp_path / "out")
    assert done.returncode == 1 and "MISMATCH" in done.stdout, done.stderr
