"""The examples on pretrained models: each verdict, its place, and the check's peak memory.

python benchmarks/pretrained.py [--only resnet]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
MOST_GIGABYTES = 8
# The case, the candidate, and the one module that is to blame.
CHECKS = [
    ("distilgpt2.py", "attention:sdpa", None),
    ("distilgpt2.py", "distilgpt2_wrong_eps.py", "transformer.h.3.ln_2"),
    ("resnet50.py", "channels-last", None),
    (
        "resnet50.py",
        "resnet50_wrong_eps.py+channels-last",
        "resnet.encoder.stages.2.layers.1.layer.1.normalization",
    ),
    *(
        (f"{name}_inference.py", variant, None)
        for name in ("distilgpt2", "resnet50")
        for variant in ("compile", "onnxruntime")
    ),
]


def is_right(case, candidate, culprit):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "report.json")
        command = [sys.executable, "-m", "twinrun", "check", case, "--against", candidate]
        start = time.monotonic()
        process = subprocess.Popen([*command, "--json", path], cwd=EXAMPLES)
        _, _, usage = os.wait4(process.pid, 0)
        gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        print(f"  [{time.monotonic() - start:.0f} s, peak {gigabytes:.1f} GB]\n", flush=True)
        if not path.exists():
            return False
        report = json.loads(path.read_text())["reports"][0]
    answer = report["verdict"], [finding["where"] for finding in report["findings"]]
    expected = ("diverged", [culprit]) if culprit else ("rounding", [])
    return answer == expected and gigabytes < MOST_GIGABYTES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="part of a case's or a candidate's name")
    only = parser.parse_args().only
    results = [is_right(*check) for check in CHECKS if only in f"{check[0]} {check[1]}"]
    print(f"pretrained examples right: {sum(results)}/{len(results)}")
    return int(not results or not all(results))


if __name__ == "__main__":
    sys.exit(main())
