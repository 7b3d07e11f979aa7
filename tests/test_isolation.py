"""The caller's process is left as it was, and neither side changes the other."""

import copy
import pickle
import random
import sys

import numpy as np
import pytest
import torch
from helpers import case, edited, finds, net, quiet, setting
from torch import nn

import twinrun
from twinrun._frameworks.torch import flags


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
