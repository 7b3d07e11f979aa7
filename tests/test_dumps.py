"""Tensors that another engine wrote, and the inputs that it is to read."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from following import IDS, X, of, scaled, seeded
from helpers import (
    Apply,
    case,
    edited,
    finds,
    fn,
    images,
    net,
    places,
    quiet,
    seq,
    setting,
    undecided,
)
from llamas import llama, llama_case
from safetensors.torch import load_file, save_file
from torch import nn

import twinrun

BLOCKS = ("embed", "a", "b", "head")
LAYERS = ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outputs(base, paths=None, dtype=torch.float32, copy=torch.clone):
    """Run a case as an engine would, and give the outputs of these modules in their order."""
    model, x, found = base.model().eval().to(dtype), base.batch(0)[0], {}

    def keep(path, output):
        output = output[0] if isinstance(output, tuple) else output
        found.update({path: copy(output)} if isinstance(output, torch.Tensor) else {})

    for path, module in model.named_modules():
        if path and (paths is None or path in paths):
            module.register_forward_hook(lambda module, x, output, path=path: keep(path, output))
    with torch.no_grad():
        model(**x) if isinstance(x, dict) else model(x.to(dtype) if x.is_floating_point() else x)
    return found


def dumped(tensors, named=True):
    names = tensors if named else [f"node_{number}" for number in range(len(tensors))]
    pairs = zip(names, tensors.values(), strict=True)
    save_file({name: t.contiguous().clone() for name, t in pairs}, "dump.safetensors")
    return "dump:dump.safetensors"


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_right_dump_is_quiet_and_a_fault_is_placed(dtype, named):
    quiet(of(), dumped(outputs(of(), BLOCKS, dtype), named))
    wrong = edited(of(), scaled("a.down", 1.2 if dtype == torch.bfloat16 else 1.03))
    finds(of(), dumped(outputs(wrong, BLOCKS, dtype), named), ("forward", "a"))


@pytest.mark.parametrize("named", [True, False])
def test_more_tensors_place_a_fault_more_closely(named):
    wrong = edited(of(), setting("b.act", approximate="tanh"))
    report = finds(of(), dumped(outputs(wrong), named), ("forward", "b.act"))
    assert report.findings[0].module_class == "GELU"


def test_a_finding_names_the_modules_of_which_the_dump_shows_nothing():
    wrong = outputs(edited(of(), scaled("a.down", 1.01)), ["embed", "b", "head"])
    assert "may also start in a," in str(finds(of(), dumped(wrong), ("forward", "b")))


@pytest.mark.parametrize("path", ["0", "2", "4"])
def test_a_tensor_that_resembles_none_is_placed_by_its_order(path):
    base = of(lambda: nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(8, 8), nn.Tanh()))))

    def transposed(model):
        layer = model.get_submodule(path)
        layer.weight.data = layer.weight.T

    finds(base, dumped(outputs(edited(base, transposed)), named=False), ("forward", path))


def test_every_format_gives_the_same_answer():
    wrong = outputs(edited(of(), scaled("b.up", 1.01)))
    np.savez_compressed("dump.npz", **wrong)
    Path("folder").mkdir()
    for name, tensor in wrong.items():
        np.save(f"folder/{name}.npy", np.asfortranarray(tensor.numpy().astype(">f4")))
    for candidate in ("dump:dump.npz", "dump:folder", dumped(wrong)):
        finds(of(), candidate, ("forward", "b.up"))


def test_a_narrower_precision_than_the_stored_one():
    upcast = {name: t.float() for name, t in outputs(of(), dtype=torch.bfloat16).items()}
    assert "precision=bfloat16" in str(twinrun.compare(of(), dumped(upcast)))
    report = quiet(of(), dumped(upcast) + ",precision=bfloat16")
    assert 1e-3 < report.coverage.kernel_sensitivity < 3e-2


def test_a_reference_in_16_bits():
    narrow = edited(of(x=X.bfloat16()), nn.Module.bfloat16)
    quiet(narrow, dumped(outputs(narrow)))
    wrong = edited(narrow, scaled("b.up", 1.05))
    finds(narrow, dumped(outputs(wrong)), ("forward", "b.up"))


def convolutions():
    layers = {"conv": nn.Conv2d(3, 6, 3), "norm": nn.BatchNorm2d(6), "act": nn.ReLU(inplace=True)}
    return seq(**layers, last=nn.Conv2d(6, 5, 3))


@pytest.mark.parametrize("named", [True, False])
def test_a_missing_batch_axis_and_another_order_of_axes(named):
    base = of(convolutions, images(0)[0][:1])

    def channels_last(base):
        return dumped({name: t[0].permute(1, 2, 0) for name, t in outputs(base).items()}, named)

    assert "4 with their axes in another order" in str(quiet(base, channels_last(base)))
    finds(base, channels_last(edited(base, setting("norm", eps=1e-3))), ("forward", "norm"))


def test_a_tensor_that_was_changed_in_place_before_it_was_written():
    base = of(convolutions, images(0)[0])
    quiet(base, dumped(outputs(base, copy=torch.detach)))


def test_a_module_that_is_called_twice():
    base = of(lambda: Apply(lambda self, x: self.a(self.a(x).sin()), a=nn.Linear(8, 8)))
    quiet(base, dumped(outputs(base)))
    finds(base, dumped(outputs(edited(base, scaled("a", 1.01)))), ("forward", "a"))


def test_a_dump_without_the_models_output_does_not_agree():
    report = undecided(of(), dumped(outputs(of(), BLOCKS[:-1])), "the model returns it")
    assert report.coverage.unseen == ("output",)
    quiet(of(), "dump:dump.safetensors", ignore=["output"])


def test_an_unnamed_output_that_is_far_off_is_no_stranger():
    finds(
        of(), dumped(outputs(edited(of(), scaled("head", -1)), BLOCKS), False), ("forward", "head")
    )


def test_the_last_modules_output_does_not_vouch_for_a_wrong_result():
    tensors = outputs(of())
    wrong = tensors["head"].log_softmax(-1)
    finds(of(), dumped(tensors | {"logits": wrong}), ("forward", ""))
    undecided(of(), dumped(tensors | {"final": wrong}), "the shape of a result")
    undecided(of(), dumped(tensors | {"output": wrong.long()}), "whole numbers")
    quiet(of(), dumped(tensors | {"final": tensors["head"]}))


@pytest.mark.parametrize("named", [True, False])
def test_a_square_result_that_is_transposed(named):
    base = of(lambda: seq(a=nn.Linear(8, 8), head=nn.Linear(8, 6)))
    tensors = outputs(base)
    finds(base, dumped(tensors | {"head": tensors["head"].T}, named), ("forward", "head"))


def test_not_finite_values():
    finds(of(), dumped(outputs(edited(of(), scaled("head", np.nan)))), ("forward", "head"))
    report = twinrun.compare(of(), dumped(outputs(edited(of(), scaled("a.up", np.inf)))))
    assert places(report)[0] == ("forward", "a.up")


def test_a_named_tensor_of_another_shape_does_not_agree():
    tensors = outputs(of(), BLOCKS)
    undecided(of(), dumped(tensors | {"a": tensors["a"][-1]}), "its shape is [16]")


def test_map_and_ignore():
    tensors = outputs(edited(of(), scaled("a.down", -9), scaled("b.down", 1.01)), BLOCKS)
    candidate = dumped({f"x.{name}": tensor for name, tensor in tensors.items()})
    mapping = {name: f"x.{name}" for name in BLOCKS}
    finds(of(), candidate, ("forward", "a"), ("forward", "b"), mapping=mapping)
    finds(of(), candidate, ("forward", "b"), mapping=mapping, ignore=["a"])
    with pytest.raises(twinrun.UsageError, match="has no tensor 'y'"):
        twinrun.compare(of(), candidate, mapping={"a": "y"})


@pytest.mark.parametrize(
    "content, words",
    [
        (lambda: {"x": torch.randn(6, 16), "y": torch.randn(6, 4)}, "Nothing in"),
        (lambda: {"head": torch.randn(3, 4)}, r"head has the shape \[3, 4\]"),
        (lambda: {"ids": torch.arange(3)}, "holds no floats"),
        (lambda: dict(net().state_dict()), "Nothing in"),
    ],
)
def test_a_foreign_dump_is_refused(content, words):
    with pytest.raises(twinrun.UsageError, match=words):
        twinrun.compare(of(), dumped(content()))


def test_a_dump_that_cannot_be_read_is_refused():
    candidate, path = dumped(outputs(of())), Path("dump.safetensors")
    for text, words in (
        (f"{candidate}+compile", "joined with nothing"),
        ("dump:.", "no .npy file"),
    ):
        with pytest.raises(twinrun.UsageError, match=words):
            twinrun.compare(of(), text)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(twinrun.UsageError, match="cut short"):
        twinrun.compare(of(), candidate)


def test_a_dump_of_the_inputs_alone_does_not_agree():
    assert twinrun.compare(of(), dumped({"x": X}), ignore=["output"]).verdict == "inconclusive"


def test_a_case_that_trains_is_judged_in_eval_mode():
    def model():
        return seq(a=nn.Linear(8, 4), drop=nn.Dropout())

    training = case(model=seeded(model), batch=lambda step: (X, torch.zeros(6).long()))
    assert "forward-only" in quiet(training, dumped(outputs(of(model)))).note_codes


def test_noise_that_the_engine_has_not_shared():
    base = of(lambda: seq(a=nn.Linear(8, 4), noise=fn(lambda x: x + torch.randn_like(x))))
    undecided(base, dumped(outputs(base)), "draws random numbers")


def tiny_llama(**changes):
    return of(lambda: llama(**changes), IDS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("paths", [None, LAYERS], ids=["all", "layers"])
def test_a_llama(dtype, paths):
    base = tiny_llama(attn_implementation="eager")
    quiet(base, dumped(outputs(tiny_llama(), paths, dtype), named=False))
    wrong = edited(tiny_llama(), scaled("model.layers.1.mlp.act_fn", 1.1))
    where = "model.layers.1" + ".mlp.act_fn" * (paths is None)
    finds(base, dumped(outputs(wrong, paths, dtype), named=False), ("forward", where))


def test_a_tensor_that_only_resembles_the_references_is_no_fault():
    def with_turned_queries(base):
        tensors = outputs(base, [*LAYERS, *(f"model.layers.{n}.self_attn.q_proj" for n in "01")])
        turned = {n: t + 0.2 * t.roll(1, -1) for n, t in tensors.items() if n.endswith("q_proj")}
        return dumped(tensors | turned, named=False)

    assert quiet(tiny_llama(), with_turned_queries(tiny_llama())).coverage.skipped_tensors == 2
    wrong = edited(tiny_llama(), scaled("model.layers.1.mlp", 1.5))
    finds(tiny_llama(), with_turned_queries(wrong), ("forward", "model.layers.1"))


def test_padding_is_not_compared_and_other_inputs_are_named():
    inputs = llama_case().batch(0)[0]
    base = of(llama, inputs)
    padding = inputs["attention_mask"][..., None] == 0
    tensors = {name: t.masked_fill(padding, np.nan) for name, t in outputs(base, LAYERS).items()}
    quiet(base, dumped(tensors | {"input_ids": inputs["input_ids"]}))
    finds(base, dumped(tensors | {"input_ids": inputs["input_ids"] + 1}), ("data", None))


CASE = """
import torch

def model():
    torch.manual_seed(1)
    return torch.nn.Linear(8, 4)

def batch(step):
    return torch.randn(3, 8), None
"""


def test_an_engine_reads_the_inputs_that_the_command_writes(cli):
    Path("case.py").write_text(CASE)
    for path in ("in.npz", "in.safetensors", "in"):
        assert "input  float32 [3, 8]" in cli("inputs", "case.py", "-o", path).stdout
    x = np.load("in.npz")["input"]
    assert (x == np.load("in/input.npy")).all()
    assert (x == load_file("in.safetensors")["input"].numpy()).all()
    assert "would be overwritten" in cli("inputs", "case.py", "-o", "in.npz").stderr

    weight, bias = (w.detach().numpy() for w in seeded(lambda: nn.Linear(8, 4))().parameters())
    np.savez("out.npz", y=x @ weight.T + bias)
    options = "--json", "answer.json", "--html", "page.html"
    assert cli("check", "case.py", "--against", "dump:out.npz", *options).returncode == 0
    assert json.loads(Path("answer.json").read_text())["reports"][0]["coverage"]["tensors"] == 1
    assert cli("check", "case.py", "--against", "dump:out.npz", "--seed", "1").returncode == 1
