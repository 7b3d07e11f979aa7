"""The variant openvino, and its .xml files."""

import subprocess
import sys

import pytest
import torch
from following import IDS, X, of, scaled
from helpers import edited, finds, quiet, seq, setting
from llamas import llama
from torch import nn

import twinrun
from twinrun._backends import openvino

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGE = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def convolutions():
    return seq(
        conv=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8), act=nn.ReLU(), last=nn.Conv2d(8, 4, 3)
    )


@pytest.mark.parametrize("variant", ["openvino", "openvino,precision=float32"])
@pytest.mark.parametrize(
    "base",
    [of(), of(convolutions, IMAGE), of(lambda: llama(use_cache=False), IDS)],
    ids=["blocks", "convolutions", "llama"],
)
def test_a_converted_model_is_quiet(base, variant):
    report = quiet(base, variant)
    assert report.coverage.modules > 2
    assert variant == "openvino" or "OpenVINO ran it in float32" in report.coverage.evidence


def saved(path, base, **options):
    openvino.require().save_model(openvino.convert(base.model().eval(), X), path, **options)
    return f"{path}+openvino,precision=float32"


def test_a_file_is_judged_by_the_type_of_its_weights(tmp_path):
    path = tmp_path / "model.xml"
    assert "judged as float16" in str(quiet(of(), saved(path, of())))
    quiet(of(), path)
    finds(of(), saved(path, edited(of(), scaled("b.up", 1.02))), ("forward", "b.up"))
    faint = edited(of(), setting("a.act", approximate="tanh"))
    finds(of(), saved(path, faint, compress_to_fp16=False), ("forward", "a.act"))


def test_sixteen_bits_hide_no_fault(tmp_path):
    base, path = of(convolutions, IMAGE), tmp_path / "model.xml"
    model = edited(base, setting("norm", eps=1e-3)).model().eval()
    openvino.require().save_model(openvino.convert(model, IMAGE), path, compress_to_fp16=False)
    for candidate in (path, f"{path}+openvino,precision=bfloat16"):
        assert twinrun.compare(base, candidate).verdict == "diverged"


def test_rows_that_no_batch_reads(tmp_path):
    base = of(lambda: seq(table=nn.Embedding(100, 16), head=nn.Linear(16, 4)), IDS)
    model = edited(base, lambda model: model.table.weight.data[64:].zero_()).model()
    openvino.require().save_model(openvino.convert(model, IDS), tmp_path / "model.xml")
    finds(base, tmp_path / "model.xml", ("state", "table"))


def test_a_file_that_cannot_be_read(tmp_path):
    saved(path := tmp_path / "model.xml", of())
    with pytest.raises(twinrun.UsageError, match="does not fit"):
        twinrun.compare(of(convolutions, IMAGE), path)
    weights = path.with_suffix(".bin")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(twinrun.UsageError, match="cut short"):
        twinrun.compare(of(), path)
    weights.unlink()
    with pytest.raises(twinrun.UsageError, match="is missing"):
        twinrun.compare(of(), path)


def test_its_telemetry_is_never_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit(9)")
    for code, status in (
        ("import openvino", 9),
        (f"import {openvino.__name__} as o; o.require()", 0),
    ):
        assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == status
