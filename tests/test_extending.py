"""Backends and variants of other packages are found through their entry points."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import case, finds, quiet

import twinrun
from twinrun._backends import registry

EXAMPLE = Path(__file__).parent.parent / "examples/numpy_backend"
MLP, WRONG = EXAMPLE / "cases/mlp.py", EXAMPLE / "cases/wrong_gradient.py"
VARIANTS = """
from torch import nn
from twinrun.extend import NoEffect
from twinrun.extend.torch import Variant

class Gelu(Variant):
    usage = "gelu:FORM"
    summary = "with another form of GELU"
    sweep = "gelu:tanh"

    def prepare(self, job):
        layers = [layer for layer in job.model.modules() if isinstance(layer, nn.GELU)]
        if not layers:
            raise NoEffect("the model has no GELU")
        for layer in layers:
            layer.approximate = self.choice(self.spec.argument, ("none", "tanh"))

    def evidence(self, signs, other_signs, bits_differ):
        return "each GELU was set"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    target = tmp_path_factory.mktemp("plugins") / "site-packages"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--quiet"
    subprocess.run([*pip, "--target", target, EXAMPLE], check=True)
    return target


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Put a folder of packages on the path, or else a package `extra` with this entry point."""

    def install(folder=None, group="", entry="", code=""):
        if folder is None:
            (info := (folder := tmp_path / "site") / "extra-1.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
            (info / "entry_points.txt").write_text(f"[{group}]\n{entry}\n")
            (folder / "extra.py").write_text(code)
        monkeypatch.syspath_prepend(folder)
        registry._entry_points.cache_clear()

    yield install
    registry._entry_points.cache_clear()
    sys.modules.pop("extra", None)


@pytest.fixture
def changed(install, site, tmp_path):
    install(site)

    def changed(old, new, source=MLP):
        text = source.read_text()
        assert old in text
        (path := tmp_path / "changed.py").write_text(text.replace(old, new))
        return path

    return changed


def test_the_numpy_backend_is_small():
    assert sum(len(own.read_text().splitlines()) for own in EXAMPLE.glob("tinynet/*.py")) < 300


def test_its_planted_bug_is_placed(changed):
    finding = finds(MLP, WRONG, ("backward", "act")).findings[0]
    assert "wrong_gradient.py:" in finding.source


def test_a_right_rewrite_is_rounding(changed):
    report = quiet(MLP, changed("1.001", "1", WRONG))
    assert report.verdict == "rounding" and report.coverage.formula_sensitivity < 1e-9


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ("lr=0.1", "lr=0.1001", ("update", None)),
        ("randn(16, 8)", "rand(16, 8)", ("data", None)),
        ("(output, target)\n", "(output, target + 1e-3)\n", ("loss", None)),
        ("\ndef model", "tinynet.Tanh.forward = lambda _, x: x\ndef model", ("forward", "act")),
        ("\ndef model", "tinynet.Tanh.forward = lambda _, x: 1 / 0\ndef model", ("forward", "act")),
    ],
)
def test_it_finds_a_fault_in_each_phase(changed, old, new, place):
    first = twinrun.compare(MLP, changed(old, new)).findings[0]
    assert (first.phase, first.where) == place


@pytest.mark.parametrize("kept", ["{}", "0"])
def test_it_refuses_an_optimizer_with_state(changed, kept):
    momentum = f"""
class Momentum(tinynet.SGD):
    def __init__(self, lr):
        self.lr, self.kept = lr, {kept}

    def update(self, weight, gradient):
        self.kept = gradient.sum().item()
        return super().update(weight, gradient)

tinynet.SGD = Momentum
def model"""
    with pytest.raises(twinrun.UsageError, match="Momentum keeps state"):
        twinrun.compare(MLP, changed("\ndef model", momentum))


def test_it_is_not_compared_with_another_framework(changed, write):
    with pytest.raises(twinrun.UsageError, match="how to pair the weights"):
        twinrun.compare(MLP, write("case.py"))


def test_the_commands_know_it(cli, changed, tmp_path):
    assert "For tinynet:" in cli("variants").stdout
    saved = tmp_path / "r.json"
    assert cli("check", str(MLP), "--json", str(saved)).returncode == 0
    verdicts = {
        own["candidate"]: own["verdict"] for own in json.loads(saved.read_text())["reports"]
    }
    assert verdicts == {"repeat": "identical", "float64": "rounding"}


def test_a_variant_of_another_package(cli, install):
    install(group="twinrun.variants.torch", entry="gelu = extra:Gelu", code=VARIANTS)
    assert "gelu:FORM" in cli("variants").stdout
    assert quiet(case(), "gelu:none").coverage.evidence == ("each GELU was set",)
    found = twinrun.compare(case(), "gelu:tanh", steps=1).findings
    assert {finding.where for finding in found} == {"a.act", "b.act"}


@pytest.mark.parametrize(
    ("code", "cause"),
    [("import nowhere", "ModuleNotFoundError"), ("Gelu = 3", "no variant"), (VARIANTS, "usage")],
)
def test_a_broken_package_is_named_and_harms_no_other_check(install, code, cause):
    install(group="twinrun.variants.torch", entry="broken = extra:Gelu", code=code)
    with pytest.raises(twinrun.UsageError, match=f"(?s)uninstall extra.*{cause}"):
        twinrun.compare(case(), "broken")
    quiet(case(), "repeat", steps=1)


def test_a_broken_backend_harms_only_its_own_cases(install, write):
    install(group="twinrun.backends", entry="extra = extra:BACKEND", code="BACKEND = None")
    quiet(write("case.py"), "repeat", steps=1)
    with pytest.raises(twinrun.UsageError, match="uninstall extra"):
        twinrun.compare(write("other.py", "import extra"), "repeat")
