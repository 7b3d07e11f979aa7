"""Ports between PyTorch and JAX, and between two libraries of JAX."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from helpers import finds, quiet, seq, slow, undecided
from nets import LIBRARIES, NETS, adamw, case, in_pytorch
from torch import nn

import twinrun


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_right_port_is_quiet_both_ways(library, net):
    # Equinox's BatchNorm debiases its statistics, so they are other quantities than PyTorch's.
    ignore = ["norm.running_*", "norm.batch_*"] if (library, net) == ("equinox", "resnet") else []
    assert quiet(in_pytorch(net), case(library, net), ignore=ignore).coverage.modules >= 5
    quiet(case(library, net), in_pytorch(net), ignore=ignore)
    quiet(in_pytorch(net, loss=None, optimizer=None), case(library, net, loss=None), steps=1)


MISTAKES = {
    "eps 1e-05 -> 1e-06": ("transformer", {"eps": 1e-6}, "forward", "blocks.1.norm"),
    "GELU erf -> tanh": ("transformer", {"act": jax.nn.gelu}, "forward", "blocks.1"),
    "momentum 0.1 -> 0.9": ("resnet", {"momentum": 0.1}, "state", "norm"),
    "padding (1, 1) -> 'SAME'": ("resnet", {"padding": "SAME"}, "forward", "stem"),
    "weight_decay 0.01 -> 0.0001": (
        *("transformer", {"optimizer": lambda _: optax.adamw(1e-2)}),
        *("update", None),
    ),
}


@pytest.mark.parametrize("setting", MISTAKES)
@pytest.mark.parametrize("library", ["nnx", *slow("linen", "equinox")])
def test_a_usual_mistake_is_placed_and_named(library, setting):
    net, knobs, *place = MISTAKES[setting]
    found = twinrun.compare(in_pytorch(net), case(library, net, **knobs), steps=1).findings[0]
    assert [found.phase, found.where] == place and setting in found.settings, found


def test_another_library_makes_a_port():
    assert "weights-copied" in quiet(case("linen"), case("nnx")).note_codes
    finds(case("nnx"), case("equinox", eps=1e-6), ("forward", "blocks.1.norm"), steps=1)


def pair(torch_model, jax_model, shape, last=False):
    def batch(step):
        return np.random.randn(*shape).astype(np.float32), None

    def loss(output, target):
        return (output**2).mean()

    return (
        twinrun.Case(
            model=torch_model,
            batch=lambda step: (torch.from_numpy(batch(step)[0]), None),
            loss=loss,
            optimizer=lambda params: torch.optim.SGD(params, 0.1, momentum=0.9),
        ),
        twinrun.Case(
            model=jax_model,
            batch=lambda step: (np.moveaxis(batch(step)[0], 1, -1 if last else 1), None),
            loss=loss,
            optimizer=lambda params: optax.sgd(0.1, 0.9),
        ),
    )


def test_channels_last_where_the_shapes_do_not_tell():
    def layers():
        rngs, twice = nnx.Rngs(0), ((2, 2), (2, 2))
        first = nnx.Conv(6, 6, (3, 3), feature_group_count=2, rngs=rngs)
        return nnx.Sequential(first, nnx.ConvTranspose(6, 6, (3, 3), padding=twice, rngs=rngs))

    def twins():
        return seq(a=nn.Conv2d(6, 6, 3, 1, 1, groups=2), b=nn.ConvTranspose2d(6, 6, 3))

    quiet(*pair(twins, layers, (2, 6, 6, 6), last=True))


def test_attention_whose_projections_are_packed_otherwise():
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    class Port(nnx.Module):
        def __init__(self, heads=2):
            self.attention = nnx.MultiHeadAttention(heads, 8, decode=False, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.attention(x)

    quiet(*pair(Attends, Port, (2, 5, 8)))
    report = finds(*pair(Attends, partial(Port, 4), (2, 5, 8)), ("forward", "attention"))
    assert report.findings[0].settings == ("num_heads 2 -> 4",)


def test_recurrent_cells_whose_gates_are_packed_otherwise():
    cells = pair(lambda: nn.GRUCell(8, 8), lambda: nnx.GRUCell(8, 8, rngs=nnx.Rngs(0)), (2, 8))
    undecided(*cells, "could not be copied")


def test_clipping_that_has_not_acted_yet():
    def clipping(limit):
        def step(model, batch, optimizers):
            optimizers["optimizer"].zero_grad()
            in_pytorch().loss(model(batch[0]), batch[1]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), limit)
            optimizers["optimizer"].step()

        return in_pytorch(step=step, loss=None)

    clipped = optax.chain(optax.clip_by_global_norm(100.0), adamw(None))
    port = case(optimizer=lambda params: clipped)
    quiet(clipping(100.0), port, steps=1)
    undecided(clipping(50.0), port, "clipping", steps=1)
    undecided(in_pytorch(), port, "clipping", steps=1)
    undecided(clipping(50.0), case(), "clipping", steps=1)
    quiet(in_pytorch(), port, steps=1, ignore=["clipping"])
    acting = case(optimizer=lambda _: optax.chain(optax.clip_by_global_norm(0.1), adamw(None)))
    quiet(clipping(0.1), acting)
    finds(clipping(0.10001), acting, ("backward", None), steps=1)


def test_schedules_clipping_and_frozen_weights():
    def step(model, batch, optimizers):
        optimizers["optimizer"].zero_grad()
        in_pytorch().loss(model(batch[0]), batch[1]).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizers["optimizer"].step()

    def frozen():
        (model := in_pytorch().model()).head.requires_grad_(False)
        return model

    def cosine(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 7)

    def but_the_head(params):
        labels = jax.tree.map_with_path(lambda path, _: path[0].key == "head", params)
        return optax.partition({False: adamw(params), True: optax.set_to_zero()}, labels)

    scheduled = optax.chain(
        optax.clip(0.01), adamw(None, learning_rate=optax.cosine_decay_schedule(1e-2, 7))
    )
    quiet(
        in_pytorch(step=step, loss=None, scheduler=cosine),
        case(optimizer=lambda _: scheduled),
        steps=3,
    )
    late = partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[100])
    later = partial(adamw, learning_rate=optax.piecewise_constant_schedule(1e-2, {200: 0.1}))
    undecided(in_pytorch(scheduler=late), case(optimizer=later), "part at step 100", steps=1)
    quiet(in_pytorch(model=frozen), case(optimizer=but_the_head))
    assert twinrun.compare(in_pytorch(model=frozen), case(), steps=1).verdict == "diverged"
