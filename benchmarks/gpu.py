"""On a CUDA device: harmless variants of the corpus's networks, none of which may raise an alarm.

python benchmarks/gpu.py [--only gpt,lstm] [--variants cuda,cuda+tf32]
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("corpus")))
from edits import on
from zoo import ZOO

import twinrun

FROM_THE_CPU = ("", "+tf32", "+autocast", "+autocast:float16", "+bfloat16", "+float64")
ON_THE_GPU = (
    *("repeat", "reload", "device:cpu", "tf32", "autocast", "float64", "channels-last"),
    *("fused-optimizer", "attention:math", "recompute", "accumulate:2", "eval", "forward-only"),
    *("finite-differences", "resume:1", "compile"),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(ZOO))
    parser.add_argument("--variants")
    args = parser.parse_args()
    every = [*(f"cuda{more}" for more in FROM_THE_CPU), *ON_THE_GPU]
    verdicts = Counter()
    for name in args.only.split(","):
        for variant in args.variants.split(",") if args.variants else every:
            recipe = ZOO[name] if variant.startswith("cuda") else on("cuda", ZOO[name])
            report = twinrun.compare(twinrun.Case(**vars(recipe)), variant)
            verdicts[str(report.verdict)] += 1
            quiet = report.verdict in ("identical", "rounding")
            print(name, variant, report.verdict if quiet else report, flush=True)
    print(dict(verdicts))
    return int(verdicts["diverged"] > 0)


if __name__ == "__main__":
    sys.exit(main())
