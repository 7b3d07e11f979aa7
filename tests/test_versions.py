"""What depends on the version of PyTorch. `make test-torch` runs this on the oldest."""

from pathlib import Path

import pytest
import torch
from helpers import case, quiet, undecided

from twinrun._backends.torch import flags, versions


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_is_switched_and_read_back(allowed):
    with flags.using(versions.tf32_switches(allowed)):
        found = {*map(versions.allows_tf32, ("cuda.matmul", "cudnn.conv", "cudnn.rnn"))}
    assert found == {allowed} and versions.allows_tf32("cudnn.conv")


def test_the_default_eps_of_rms_norm():
    x = torch.full((1,), 2.0**-8, dtype=torch.bfloat16)
    eps = versions.rms_norm_eps(x.dtype)
    torch.testing.assert_close(torch.rms_norm(x, (1,)), torch.rms_norm(x, (1,), eps=eps))


def test_a_compiler_works_under_a_mode_and_is_not_seen():
    class Mode(versions.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(type(args[0]))
            return func(*args, **kwargs or {})

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    seen, graphs, x = [], [], torch.ones(2)
    with Mode():
        torch.compile(lambda x: x.sin(), backend=backend)(x)
    assert len(graphs) == 1 and seen == [torch.Tensor]


def test_the_advice_names_a_setting_that_is_there():
    import torch._inductor.config

    assert eval(versions.how_to_skip_caches().partition(" = ")[0], {"torch": torch}) is False


def test_a_variant_that_this_torch_lacks_is_skipped_with_its_reason():
    if versions.shards_on_cpu():
        quiet(case(), "fsdp:1", steps=1)
    else:
        undecided(case(), "fsdp:1", "FSDP2 needs a GPU before torch 2.7", steps=1)


def test_ranks_agree_with_one_process():
    quiet(case(), "ddp:2", steps=1)


@pytest.mark.parametrize("reduction", ["SUM", "MAX"])
def test_a_scripts_own_reduction_is_read(ranks, reduction):
    ranks.on(2).record(f"""
    def after_backward(weight):
        torch.distributed.all_reduce(weight.grad.clone(), torch.distributed.ReduceOp.{reduction})

    next(model.parameters()).register_post_accumulate_grad_hook(after_backward)
    """)
    steps = [path.read_bytes() for path in Path("trace").rglob("step*") if path.is_file()]
    assert steps and all((b'"max"' in step) == (reduction == "MAX") for step in steps)


def test_the_demo(cli):
    assert "found and placed" in cli("demo").stdout
