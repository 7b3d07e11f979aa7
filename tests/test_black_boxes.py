"""Any callable on arrays as the candidate's model, and someone else's ONNX file."""

import numpy as np
import pytest
import torch
from following import IDS, X, of, seeded
from helpers import Apply, case, edited, finds, quiet, seq, setting, undecided
from torch import nn

import twinrun


def layers():
    return seq(a=nn.Linear(8, 32), act=nn.Tanh(), b=nn.Linear(32, 16))


def in_numpy(dtype=np.float32, gain=1, **changes):
    def model():
        a, c, b, d = (w.detach().numpy().astype(dtype) for w in seeded(layers)().parameters())
        return lambda x: np.float32(np.tanh(x.astype(dtype) @ a.T + c) @ b.T * gain + d)

    return twinrun.Case(model=model, batch=lambda step: (X.numpy(), None), **changes)


def test_a_function_of_arrays():
    assert quiet(of(layers), in_numpy(), steps=3).coverage.steps == 3
    finds(of(layers), in_numpy(gain=1.0001), ("forward", ""))
    quiet(case(model=seeded(layers), batch=lambda step: (X, torch.zeros(6).long())), in_numpy())


def test_a_black_box_in_16_bits():
    assert "runs in 16 bits" in str(finds(of(layers), in_numpy(np.float16), ("forward", "")))
    quiet(of(layers), in_numpy(np.float16, precision="float16"))
    finds(of(layers), in_numpy(np.float16, 1.01, precision="float16"), ("forward", ""))
    with pytest.raises(twinrun.UsageError, match="precision is 16"):
        twinrun.compare(of(layers), in_numpy(precision=16))


def box(function, **changes):
    batch = lambda step: (torch.randn(4, 4), None)  # noqa: E731
    return twinrun.Case(model=lambda: function, batch=batch, **changes)


def test_each_result_is_compared_in_its_own_place():
    reference = box(Apply(lambda self, x: (x.sin(), x.cos(), x.argmax(1))))
    quiet(reference, box(lambda x: (np.sin(x), np.cos(x), x.argmax(1))))
    for wrong in (
        lambda x: (np.cos(x), np.sin(x), x.argmax(1)),
        lambda x: (np.sin(x), np.cos(x).T, x.argmax(1)),
        lambda x: (np.sin(x), np.cos(x), x.argmin(1)),
    ):
        finds(reference, box(wrong), ("forward", ""))
    named = box(Apply(lambda self, x: {"a": x.sin(), "b": x.cos()}))
    quiet(named, box(lambda x: {"b": np.cos(x), "a": np.sin(x)}))
    for short in (lambda x: (np.sin(x), np.cos(x)), lambda x: None):
        undecided(reference, box(short), "was not compared")


def test_a_black_box_that_fails_at_a_later_batch():
    calls = iter([1, 0])
    report = twinrun.compare(box(nn.Tanh()), box(lambda x: np.tanh(x) * (1 // next(calls))))
    assert report.findings[0].step == 1 and "ZeroDivisionError" in report.findings[0].exception


def test_a_black_box_is_no_reference_and_takes_no_variant(tmp_path):
    with pytest.raises(twinrun.UsageError, match=r"not a torch\.nn\.Module"):
        twinrun.compare(in_numpy(), of(layers))
    text = "model = lambda: abs\nbatch = lambda step: (1.0, None)"
    (path := tmp_path / "box.py").write_text(text)
    with pytest.raises(twinrun.UsageError, match="joined with no variant"):
        twinrun.compare(of(layers), f"{path}+compile")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "change, where",
    [
        (lambda model: model.b.up.weight.data.mul_(1.001), "b.up"),
        (setting("a.act", approximate="tanh"), "a.act"),
    ],
)
def test_a_fault_in_someone_elses_file_is_placed(tmp_path, change, where):
    torch.onnx.export(edited(of(), change).model().eval(), (X,), tmp_path / "a.onnx", dynamo=False)
    finds(of(), tmp_path / "a.onnx", ("forward", where))


@pytest.mark.filterwarnings("ignore")
def test_a_file_may_ask_for_the_mask_that_the_model_assumes(tmp_path):
    class Masked(nn.Embedding):
        def forward(self, input_ids, attention_mask=None):
            made = super().forward(input_ids)
            return made if attention_mask is None else made * attention_mask[..., None]

    base, names = of(lambda: Masked(64, 4), {"input_ids": IDS}), ["input_ids", "attention_mask"]
    path = tmp_path / "a.onnx"
    torch.onnx.export(base.model(), (IDS, IDS), path, dynamo=False, input_names=names)
    quiet(base, path)
