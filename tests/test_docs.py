"""The commands and the code in the docs run, and their links lead somewhere.

A `console` block shows output, where `...` stands for anything and numbers may vary. Each command
of an `sh` block succeeds. A `text` block cannot run here, so only its options are looked up.
"""

import re
import runpy
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import typer
from markdown_it import MarkdownIt
from scripting import forked_run

from twinrun._check.scripts import launch
from twinrun._cli import app

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
TOKENS = {page: MarkdownIt("commonmark").enable("table").parse(page.read_text()) for page in PAGES}
LOADING = """
def model(build=model):
    (built := build()).load_state_dict(torch.load("last.ckpt")["state_dict"])
    return built
"""
NUMBER = r"\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?"


def blocks(*languages):
    """One that is fenced as `sh slow` is left to `make corpus`."""
    return [
        pytest.param(
            token.content,
            id=f"{page.name}:{token.map[0] + 1}",
            marks=[pytest.mark.slow] * token.info.endswith(" slow"),
        )
        for page, tokens in TOKENS.items()
        for token in tokens
        if token.type == "fence" and token.info.partition(" ")[0] in languages
    ]


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """In a folder with the examples, and with the files that a reader would have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for folder in ("examples", "benchmarks/corpus/real"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copy("examples/before.py", "case.py")

    def run(line):
        program, *words = shlex.split(line, comments=True)
        assert program == "twinrun"
        if line.count(".onnx") or ".ckpt" in line:
            make_files()
        beside = {
            name: str(Path(sys.executable).with_name(name)) for name in ("python", "torchrun")
        }
        with monkeypatch.context() as patch:
            if "torchrun" not in words:
                patch.setattr(launch, "run", forked_run)
            return cli(*(beside.get(word, word) for word in words))

    return run


def make_files():
    if Path("model.onnx").exists():
        return
    torch.manual_seed(0)
    # ONNX Runtime fuses a ReLU with the layer before it.
    Path("case.py").write_text(text := Path("case.py").read_text().replace("gelu", "relu"))
    exec(text, case := {})
    model = case["model"]().eval()
    torch.save({"state_dict": model.state_dict()}, "last.ckpt")
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    x = torch.randn(16, 20)
    torch.onnx.export(model, (x,), "model.onnx", input_names=["x"])
    np.savez("batch.npz", x=x.numpy())
    shutil.copy("model.onnx", "converted.onnx")
    with Path("case.py").open("a") as file:
        file.write(LOADING)


@pytest.mark.parametrize("block", blocks("console"))
def test_a_command_prints_what_is_shown(run, block):
    for part in block.split("$ ")[1:]:
        line, _, shown = part.partition("\n")
        done = run(line)
        pieces = (re.split(NUMBER, piece.strip()) for piece in shown.split("..."))
        pattern = ".*".join(NUMBER.join(map(re.escape, piece)) for piece in pieces)
        assert re.fullmatch(pattern, done.stdout.strip(), re.DOTALL), done.stdout + done.stderr
        assert done.returncode == shown.startswith("DIVERGED")


@pytest.mark.parametrize("block", blocks("sh"))
def test_commands_succeed(run, block):
    for line in block.replace("\\\n", "").splitlines():
        done = run(line)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("block", blocks("python"))
def test_code_runs(run, block, pytester):
    shutil.copytree(ROOT / "examples", pytester.path / "examples")
    if "def test_" in block:
        path = pytester.makepyfile(block)
        # In this process, with nothing unloaded afterwards: PyTorch cannot be imported twice.
        options = "-q", "-p", "no:cacheprovider", "--import-mode=importlib", "--twinrun-update"
        assert pytest.main([str(path), *options]) == 0
    elif block.startswith("import") and "def model" not in block:
        Path("block.py").write_text(block)
        runpy.run_path("block.py")
    else:  # a case, or a part of one
        start = Path(ROOT / "examples/before.py").read_text()
        Path("case.py").write_text(start + "\n\n" + block)
        assert run("twinrun check case.py --against repeat --steps 1").returncode == 0


def test_every_block_has_its_kind():
    kinds = {t.info for tokens in TOKENS.values() for t in tokens if t.type == "fence"}
    assert kinds <= {"console", "sh", "sh slow", "python", "text"}


def test_commands_and_options_exist_and_each_is_documented():
    commands = typer.main.get_command(app).commands
    known = {name: {o for p in own.params for o in p.opts} for name, own in commands.items()}
    for block in blocks("text"):
        for name, rest in re.findall(
            r"twinrun (\w+)(.*?)(?: -- |$)", block.values[0], re.MULTILINE
        ):
            assert {*re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest)} <= known[name], block.id
    reference = (ROOT / "docs/cli.md").read_text()
    for name, options in known.items():
        assert f"twinrun {name}" in reference
        assert [own for own in options if own.startswith("--") and own not in reference] == []


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page, tokens in TOKENS.items():
        for link in (own for token in tokens for own in token.children or ()):
            if target := link.attrGet("href") or link.attrGet("src"):
                name, _, anchor = target.partition("#")
                path = page.parent / name if name else page
                assert path.exists() and (not anchor or anchor in anchors(path)), (page, target)
