"""`check` and `replay` give each pair of the corpus the same verdict and the same places."""

import sys
from pathlib import Path

import hard_pairs
import pairs
import pytest

import twinrun

SCRIPT = str(Path(__file__).parent.parent / "benchmarks/scripts.py")
# A script's gradient is not hooked at a module that gives back its input, so that place is missing.
ONLY_IN_CHECK = {"in-place-activation-spoils-the-residual": (0, "backward", "residual.act")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corpus", "pair"),
    [
        pytest.param(corpus, pair, id=f"{pair.network}/{pair.name}")
        for corpus in (pairs, hard_pairs)
        for pair in corpus.PAIRS
    ],
)
def test_a_pair_as_cases_and_as_scripts(scripts, corpus, pair):
    def command(label):
        return "--", sys.executable, SCRIPT, "train", "--pairs", corpus.__name__, "--only", label

    recipe = corpus.ZOO[pair.network]
    checked = twinrun.compare(*(twinrun.Case(**vars(r)) for r in (recipe, pair.edit(recipe))))
    assert (checked.verdict in ("identical", "rounding")) == (pair.phase is None), str(checked)
    assert scripts.cli("record", "-o", "trace", *command(pair.network)).returncode == 0
    replayed = scripts.answer("replay", "trace", *command(f"{pair.network}/{pair.name}"))
    found = replayed.is_(checked.verdict).report["findings"]
    wanted = [(finding.step, finding.phase, finding.where) for finding in checked.findings]
    wanted = [place for place in wanted if place != ONLY_IN_CHECK.get(pair.name)]
    assert [(f["step"], f["phase"], f["where"]) for f in found] == wanted, replayed.text
