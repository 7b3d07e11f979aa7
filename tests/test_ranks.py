"""Scripts on several ranks: healthy ones agree, and planted faults get their phase and rank."""

from pathlib import Path

import pytest

from twinrun._backends.torch.script import buffers, together

FSDP = "wrap = fsdp"
CLIP = "before_update = lambda step: nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
BY_HAND = """
wrap = lambda model: model
def before_update(step):
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
        weight.grad /= DIVISOR
DIVISOR = ranks
"""
ZERO = """
from torch.distributed.optim import ZeroRedundancyOptimizer
optimizer_of = lambda w: ZeroRedundancyOptimizer(w, torch.optim.AdamW, lr=1e-2, **ZERO)
ZERO = {}
"""
OWNERS = """
wrap = lambda model: model
optimizer_of = lambda weights: torch.optim.AdamW(weights[rank::ranks], lr=1e-2)
def before_update(step):
    for number, weight in enumerate(model.parameters()):
        dist.reduce(weight.grad.div_(ranks), number % ranks)
def after_update(step):
    model.zero_grad()
    for number, weight in enumerate(model.parameters()):
        if number not in UNSENT:
            dist.broadcast(weight.data, number % ranks)
UNSENT = ()
"""
ACCUMULATE = """
def backward(x, y):
    for number, part in enumerate(zip(x.chunk(2), y.chunk(2))):
        with forward.no_sync() if ranks > 1 and number in UNSYNCED else contextlib.nullcontext():
            (loss_of(forward(part[0]), part[1]) / 2).backward()
UNSYNCED = [0]
"""
HOOK = """
def wrap(model):
    def hook(state, bucket):
        done = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return done.then(lambda done: done.value()[0].div_(DIVISOR))
    (wrapper := DDP(model)).register_comm_hook(None, hook)
    return wrapper
DIVISOR = ranks
"""
UNEVEN = "share = lambda whole: whole[:8] if rank == 0 else whole[8:]"
CONTRASTIVE = """
from torch.distributed.nn.functional import all_gather
def loss_of(out, y):
    every = torch.cat(gather(out)) if ranks > 1 else out
    return (out @ every.T).logsumexp(1).mean()
gather = all_gather
"""
PADDED = """
model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 20))
def batch(step):
    x = torch.randint(1, 20, (12, 9), generator=torch.Generator().manual_seed(step))
    x[1:, 6:] = 0
    return x, x
share = lambda whole: whole[rank::ranks, : 6 if rank else 9]
def loss_of(out, y):
    return F.cross_entropy(out.mT, y, ignore_index=0, reduction="sum") * ranks / 75
"""
EQUAL_ROWS = """
distinct = batch
batch = lambda step: (distinct(step)[0][[0, 0, 0, 3, 4, 5, 6, 7, 8, 9, 10, 11]], distinct(step)[1])
"""
SHUFFLED = "share = lambda whole: whole[[5, 2, 9, 0, 7, 11, 3, 1, 10, 4, 8, 6][rank::2]]"
INFERS = """
model.eval()
optimizer_of = lambda weights: None
train = torch.no_grad()(lambda step, x, y: forward(share(x)))
"""
BATCHNORM = "model[1] = nn.BatchNorm1d(15)"

HEALTHY = {
    "ddp": ("", "", (1, 2)),
    "fsdp with padded shards and clipping": (CLIP, FSDP, (1, 2)),
    "all-reduce by hand": ("", BY_HAND, (1, 2)),
    "a sum of losses that were divided": (
        "",
        BY_HAND + "DIVISOR = 1\nloss_of = lambda *given: F.cross_entropy(*given) / ranks",
        (1, 2),
    ),
    "zero in buckets": ("", ZERO + "ZERO = dict(parameters_as_bucket_view=True)", (1, 2)),
    "gradients reduced to their owners": ("", OWNERS, (1, 2)),
    "a communication hook": ("", HOOK, (1, 2)),
    "gradients that stay in their buckets": (
        "steps = range(3)",
        """
        wrap = lambda model: DDP(model, gradient_as_bucket_view=True)
        def before():
            optimizer.zero_grad = lambda: model.zero_grad(set_to_none=False)
        """,
        (1, 2),
    ),
    "uneven batches, weighed": (
        "",
        UNEVEN + "\nloss_of = lambda out, y: F.cross_entropy(out, y) * len(y) * ranks / 12",
        (1, 2),
    ),
    "a shuffled sampler": ("", SHUFFLED, (1, 2)),
    "equal inputs with other targets": (EQUAL_ROWS, "", (2, 3)),
    "a loss over all ranks' rows": (CONTRASTIVE, "", (1, 2)),
    "evaluation between steps": (
        "def after_update(step):\n    with torch.no_grad():\n        forward(batch(9)[0])",
        FSDP,
        (1, 2),
    ),
    "accumulation against ranks": (
        ACCUMULATE,
        "del backward\nbackward = lambda x, y: loss_of(forward(x), y).backward()",
        (1, 2),
    ),
    "both accumulate": (ACCUMULATE, "", (1, 2)),
    "ranks against one process": ("if ranks > 1: wrap = fsdp", "", (2, 1)),
    "two ranks against three": (FSDP, "", (2, 3)),
    "another split among as many ranks": ("", "share = lambda whole: whole.chunk(2)[rank]", (2, 2)),
    "batchnorm with the same split": (BATCHNORM, FSDP, (2, 2)),
    "the whole batch on every rank": ("", "share = lambda whole: whole", (1, 2)),
    "renamed modules": (
        "",
        "model = nn.Sequential(nn.Sequential(*model[:3]), *model[3:])\n" + FSDP,
        (1, 2),
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_agrees(ranks, name):
    both, change, sizes = HEALTHY[name]
    answer = ranks.against(both, change, ranks=sizes).agrees()
    assert answer.report["coverage"]["phases"][-3:] == ["loss", "backward", "update"]
    assert answer.report["coverage"]["modules"] >= 6, answer.text


ALL = [0, 1]
# What both sides have, the fault, and the first finding: step, phase, where, ranks and words.
FAULTS = {
    "the wrapper is bypassed": (
        "",
        "def before():\n    global forward\n    forward = model",
        (0, "backward", None, ALL, "not synchronised"),
    ),
    "no_sync on every part": (
        "",
        ACCUMULATE + "UNSYNCED = [0, 1]",
        (0, "backward", None, ALL, "not synchronised"),
    ),
    "a sum for a mean": ("", BY_HAND + "DIVISOR = 1", (0, "backward", None, ALL, "a sum in place")),
    "a hook that sums": ("", HOOK + "DIVISOR = 1", (0, "backward", None, ALL, "a sum in place")),
    "a mean that is slightly off": (
        "",
        BY_HAND + "DIVISOR = ranks + 1e-5",
        (0, "backward", None, ALL, "stays in float64"),
    ),
    "divided twice": (
        "",
        "loss_of = lambda *given: F.cross_entropy(*given) / ranks",
        (0, "backward", None, ALL, "once too often"),
    ),
    "the same shard": (
        "",
        "share = lambda whole: whole[::ranks]",
        (0, "data", None, [1], "the same shard", "6 of the reference's 12 rows"),
    ),
    "other data on one rank, later": (
        "",
        "plain = batch\nbatch = lambda step: plain(step + 5 * (rank and step))",
        (1, "data", None, [1], "rows that the reference's batch does not"),
    ),
    "a norm over one shard": (
        CLIP,
        FSDP
        + """
def before_update(step):
    own = [weight.grad.to_local() for weight in model.parameters()]
    factor = (0.1 / (nn.utils.get_total_norm(own) + 1e-6)).clamp(max=1)
    for gradient in own:
        gradient.mul_(factor)
""",
        (0, "backward", None, ALL, "a norm was taken over one shard"),
    ),
    "uneven batches": ("", UNEVEN, (0, "loss", None, ALL, "8 rows on rank 0, 4 rows on rank 1")),
    "batchnorm": (BATCHNORM, "", (0, "forward", "1", ALL, "each rank's own rows")),
    "other starting weights": (
        "",
        BY_HAND + "if rank: nn.init.normal_(model[4].bias)",
        (0, "state", "4", [1], "broadcast it from rank 0"),
    ),
    "another learning rate on one rank": (
        "",
        "optimizer_of = lambda weights: torch.optim.AdamW(weights, lr=1e-2 * (1 + rank / 1000))",
        (0, "update", None, [1], "lr 0.01 -> 0.01001", "should now hold equal"),
    ),
    "another eps on one rank": (
        "",
        "if rank: model[1].eps = 1e-6",
        (0, "forward", "1", [1], "stays in float64"),
    ),
    "one rank in eval mode": ("", "if rank: model.eval()", (0, "forward", "2", [1])),
    "an owner that keeps its weight": ("", OWNERS + "UNSENT = [5]", (0, "update", "4", [0])),
    "one layer is left out of the reduction": (
        "",
        BY_HAND.replace("model.parameters()", "model[1:].parameters()"),
        (0, "backward", "0", ALL, "not synchronised"),
    ),
    "a gather that drops its gradient": (
        CONTRASTIVE,
        """
        def gather(out):
            dist.all_gather(every := [torch.empty_like(out) for _ in range(ranks)], out.detach())
            return every
        """,
        (0, "backward", None, ALL),
    ),
    "fsdp never reduces": (
        "",
        FSDP + "\nbefore = lambda: model.set_requires_gradient_sync(False)",
        (0, "backward", None, ALL, "is missing"),
    ),
    "no zero_grad on one rank": (
        "",
        BY_HAND + "def before():\n    if rank: optimizer.zero_grad = lambda: None",
        (1, "backward", None, ALL),
    ),
    "a weight that no optimizer holds": (
        "",
        FSDP + "\noptimizer_of = lambda weights: torch.optim.AdamW(weights[1:], lr=1e-2)",
        (0, "update", "0", ALL),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_has_its_phase_and_rank(ranks, name):
    both, change, expected = FAULTS[name]
    answer = ranks.against(both, change).blames(*expected)
    assert len(answer.report["findings"]) == 1, answer.text


def test_clipping_that_has_not_acted_yet(ranks):
    idle = CLIP.replace("0.1", "100")
    by_shard = """
    def before_update(step):
        own = [weight.grad.to_local() for weight in model.parameters()]
        torch._foreach_mul_(own, (100 / nn.utils.get_total_norm(own)).clamp(max=1))
    """
    ranks.against(idle, FSDP).agrees()
    ranks.replay(idle, FSDP, by_shard).is_("inconclusive", "clipping", "100", "141")
    on_one_rank = idle.replace("step: ", "step: rank or ")
    before_the_mean = BY_HAND.replace("(step):", "(step):\n    " + idle.partition(": ")[2])
    for wrong in ("", on_one_rank, before_the_mean):
        ranks.replay(wrong).is_("inconclusive", "do not clip alike")


def test_tapes_whose_tensors_go_to_disk_give_the_same_answers(ranks, monkeypatch):
    moved = []
    monkeypatch.setattr(buffers, "_WORTH_MOVING", 1)
    monkeypatch.setattr(together, "Room", lambda size: moved.append(size) or buffers.Room(1))
    ranks.against(CLIP, FSDP).is_("rounding", "the same mathematics")
    assert moved
    wrong = ranks.replay(CLIP, FSDP, "model[1].eps = 1e-6")
    wrong.blames(0, "forward", "1", ALL, "stays in float64")


def test_with_the_same_split_a_fault_in_backward_is_placed(ranks):
    change = """
        if rank:
            model[3].forward = lambda x: x.tanh().detach() + (x - x.detach())
    """
    ranks.against(FSDP, change, ranks=(2, 2)).blames(0, "backward", "3", [1])


def test_rows_that_cannot_be_told_apart_or_lined_up(ranks):
    ranks.against(PADDED).agrees("padded to its own length")
    ranks.replay(PADDED, "if rank: model[2].eps = 1e-3").is_("diverged")
    ranks.on(1).record(EQUAL_ROWS, options=["--force"])
    ranks.on(2).replay(EQUAL_ROWS, SHUFFLED).is_("inconclusive", "random numbers")


def test_in_inference_every_ranks_output_is_compared(ranks):
    ranks.against(INFERS).agrees()
    for output in ("out[:-1]", "out[:, 1:]", "out.T"):
        change = f"if rank: model.register_forward_hook(lambda module, args, out: {output})"
        ranks.replay(INFERS, change).is_("inconclusive", "output was not compared")


def test_a_weight_that_never_reaches_a_rank_is_seen_after_the_last_step(ranks):
    ranks.on(1).record(options=["--steps", "1"])
    for steps in ("steps = range(1)", "steps = range(2)"):
        answer = ranks.on(2).replay(OWNERS + "UNSENT = [5]", steps)
        answer.blames(0, "update", "4", [0], "still has the value from before the step")


def test_a_reference_whose_ranks_disagree_stands_for_nothing(ranks):
    unsynced = "wrap = lambda model: model"
    ranks.on(2).record(unsynced)
    ranks.on(1).replay().finds((0, "backward", None), words="in the reference, ranks 0 and 1")
    ranks.on(2).replay(unsynced).is_("inconclusive", "the candidate's do alike")


def test_a_buffer_that_training_reads_must_be_broadcast_alike(ranks):
    centred = """
        model[3].register_buffer("centre", torch.zeros(15))
        def centre(module, args, out):
            centred = out - module.centre
            module.centre.lerp_(out.detach().mean(0), 0.1)
            return centred
        model[3].register_forward_hook(centre)
    """
    apart = "wrap = lambda model: DDP(model, broadcast_buffers=False)"
    ranks.against(centred, apart, ranks=(2, 2)).blames(1, "state", "3", [1])


def test_a_narrower_type_is_judged_by_its_rounding(ranks):
    change = """
        from torch.distributed.fsdp import MixedPrecisionPolicy
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        wrap = lambda model: fsdp(model, mp_policy=policy)
    """
    ranks.against("", change).agrees("the candidate runs in bfloat16")


SAVES = """
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
wrap, steps = fsdp, range(3)
def state():
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer)))
after_update = lambda step: step == 0 and dcp.save(state(), checkpoint_id="saved")
"""
LOADS = """
steps = range(1, 3)
def before():
    dcp.load(found := state(), checkpoint_id="saved")
    set_state_dict(
        model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optim"]
    )
"""


@pytest.mark.slow
def test_a_resume_on_other_ranks_is_lined_up_and_its_losses_named(ranks):
    ranks.against(SAVES, LOADS, ranks=(3, 2)).agrees("begins at step 1")
    forgetful = LOADS + "    if rank: optimizer.state.clear()"
    ranks.replay(SAVES, forgetful).blames(1, "state", None, [1], "moments were reset")


def test_a_trace_that_begins_later_is_reached_in_other_shards(ranks):
    both = "steps = range(3)\nmodel[2].p = 0.0"
    ranks.on(1).record(both, options=["--steps", "2:3"])
    ranks.on(2).replay(both, FSDP).agrees("1 training step")


def test_each_rank_writes_only_its_shards(ranks):
    ranks.on(2).record(FSDP, "model[0] = nn.Linear(8, 15 * 400)", "model[1] = nn.Linear(6000, 15)")
    whole = "model[0] = nn.Linear(8, 15 * 400)", "model[1] = nn.Linear(6000, 15)"
    ranks.on(1).record(*whole, trace="whole")

    def size(folder):
        return sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))

    assert size("trace") == 0 and 0.4 < size("trace/rank-1") / size("whole") < 0.6


def test_light_traces_of_ranks_are_compared_rank_by_rank(ranks):
    ranks.on(2).record(FSDP, options=["--light"], trace="a")
    later = "after_update = lambda step: rank and setattr(model[1], 'eps', 1e-4)"
    ranks.record(FSDP, later, options=["--light"], trace="b")
    ranks.answer("diff", "a", "a").is_("identical")
    ranks.answer("diff", "a", "b").blames(1, "forward", "", [1])
    ranks.on(1).record(options=["--light"], trace="c")
    done = ranks.cli("diff", "a", "c")
    assert done.returncode == 2 and "is of 2 ranks" in done.stderr


@pytest.mark.parametrize("change", [HOOK, FSDP + "\n" + CLIP, ZERO], ids=["ddp", "fsdp", "zero"])
def test_recording_ranks_changes_no_bit(ranks, change):
    shows = "after = lambda: os.write(1, f'sum {rank} {forward(batch(0)[0]).tolist()}\\n'.encode())"
    ranks.on(2).record(change, shows)
    ranks.record(change, shows, trace="none", options=["--steps", "5:6"], status=3)
    lines = [line for line in ranks.output.splitlines() if line.startswith("sum ")]
    assert len(lines) == 4 and sorted(lines[:2]) == sorted(lines[2:])
