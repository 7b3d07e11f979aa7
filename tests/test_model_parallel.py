"""Tensor and pipeline parallelism, as variants and in scripts."""

from pathlib import Path

import pytest
import torch
from helpers import Apply, case, finds, quiet, seq, undecided
from llamas import llama, llama_case
from torch import nn

import twinrun


def tiny():
    def batch(step):
        return dict.fromkeys(("input_ids", "labels"), torch.randint(64, (4, 10))), None

    return llama_case(lambda: llama(tie_word_embeddings=True), batch=batch)


@pytest.mark.parametrize("way", ["tp:2", "pp:2", "tp:2+fsdp:2"])
def test_a_tiny_llama_is_quiet(way):
    report = quiet(tiny(), way)
    assert report.coverage.modules > 25 and "case-advice" not in report.note_codes


@pytest.mark.parametrize("way", ["tp:2+ddp:2", "pp:2+fsdp:2", "pp:2+tp:2", "pp:2,schedule=1f1b"])
def test_a_plain_model_is_quiet(way):
    quiet(case(batch=lambda step: (torch.randn(8, 8), torch.randint(4, (8,)))), way)


def test_a_plan_that_splits_what_a_norm_needs_whole():
    def model():
        norm = Apply(lambda self, x: x * x.square().mean(-1, keepdim=True).rsqrt())
        built = seq(up=nn.Linear(8, 16), norm=norm, down=nn.Linear(16, 4))
        built.tp_plan = {"up": "colwise", "down": "rowwise"}
        return built

    finds(case(model=model), "tp:2", ("forward", "norm"))


def test_blocks_that_are_no_chain_make_no_pipeline():
    def forward(self, x):
        first = self.blocks[0](x)
        return self.blocks[1](first.tanh()) + first

    blocks = lambda: nn.ModuleList(nn.Linear(8, 8) for _ in range(2))  # noqa: E731
    undecided(case(model=lambda: Apply(forward, blocks=blocks())), "pp:2", "one float tensor")


@pytest.mark.parametrize("way", ["ddp:2+fsdp:2", "tp:2+zero:2"])
def test_ways_that_cannot_be_joined(way):
    with pytest.raises(twinrun.UsageError, match="cannot be joined"):
        twinrun.compare(case(), way)


LLAMA = f"""
    sys.path.append({str(Path(__file__).parent)!r})
    from llamas import llama
    model = llama(mlp_bias=True, tie_word_embeddings=True, use_cache=False)
    for layer in model.model.layers:
        layer.mlp.down_proj.bias.data.normal_()
    optimizer_of = lambda weights: torch.optim.AdamW(weights, lr=1e-2, foreach=False)
    share = wrap = lambda whole: whole
    loss_of = lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten())

    def batch(step):
        return torch.randint(64, (2, 4, 6), generator=torch.Generator().manual_seed(step))

    def backward(x, y):
        loss_of(model(x).logits, y).backward()
"""
TENSOR = """
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed.tensor import parallel
    mesh = init_device_mesh("cpu", (2,))
    styles = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
    plan = {path: styles[style]() for path, style in model.config.base_model_tp_plan.items()}
    parallel.parallelize_module(model.model, mesh, plan)
    up, down = model.model.layers[1].mlp.up_proj, model.model.layers[1].mlp.down_proj

    def by_hand(function):
        down._forward_hooks.clear(), down._forward_pre_hooks.clear()
        down.forward = lambda x: function(F.linear(x, down.weight.to_local()), down.bias.to_local())

    def summed(x):
        dist.all_reduce(total := x.detach().clone())
        return total + (x - x.detach())
"""
DOWN, UP = "model.layers.1.mlp.down_proj", "model.layers.1.mlp.up_proj"
PIPELINE = """
    from torch.distributed import pipelining

    class Stage(type(model)):
        def forward(self, x):
            inner, places = self.model, torch.arange(6)[None]
            x = x if rank else inner.embed_tokens(x)
            x = inner.layers[rank](x, position_embeddings=inner.rotary_emb(x, places + SHIFT))
            return self.lm_head(inner.norm(x)) if rank else x

    model.__class__, model.model.layers[1 - rank] = Stage, None
    if rank:
        model.model.embed_tokens = None
    else:
        model.model.norm = model.lm_head = None
    stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
    options, SHIFT = {}, 0

    def backward(x, y, made=[]):
        made[:] = made or [pipelining.ScheduleGPipe(stage, 2, loss_of, **options)]
        made[0].step(target=y) if rank else made[0].step(x)

    def before_update(step):
        dist.all_reduce((model.lm_head if rank else model.model.embed_tokens).weight.grad)
"""


@pytest.fixture
def recorded(ranks):
    ranks.on(1).record(LLAMA)
    return ranks.on(2)


def first(answer):
    finding = answer.is_("diverged").report["findings"][0]
    return finding["phase"], finding["where"]


def test_tensor_parallel_scripts(recorded):
    recorded.replay(LLAMA, TENSOR).agrees()
    recorded.replay(LLAMA, TENSOR, "by_hand(lambda x, bias: summed(x) + bias)").agrees()
    for fault, place in {
        "by_hand(lambda x, bias: x + bias)": ("forward", DOWN),
        "by_hand(lambda x, bias: summed(summed(x)) + bias)": ("forward", DOWN),
        "by_hand(lambda x, bias: summed(x + bias))": ("forward", DOWN),
        "dist.broadcast(up.weight.to_local().data, 0)": ("state", UP),
        "up.register_forward_hook(lambda m, x, y: y.flip(-1) if rank else y)": ("forward", UP),
    }.items():
        assert first(recorded.replay(LLAMA, TENSOR, fault)) == place, fault


def test_pipeline_scripts(recorded):
    recorded.replay(LLAMA, PIPELINE).agrees()
    for fault, place in {
        "before_update = lambda step: None": ("backward", "model.embed_tokens"),
        "options = {'scale_grads': False}": ("backward", None),
        "SHIFT = torch.arange(6) * rank": ("forward", "model.layers.1.self_attn"),
    }.items():
        assert first(recorded.replay(LLAMA, PIPELINE, fault)) == place, fault


STAGES = """
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(2)))
    share = wrap = lambda whole: whole
    if ranks > 1:
        model = model[rank]

        def backward(x, y):
            hidden = torch.empty(12, 8)
            if rank:
                dist.recv(hidden, 0)
                loss_of(model(hidden.requires_grad_()), y).backward()
                dist.send(hidden.grad * FACTOR, 0)
            else:
                dist.send((made := model(x)).detach(), 1), dist.recv(hidden, 1)
                made.backward(hidden)
"""


@pytest.mark.slow
def test_a_pipeline_by_hand_whose_stages_have_the_same_names(ranks):
    right, wrong = "FACTOR = 1", "FACTOR = 1.001"
    ranks.against(STAGES, right).agrees()
    assert first(ranks.replay(STAGES, wrong)) == ("backward", "0.1")
    ranks.record(STAGES, right, trace="stages")
    ranks.replay(STAGES, right, trace="stages").agrees()
    ranks.replay(STAGES, wrong, trace="stages").is_("diverged")
    ranks.on(1).replay(STAGES, trace="stages").agrees()
    ranks.replay(STAGES, "model[1][0].eps = 1e-4", trace="stages").is_("diverged")


@pytest.mark.slow
def test_a_trace_of_tensor_parallelism_is_a_reference(ranks):
    ranks.on(2).record(LLAMA, TENSOR)
    ranks.replay(LLAMA, PIPELINE).agrees()
    ranks.on(1).replay(LLAMA).agrees()
    wrong = ranks.replay(LLAMA, "model.model.norm.variance_epsilon = 1e-4")
    assert first(wrong) == ("forward", "model.norm")


GRADIENTS_ELSEWHERE = """
    model = nn.Sequential(nn.Embedding(20, 8), nn.LayerNorm(8), nn.Linear(8, 20))
    optimizer_of = lambda weights: torch.optim.SGD(weights, 0.1, 0.9, foreach=False)
    share = wrap = lambda whole: whole
    loss_of = lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten())
    batch = lambda step: torch.randint(20, (2, 3, 6), generator=torch.Generator().manual_seed(step))
    if ranks > 1:
        from torch.distributed.tensor import Replicate, Shard, parallel
        plan = {
            "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "1": parallel.SequenceParallel(use_local_output=True),
            "2": parallel.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
        parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
"""


def test_gradients_that_lie_otherwise_than_their_weights(ranks):
    ranks.against(GRADIENTS_ELSEWHERE).agrees()
    assert first(ranks.replay(GRADIENTS_ELSEWHERE, "model[1].eps = 1e-4")) == ("forward", "1")
    assert "Record one process" in ranks.record(GRADIENTS_ELSEWHERE, trace="t", status=3).stderr


def test_a_stage_whose_whole_model_is_still_in_memory(ranks):
    staged = """
        model = whole = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in "ab"))
        share = wrap = lambda whole: whole
        if ranks > 1:
            from torch.distributed import pipelining
            stage = pipelining.PipelineStage(model := whole[rank], rank, 2, torch.device("cpu"))
            schedule = pipelining.Schedule1F1B(stage, 3, loss_of)
            backward = lambda x, y: schedule.step(target=y) if rank else schedule.step(x)
    """
    ranks.against(staged).agrees()


def test_ranks_that_all_lack_the_last_layer_are_no_pipeline(ranks):
    infers = """
        optimizer_of, share, wrap = lambda weights: None, lambda whole: whole, lambda model: model
        train = torch.no_grad()(lambda step, x, y: model(x))
        model.eval().append(nn.LayerNorm(4))
    """
    ranks.against(infers).agrees()
    assert ranks.replay(infers, "del model[-1]").status in (1, 3)
