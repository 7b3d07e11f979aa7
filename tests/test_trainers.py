"""Unchanged scripts for Hugging Face's Trainer, Lightning and Accelerate."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import score_real

REAL = Path(score_real.__file__).with_name("real")
CASES = [
    case
    for case in json.loads((REAL / "expected.json").read_text())
    if case["name"].startswith(("hf_", "lightning_", "resume_"))
]
ACCELERATE = """
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=PARTS, mixed_precision=TYPE)

    def before():
        global model, optimizer, steps
        model, optimizer = accelerator.prepare(model, optimizer)
        if RESUMES:
            accelerator.load_state("saved")
            steps = steps[1:]

    def train(step, x, y):
        for part, target in zip(x.chunk(PARTS), y.chunk(PARTS)):
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(part), target))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        if step == 0:
            accelerator.save_state("saved")
"""


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_real_case(scripts, case):
    # Each script is a fork, and so need not import these again.
    library = {"hf": "transformers.trainer", "lightning": "lightning"}
    importlib.import_module(library.get(case["name"].partition("_")[0], "torch"))
    fields = {"file": REAL / case["file"], "python": sys.executable}
    *earlier, last = ([word.format(**fields) for word in run] for run in case["runs"])
    assert all(scripts.cli(*words).returncode == 0 for words in earlier), scripts.output
    answer = scripts.answer(*last)
    if case["expect"] == "agree":
        answer.is_("identical" if "resume" in case["name"] else "rounding")
    else:
        assert answer.is_("diverged").report["findings"][0]["phase"] in case["phase"]


def test_accelerate(scripts):
    importlib.import_module("accelerate")
    settings = "PARTS, TYPE, RESUMES = {}, {!r}, {}".format
    scripts.record(settings(1, "no", False), ACCELERATE)
    scripts.replay(settings(1, "no", True), ACCELERATE).is_("identical", "begins at step 1")
    scripts.replay(settings(2, "no", False), ACCELERATE).is_("rounding")
    scripts.replay(settings(1, "bf16", False), ACCELERATE).is_("rounding", "runs in bfloat16")
    unclipped = ACCELERATE.replace("0.5", "0.51")
    scripts.replay(settings(1, "no", False), unclipped).finds(
        (0, "backward", None), words="clipping"
    )
