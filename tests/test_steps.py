"""Training steps and optimizers that the user wrote."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import (
    adam,
    case,
    edited,
    finds,
    quiet,
    scale_gradient,
    seq,
    setting,
    split_matmuls,
    undecided,
    wrap,
)
from torch import nn
from torch.nn import functional as F


def plain_step(model, batch, optimizers, clip=None, zero=True, parts=1, share=None):
    (optimizer,) = optimizers.values()
    if zero:
        optimizer.zero_grad()
    for x, y in zip(*(tensor.chunk(parts) for tensor in batch), strict=True):
        loss = F.cross_entropy(model(x), y) * (share or 1 / parts)
        loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    return loss


def stepping(**options):
    return case(loss=None, step=partial(plain_step, **options))


def scaled(unscale=True, **options):
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)

    def step(model, batch, optimizers):
        optimizer = optimizers["optimizer"]
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(batch[0]), batch[1])).backward()
        if unscale:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()

    return case(loss=None, step=step, optimizer=partial(adam, **options))


def test_a_users_step_is_the_usual_one():
    assert quiet(case(), stepping()).verdict == "identical"
    finds(case(), edited(stepping(), setting("a.norm", eps=1e-6)), ("forward", "a.norm"))


def test_clipping():
    quiet(stepping(clip=0.1), edited(stepping(clip=0.1), split_matmuls))
    assert "clipping" in str(finds(stepping(clip=0.1), stepping(clip=0.11), ("backward", None)))


def test_a_forgotten_zero_grad():
    report = finds(stepping(), stepping(zero=False), ("backward", None))
    assert report.findings[0].step == 1 and "zero_grad" in str(report)


def test_a_grad_scaler():
    quiet(stepping(clip=0.1), edited(scaled(), split_matmuls), steps=3)
    quiet(scaled(), "fused-optimizer", steps=3)
    quiet(scaled(), scaled(fused=True), steps=3)
    quiet(scaled(), "autocast:float16")
    finds(scaled(), scaled(unscale=False), ("backward", None))
    broken = edited(scaled(), wrap("a.act", lambda old, x: old(scale_gradient(x, 1.01))))
    finds(stepping(clip=0.1), broken, ("backward", "a.act"))


def test_accumulation_written_by_hand():
    quiet(stepping(clip=0.1), stepping(clip=0.1, parts=3))
    assert "is off by 2.0e+00" in str(finds(stepping(), stepping(parts=3, share=1), ("loss", None)))
    finds(stepping(), edited(stepping(parts=2), setting("b.norm", eps=1e-6)), ("forward", "b.norm"))
    quiet(stepping(parts=2), edited(stepping(parts=2), split_matmuls))
    quiet(stepping(parts=2), stepping())
    finds(stepping(parts=2), edited(stepping(), setting("b.norm", eps=1e-6)), ("forward", "b.norm"))
    undecided(stepping(parts=2), stepping(parts=3), "splits its batch")


def test_a_loss_scaled_by_hand():
    def step(model, batch, optimizers):
        model.zero_grad()
        (F.cross_entropy(model(batch[0]), batch[1]) * 1024).backward()
        for weight in model.parameters():
            weight.grad /= 1024
        optimizers["optimizer"].step()

    quiet(stepping(), case(loss=None, step=step))
    finds(stepping(), stepping(share=1024), ("loss", None))


def gan(detach=True, freeze=False, together=True, rate=1e-3, zero=True):
    def step(model, batch, optimizers):
        real, d, g = batch[0], model["d"], model["g"]
        fake = g(torch.randn(6, 4))
        optimizers["d"].zero_grad() if zero else None
        losses = (
            F.softplus(-d(real)).mean(),
            F.softplus(d(fake.detach() if detach else fake)).mean(),
        )
        for loss in [sum(losses)] if together else losses:
            loss.backward(retain_graph=not detach)
        optimizers["d"].step()
        d.requires_grad_(not freeze)
        F.softplus(-d(fake)).mean().backward()
        d.requires_grad_(True)
        optimizers["g"].step()
        optimizers["g"].zero_grad()

    def part(first, last):
        return seq(a=nn.Linear(first, 16), act=nn.GELU(), b=nn.Linear(16, last))

    return case(
        model=lambda: nn.ModuleDict({"g": part(4, 8), "d": part(8, 1)}),
        loss=None,
        optimizer=None,
        optimizers=lambda m: {
            "d": adam(m["d"].parameters()),
            "g": adam(m["g"].parameters(), lr=rate),
        },
        step=step,
    )


def test_a_gan():
    quiet(gan(), edited(gan(), split_matmuls))
    quiet(gan(), "fused-optimizer")
    quiet(gan(), "forward-only")
    quiet(gan(), gan(freeze=True))
    quiet(gan(), gan(together=False))
    finds(gan(), edited(gan(), setting("d.act", approximate="tanh")), ("forward", "d.act"))
    assert "lr 0.001 -> 0.002" in str(finds(gan(), gan(rate=2e-3), ("update", None)))


@pytest.mark.parametrize("fault", [{"detach": False}, {"zero": False}])
def test_a_gan_whose_gradients_leak(fault):
    finds(gan(), gan(**fault), ("backward", None))


def test_a_gradient_penalty():
    def step(model, batch, optimizers, weight):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        model.zero_grad()
        (weight * slope.square().mean()).backward()
        optimizers["optimizer"].step()

    base = case(loss=None, step=partial(step, weight=1.0))
    quiet(base, edited(base, split_matmuls))
    finds(base, replace(base, step=partial(step, weight=1.01)), ("loss", None))


def test_an_update_with_no_optimizer():
    def step(model, batch, optimizers, rate):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.data -= rate * gradient
        return loss

    base = case(loss=None, optimizer=None, step=partial(step, rate=0.1))
    quiet(base, edited(base, split_matmuls))
    finds(base, replace(base, step=partial(step, rate=0.1001)), ("update", None))


def test_a_step_that_counts():
    def counting(warmup):
        seen = []

        def step(model, batch, optimizers):
            seen.append(None)
            optimizers["optimizer"].param_groups[0]["lr"] = 0.01 * min(1, len(seen) / warmup)
            plain_step(model, batch, optimizers)

        return case(loss=None, step=step), seen

    base, seen = counting(4)
    quiet(base, "float64", steps=3)
    assert len(seen) == 3
    finds(counting(4)[0], counting(5)[0], ("update", None))


def test_a_teacher_outside_the_model():
    teacher = nn.Linear(4, 4)
    base = case(loss=lambda output, target: F.cross_entropy(teacher(output), target))
    quiet(base, edited(base, split_matmuls))
    assert teacher.weight.grad is None and teacher.weight.dtype == torch.float32


class HandAdam(torch.optim.Optimizer):
    def __init__(self, params, second=0.999, eps_inside=False):
        super().__init__(params, {"rate": 1e-2})
        self.second, self.eps_inside = second, eps_inside

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, g = self.state[weight], weight.grad
            state["t"] = t = state.get("t", 0) + 1
            state["m"] = 0.9 * state.get("m", 0) + (1 - 0.9) * g
            state["v"] = self.second * state.get("v", 0) + (1 - self.second) * g * g
            v = state["v"] / (1 - self.second**t)
            root = (v + 1e-8).sqrt() if self.eps_inside else v.sqrt() + 1e-8
            weight -= 1e-2 * state["m"] / (1 - 0.9**t) / root


def test_an_optimizer_written_by_hand():
    base = case(optimizer=partial(adam, weight_decay=0))
    quiet(base, case(optimizer=HandAdam), steps=5)
    finds(base, case(optimizer=partial(HandAdam, eps_inside=True)), ("update", None))
    finds(base, case(optimizer=partial(HandAdam, second=0.998)), ("update", None))


def test_adam_in_place_of_adamw():
    report = finds(
        case(),
        case(optimizer=partial(torch.optim.Adam, lr=1e-2, weight_decay=1e-2)),
        ("update", None),
    )
    assert "optimizer AdamW -> Adam" in str(report)


@pytest.mark.parametrize(
    "name",
    ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"],
)
def test_foreach_kernels_of_every_optimizer(name):
    quiet(case(optimizer=getattr(torch.optim, name)), "foreach-optimizer", steps=3)


def test_an_optimizer_that_takes_a_closure():
    base = case(optimizer=partial(torch.optim.LBFGS, max_iter=3))
    quiet(base, edited(base, split_matmuls))
    finds(base, edited(base, setting("a.norm", eps=1e-4)), ("forward", "a.norm"))


def test_a_scheduler_that_needs_the_loss():
    def plateau(factor):
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau
        return case(scheduler=partial(schedule, factor=factor, patience=0, threshold=0.9))

    quiet(plateau(0.5), "fused-optimizer", steps=3)
    assert finds(plateau(0.5), plateau(0.1), ("update", None), steps=3).findings[0].step == 2


def test_schedulers_that_part_only_later():
    def decaying(gamma):
        return case(scheduler=lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [3], gamma))

    undecided(decaying(0.1), decaying(0.5), "gamma 0.1 -> 0.5")
    finds(decaying(0.1), decaying(0.5), ("update", None), steps=4)


def in_float16(scale):
    def step(model, batch, optimizers):
        (optimizer := optimizers["optimizer"]).zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    return case(step=step, loss=None)


def test_an_update_that_a_scaler_skips_is_not_vouched_for():
    quiet(case(), in_float16(2.0**8), steps=1)
    for healthy in (case(), in_float16(2.0**8)):
        undecided(healthy, in_float16(2.0**30), "the candidate's gradients overflow", steps=1)
        undecided(in_float16(2.0**30), healthy, "the reference's gradients overflow", steps=1)


def test_a_step_that_takes_its_random_numbers_back():
    def dropping(around):
        def step(model, batch, optimizers):
            with around():
                F.cross_entropy(model(F.dropout(batch[0], 0.3)), batch[1]).backward()

        return case(step=step, loss=None, optimizer=None)

    stuck = dropping(lambda: torch.random.fork_rng(devices=[]))
    assert "same random numbers" in str(finds(dropping(nullcontext), stuck, ("state", None)))
    quiet(stuck, edited(stuck, split_matmuls))


def test_clipping_that_has_not_acted_yet():
    def clipping(limit):
        def step(model, batch, optimizers):
            optimizers["optimizer"].zero_grad()
            nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), limit)
            optimizers["optimizer"].step()

        return case(step=step, loss=None)

    quiet(clipping(100), clipping(100))
    quiet(case(), clipping(float("inf")))
    for other in (case(), clipping(50)):
        undecided(clipping(100), other, "clipping")
    quiet(clipping(100), case(), ignore=["clipping"])
