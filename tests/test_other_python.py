"""A side in another interpreter."""

import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import twinrun
from twinrun._backends import registry
from twinrun._backends.detection import backend_of

# Stands for a release of PyTorch in which one function has changed.
CHANGED = """
import torch
plain = torch.tanh
torch.tanh = lambda x: plain(x) * 1.0001
"""


@pytest.fixture
def python(tmp_path):
    """A new environment, which is empty until it is given start-up code."""
    venv.create(folder := tmp_path / "environment", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))

    def python(start=None):
        if start is not None:
            (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))
            (packages / "sitecustomize.py").write_text(start)
        return str(folder)

    return python


def test_the_same_versions_are_identical_and_are_named(cli, write, python):
    done = cli("check", write("case.py"), "--python", python("print('hello')"))
    assert done.returncode == 0 and done.stdout.startswith("IDENTICAL"), done.stdout + done.stderr
    assert "the candidate ran PyTorch 2." in done.stdout


def test_a_change_in_the_other_environment_is_placed(write, python):
    report = twinrun.compare(write("case.py"), "case.py", python=python(CHANGED), steps=1)
    assert [(f.phase, f.where) for f in report.findings] == [("forward", "2")]
    assert "stays in float64" in str(report)


def test_a_process_that_dies_is_a_finding(write, python):
    dying = write(
        "dying.py", "import os\ndef loss(output, target): print('bye', flush=True); os._exit(7)"
    )
    report = twinrun.compare(write("case.py"), dying, python=python(""), steps=1)
    assert report.verdict == "diverged" and "status 7" in str(report) and "bye" in str(report)


def test_what_is_missing_there_is_named(cli, write, python):
    done = cli("check", write("case.py"), "--python", python())
    assert done.returncode == 2 and "-m pip install numpy ml_dtypes xxhash" in done.stderr


@pytest.mark.parametrize(
    "given, words", [("nowhere", "no such program"), ("true", "does not answer")]
)
def test_a_program_that_is_no_python_is_refused(cli, write, given, words):
    done = cli("check", write("case.py"), "--python", given)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize(
    "name, words", [("paddle", "pip install paddlepaddle"), ("nnabla", "--python nn/bin/python")]
)
def test_a_missing_framework_gets_the_command_that_installs_it(
    cli, write, monkeypatch, name, words
):
    monkeypatch.setitem(sys.modules, name, None)
    done = cli("check", write("case.py", start=f"import {name}\n"), "--against", "repeat")
    assert done.returncode == 2 and words in done.stderr


def test_a_case_is_known_by_its_imports_and_those_of_its_helpers(write):
    write("layers/__init__.py", start="")
    write("layers/net.py", start="from paddlenlp import transformers")
    helped = write("case.py", start="import numpy\nfrom layers.net import Net")
    assert backend_of(Path(helped)) == registry.PADDLE
    assert backend_of(Path(write("both.py", "import paddle"))) == registry.TORCH
    assert backend_of(Path("model.NNP")) == registry.NNABLA
