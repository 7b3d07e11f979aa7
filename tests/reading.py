"""Run the docs' commands as a reader would, in a folder with the files that they name.

A `console` block shows output, where `...` stands for anything and numbers may vary. Each command
of an `sh` block succeeds. A `text` block cannot run here, so only its options are looked up.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from string import Template

import numpy as np
import pytest
import safetensors.torch
import torch
from markdown_it import MarkdownIt
from scripting import forked_run

from twinrun._backends import registry
from twinrun._check.scripts import launch

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
TOKENS = {page: MarkdownIt("commonmark").enable("table").parse(page.read_text()) for page in PAGES}
LOADING = """
def model(build=model):
    (built := build()).load_state_dict(torch.load("last.ckpt")["state_dict"])
    return built
"""
DOWNLOAD = """
import sys, huggingface_hub
for name in sys.argv[2:]:
    huggingface_hub.hf_hub_download(sys.argv[1], name)
"""
PIP = sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"
CAPTURED = {"capture_output": True, "text": True}
NUMBER = r"\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?"


# Blocks with these words run in a suite of their own.
SUITES = {"jax": r"flax\.py", "engines": r"\.gguf", "ranks": "fsdp:|--nnodes"}
CLUSTER = {"SHARED": ".", "HOSTS": "1", "HOST": "0", "FIRST": "127.0.0.1"}


def blocks(*languages, suite=None):
    def suite_of(text):
        return next((name for name, word in SUITES.items() if re.search(word, text)), None)

    return [
        pytest.param(token.content, id=f"{page.name}:{token.map[0] + 1}")
        for page, tokens in TOKENS.items()
        for token in tokens
        if token.type == "fence" and token.info in languages and suite_of(token.content) == suite
    ]


class Reader:
    def __init__(self, cli, folder, monkeypatch):
        self._cli, self._monkeypatch = cli, monkeypatch
        monkeypatch.chdir(folder)
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        for name in ("examples", "benchmarks/corpus/real"):
            shutil.copytree(ROOT / name, name)
        shutil.copy("examples/before.py", "case.py")

    def run(self, line):
        program, *words = shlex.split(Template(line).safe_substitute(CLUSTER), comments=True)
        if program == "pip":
            return self._install(words)
        assert program == "twinrun"
        if "hf:distilbert" in line:
            use_the_hubs_cache(self._monkeypatch)
        for sign, make in MAKERS.items():
            if re.search(sign, line):
                make()
        beside = {
            name: str(Path(sys.executable).with_name(name)) for name in ("python", "torchrun")
        }
        with self._monkeypatch.context() as patch:
            if "torchrun" not in words:
                patch.setattr(launch, "run", forked_run)
            return self._cli(*(beside.get(word, word) for word in words))

    def _install(self, words):
        done = subprocess.run([*PIP, *words[1:], "--no-deps", "--target", "site"], **CAPTURED)
        self._monkeypatch.syspath_prepend("site")
        self._monkeypatch.setattr(registry, "_entry_points", registry._entry_points.__wrapped__)
        return done

    def follow(self, block):
        if not block.startswith("$ "):
            for line in block.replace("\\\n", "").splitlines():
                done = self.run(line)
                assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        for part in block.split("$ ")[1:]:
            line, _, shown = part.partition("\n")
            if line.startswith("python "):
                self._script(Path(line.removeprefix("python ")))
                continue
            done = self.run(line)
            if line.startswith("pip "):
                assert done.returncode == 0, done.stderr
                continue
            pieces = (re.split(NUMBER, piece.strip()) for piece in shown.split("..."))
            pattern = ".*".join(NUMBER.join(map(re.escape, piece)) for piece in pieces)
            assert re.fullmatch(pattern, done.stdout.strip(), re.DOTALL), done.stdout + done.stderr
            assert done.returncode == shown.startswith("DIVERGED")

    def _script(self, path):
        with self._monkeypatch.context() as patch:
            patch.syspath_prepend(path.parent)
            runpy.run_path(str(path))
        sys.modules.pop("before", None)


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


def make_checkpoints():
    from llamas import llama, saved_with_tokenizer

    for name in ("checkpoint", "merged"):
        torch.manual_seed(0)
        saved_with_tokenizer(llama(), Path("my", name))


def link_nnabla():
    if not (ROOT / ".venv-nnabla").exists():
        pytest.skip("needs `make setup-nnabla`")
    Path("nn").symlink_to(ROOT / ".venv-nnabla")


def link_another_python():
    Path("envs").mkdir()
    Path("envs/nightly").symlink_to(sys.prefix)


@cache
def has_the_readmes_model():
    """Download it with a limit of time, which a stalled request to the hub may not have."""
    files = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    command = [sys.executable, "-c", DOWNLOAD, "distilbert/distilgpt2", *files]
    try:
        done = subprocess.run(command, timeout=240, **CAPTURED)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


def use_the_hubs_cache(monkeypatch):
    if not has_the_readmes_model():
        pytest.skip("needs the hub")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


MAKERS = {
    r"\.onnx|\.ckpt": make_files,
    "hf:my/": make_checkpoints,
    "--python nn": link_nnabla,
    "--python envs": link_another_python,
}
