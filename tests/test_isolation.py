"""The caller's process is left as it was, and neither side changes the other."""

import copy
import importlib
import os
import pickle
import random
import sys
import threading
from collections import OrderedDict

import numpy as np
import pytest
import torch
from helpers import case, edited, finds, net, quiet, setting, undecided, wrap
from torch import nn

import twinrun
from twinrun._backends.torch import flags


def process_state():
    generators = random.getstate(), np.random.get_state()[1].tobytes()
    code = nn.Module.__call__, torch.autograd.backward, torch.finfo, torch.compile
    return generators, torch.get_rng_state().tolist(), flags.current(), code, list(sys.path)


@pytest.mark.parametrize("variant", ["bfloat16", "threads:3+no-onednn", "recompute", "eval"])
def test_the_callers_model_generators_and_flags_are_kept(variant):
    model = nn.Sequential(net(), nn.BatchNorm1d(4), nn.Dropout()).eval()
    weights, before = copy.deepcopy(model.state_dict()), process_state()
    twinrun.compare(case(model=lambda: model), variant, steps=2)
    assert process_state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not any(m.training or "forward" in vars(m) for m in model.modules())
    assert all(weight.grad is None for weight in model.parameters())


def test_an_interrupted_check_restores_the_process():
    def loss(output, target):
        torch.backends.mkldnn.enabled = False
        raise KeyboardInterrupt

    before = process_state()
    with pytest.raises(KeyboardInterrupt):
        twinrun.compare(case(loss=loss), "float64")
    assert process_state() == before


def test_a_check_under_no_grad_still_trains():
    with torch.no_grad():
        assert "update" in quiet(case(), "fused-optimizer").coverage.phases
        assert not torch.is_grad_enabled()


def test_each_case_imports_its_own_neighbours(write):
    more = """
    from layers import EPS
    def model():
        return nn.Sequential(nn.LayerNorm(8, EPS), nn.Linear(8, 4))
    """
    write("old/layers.py", "EPS = 1e-5", start="")
    write("new/layers.py", "EPS = 1e-6", start="")
    finds(write("old/case.py", more), write("new/case.py", more), ("forward", "0"))
    assert "layers" not in sys.modules


@pytest.mark.parametrize(
    ("file", "importing"),
    [
        ("new/layers.py", "from layers import EPS"),
        ("new/layers/__init__.py", "from layers import EPS"),
        ("new/layers.py", "import importlib; EPS = importlib.import_module('layers').EPS"),
        ("far/layers.py", "import sys; sys.path.insert(0, 'far'); from layers import EPS"),
    ],
)
def test_a_namesake_that_the_caller_has_imported_is_not_used(write, monkeypatch, file, importing):
    model = "\ndef model(): return nn.Sequential(nn.LayerNorm(8, EPS), nn.Linear(8, 4))"
    old, new = write("old/case.py", "from layers import EPS" + model), "new/case.py"
    write(new, importing + model)
    write("old/layers.py", "EPS = 1e-5", start="")
    write(file, "EPS = 1e-6", start="")
    monkeypatch.syspath_prepend("old")
    callers = importlib.import_module("layers")
    try:
        finds(old, new, ("forward", "0"))
        finds(new, old, ("forward", "0"))
        assert sys.modules["layers"] is callers
    finally:
        del sys.modules["layers"]


@pytest.mark.parametrize(
    "importing",
    ["from layers import EPS", "import importlib; EPS = importlib.import_module('layers').EPS"],
)
def test_nor_is_an_installed_one(write, monkeypatch, importing):
    model = importing + "\ndef model(): return nn.Sequential(nn.LayerNorm(8, EPS))"
    write("site-packages/layers.py", "EPS = 1e-5", start="")
    write("new/layers.py", "EPS = 1e-6", start="")
    monkeypatch.syspath_prepend("site-packages")
    installed = importlib.import_module("layers")
    try:
        finds(write("old/case.py", model), write("new/case.py", model), ("forward", "0"))
        quiet("old/case.py", write("named/layers.py", model))
        assert sys.modules["layers"] is installed
    finally:
        del sys.modules["layers"]


def test_a_patch_in_one_case_does_not_reach_the_other(write):
    plain = nn.Tanh.forward
    patching = write("after.py", "nn.Tanh.forward = lambda self, x: x.tanh() * 1.001")
    finds(write("before.py"), patching, ("forward", "2"))
    finds(patching, "before.py", ("forward", "2"))
    assert nn.Tanh.forward is plain


def test_a_dict_with_methods_of_its_own_is_put_back(write):
    more = """
    class Registry(dict):
        def get(self, key):
            return self[key]
    SCALES = Registry(loss=2)
    def loss(output, target):
        return output.square().mean() * SCALES.get("loss")
    """
    assert twinrun.compare(write("case.py", more), "repeat").verdict == "identical"


def test_a_flag_in_one_case_does_not_reach_the_other(write):
    more = """
    def loss(output, target):
        return output.square().mean() * (1 if torch.backends.mkldnn.enabled else 2)
    """
    after = write("after.py", more + "torch.backends.mkldnn.enabled = False")
    finds(write("before.py", more), after, ("loss", None))
    assert torch.backends.mkldnn.enabled


def test_assert_same_raises_with_the_report():
    assert twinrun.assert_same(case(), "repeat").verdict == "identical"
    with pytest.raises(AssertionError, match=r"forward pass of a\.norm") as raised:
        twinrun.assert_same(case(), edited(case(), setting("a.norm", eps=1e-6)))
    assert pickle.loads(pickle.dumps(raised.value)).report == raised.value.report
    with pytest.raises(twinrun.Disagreement, match="INCONCLUSIVE"):
        twinrun.assert_same(case(), "channels-last")


SCALED = """
import os, sys
def loss(output, target):
    return output.square().mean() * (2 if {} else 1)
"""


@pytest.mark.parametrize(
    ("change", "is_on"),
    [
        ("os.environ['FAST'] = '1'", "os.getenv('FAST')"),
        ("os.chdir('library')", "os.path.exists('shared.py')"),
        ("shared.FAST = True", "shared.FAST"),
        ("shared.CONFIG['fast'] = True", "shared.CONFIG.get('fast')"),
        ("shared.options.fast = True", "shared.options.fast"),
        ("shared.function = lambda: True", "shared.function()"),
        (
            "nn.functional.hardswish = nn.functional.silu",
            "nn.functional.hardswish is nn.functional.silu",
        ),
        ("torch.Tensor.erfc = lambda self: True", "torch.ones(1).erfc() is True"),
        ("nn.Tanh.extra_repr = lambda self: 'fast'", "nn.Tanh().extra_repr()"),
        (
            "from fractions import Fraction; Fraction.conjugate = lambda self: True",
            "__import__('fractions').Fraction(0).conjugate()",
        ),
        (
            "from copyreg import dispatch_table; dispatch_table[complex] = repr",
            "__import__('copyreg').dispatch_table[complex] is repr",
        ),
        ("nn.Tanh.fast = True", "hasattr(nn.Tanh, 'fast')"),
        ("torch.set_flush_denormal(True)", "not sys.float_info.min / 2"),
        (
            "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)",
            "torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()",
        ),
        (
            "torch.backends.cuda.matmul.allow_fp16_accumulation = True",
            "torch.backends.cuda.matmul.allow_fp16_accumulation",
        ),
        (
            "nn.modules.module.register_module_forward_hook(lambda *given: None)",
            "nn.modules.module._global_forward_hooks",
        ),
    ],
    ids=lambda text: text[:24],
)
@pytest.mark.parametrize("first", ["plain.py", "sets.py"])
def test_a_setting_of_one_case_does_not_reach_the_other(write, monkeypatch, change, is_on, first):
    library = """
        import types
        FAST, CONFIG, options, function = False, {}, types.SimpleNamespace(fast=False), lambda: 0
    """
    write("library/shared.py", library, start="")
    monkeypatch.syspath_prepend("library")
    monkeypatch.delitem(sys.modules, "shared", raising=False)
    both, before = "import shared" + SCALED.format(is_on), (process_state(), os.getcwd())
    files = [write("cases/plain.py", both), write("cases/sets.py", both + change)]
    finds(*files[:: 1 if first == "plain.py" else -1], ("loss", None), steps=1)
    assert (process_state(), os.getcwd()) == before and "FAST" not in os.environ


def test_the_default_device_of_one_case_does_not_reach_the_other(write):
    more = "def model(plain=model):\n    with torch.device('cpu'): return plain()\n"
    sets = write("sets.py", more + "torch.set_default_device('meta')")
    report = twinrun.compare(write("plain.py"), sets, steps=1)
    assert "the reference fails" not in str(report) and torch.get_default_device().type == "cpu"


@pytest.mark.parametrize("reads", ["", "import once"])
def test_a_variable_that_a_library_reads_once_is_not_vouched_for(write, monkeypatch, reads):
    write("library/once.py", "import os; FAST = os.getenv('FAST')", start="")
    monkeypatch.syspath_prepend("library")
    monkeypatch.delitem(sys.modules, "once", raising=False)
    sets = write("cases/sets.py", f"import os; os.environ['FAST'] = '1'\n{reads}")
    report = undecided(sets, plain := write("cases/plain.py", reads), "FAST was not compared")
    assert report.coverage.unseen == ("FAST",)
    quiet(sets, plain, ignore=["FAST"])
    quiet(sets, sets)


def test_checks_in_two_threads_wait_for_each_other():
    found = {}

    def check(eps):
        found[eps] = twinrun.compare(case(), edited(case(), setting("a.norm", eps=eps))).verdict

    before = process_state(), sys.stdout
    threads = [threading.Thread(target=check, args=[eps]) for eps in (1e-5, 1e-6)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert (
        found == {1e-5: "identical", 1e-6: "diverged"} and (process_state(), sys.stdout) == before
    )


def test_a_dict_that_builds_its_values_is_saved_as_it_is():
    class Builds(OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    kinds = Builds(act=nn.Tanh)
    base = edited(case(), wrap("a.act", lambda plain, x: kinds["act"](x)))
    assert quiet(base, "repeat").verdict == "identical"
