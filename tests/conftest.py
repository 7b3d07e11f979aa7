import gc
import os
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from scripting import RankScripts, Scripts, forked_run

from twinrun._backends.torch.side import TorchSide
from twinrun._check.scripts import launch
from twinrun._cli import main
from twinrun._render.document import Document
from twinrun._render.html import to_html

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

CASE = """\
import torch
from torch import nn

def model():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 4))

def batch(step):
    return torch.randn(6, 8), torch.randint(4, (6,))

def loss(output, target):
    return nn.functional.cross_entropy(output, target)

def optimizer(params):
    return torch.optim.AdamW(params, lr=1e-2)
"""


# Autograd starts a thread for each device at the first backward pass, and then fails in a fork.
# Fake tensors make it believe in a GPU, so that pass has to come before any test.
torch.ones((), requires_grad=True).backward()
CAN_FORK = not torch.accelerator.is_available()


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch, transformers and Paddle


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file in a new working folder: a small case, then `more`, which may redefine it."""
    monkeypatch.chdir(tmp_path)

    def write(name, more="", start=CASE):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(start + textwrap.dedent(more), encoding="utf-8")
        return name

    return write


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process."""

    def cli(*words):
        monkeypatch.setattr(sys, "argv", ["twinrun", *words])
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(words, stop.value.code, *capsys.readouterr())

    return cli


@pytest.fixture
def forked(monkeypatch, tmp_path):
    """Scripts start as forks of this process, in a new working folder."""
    if not CAN_FORK:
        pytest.skip("a process with a GPU cannot fork. Run with CUDA_VISIBLE_DEVICES=")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(launch, "run", forked_run)


@pytest.fixture
def reader(cli, tmp_path, monkeypatch):
    from reading import Reader

    return Reader(cli, tmp_path, monkeypatch)


@pytest.fixture
def scripts(cli, forked):
    return Scripts(cli)


@pytest.fixture
def ranks(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return RankScripts(cli, monkeypatch)


@pytest.fixture
def runs(monkeypatch):
    """How often each step has been run, in float64 or not."""
    counts, plain = Counter(), TorchSide.run

    def run(side, step, state, batch, plan, hook):
        counts[step, bool(plan.upcast)] += 1
        return plain(side, step, state, batch, plan, hook)

    monkeypatch.setattr(TorchSide, "run", run)
    return counts


@pytest.fixture(scope="module")
def browser():
    import browsing

    if not browsing.CHROMIUM:
        pytest.skip("needs Chromium on PATH")
    with browsing.chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens a file, or the page of some reports."""
    from browsing import opened

    with ExitStack() as stack:

        def show(*given, **options):
            path = tmp_path / "page.html"
            if isinstance(given[0], str):
                path = Path(given[0])
            else:
                path.write_text(to_html(Document(reports=given)), encoding="utf-8")
            return stack.enter_context(opened(browser, path, **options))

        yield show
