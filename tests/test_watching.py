"""A program that runs by itself runs under twinrun too."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import case, edited, finds, inference, quiet, seq, setting
from scripting import Scripts
from torch import nn

QUANTIZED = """
    from torch.ao import quantization
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
"""


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training(scripts):
    scripts.against(QUANTIZED).is_("identical", "3 training steps")
    scripts.record(QUANTIZED, trace="light", options=["--light"])
    validates = "plain = train; train = lambda *given: [plain(*given), model(given[1] * 2)]"
    answer = scripts.replay(QUANTIZED, validates.replace("model(", "torch.no_grad()(model)("))
    answer.blames(1, "state", "0.activation_post_process", [])

    def model():
        built = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Linear(8, 4))
        built.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        return torch.ao.quantization.prepare_qat(built)

    assert quiet(case(model=model), "repeat").verdict == "identical"
    quiet(case(model=model), "fused-optimizer")


def normed(eps=1e-5):
    return seq(a=nn.Linear(8, 16), norm=nn.LayerNorm(16, eps), b=nn.Linear(16, 4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(6, 8))]
)
def test_torchscript(make):
    quiet(case(model=normed), scripted := case(model=lambda: make(normed())))
    quiet(scripted, "float64")
    finds(case(model=normed), case(model=lambda: make(normed(1e-4))), ("forward", ""))
    frozen = inference(model=lambda: torch.jit.freeze(make(normed().eval())))
    quiet(inference(model=normed), frozen)


def test_a_script_with_a_torchscript_layer(scripts):
    scripts.against("", "model[1] = torch.jit.script(model[1])").agrees()


def nested():
    model = nn.LayerNorm(8)
    for _ in range(300):
        model = nn.Sequential(model)
    return model


def test_modules_may_nest_as_deep_as_in_pytorch():
    path, base = ".".join("0" * 300), case(model=nested)
    finds(base, edited(base, setting(path, eps=1e-3)), ("forward", path), steps=1)


def test_a_closed_output_changes_neither_the_exit_nor_the_files(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    reading, writing = os.pipe()
    os.close(reading)
    words = [sys.executable, "-m", "twinrun", "diff", "a.npy", "a.npy", "--json", "report.json"]
    assert subprocess.run(words, cwd=tmp_path, stdout=writing, stderr=writing).returncode == 0
    os.close(writing)
    assert (
        json.loads((tmp_path / "report.json").read_text())["reports"][0]["verdict"] == "identical"
    )


def test_a_recording_leaves_pythons_generator_alone(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checks = "def after():\n    assert random.random() == random.Random(0).random()"
    Scripts(cli).record("import random; before = lambda: random.seed(0)", checks)


def test_a_thread_that_is_building_a_tuple_survives_a_recording(scripts):
    building = """
        import threading, time
        def slowly():
            yield torch.ones(16, 8)
            time.sleep(0.001)
            yield torch.ones(16)
        def build():
            try:
                while True:
                    tuple(slowly())
            except SystemError:
                os._exit(9)
        before = threading.Thread(target=build, daemon=True).start
    """
    scripts.against(building).is_("identical")
