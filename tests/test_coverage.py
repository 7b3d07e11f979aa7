"""Agreement needs coverage, and a limit of twinrun's is no divergence."""

import pytest
import torch
from helpers import Apply, case, finds, inference, quiet, seq, undecided
from test_replay import SPLIT_MATMUL
from torch import nn
from torch.nn import functional as F

HALVES = """
    def train(step, x, y, plain=train):
        plain(step, x, y)
        if step == 2:
            model[0].weight.data.mul_(0.5)
"""


@pytest.mark.parametrize("steps", [3, 5])
def test_a_change_after_the_last_step(scripts, steps):
    both, first = f"steps = range({steps})", ("--steps", "3")
    scripts.record(both, options=first)
    scripts.replay(both, HALVES).finds((2, "state", "0"), words="after the last step")
    scripts.record(both, HALVES, trace="halves", options=first)
    scripts.replay(both, HALVES, SPLIT_MATMUL, trace="halves").is_("rounding")
    scripts.answer("diff", "trace", "halves").finds((2, "state", "0"))


def test_light_traces_that_differ_only_after_the_last_step(scripts):
    for name, change in (("a", ""), ("b", HALVES)):
        scripts.record(change, trace=name, options=["--light"])
    scripts.answer("diff", "a", "b").finds((2, "state", "0"), words="after the last step")


def test_light_traces_of_an_average_that_a_function_holds(scripts):
    local = """
        def before():
            {}
            average = [weight.detach().clone() for weight in model.parameters()]
            for step in range(3):
                train(step, *batch(step))
                for mean, weight in zip(average, model.parameters()):
                    mean.lerp_(weight.detach(), {} if step == 2 else 0.1)
        steps = ()
    """
    more = "first = [weight.detach() + 1 for weight in model.parameters()]"
    for name, *fields in (("a", "", 0.1), ("b", "", 0.2), ("c", more, 0.1)):
        scripts.record(local.format(*fields), trace=name, options=["--light"])
    scripts.answer("diff", "a", "b").finds((2, "state", None), words="after the last step")
    scripts.answer("diff", "a", "c").is_("identical")


def test_grad_scalers_that_part_after_the_last_step(scripts):
    scaled = """
        scaler = torch.amp.GradScaler("cpu", growth_interval=INTERVAL)
        def train(step, x, y):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    scripts.record("INTERVAL = 2000", scaled)
    scripts.replay("INTERVAL = 20", scaled).is_("inconclusive", "growth_interval 2000 -> 20")
    scripts.replay("INTERVAL = 20", scaled, options=["--ignore", "GradScaler"]).is_("identical")

    def of(interval):
        scaler = torch.amp.GradScaler("cpu", growth_interval=interval)

        def step(model, batch, optimizers):
            scaler.scale(model(batch[0]).square().mean()).backward()
            scaler.step(*optimizers.values())
            scaler.update()

        return case(step=step, loss=None)

    undecided(of(2000), of(20), "growth_interval 2000 -> 20")


def test_what_a_script_does_once_it_has_trained_is_not_held_against_one_that_trains_on(scripts):
    scripts.record("steps = range(5)", options=("--steps", "3"))
    scripts.replay("after = model.half").is_("identical")
    scripts.replay("after = model[0].reset_parameters").is_("inconclusive", "0.weight was not")
    scripts.replay("after = lambda: os._exit(0)").is_("inconclusive", "--ignore final-state")


def test_an_evaluation_with_gradients_on_hides_no_later_change(scripts):
    evaluates = "after = lambda: [model(batch(0)[0]), later()]; later = lambda: None"
    scripts.against(evaluates).is_("identical")
    answer = scripts.replay(evaluates, "later = model[0].reset_parameters")
    answer.finds((2, "state", "0"), words="after the last step")


def test_a_model_that_is_cast_or_pruned_after_the_last_step(scripts):
    prunes = """
        from torch.nn.utils import prune
        after = lambda: prune.l1_unstructured(model[0], "weight", {})
    """
    scripts.against("", "after = model.half").is_("diverged", "after the last step")
    scripts.replay(prunes.format(0.5)).is_("inconclusive", "0.weight")
    scripts.record(prunes.format(0.5), trace="pruned")
    scripts.replay(prunes.format(0.5), trace="pruned").is_("identical")
    scripts.replay(prunes.format(0.6), trace="pruned").is_("inconclusive", "0.weight_mask")


def test_a_script_that_trains_on_where_the_recorded_one_ended(scripts):
    scripts.against("", "steps = range(5)").is_("identical", "this one trains on")
    scripts.replay("steps = range(5)", HALVES).is_("inconclusive", "0.weight was not compared")


def test_a_script_that_fails_after_its_last_step(scripts):
    scripts.against("", "after = lambda: 1 / 0").is_("inconclusive", "exited with 1")
    scripts.record("after = lambda: 1 / 0", trace="failed", status=1)
    scripts.replay("after = lambda: 1 / 0", trace="failed").is_("identical")


def test_a_change_after_the_last_step_on_a_rank(ranks):
    halves = "after_update = lambda step: step and rank and model[0].weight.data.mul_(0.5)"
    ranks.against("", halves).blames(1, "state", "0", [1], "after the last step")


ASKS = """
    class Asks(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = INNER
        def forward(self, x):
            y = self.inner(x := SHIFT)
            return y.tanh() * (SAME if y is x else 1)
    model[3] = Asks()
"""


@pytest.mark.parametrize(
    "inner", ["nn.Identity()", "nn.Sequential(nn.Dropout(0))", "nn.ReLU(True)"]
)
def test_a_layer_gives_a_script_its_very_input(scripts, inner):
    def asks(same, shift="x / 3"):
        return ASKS.replace("INNER", inner).replace("SAME", same).replace("SHIFT", shift)

    scripts.record(asks("2"))
    scripts.replay(asks("2", "x * (1 / 3)")).is_("rounding")
    scripts.replay(asks("1")).finds((0, "forward", "3"))


def test_a_case_that_asks_whether_a_layer_gave_its_input():
    def asks(function):
        middle = Apply(lambda self, x: function(x, self.inner(x)), inner=nn.Identity())
        return case(model=lambda: seq(a=nn.Linear(8, 4), middle=middle))

    chooses = asks(lambda x, y: x if y is x else y.tanh())
    assert quiet(chooses, asks(lambda x, y: y)).verdict == "identical"
    undecided(chooses, asks(lambda x, y: y / 3 * 3), "its very input")
    finds(chooses, asks(lambda x, y: y.tanh()), ("forward", "middle"))


def greedy(scale=lambda x: x, after=lambda x: x, head=lambda head, x: head(x)):
    def forward(self, x):
        return head(self.head, after(self.inner(scale(x)))).argmax(-1)

    def model():
        return Apply(forward, inner=nn.Linear(8, 8, bias=False), head=nn.Linear(8, 4))

    return inference(model=model)


def test_equal_tokens_do_not_clear_wrong_logits():
    finds(greedy(), greedy(lambda x: x * 1.001), ("forward", ""))
    quiet(greedy(lambda x: x * 2), greedy(after=lambda x: x * 2))
    functional = greedy(head=lambda head, x: F.linear(x, head.weight * 1.001, head.bias))
    assert undecided(greedy(), functional, "can hide an error").coverage.unseen == ("head",)


NOISE = "import random, numpy as np; model[3].forward = lambda x: x.tanh() + {}"


@pytest.mark.parametrize(
    ("chance", "words"),
    [
        (NOISE.format("torch.from_numpy(np.random.default_rng().random(x.shape, 'f'))"), "seed"),
        (
            "import numpy as np; own = np.random.RandomState()\n" + NOISE.format("own.rand()"),
            "seed",
        ),
        ("torch.seed(); model[0].reset_parameters()", "the starting weights differ"),
        ("torch.seed(); batch = lambda step: (torch.randn(8, 8), torch.arange(8) % 4)", "no seed"),
    ],
    ids=["new generator", "kept generator", "weights", "batch"],
)
def test_a_script_that_does_not_repeat(scripts, chance, words):
    scripts.against(chance).is_("inconclusive", words)
    scripts.replay(chance, "model[1].eps = 1e-6").finds((0, "forward", "1"))


def test_a_script_with_no_seed_that_leaves_nothing_to_chance(scripts):
    both = "model[2].p = 0; torch.seed(); torch.rand(1); model.load_state_dict(model.state_dict())"
    scripts.against(both).is_("identical")
    scripts.replay(both, "model[0].reset_parameters()").finds((0, "state", "0"))
    scaled = "made = batch; batch = lambda step: (made(step)[0] * 2, made(step)[1])"
    scripts.replay(both, scaled).finds((0, "data", None))


TOKENS = """
    model = nn.Sequential(nn.Embedding(30, 8), nn.LayerNorm(8), nn.Linear(8, 30))
    pad = lambda rows, **how: nn.utils.rnn.pad_sequence(rows, batch_first=True, **how)
    parts, PADDING = lambda rows: [pad(rows)], 0
    def train(step, x, y):
        own = torch.Generator().manual_seed(step)
        rows = [torch.randint(1, 30, (length,), generator=own) for length in (9, 5, 7, 6)]
        optimizer.zero_grad()
        for ids in parts(rows):
            how = {"ignore_index": PADDING, "reduction": "sum"}
            F.cross_entropy(model(ids).flatten(0, 1), ids.flatten(), **how).backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    "layout",
    [
        "[torch.cat(rows)[None]]",
        "[pad(rows[:2]), pad(rows[2:])]",
        "[pad(rows, padding_side='left')]",
    ],
    ids=["packed", "padded by parts", "padded on the left"],
)
def test_the_same_tokens_in_another_layout(scripts, layout):
    other = f"parts = lambda rows: {layout}"
    scripts.against(TOKENS, other).agrees("token by token")
    scripts.replay(TOKENS, other, "model[1].eps = 1e-4").finds((0, "forward", "1"))
    scripts.record(TOKENS, other, trace="other")
    scripts.replay(TOKENS, trace="other").agrees()


def test_other_tokens_are_another_batch(scripts):
    scripts.against(TOKENS, "parts = lambda rows: [pad(rows)[:, :5]]").finds((0, "data", None))
    scripts.replay(TOKENS, "parts = lambda rows: [pad(rows[::-1])]").finds((0, "data", None))


def test_a_cache_against_whole_passes(scripts):
    decodes = """
        model, ids = nn.Sequential(nn.Embedding(30, 8)), torch.arange(20).view(2, 10)
        optimizer_of = lambda: None
        train = torch.no_grad()(lambda step, x, y: model(ids[:, step and FIRST : 5 + step]))
    """
    scripts.record("FIRST = 0", decodes)
    scripts.replay(decodes.replace("FIRST", "4 + step")).agrees("a cache")


def test_two_cases_that_pad_differently():
    def padded(length, ignored=0):
        def batch(step):
            ids = F.pad(torch.randint(1, 30, (4, 6)), (0, length - 6))
            return ids, ids.flatten()

        return case(
            model=lambda: nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30), nn.Flatten(0, 1)),
            batch=batch,
            loss=lambda output, target: F.cross_entropy(output, target, ignore_index=ignored),
        )

    quiet(padded(7), padded(12))
    finds(padded(7), padded(12, ignored=-100), ("loss", None))


def test_a_full_folder_for_temporary_files(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **how: open("/dev/full", "r+b"))  # noqa: SIM115
    wide = inference(model=lambda: nn.Linear(8, 1 << 20))
    undecided(wide, "float64", "Set TMPDIR")


def test_schedules_that_part_after_the_last_step_do_not_agree():
    def of(size):
        return case(scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, size))

    undecided(of(100), of(1000), "step_size 100 -> 1000")
    quiet(of(100), of(1000), ignore=["scheduler"])
    undecided(of(100), case(), "only the reference has one")
    undecided(case(), of(100), "only the candidate has one")


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 / (1 + t // 50)),
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1_000_000),
    ],
)
def test_any_scheduler_that_has_yet_to_act_needs_a_twin(make):
    undecided(case(), case(scheduler=make), "only the candidate has one")


def test_two_schedules_that_differ_in_a_number_in_their_code():
    def of(factor):
        return case(
            scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        )

    tenth = of(lambda step: 1 if step < 50 else 0.1)
    undecided(tenth, of(lambda step: 1 if step < 50 else 0.5), "0.5")
    quiet(tenth, of(lambda step: 0.1 if step >= 50 else 1))


def test_a_scheduler_that_keeps_the_rate_needs_no_twin():
    constant = lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)  # noqa: E731
    quiet(case(scheduler=constant), case())


def test_a_script_that_has_lost_its_scheduler(scripts):
    scripts.record("""
        def before():
            global scheduler
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        train = lambda *given, plain=train: [plain(*given), scheduler.step()]
    """)
    scripts.replay("").is_("inconclusive", "only the reference has one")


@pytest.mark.parametrize(
    "made",
    [
        "LambdaLR(optimizer, functools.partial(lambda step, total: step < total, total=TOTAL))",
        "LambdaLR(optimizer, (lambda total: lambda step: step < total)(TOTAL))",
        "SequentialLR(optimizer, [LinearLR(optimizer), CosineAnnealingLR(optimizer, TOTAL)], [9])",
    ],
)
def test_settings_inside_a_scripts_schedule(scripts, made):
    schedule = f"""
        import functools
        from torch.optim.lr_scheduler import *
        def before():
            global scheduler
            scheduler = {made}
        train = lambda *given, plain=train: [plain(*given), scheduler.step()]
    """
    scripts.record(schedule, "TOTAL = 100")
    scripts.replay(schedule, "TOTAL = 200").is_("inconclusive", "100 -> 200")
