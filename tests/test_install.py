"""The package works from a wheel and from a git URL, outside the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from reading import use_the_hubs_cache

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_readmes_first_commands_run_once_installed(way, tmp_path, monkeypatch):
    project, target = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=project)
        (source,) = project.glob("dist/*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the package"]):
            run(*git, *words, cwd=project)
        source = f"git+{project.as_uri()}"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"
    run(*pip, "--target", target, source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(target))
    assert str(target) in run(sys.executable, "-c", "import twinrun; print(twinrun)")
    assert (target / "twinrun" / "py.typed").exists()
    saved = ROOT / "tests/samples/detailed_report_format_1.json"
    run(target / "bin" / "twinrun", "report", saved, "--html", "page.html")
    assert "function drawMap" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "found and placed" in run(target / "bin" / "twinrun", "demo")
    use_the_hubs_cache(monkeypatch)
    first = re.search(r"^\$ twinrun (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)[1]
    once = "--steps", "1"
    assert "ROUNDING" in run(target / "bin" / "twinrun", *first.split(), *once)
