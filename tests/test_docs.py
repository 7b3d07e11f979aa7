"""The commands and the code in the docs run, and their links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml
from reading import CAPTURED, PIP, ROOT, TOKENS, blocks

from twinrun._cli import app


@pytest.mark.parametrize("block", blocks("console", "sh"))
def test_commands_do_what_is_shown(reader, block):
    reader.follow(block)


@pytest.mark.parametrize("block", blocks("yaml"))
def test_a_job_on_github_gets_its_summary_and_keeps_the_page(reader, block):
    check, upload = yaml.safe_load(block)
    Path("summary").touch()
    reader.follow(check["run"].replace("$GITHUB_STEP_SUMMARY", "summary"))
    assert "fused-optimizer" in Path("summary").read_text(encoding="utf-8")
    assert Path(upload["with"]["path"]).exists() and upload["if"] == "always()"


@pytest.mark.parametrize("block", blocks("python"))
def test_code_runs(reader, block, tmp_path):
    if "def test_" in block:
        (path := tmp_path / f"{tmp_path.name}.py").write_text(block)
        # In this process, with nothing unloaded afterwards: PyTorch cannot be imported twice.
        options = "-q", "-p", "no:cacheprovider", "--import-mode=importlib", "--twinrun-update"
        assert pytest.main([str(path), *options]) == 0
    elif block.startswith("import") and "def model" not in block:
        Path("block.py").write_text(block)
        runpy.run_path("block.py")
    else:  # a case, or a part of one
        start = Path(ROOT / "examples/before.py").read_text()
        Path("case.py").write_text(start + "\n\n" + block)
        assert reader.run("twinrun check case.py --against repeat --steps 1").returncode == 0


INSTALLS = [
    line
    for page in TOKENS
    for line in re.findall(r"pip install ([^`#\n]*)", page.read_text())
    if "examples" not in line
]


@pytest.mark.parametrize("line", INSTALLS)
def test_what_the_docs_install_is_what_the_tests_run_on(line):
    python = ROOT / ".venv-nnabla/bin/python" if "nnabla" in line else sys.executable
    if not Path(python).exists():
        pytest.skip("needs `make setup-nnabla`")
    done = subprocess.run([python, *PIP[1:], "--dry-run", *shlex.split(line)], cwd=ROOT, **CAPTURED)
    assert done.returncode == 0, done.stderr


def test_every_block_has_its_kind():
    kinds = {t.info for tokens in TOKENS.values() for t in tokens if t.type == "fence"}
    assert kinds <= {"console", "sh", "python", "text", "yaml"}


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
