"""Golden traces: what they let pass, what they catch, and their file."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import zoo
from faulty import one_element, with_backward
from helpers import adam, case, edited, fn, net, scale_gradient, seq, setting, split_matmuls, wrap
from torch import nn

import twinrun
from twinrun._check import golden
from twinrun._check.request import make_request

SAMPLE = Path(__file__).parent / "samples" / "golden_format_1.json"


def check(own, path, update=False, steps=3, ignore=()):
    return golden.check(make_request(own, steps, 0, None, ignore, None), path, update)[0]


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    path = tmp_path_factory.mktemp("golden") / "net.json"
    check(case(), path, update=True)
    return path


def a_bit_off(model):
    for weight in model.parameters():
        weight.data = weight.data.nextafter(2 * weight.data)


def test_the_same_case_is_identical_and_another_order_of_sums_is_rounding(kept):
    assert check(case(), kept).verdict == "identical"
    assert check(edited(case(), split_matmuls), kept).verdict == "rounding"
    assert (
        check(case(optimizer=lambda params: adam(params, fused=True)), kept).verdict == "rounding"
    )


def test_a_factor_that_moves_across_a_layer_is_no_fault(kept):
    moved = wrap("a.act", lambda old, x: old(x) * 2), wrap("a.down", lambda old, x: old(x / 2))
    assert check(edited(case(), *moved), kept).verdict == "rounding"


def wrong_in_float32(old, x):
    return old(x) * (1.001 if x.dtype == torch.float32 else 1)


@pytest.mark.parametrize(
    "changed, place",
    [
        (edited(case(), setting("b.norm", eps=1e-6)), (0, "forward", "b.norm")),
        (edited(case(), wrap("a.up", wrong_in_float32)), (0, "forward", "a.up")),
        (
            edited(case(), wrap("b.act", lambda old, x: old(scale_gradient(x, 1.0001)))),
            (0, "backward", "b.act"),
        ),
        (
            case(loss=lambda *given: nn.functional.cross_entropy(*given, label_smoothing=1e-4)),
            (0, "loss", None),
        ),
        (case(optimizer=lambda params: adam(params, betas=(0.9, 0.99))), (1, "update", None)),
        (case(batch=lambda step: (torch.randn(5, 8), torch.randint(4, (5,)))), (0, "data", None)),
        (edited(case(), lambda model: nn.init.zeros_(model.head.bias)), (0, "state", "head")),
        (edited(case(), lambda model: model.head.requires_grad_(False)), (0, "backward", "head")),
        (edited(case(), a_bit_off, setting("b.norm", eps=0.1)), (0, "forward", "b.norm")),
    ],
)
def test_a_change_is_placed(changed, place, kept):
    report = check(changed, kept)
    assert [(f.step, f.phase, f.where) for f in report.findings] == [place], str(report)


def test_other_starting_bits_are_judged_more_loosely_and_say_so(kept):
    report = check(edited(case(), a_bit_off), kept)
    assert report.verdict == "rounding" and "other bits" in str(report)
    faint = edited(case(), a_bit_off, wrap("b.act", lambda old, x: old(scale_gradient(x, 1.01))))
    assert check(faint, kept).verdict == "inconclusive"


def test_its_size_does_not_grow_with_the_tensors_and_one_element_shows(tmp_path):
    x, path = torch.randn(1000, 300), tmp_path / "op.json"
    check(twinrun.Case.from_function(torch.tanh, x), path, update=True)
    assert path.stat().st_size < 2000
    wrong = twinrun.Case.from_function(with_backward(torch.tanh, one_element), x)
    assert check(wrong, path).verdict == "diverged"


@pytest.mark.parametrize("name", ["gpt", "seresnext"])
def test_a_network_with_flips_and_dead_gradients_is_quiet(name, tmp_path):
    recipe = zoo.ZOO[name]
    own = twinrun.Case(**vars(recipe))
    own = replace(own, batch=lambda step: [t[:2] for t in recipe.batch(step)], optimizer=adam)
    check(own, path := tmp_path / "net.json", update=True)
    assert path.stat().st_size < 120_000
    report = check(edited(own, split_matmuls), path)
    assert report.verdict == "rounding", str(report)


def test_updating_rewrites_only_what_differs(tmp_path):
    check(case(), path := tmp_path / "net.json", update=True)
    first = path.read_bytes()
    assert check(edited(case(), split_matmuls), path, update=True).verdict == "rounding"
    assert (
        check(case(model=lambda: seq(a=net(), b=fn(torch.log))), path, update=True).verdict
        == "inconclusive"
    )
    assert "has 3 steps" in check(case(), path, steps=2).reason
    assert path.read_bytes() == first
    changed = edited(case(), setting("b.norm", eps=1e-6))
    check(changed, path, update=True)
    assert check(changed, path).verdict == "identical"


def sample_case():
    def model():
        made = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
        made[0].weight.data, made[0].bias.data = torch.arange(6.0).view(2, 3) / 8, torch.ones(2) / 4
        return made

    return case(model=model, batch=lambda step: (torch.eye(3) * (step + 1), torch.arange(3) % 2))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: json.dumps(json.loads(text), indent=4).encode("utf-16"),
    ],
)
def test_format_1_still_opens_however_it_was_saved(saved, tmp_path):
    (path := tmp_path / "sample.json").write_bytes(saved(SAMPLE.read_text()))
    assert check(sample_case(), path, steps=2).verdict in ("identical", "rounding")
    other = replace(sample_case(), optimizer=lambda params: adam(params, lr=0.0101))
    assert check(other, path, steps=2).verdict == "diverged"


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda text: "", "is damaged"),
        (lambda text: text[:300], "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: text.replace('"forward"', '"sideways"'), "is damaged"),
        (lambda text: f"<<<<<<< ours\n{text}\n=======\n", "merge conflict"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade twinrun"),
        (lambda text: "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused(spoil, words, tmp_path):
    (path := tmp_path / "sample.json").write_text(spoil(SAMPLE.read_text()))
    with pytest.raises(twinrun.UsageError, match=words):
        check(sample_case(), path, steps=2)


@pytest.mark.parametrize("cast", [torch.Tensor.bfloat16, lambda x: x.half().to(x.dtype)])
def test_a_drop_to_a_16_bit_type_is_a_finding(cast, tmp_path):
    x, path = torch.linspace(-3, 3, 64), tmp_path / "sin.json"
    check(twinrun.Case.from_function(torch.sin, x), path, update=True)
    narrow = twinrun.Case.from_function(lambda x: cast(x.sin()), x)
    assert "it now computes in" in str(check(narrow, path))
    check(narrow, path, update=True)
    assert check(narrow, path).verdict == "identical"
