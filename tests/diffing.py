"""Helpers for the tests of `twinrun diff`."""

import json
import os
import random
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).parent / "samples" / "weights"
WEIGHT = np.arange(20, dtype=np.float32).reshape(5, 4)  # as in the samples
EXITS = {"identical": 0, "rounding": 0, "diverged": 1, "inconclusive": 3}


def report(cli, *words):
    done = cli("diff", *map(str, words), "--json", "r.json")
    assert done.returncode in EXITS.values(), done.stderr
    found = json.loads(Path("r.json").read_text())["reports"][0]
    assert done.returncode == EXITS[found["verdict"]]
    return found


def places(found):
    return [finding["where"] for finding in found["findings"]]


def answer(cli, *words):
    """The verdict, then the places of its findings, or else the names of what was not seen."""
    found = report(cli, *words)
    return found["verdict"], *(places(found) or found["coverage"]["unseen"])


def refusals(cli, path, *words):
    """Damage a file at random, many times. How often is it refused? None may be a crash."""
    whole, refused = path.read_bytes(), 0
    for seed in range(int(os.environ.get("TWINRUN_FUZZ", 30))):
        chance, content = random.Random(seed), bytearray(whole)
        for _ in range(chance.choice([1, 1, 8])):
            # The structure of a file lies at its ends.
            reach = chance.randrange(min(len(content), chance.choice([2000, 1 << 30])) or 1)
            at = chance.choice([reach, max(len(content) - reach - 1, 0)])
            size = chance.choice([1, 1, 1, 4, 8])
            content[at : at + chance.choice([size] * 6 + [0, 1 << 30])] = chance.randbytes(size)
        path.write_bytes(content)
        done = cli("diff", *map(str, words))
        assert done.returncode in (0, 1, 2, 3), f"seed {seed}: {done.stderr}"
        refused += done.returncode == 2
    return refused
