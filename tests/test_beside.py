"""What a step uses or keeps beside its model: teachers, encoders and averages of the weights."""

import copy

import pytest
import torch
from helpers import case, edited, finds, net, quiet, split_matmuls
from test_replay import SPLIT_MATMUL
from torch import nn
from torch.nn import functional as F

import twinrun

AFTER_EACH = "plain = train; train = lambda *args: [plain(*args), update()]"
AVERAGES = {
    "module": """
        utils = torch.optim.swa_utils
        average = utils.AveragedModel(model, multi_avg_fn=utils.get_ema_multi_avg_fn(DECAY))
        update = lambda: average.update_parameters(model)
    """,
    "list": """
        average = [weight.detach().clone() for weight in model.parameters()]
        update = lambda: torch._foreach_lerp_(average, [*model.state_dict().values()], 1 - DECAY)
    """,
    "dict made anew": """
        average = {name: own.clone() for name, own in model.state_dict().items()}
        def update():
            global average
            now = model.state_dict()
            average = {name: DECAY * own + (1 - DECAY) * now[name] for name, own in average.items()}
    """,
    "in NumPy": """
        average = {name: own.numpy().copy() for name, own in model.state_dict().items()}
        def update():
            for name, own in model.state_dict().items():
                average[name] = DECAY * average[name] + (1 - DECAY) * own.numpy()
    """,
    "tuple": """
        average = tuple(weight.detach().clone() for weight in model.parameters())
        update = lambda: torch._foreach_lerp_(average, [*model.state_dict().values()], 1 - DECAY)
    """,
    "of one weight": """
        average = [model[0].weight.detach().clone()]
        update = lambda: average[0].lerp_(model[0].weight.detach(), 1 - DECAY)
    """,
    "vector": """
        flat = lambda: nn.utils.parameters_to_vector(model.parameters()).detach()
        average = flat()
        update = lambda: average.lerp_(flat(), 1 - DECAY)
    """,
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_an_average_of_the_weights_is_compared(scripts, kind):
    average = AVERAGES[kind], AFTER_EACH
    scripts.record("DECAY = 0.9", *average)
    scripts.replay("DECAY = 0.9", *average, SPLIT_MATMUL).is_("rounding")
    answer = scripts.replay("DECAY = 0.8", *average)
    answer.finds((1 + (kind == "module"), "state", None), words="is updated in another way")


def test_an_average_that_only_one_side_keeps_is_named(scripts):
    scripts.record("DECAY = 0.9", AVERAGES["list"], AFTER_EACH)
    assert scripts.replay().is_("inconclusive", "list").report["coverage"]["unseen"] == ["list"]
    scripts.replay(options=("--ignore", "list")).is_("identical")
    scripts.replay("DECAY = 0.9", AVERAGES["dict made anew"], AFTER_EACH).agrees()


def test_copies_and_gradients_that_one_side_keeps_are_no_state(scripts):
    logs = """
        first = {name: own.clone() for name, own in model.state_dict().items()}
        def update():
            global best, gradients
            best = [weight.detach().clone() for weight in model.parameters()]
            gradients = [weight.grad.clone() for weight in model.parameters()]
    """
    scripts.record(logs, AFTER_EACH)
    scripts.replay().is_("identical")


def test_a_resume_that_loses_its_average(scripts):
    resumes = """
        model[2].p, DECAY, steps = 0, 0.9, range(FIRST, 3)
        optimizer_of = lambda: torch.optim.SGD(model.parameters(), lr=0.1)
        if FIRST:
            saved = torch.load("0.pt")
            model.load_state_dict(saved["model"])
    """
    saves = """
        average = [own.clone() for own in saved["average"]] if FIRST and RESTORES else average
        def train(step, x, y, plain=train):
            plain(step, x, y)
            torch.save({"model": model.state_dict(), "average": average}, f"{step}.pt")
    """
    script = resumes, AVERAGES["list"], AFTER_EACH, saves
    scripts.record("FIRST = 0", *script)
    scripts.replay("FIRST, RESTORES = 1, True", *script).is_("identical")
    answer = scripts.replay("FIRST, RESTORES = 1, False", *script)
    answer.finds((2, "state", None), words="was not restored")  # the loaded copy is right at step 1


TEACHER = """
    teacher = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.SiLU()).requires_grad_(False)
    made = torch.no_grad()(lambda x: teacher(x.to(teacher[0].weight.dtype)).float())
    def train(step, x, y):
        optimizer.zero_grad()
        for part in x.chunk(PARTS):
            (LOSS / PARTS).backward()
        optimizer.step()
    PARTS = 1
"""
FUSED = "teacher[2].forward = lambda x: x * x.sigmoid()"
IN_TEACHER = "<beside the model>Sequential.1"


@pytest.mark.parametrize(
    "loss",
    [
        "F.mse_loss(model(made(part)), part[:, :4])",
        "F.mse_loss(made(part)[:, :4], model(part))",
        "F.mse_loss(teacher(model(part).repeat(1, 2).to(teacher[0].weight.dtype)).float(), part)",
    ],
    ids=["encoder", "teacher", "critic"],
)
def test_a_frozen_model_is_compared_like_the_rest(scripts, loss):
    both = TEACHER.replace("LOSS", loss)
    scripts.record(both)
    for harmless in (FUSED, "teacher.bfloat16()", "PARTS = 2", "teacher.requires_grad_()"):
        scripts.replay(both, harmless).agrees()
    scripts.replay(both, "teacher[1].eps = 1e-6").finds((0, "forward", IN_TEACHER))
    scripts.replay(both, "teacher[0].bias += 0.01").finds((0, "state", None), words="a teacher")
    scripts.replay(both, "teacher[1].eps = 1e-6", options=("--ignore", "Sequential.1")).agrees()


def test_a_narrow_teacher_does_not_blunt_the_student(scripts):
    scripts.record(both := TEACHER.replace("LOSS", "F.mse_loss(made(part)[:, :4], model(part))"))
    lossy = "teacher.bfloat16(); model[3].forward = lambda x: x.bfloat16().float().tanh()"
    scripts.replay(both, lossy).finds((0, "forward", "3"))


def test_a_teacher_outside_training_is_no_part_of_a_step(scripts):
    both = TEACHER.replace("LOSS", "F.mse_loss(made(part)[:, :4], model(part))")
    beforehand = """
        def before():
            for number in range(20):
                made(batch(number)[0])
    """
    evaluates = """
        def train(step, x, y, plain=train):
            plain(step, x, y)
            with torch.no_grad():
                made(x + 1), model.eval()(x + 1), made(x + 2), model(x + 2), model.train()
    """
    scripts.record(both)
    scripts.replay(both, evaluates, FUSED).is_("rounding", "3 training steps")
    scripts.replay(both, beforehand, SPLIT_MATMUL).is_("rounding", "3 training steps")


def test_a_teacher_on_ranks(ranks):
    both = """
        teacher = nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4), nn.SiLU()).requires_grad_(False)
        backward = lambda x, y: F.mse_loss(teacher(x), forward(x)).backward()
    """
    ranks.against(both, FUSED).is_("rounding")
    ranks.replay(both, "teacher[1].eps = 1e-6").blames(0, "forward", IN_TEACHER, [0, 1])


def distilled(change=lambda teacher: None):
    torch.manual_seed(1)
    teacher = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).requires_grad_(False)
    change(teacher)

    def loss(output, target):
        return teacher(output.to(teacher[0].bias.dtype)).float()[:, 0].square().mean()

    return case(loss=loss)


def test_a_frozen_model_that_a_case_uses():
    quiet(distilled(), distilled(split_matmuls))
    quiet(distilled(), distilled(nn.Module.bfloat16))
    finds(distilled(), distilled(lambda t: setattr(t[1], "eps", 1e-6)), ("forward", IN_TEACHER))
    finds(distilled(), distilled(lambda t: t[0].bias.add_(0.01)), ("state", None))
    for variant in ("accumulate:2", "autocast", "float64"):
        quiet(distilled(), variant)


def averaging(decay, as_module=False):
    kept = {}

    def step(model, batch, optimizers):
        optimizers["optimizer"].zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizers["optimizer"].step()
        if decay:
            average = module.parameters() if as_module else kept.values()
            for own, weight in zip(average, model.parameters(), strict=True):
                own.data.lerp_(weight.data.to(own.dtype), 1 - decay)

    torch.manual_seed(0)
    module = net() if as_module else None
    kept |= {} if as_module else copy.deepcopy(net().state_dict())
    return case(step=step, loss=None)


@pytest.mark.parametrize("as_module", [False, True])
def test_an_average_that_a_case_keeps(as_module):
    base = averaging(0.9, as_module)
    quiet(base, edited(base, split_matmuls))
    quiet(base, "bfloat16")
    finds(base, averaging(0.8, as_module), ("state", None), steps=1)


def test_an_average_of_one_weight_that_a_case_keeps_in_numpy():
    def keeping(decay):
        def step(model, batch, optimizers):
            optimizers["optimizer"].zero_grad()
            nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizers["optimizer"].step()
            weight = model.head.weight.detach().numpy()
            average["head"] = decay * average.get("head", weight) + (1 - decay) * weight

        average = {}
        return case(step=step, loss=None)

    quiet(keeping(0.9), edited(keeping(0.9), split_matmuls), steps=3)
    assert twinrun.compare(keeping(0.9), keeping(0.5), steps=3).verdict == "diverged"
