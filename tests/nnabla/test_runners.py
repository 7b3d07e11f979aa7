"""Function by function, a graph gives what NNabla's own engine gives."""

import nnabla.functions as F
import nnabla.parametric_functions as PF
import numpy as np
import pytest

import twinrun
from twinrun._backends.registry import NNABLA
from twinrun._compare.lockstep.hooks import Recorder
from twinrun._opening import Opening
from twinrun._side import Plan, Role
from twinrun._trace.store import Store


def lstm(x):
    start = F.constant(0, (1, 1, 3, 5))
    return PF.lstm(F.reshape(x, (4, 3, 36)), start, start)[0]


GRAPHS = {
    "statistics over two axes": lambda x: PF.batch_normalization(x, axes=[1, 2]),
    "no scale": lambda x: PF.batch_normalization(x, no_scale=True, no_bias=True),
    "fused": lambda x: PF.fused_batch_normalization(x, x * 2),
    "group norm": lambda x: PF.group_normalization(x, 3),
    "spectral norm": lambda x: PF.affine(x, 3, apply_w=lambda w: PF.spectral_norm(w, dim=1)),
    "tied": lambda x: PF.prelu(PF.prelu(x) - 1),
    "several outputs": lambda x: F.stack(*F.split(x, 1)[::2]) * F.max(x, keepdims=True),
    "indices": lambda x: F.max(x, 1, with_index=True)[0] + F.sort(x, 1)[:, 0],
    "a detached branch": lambda x: x * x + x.get_unlinked_variable(need_grad=False),
    "random": lambda x: F.random_flip(x) + F.randn(shape=x.shape),
    "broadcast": lambda x: x * F.mean(x, (2, 3), keepdims=True),
    "lstm": lstm,
    "attention": lambda x: PF.multi_head_attention(*[F.reshape(x, (4, 9, 12))] * 3, 2)[0],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_both_ways_agree(name):
    case = twinrun.Case(
        model=lambda: lambda x: GRAPHS[name](PF.convolution(x, 3, (1, 1))),
        batch=lambda step: (np.random.randn(4, 2, 6, 6), None),
        loss=lambda output, target: F.sum(F.sin(output)),
    )
    with NNABLA.open(Opening(case, "the case", 0)) as side:
        keep, hooks = Store().keep, [Recorder(Store()), Recorder(Store())]
        state, batch = side.start(keep), side.batch(0, keep)
        for depth, hook in zip((0, None), hooks, strict=True):
            assert not side.run(0, state, batch, Plan(depth=depth), hook).failure
    whole, stepwise = (hook.trace.sites for hook in hooks)
    assert len(stepwise) > len(whole) and any(site.role is Role.GRADIENT for site in whole)
    for site, slots in whole.items():
        for slot, stored in slots.items():
            own = stepwise[site][slot]
            assert bool(own) == bool(stored), site
            if stored:
                np.testing.assert_allclose(own.load(), stored.load(), 1e-4, 1e-4, err_msg=str(site))
