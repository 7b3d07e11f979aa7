"""Run every example, and check its exit status. `make examples` builds the environments first."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
AGREES, DIVERGES = 0, 1

# In order, from a folder that holds a copy of examples/. NNABLA is the Python that has NNabla.
ROWS = [
    (AGREES, "pytest -q examples/test_layers.py examples/test_networks.py"),
    (DIVERGES, "twinrun check examples/before.py --against examples/after.py"),
    (AGREES, "twinrun check examples/before.py --against fused-optimizer"),
    (AGREES, "twinrun record -o trace -- python examples/train.py"),
    (DIVERGES, "twinrun replay trace -- python examples/train.py --resume"),
    (AGREES, "twinrun record -o ranks-trace -- python examples/train_ranks.py"),
    (
        AGREES,
        "twinrun replay ranks-trace -- python -m torch.distributed.run --nproc-per-node 2"
        " --master-addr 127.0.0.1 examples/train_ranks.py",
    ),
    (AGREES, "twinrun check examples/paddle/mlp.py --against eval+graph-passes --dot mlp.dot"),
    (AGREES, "twinrun check examples/paddle/se_resnext.py --against to-static --against resume:2"),
    (AGREES, "twinrun record -o paddle-trace -- python examples/paddle/train.py"),
    (DIVERGES, "twinrun replay paddle-trace -- python examples/paddle/train.py --resume"),
    *(
        (AGREES, f"twinrun check {port}_torch.py --against {port}_paddle.py")
        for port in ("examples/ports/resnet", "examples/ports/transformer")
    ),
    (
        AGREES,
        "twinrun check examples/ports/resnet_torch.py --against examples/ports/resnet_flax.py",
    ),
    (AGREES, "twinrun check examples/nnabla/convnet.py --python NNABLA"),
    (
        DIVERGES,
        "twinrun check examples/nnabla/convnet.py --python NNABLA"
        " --against examples/nnabla/convnet_wrong_eps.py",
    ),
    (
        DIVERGES,
        "twinrun check examples/nnabla/convnet_lossy_resume.py --python NNABLA"
        " --against resume:5 --steps 10",
    ),
    (
        AGREES,
        "twinrun check examples/nnabla/looped.nntxt --python NNABLA"
        " --against expanded --against examples/nnabla/expanded.nntxt",
    ),
    # These download a pretrained model.
    (AGREES, "twinrun inputs hf:distilbert/distilgpt2 -o inputs.npz"),
    *(
        (
            status,
            f"twinrun check hf:distilbert/distilgpt2 --steps 1 --against examples/ports/{port}",
        )
        for status, port in ((AGREES, "gpt2_flax.py"), (DIVERGES, "gpt2_flax_wrong_gelu.py"))
    ),
    (AGREES, "twinrun check examples/distilgpt2.py --steps 1 --against attention:sdpa"),
    (
        DIVERGES,
        "twinrun check examples/distilgpt2.py --steps 1 --against examples/distilgpt2_wrong_eps.py",
    ),
    (
        AGREES,
        "twinrun check examples/distilgpt2_inference.py --steps 1"
        " --against compile --against onnxruntime",
    ),
    (AGREES, "twinrun check examples/resnet50.py --steps 1 --against channels-last"),
    (
        DIVERGES,
        "twinrun check examples/resnet50.py --steps 1"
        " --against examples/resnet50_wrong_eps.py+channels-last",
    ),
    (
        AGREES,
        "twinrun check examples/resnet50_inference.py --steps 1"
        " --against compile --against onnxruntime",
    ),
]


def uncovered():
    named = {word.partition("+")[0] for _, row in ROWS for word in shlex.split(row)}
    files = (path.relative_to(HERE.parent) for path in HERE.rglob("*") if path.is_file())
    shown = {
        path.as_posix()
        for path in files
        if not any(part.startswith((".", "__pycache__")) for part in path.parts)
    }
    return sorted(shown - named - {"examples/run.py"})


def passes(status, row, nnabla, folder):
    python = [sys.executable]
    stand_ins = {"python": python, "NNABLA": [nnabla]}
    stand_ins |= {name: [*python, "-m", name] for name in ("twinrun", "pytest")}
    words = [part for word in shlex.split(row) for part in stand_ins.get(word, [word])]
    start = time.monotonic()
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    # Python itself exits with 1 on a traceback.
    right = done.returncode == status and (status != DIVERGES or "DIVERGED" in done.stdout)
    print(f"{'ok' if right else 'FAILED':<6} {time.monotonic() - start:4.0f} s  {row}", flush=True)
    if not right:
        print(f"It exited with {done.returncode}, not {status}:\n{done.stdout}{done.stderr}")
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that hold one of these")
    parser.add_argument("--nnabla", default=HERE.parent / ".venv-nnabla" / "bin" / "python")
    args = parser.parse_args()
    rows = [row for row in ROWS if not args.words or any(word in row[1] for word in args.words)]
    with tempfile.TemporaryDirectory(prefix="twinrun-") as folder:
        shutil.copytree(HERE, Path(folder, "examples"))
        failed = sum(not passes(*row, os.path.abspath(args.nnabla), folder) for row in rows)
    print(f"{len(rows) - failed} of {len(rows)} rows passed.")
    if missing := uncovered():
        print(f"No row runs {', '.join(missing)}. Add one to ROWS in examples/run.py.")
    return bool(failed or missing or not rows)


if __name__ == "__main__":
    sys.exit(main())
