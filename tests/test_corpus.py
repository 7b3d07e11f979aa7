"""The benchmarks' cases with known answers, on one seed."""

import json
from pathlib import Path

import architectures
import hard_pairs
import pairs
import pytest
import score
import score_real

REAL = Path(score_real.__file__).with_name("real")
BUILT = ("checkpoint_", "cl_", "fused_", "noise_accumulation", "onednn")
CASES = json.loads((REAL / "expected.json").read_text())


@pytest.mark.parametrize(
    ("zoo", "pair"),
    [
        pytest.param(corpus.ZOO, pair, id=f"{pair.network}/{pair.name}")
        for corpus in (pairs, hard_pairs)
        for pair in corpus.PAIRS
    ],
)
def test_pair(zoo, pair):
    answer = score.ask_twinrun(zoo[pair.network], pair.edit(zoo[pair.network]), seed=0)
    assert score.grade(pair, answer) in ("quiet", "placed"), answer


@pytest.mark.parametrize(
    "case", [c for c in CASES if any(part in c["name"] for part in BUILT)], ids=lambda c: c["name"]
)
def test_real_case(case, tmp_path):
    assert score_real.shortfall(case, REAL, tmp_path) is None


@pytest.mark.parametrize("name", ["llama", "mixtral", "t5", "wav2vec2"])
def test_architecture(name):
    assert not list(architectures.shortfalls(architectures.ARCHITECTURES[name], steps=1))
