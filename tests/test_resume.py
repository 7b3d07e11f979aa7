"""What a resume loses: in scripts, and under the variants `resume` and `reload`."""

import pytest
import torch
from helpers import Apply, case, finds, inference, quiet, seq, undecided
from torch import nn

import twinrun

TRAINING = """
    model.insert(1, nn.BatchNorm1d(16))
    steps, position = range(6), 0
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2)

    def before():
        global scheduler, steps, position
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        if not RESUMES:
            return
        saved, steps = torch.load("saved.pt", weights_only=False), range(3, 6)
        if LOST == "buffers":
            saved["model"] = {k: v for k, v in saved["model"].items() if "running" not in k}
        if LOST == "precision":
            for state in saved["optimizer"]["state"].values():
                state["exp_avg"] = state["exp_avg"].bfloat16()
        if LOST == "optimizer":
            saved["optimizer"]["state"] = {}
        if LOST == "rounded":
            saved["model"]["0.weight"] = saved["model"]["0.weight"].half()
        if LOST != "weights":
            model.load_state_dict(saved["model"], strict=False)
        optimizer.load_state_dict(saved["optimizer"])
        if LOST != "scheduler":
            scheduler.load_state_dict(saved["scheduler"])
        if LOST != "scaler":
            scaler.load_state_dict(saved["scaler"])
        if LOST != "generator":
            torch.set_rng_state(saved["generator"])
        if LOST != "position":
            position = 3

    def train(step, *_):
        global position
        if step == 3 and not RESUMES:
            parts = dict(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler)
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save(saved | {"generator": torch.get_rng_state()}, "saved.pt")
        (x, y), position = batch(position), position + 1
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
"""


def resumed(scripts, lost, steps="6", options=()):
    scripts.record("RESUMES = False", TRAINING, options=("--steps", steps))
    return scripts.replay(f"RESUMES, LOST = True, {lost!r}", TRAINING, options=options)


def test_a_whole_resume_is_lined_up_and_identical(scripts):
    resumed(scripts, None).is_("identical", "3 training steps", "begins at step 3")


@pytest.mark.parametrize(
    ("lost", "place", "words"),
    [
        ("optimizer", ("state", None), "AdamW's moments were reset"),
        ("precision", ("state", None), "bfloat16"),
        ("scheduler", ("state", None), "scheduler was not restored: last_epoch 3 -> 0"),
        ("generator", ("state", None), "the generator was not restored"),
        ("position", ("data", None), "the batch at step 3 is the one from step 0"),
        ("buffers", ("state", "1"), "the buffer was not restored: it has the value that it had at"),
        ("scaler", ("state", None), "the GradScaler was not restored: scale 512 -> 256"),
        ("weights", ("state", "0"), "the weight was not restored: it has the value that it had"),
        ("rounded", ("state", "0"), "float16"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_what_was_lost_is_named(scripts, lost, place, words):
    more = [(3, "state", "1")] * (lost == "weights")
    resumed(scripts, lost).finds((3, *place), *more, words=words)


def test_a_resume_after_the_trace_is_inconclusive(scripts):
    resumed(scripts, None, steps="2").is_("inconclusive", "begins after step 1")


def test_a_resume_before_the_trace_runs_on_to_it(scripts):
    resumed(scripts, None, steps="4:6").is_("identical", "2 training steps")


def test_the_first_step_can_be_given(scripts):
    answer = resumed(scripts, None, options=("--from-step", "2"))
    assert answer.report["findings"][0]["step"] == 2


def noisy():
    layers = {"up": nn.Linear(8, 16), "norm": nn.BatchNorm1d(16), "drop": nn.Dropout(0.2)}
    return seq(**layers, head=nn.Linear(16, 4))


def decay(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


@pytest.mark.parametrize("variant", ["resume:2", "reload"])
@pytest.mark.parametrize("kind", ["torch", "safetensors", "dcp"])
def test_each_format_keeps_every_bit(forked, variant, kind):
    report = quiet(case(model=noisy, scheduler=decay), f"{variant},format={kind}", steps=4)
    assert (report.verdict, report.coverage.steps) == ("identical", 2)
    assert ("batch size 3" in report.coverage.evidence[0]) == (variant == "reload")


def saving(*parts):
    def save(folder, model, optimizers):
        state = {"model": model.state_dict(), "optimizer": optimizers["optimizer"].state_dict()}
        torch.save(state | {"generator": torch.get_rng_state()}, folder / "all.pt")

    def load(folder, model, optimizers):
        state = torch.load(folder / "all.pt")
        loaders = {
            "model": model.load_state_dict,
            "optimizer": optimizers["optimizer"].load_state_dict,
            "generator": torch.set_rng_state,
        }
        for part in parts:
            loaders[part](state[part])

    return {"model": noisy, "save": save, "load": load}


def test_a_cases_own_checkpoint_code(forked):
    assert (
        quiet(case(**saving("model", "optimizer", "generator")), "resume:1").verdict == "identical"
    )
    report = finds(case(**saving("model", "optimizer")), "resume:1", ("state", None))
    assert "generator was not restored" in str(report)
    report = finds(case(**saving("model", "generator")), "resume:1", ("state", None))
    assert "moments were reset" in str(report)
    report = finds(case(**saving("model", "nothing")), "resume:1", ("state", None))
    assert "does not load" in str(report) and "KeyError" in str(report)


def test_saving_that_changes_the_run_is_found(forked):
    fields = saving("model", "optimizer", "generator")

    def save(folder, model, optimizers):
        fields["save"](folder, model.half().float(), optimizers)

    report = finds(case(**fields | {"save": save}), "resume:1", ("state", "up"))
    assert "saving changed up.weight" in str(report)


def test_state_in_a_plain_attribute_is_placed(forked):
    def warm_up(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return x * min(self.calls / 10, 1)

    counting = case(model=lambda: seq(up=nn.Linear(8, 4), warm=Apply(warm_up)))
    finds(counting, "resume:1", ("forward", "warm"))


def test_a_random_buffer_that_is_not_saved_fails_a_reload(forked):
    def model():
        mix = Apply(lambda self, x: x @ self.basis)
        mix.register_buffer("basis", torch.randn(8, 8), persistent=False)
        return seq(mix=mix, head=nn.Linear(8, 4))

    finds(inference(model=model), "reload", ("state", "mix"))
    assert quiet(inference(), "reload").verdict == "identical"


def test_a_case_that_does_not_repeat_is_inconclusive(forked):
    import os

    clocked = Apply(lambda self, x: x * (1 + os.getpid() / 1e7))
    undecided(case(model=lambda: seq(up=nn.Linear(8, 4), c=clocked)), "resume:1", "does not repeat")


def test_resume_composes_and_goes_past_a_late_stop(forked):
    report = quiet(case(), "fused-optimizer+resume:3")
    assert report.verdict == "rounding" and "before step 3" in report.coverage.evidence[1]


@pytest.mark.parametrize(
    ("variant", "options", "words"),
    [
        ("resume", {}, "needs an argument"),
        ("resume:0", {}, "from 1 to"),
        ("reload,format=safetensor", {}, "Did you mean 'safetensors'"),
        ("reload,format=own", {}, "needs both save"),
        ("repeat", {"reference": "reload"}, "is a candidate"),
    ],
)
def test_wrong_usage(forked, variant, options, words):
    with pytest.raises(twinrun.UsageError, match=words):
        twinrun.compare(case(), variant, **options)


def test_a_case_from_python_gets_to_a_process_that_is_really_fresh():
    assert quiet(case(model=noisy), "resume:1").verdict == "identical"
