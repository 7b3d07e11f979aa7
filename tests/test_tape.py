"""The formulas that stand in for fused kernels when a tape runs in float64."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from twinrun._backends.torch.operators import facts
from twinrun._backends.torch.script import stand_ins, together
from twinrun._compare.lockstep.hooks import Listener
from twinrun._script import Program
from twinrun._side import Plan, Snapshot

aten = torch.ops.aten


def stand_in(operator, *args, **kwargs):
    """With the operator's own names for its arguments, as the tape has them."""
    known = facts(operator.default)
    return stand_ins.find(known)(**known.named(args, kwargs))


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal):
    q, k, v, gradient = torch.randn(4, 2, 3, 5, 8, dtype=torch.float64).unbind()
    bias = None if causal else torch.randn(2, 3, 5, 5, dtype=torch.float64)
    leaves = [t.requires_grad_() for t in (q, k, v)]
    expected = F.scaled_dot_product_attention(*leaves, bias, is_causal=causal, scale=0.3)
    kernel = aten._scaled_dot_product_efficient_attention
    (output,) = stand_in(kernel, q, k, v, bias, False, 0.0, causal, scale=0.3)
    torch.testing.assert_close(output, expected)
    backward = aten._scaled_dot_product_efficient_attention_backward
    found = stand_in(backward, gradient, q, k, v, bias, *[None] * 4, 0.0, None, causal, scale=0.3)
    torch.testing.assert_close(found[:3], [*torch.autograd.grad(expected, leaves, gradient)])


def test_batch_norm():
    x, gradient = torch.randn(2, 4, 3, 5, 5).unbind()
    leaves = [t.requires_grad_() for t in (x, torch.randn(3), torch.randn(3))]
    expected = F.batch_norm(x, None, None, *leaves[1:], training=True)
    output, *saved = stand_in(aten.cudnn_batch_norm, *leaves, None, None, True, 0.1, 1e-5)
    torch.testing.assert_close(output, expected)
    backward = aten.cudnn_batch_norm_backward
    found = stand_in(backward, x, gradient, leaves[1], None, None, *saved, 1e-5)
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, gradient))


@pytest.mark.parametrize("options", ["bidirectional=True", "bias=False, num_layers=2"])
def test_lstm(scripts, options):
    recurrent = f"""
        model[3] = nn.LSTM(4, 4, batch_first=True, {options})
        plain = model[3].forward
        model[3].forward = lambda x: plain(x.view(8, 4, 4))[0][..., -4:].flatten(1)
    """
    scripts.against(recurrent, "torch.backends.mkldnn.enabled = False").is_("rounding")


def test_replacing_one_tensor_of_an_unknown_bucket_leaves_the_other_unknown():
    seen = {}

    class Replaces(Listener):
        def see(self, site, shown):
            seen[site.path] = shown.arrays[""]
            return {"": np.ones(2, np.float32)}

    halves = [["see", ["APPLIED_GRADIENT", str(n), 0, [0, 0]], {"": [n, n]}, {}] for n in (1, 2)]
    code = {
        "buffers": [["float32", "cpu", 4, None]],
        "views": [[0, 0, [4], [1], ""], [0, 0, [2], [1], ""], [0, 2, [2], [1], ""]],
        "entries": [["fill", 0, None], *halves],
    }
    plan = Plan(upcast=frozenset({"float32"}))
    run = together.play(Program(code, []), Snapshot({}), plan, Replaces(), ideal=False)
    assert run.failure is None and seen == {"1": None, "2": None}


@pytest.mark.parametrize(("mode", "kind"), [(1, nn.RNN), (2, nn.LSTM), (3, nn.GRU)])
def test_cudnns_recurrent_layers_are_played_without_it(mode, kind):
    layer = kind(3, 4, 2, batch_first=True, bidirectional=True).double()
    x, state = torch.randn(5, 6, 3).double(), torch.zeros(4, 5, 4).double()
    named = {"input": x, "hx": state, "cx": state if kind is nn.LSTM else None, "mode": mode}
    named |= {"weight": [*layer.parameters()], "weight_stride0": 4, "batch_sizes": []}
    named |= {n: getattr(layer, n) for n in ("num_layers", "batch_first", "bidirectional")}
    named |= {"dropout": 0.0, "train": True}
    (output := layer(x)[0]).sum().backward()
    gradients = stand_ins._cudnn_rnn_backward(**named, grad_output=torch.ones_like(output))
    torch.testing.assert_close(stand_ins._cudnn_rnn(**named)[0], output)
    torch.testing.assert_close(gradients[-16:], [weight.grad for weight in layer.parameters()])
