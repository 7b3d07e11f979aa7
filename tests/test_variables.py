"""What a case keeps in globals, closures and hooks is what a plain training loop would see."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Apply, adam, case, edited, finds, net, quiet, split_matmuls, vectors
from torch import nn
from torch.nn import functional as F


def in_a_closure():
    now = 0

    def put(step):
        nonlocal now
        now = step

    return put, lambda: now


def counted():
    seen = SimpleNamespace(batches=-1)
    return lambda step: setattr(seen, "batches", seen.batches + 1), lambda: seen.batches


def in_a_list():
    seen = []
    return seen.append, lambda: len(seen) - 1


def in_a_tensor():
    now = torch.tensor(-1.0)
    return lambda step: now.data.add_(1), lambda: float(now)


def in_a_new_tensor():
    held = {}
    return lambda step: held.update(now=torch.tensor(step)), lambda: int(held["now"])


CLOCKS = [in_a_closure, counted, in_a_list, in_a_tensor, in_a_new_tensor]


def scheduled(clock, rate=0.1, seen=None):
    put, get = clock()

    def batch(step):
        put(step)
        return vectors(step)

    def loss(output, target):
        if seen is not None:
            seen(get())
        return F.cross_entropy(output, target, label_smoothing=rate * get())

    return case(batch=batch, loss=loss)


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_schedule_that_the_batch_advances_is_compared(clock):
    report = finds(scheduled(clock), scheduled(clock, 0.0), ("loss", None))
    assert report.findings[0].step == 1


@pytest.mark.parametrize("candidate", ["repeat", "float64", "itself"])
@pytest.mark.parametrize("clock", CLOCKS)
def test_each_run_of_a_step_sees_what_its_batch_set(clock, candidate):
    seen = []
    base = scheduled(clock, seen=seen.append)
    quiet(base, edited(base, split_matmuls) if candidate == "itself" else candidate, steps=3)
    assert seen == sorted(seen) and set(seen) == {0, 1, 2}


@pytest.mark.parametrize("generator", [np.random.default_rng, torch.Generator().manual_seed])
def test_a_trainer_whose_methods_share_a_generator_gets_new_batches(generator):
    seen = set()

    class Trainer:
        def __init__(self):
            self.generator, self.note = generator(0), seen.add

        def batch(self, step):
            if isinstance(self.generator, torch.Generator):
                return torch.randn(6, 8, generator=self.generator), torch.arange(6) % 4
            return torch.tensor(self.generator.random((6, 8), "f")), torch.arange(6) % 4

        def step(self, model, batch, optimizers):
            self.note(batch[0][0, 0].item())
            F.cross_entropy(model(batch[0]), batch[1]).backward()

    trainer = Trainer()
    quiet(case(batch=trainer.batch, step=trainer.step, loss=None), "repeat", steps=3)
    assert len(seen) == 3


def test_the_batch_sets_an_object_that_each_side_makes_for_itself():
    settings = None

    def model():
        nonlocal settings
        settings = SimpleNamespace(now=0)
        return net()

    base = scheduled(lambda: (lambda step: vars(settings).update(now=step), lambda: settings.now))
    quiet(replace(base, model=model), "fused-optimizer")


def test_a_scheduler_in_a_variable_stays_with_its_side():
    def stepping(advances):
        scheduler = None

        def optimizer(params):
            nonlocal scheduler
            scheduler = torch.optim.lr_scheduler.StepLR(adam(params), 1)
            return scheduler.optimizer

        def step(model, batch, optimizers):
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizers["optimizer"].step()
            if advances:
                scheduler.step()

        return case(optimizer=optimizer, step=step, loss=None)

    assert quiet(stepping(True), "repeat").verdict == "identical"
    assert finds(stepping(True), stepping(False), ("update", None)).findings[0].step == 1


def test_a_model_in_a_variable_is_the_one_that_trains():
    def penalized(penalty):
        made = None

        def model():
            nonlocal made
            made = nn.Linear(8, 4)
            return made

        return case(model=model, loss=lambda *both: F.cross_entropy(*both) + penalty(made.weight))

    plain, detached = (lambda w: w.square().sum()), (lambda w: w.detach().square().sum())
    finds(penalized(plain), penalized(detached), ("backward", ""), steps=1)


def test_a_hook_that_the_first_step_adds_is_added_once():
    def step(model, batch, optimizers):
        if not hasattr(model, "hooked"):
            model.hooked = model.embed.register_forward_hook(lambda _, __, output: output * 0.5)
        F.cross_entropy(model(batch[0]), batch[1]).backward()

    base = case(step=step, loss=None)
    quiet(base, edited(base, split_matmuls))


def existing(rate=1, penalty=torch.square):
    """A case whose functions name a model that was built before, and one of its weights."""
    made = Apply(lambda self, x: self.layer(x) / self.heat, layer=nn.Linear(8, 4))
    nn.init.constant_(made.layer.bias, 0.5), nn.init.eye_(weight := made.layer.weight)

    def batch(step):
        made.heat = 1.0 + rate * step
        return vectors(step)

    def loss(output, target):
        return F.cross_entropy(output, target) + penalty(weight).sum() + made.layer.bias.sum()

    return case(model=lambda: made, batch=batch, loss=loss)


def test_a_model_that_exists_already_is_the_one_that_the_case_names():
    assert finds(existing(), existing(rate=2), ("forward", "")).findings[0].step == 1
    finds(existing(), existing(penalty=lambda w: w.detach().square()), ("backward", "layer"))
    for variant in ("float64", "accumulate:2", "repeat"):
        quiet(base := existing(), variant)
        assert torch.equal(base.model().layer.weight, torch.eye(4, 8))
        assert base.model().layer.weight.grad is None
