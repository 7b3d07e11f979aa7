"""The variants ddp, zero and fsdp."""

import os
import time

import psutil
import pytest
import torch
from helpers import Apply, case, edited, finds, inference, quiet, seq, setting, undecided, wrap
from reading import blocks
from torch import distributed, nn
from torch.nn import functional as F

import twinrun
from twinrun._check.ranks import workers


def with_dropout():
    return case(
        model=lambda: seq(a=nn.Linear(8, 16), drop=nn.Dropout(0.3), b=nn.Linear(16, 4)),
        batch=lambda step: (torch.randn(8, 8), torch.randint(4, (8,))),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    )


def with_batchnorm():
    return case(model=lambda: seq(a=nn.Linear(8, 16), norm=nn.BatchNorm1d(16), b=nn.Linear(16, 4)))


def on_rank_one(action):
    def forward(plain, x):
        if distributed.is_initialized() and distributed.get_rank() == 1:
            action()
        return plain(x)

    return edited(case(), wrap("b.act", forward))


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ("ddp:2", "DistributedDataParallel, with allreduce"),
        ("zero:2", "ZeroRedundancyOptimizer, with allreduce, broadcast"),
        ("fsdp:2", "FSDP2, with allgather_base, reduce_scatter_base"),
        ("fsdp:1", "on 1 rank"),
        ("ddp:2+accumulate:2", "2 parts"),
        ("fsdp:2+accumulate:2+recompute", "ran again"),
        ("zero:2+fused-optimizer", "_fused_adamw_"),
        ("ddp:2+bfloat16", "bfloat16"),
        ("fsdp:2+compile:aot_eager", "the ranks ran compiled code"),
        ("ddp:2+compile:aot_eager", "the ranks ran compiled code"),
        ("fsdp:2+resume:1", "on 2 ranks through torch.distributed.checkpoint"),
        ("zero:2+resume:1", "on 2 ranks through torch.save"),
        ("ddp:2+reload,format=safetensors", "at batch size 16"),
    ],
)
def test_ranks_agree_with_one_process(variant, words):
    assert words in " ".join(quiet(with_dropout(), variant).coverage.evidence)


def test_workers_start_once():
    quiet(case(), "ddp:2", steps=1)
    before = {child.pid for child in psutil.Process().children()}
    quiet(case(), "fsdp:2", steps=1)
    assert {child.pid for child in psutil.Process().children()} == before
    assert len(before & {worker.pid for worker in workers._workers}) >= 2


@pytest.mark.parametrize(("before", "after"), [("fsdp:2", "fsdp:1+"), ("zero:2", "")])
def test_a_resume_on_another_number_of_ranks(before, after):
    report = quiet(with_dropout(), after + "resume:1", reference=before)
    assert "saved before step 1 on 2 ranks" in report.coverage.evidence[-1]


def test_batchnorm_is_named_unless_the_reference_is_split_alike():
    first = finds(with_batchnorm(), "ddp:2", ("forward", "norm")).findings[0]
    assert first.ranks == (0, 1) and "each rank's own rows" in str(first)
    assert quiet(with_batchnorm(), "zero:2", reference="ddp:2").verdict == "identical"
    quiet(with_batchnorm(), "fsdp:2", reference="ddp:2")
    quiet(with_batchnorm(), "ddp:2+resume:1", reference="ddp:2")
    lost = finds(with_batchnorm(), "fsdp:2+resume:1", ("state", "norm"), reference="fsdp:2")
    assert "the checkpoint kept another rank's" in str(lost)


def test_another_case_is_judged_on_ranks(write):
    before, after = write("before.py"), write("after.py")
    changed = edited(case(), setting("a.norm", eps=1e-6))
    finds(case(), changed, ("forward", "a.norm"), reference="fsdp:2")
    quiet(before, f"{after}+fsdp:2", reference="ddp:2")


def test_inference_and_a_loss_that_is_a_sum():
    quiet(inference(), "fsdp:2")
    summed = case(loss=lambda *given: F.cross_entropy(*given, reduction="sum"))
    assert "reduction=sum" in str(finds(summed, "ddp:2", ("backward", None)))
    quiet(summed, "ddp:2,reduction=sum")


def test_rows_along_another_axis_and_folded():
    def model():
        def body(self, x):
            return self.head(self.drop(self.rnn(x)[0].flatten(0, 1))).unflatten(0, x.shape[:2])

        return Apply(body, rnn=nn.GRU(3, 5), drop=nn.Dropout(0.2), head=nn.Linear(5, 2))

    timed = case(
        model=model,
        batch=lambda step: (torch.randn(5, 4, 3), torch.randn(5, 4, 2)),
        loss=F.mse_loss,
    )
    undecided(timed, "ddp:2", "a batch of 5 cannot be split evenly among 2 ranks")
    assert not quiet(timed, "ddp:2,axis=1").coverage.skipped_tensors
    assert not quiet(timed, "repeat", reference="ddp:2,axis=1").coverage.skipped_tensors


@pytest.mark.parametrize("variant", ["ddp:2", "fsdp:2"])
def test_a_step_of_its_own_with_two_models_and_noise(variant):
    def step(model, batch, optimizers):
        real, critic = batch[0], model["critic"]
        fake = model["maker"](torch.randn(len(real), 3))
        optimizers["critic"].zero_grad()
        (critic(fake.detach()).sigmoid().mean() - critic(real).sigmoid().mean()).backward()
        optimizers["critic"].step()
        optimizers["maker"].zero_grad()
        (-critic(fake).sigmoid().mean()).backward()
        nn.utils.clip_grad_norm_(model["maker"].parameters(), 0.01)
        optimizers["maker"].step()

    gan = twinrun.Case(
        model=lambda: nn.ModuleDict({"maker": nn.Linear(3, 8), "critic": nn.Linear(8, 1)}),
        batch=lambda step: (torch.randn(6, 8), None),
        optimizers=lambda model: {n: torch.optim.Adam(m.parameters()) for n, m in model.items()},
        step=step,
    )
    quiet(gan, variant)


def test_lists_packed_sequences_and_parametrized_weights():
    def body(self, x, lengths, names):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return self.head(self.rnn(packed)[1][0]) * torch.tensor([*map(len, names)])[:, None]

    def model():
        head = nn.utils.parametrizations.weight_norm(nn.Linear(5, 4))
        return Apply(body, rnn=nn.GRU(3, 5, batch_first=True), head=head)

    def batch(step):
        inputs = torch.randn(4, 5, 3), torch.tensor([2, 5, 3, 4]), ["a", "bc", "d", "efg"]
        return inputs, torch.randint(4, (4,))

    quiet(case(model=model, batch=batch), "fsdp:2")


def test_a_batch_that_cannot_be_split():
    bags = case(
        model=lambda: Apply(
            lambda self, bags: torch.stack([self.layer(bag).mean(0) for bag in bags]),
            layer=nn.Linear(8, 4),
        ),
        batch=lambda step: ([torch.randn(n, 8) for n in (2, 5, 3, 4)], torch.randint(4, (4,))),
    )
    for variant in ("ddp:2", "accumulate:2"):
        undecided(bags, variant, "a list with a tensor for each row")
    weighed = case(
        batch=lambda step: (torch.randn(4, 8), (torch.randint(4, (4,)), torch.rand(4))),
        loss=lambda output, target: F.cross_entropy(output, *target),
    )
    undecided(weighed, "ddp:2", "with inputs, target.0, target.1 cut")


def test_ranks_that_would_call_other_blocks_are_not_sharded():
    def model():
        experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(2))
        return Apply(
            lambda self, x: torch.stack([self.experts[int(row[0] > 0)](row) for row in x]),
            experts=experts,
        )

    rows = torch.tensor([-1.0, -2, 1, 2])[:, None].repeat(1, 8), torch.arange(4)
    undecided(case(model=model, batch=lambda step: rows), "fsdp:2", "call the same blocks")


@pytest.mark.slow
def test_a_case_file_that_imports_transformers(write):
    more = """
        from transformers import GPT2Config, GPT2LMHeadModel
        config = GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2, attn_pdrop=0.0)
        model = lambda: GPT2LMHeadModel(config)
        batch = lambda step: ({"input_ids": (x := torch.randint(20, (4, 6))), "labels": x}, None)
        loss = lambda output, target: output.loss
    """
    quiet(write("gpt.py", more), "fsdp:2+resume:1")


def test_what_cannot_run_on_ranks_is_no_finding():
    undecided(inference(), "zero:2", "no optimizer")
    undecided(case(), "eval", "the reference has ranks", reference="ddp:2")
    report = quiet(case(), "ddp:2+export")
    assert report.coverage.steps == 2 and "export was checked in one process" in str(report)
    undecided(case(), "fsdp:2+resume:1,format=torch", "needs format=dcp")
    unseeded = edited(case(), wrap("a.act", lambda plain, x: plain(x) + time.time() % 1e-2))
    undecided(unseeded, "ddp:2", "the reference does not repeat")
    for joined in ("ddp:2+fsdp:2", "ddp:2+eval"):
        with pytest.raises(twinrun.UsageError, match="cannot be joined"):
            twinrun.compare(case(), joined)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: os._exit(1), "the process of rank 1 died"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: time.sleep(1000), "rank 1 hung"),
    ],
)
def test_a_rank_that_fails_ends_the_check(action, words):
    report = twinrun.compare(on_rank_one(action), "fsdp:2,timeout=3")
    assert report.findings[0].rank == 1 and words in str(report), str(report)
    assert not psutil.Process().children()
    undecided(on_rank_one(action), "repeat", words, reference="ddp:2,timeout=3")


def test_an_output_with_no_rows_is_not_taken_to_agree():
    pooled = edited(inference(), wrap("", lambda plain, x: plain(x).mean(0)))
    undecided(pooled, "ddp:2", "output was not compared")


@pytest.mark.parametrize("block", blocks("console", "sh", suite="ranks"))
def test_the_docs_commands_do_what_is_shown(reader, block):
    reader.follow(block)
