"""A transformer and a ResNet in Flax NNX, Flax linen, Equinox and PyTorch.

Each takes the same keywords, which by default make it a right port of PyTorch's.
"""

from functools import partial
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import twinrun

WIDTH, HEADS, TOKENS, LENGTH, CHANNELS, CLASSES = 8, 2, 11, 5, 6, 11
DEFAULTS = {
    "eps": 1e-5,
    "act": partial(jax.nn.gelu, approximate=False),
    "rate": 0.1,
    "momentum": 0.9,
    "padding": ((1, 1), (1, 1)),
    "branch": lambda x: x,
}


class Knobs(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__


def attend(qkv):
    q, k, v = (x.reshape(*x.shape[:-1], HEADS, -1) for x in jnp.split(qkv, 3, -1))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) / q.shape[-1] ** 0.5
    scores = jnp.where(np.tri(LENGTH, dtype=bool), scores, -1e9)
    mixed = jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(scores), v)
    return mixed.reshape(*mixed.shape[:-2], -1)


class NnxBlock(nnx.Module):
    def __init__(self, k, rngs):
        self.k, self.norm = k, nnx.LayerNorm(WIDTH, epsilon=k.eps, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.up, self.down = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2))
        self.drop = nnx.Dropout(k.rate, rngs=rngs)

    def __call__(self, x):
        x = x + attend(self.qkv(self.norm(x)))
        return x + self.drop(self.down(self.k.branch(self.k.act(self.up(x)))))


class NnxTransformer(nnx.Module):
    def __init__(self, k, plain, rngs):
        self.embed = nnx.Embed(TOKENS, WIDTH, rngs=rngs)
        self.blocks = nnx.List([NnxBlock(plain, rngs), NnxBlock(k, rngs)])
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class NnxResNet(nnx.Module):
    def __init__(self, k, plain, rngs):
        self.stem = nnx.Conv(3, CHANNELS, (3, 3), 2, padding=k.padding, rngs=rngs)
        self.conv = nnx.Conv(CHANNELS, CHANNELS, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(CHANNELS, momentum=k.momentum, epsilon=k.eps, rngs=rngs)
        self.head = nnx.Linear(CHANNELS, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        return self.head(jax.nn.relu(x + self.norm(self.conv(x))).mean((1, 2)))


class LinenBlock(linen.Module):
    k: Knobs

    @linen.compact
    def __call__(self, x, train):
        k = self.k
        x = x + attend(linen.Dense(3 * WIDTH, name="qkv")(linen.LayerNorm(k.eps, name="norm")(x)))
        y = linen.Dense(WIDTH, name="down")(k.branch(k.act(linen.Dense(WIDTH, name="up")(x))))
        return x + linen.Dropout(k.rate, name="drop")(y, deterministic=not train)


class LinenTransformer(linen.Module):
    k: Knobs
    plain: Knobs

    @linen.compact
    def __call__(self, ids, train):
        x = linen.Embed(TOKENS, WIDTH, name="embed")(ids)
        for k in (self.plain, self.k):
            x = LinenBlock(k)(x, train)
        return linen.Dense(CLASSES, name="head")(x)


class LinenResNet(linen.Module):
    k: Knobs
    plain: Knobs

    @linen.compact
    def __call__(self, x, train):
        k = self.k
        x = linen.Conv(CHANNELS, (3, 3), 2, k.padding, name="stem")(x)
        y = linen.Conv(CHANNELS, (3, 3), use_bias=False, name="conv")(x)
        y = linen.BatchNorm(not train, momentum=k.momentum, epsilon=k.eps, name="norm")(y)
        return linen.Dense(CLASSES, name="head")(jax.nn.relu(x + y).mean((1, 2)))


class EqxBlock(eqx.Module):
    k: Knobs = eqx.field(static=True)
    norm: eqx.nn.LayerNorm
    qkv: eqx.nn.Linear
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    drop: eqx.nn.Dropout

    def __init__(self, k, keys):
        self.k, self.norm, self.drop = k, eqx.nn.LayerNorm(WIDTH, k.eps), eqx.nn.Dropout(k.rate)
        self.qkv = eqx.nn.Linear(WIDTH, 3 * WIDTH, key=keys())
        self.up, self.down = (eqx.nn.Linear(WIDTH, WIDTH, key=keys()) for _ in range(2))

    def __call__(self, x, key):
        x = x + attend(jax.vmap(self.qkv)(jax.vmap(self.norm)(x)))
        y = jax.vmap(self.down)(self.k.branch(self.k.act(jax.vmap(self.up)(x))))
        return x + self.drop(y, key=key)


class EqxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    blocks: list
    head: eqx.nn.Linear

    def __init__(self, k, plain, keys):
        self.embed = eqx.nn.Embedding(TOKENS, WIDTH, key=keys())
        self.blocks = [EqxBlock(plain, keys), EqxBlock(k, keys)]
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=keys())

    def __call__(self, ids, key):
        def one(ids, key):
            x = jax.vmap(self.embed)(ids)
            for block, own in zip(self.blocks, jax.random.split(key), strict=True):
                x = block(x, own)
            return jax.vmap(self.head)(x)

        return jax.vmap(one)(ids, jax.random.split(key, len(ids)))


class EqxResNet(eqx.Module):
    """Its channels come first, as in PyTorch."""

    stem: eqx.nn.Conv2d
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    head: eqx.nn.Linear

    def __init__(self, k, plain, keys):
        self.stem = eqx.nn.Conv2d(3, CHANNELS, 3, 2, k.padding, key=keys())
        self.conv = eqx.nn.Conv2d(CHANNELS, CHANNELS, 3, 1, 1, use_bias=False, key=keys())
        self.norm = eqx.nn.BatchNorm(CHANNELS, "rows", k.eps, momentum=k.momentum, mode="batch")
        self.head = eqx.nn.Linear(CHANNELS, CLASSES, key=keys())

    def __call__(self, x, state):
        def one(x, state):
            x = self.stem(x)
            y, state = self.norm(self.conv(x), state)
            return self.head(jax.nn.relu(x + y).mean((1, 2))), state

        return jax.vmap(one, (0, None), (0, None), "rows")(x, state)


def tokens(step):
    return tuple(np.random.randint(TOKENS, size=(2, 4, LENGTH)))


def images(step, channels_last=True):
    x = np.random.randn(4, 3, 12, 12).astype(np.float32)
    return x.transpose(0, 2, 3, 1) if channels_last else x, np.random.randint(CLASSES, size=4)


def cross_entropy(output, target):
    return optax.softmax_cross_entropy_with_integer_labels(output, target).mean()


def adamw(params, **changes):
    return optax.adamw(**{"learning_rate": 1e-2, "weight_decay": 1e-2} | changes)


LIBRARIES, NETS = ("nnx", "linen", "equinox"), ("transformer", "resnet")


def case(library="nnx", net="transformer", optimizer=adamw, loss=cross_entropy, mode=None, **knobs):
    """In a transformer, the knobs turn only the second block."""
    both, is_resnet = (Knobs(**DEFAULTS | knobs), Knobs(**DEFAULTS)), net == "resnet"
    if knobs.get("rate") == 0:
        both[1].rate = 0
    batch = partial(images, channels_last=library != "equinox") if is_resnet else tokens

    def model():
        if library == "nnx":
            return (NnxResNet if is_resnet else NnxTransformer)(*both, nnx.Rngs(0))
        if library == "linen":
            module = (LinenResNet if is_resnet else LinenTransformer)(*both)
            return module, module.init(jax.random.key(0), batch(0)[0], False)
        if is_resnet:
            return eqx.nn.make_with_state(EqxResNet)(*both, nnx.Rngs(0))
        return EqxTransformer(*both, nnx.Rngs(0))

    optimizer = optimizer if loss else None
    return twinrun.Case(model=model, batch=batch, loss=loss, optimizer=optimizer, mode=mode)


def in_pytorch(net="transformer", **changes):
    import torch
    from torch import nn
    from torch.nn import functional as F

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
            self.up, self.act = nn.Linear(WIDTH, WIDTH), nn.GELU()
            self.down, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)

        def forward(self, x):
            heads = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(
                2
            )
            return x + self.drop(self.down(self.act(self.up(x))))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.blocks = nn.Embedding(TOKENS, WIDTH), nn.Sequential(Block(), Block())
            self.head = nn.Linear(WIDTH, CLASSES)

        def forward(self, ids):
            return self.head(self.blocks(self.embed(ids)))

    class ResNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(3, CHANNELS, 3, 2, 1)
            self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, 1, 1, bias=False)
            self.norm, self.head = nn.BatchNorm2d(CHANNELS), nn.Linear(CHANNELS, CLASSES)

        def forward(self, x):
            x = self.stem(x)
            return self.head(F.relu(x + self.norm(self.conv(x))).mean((2, 3)))

    batch = partial(images, channels_last=False) if net == "resnet" else tokens
    fields = {
        "model": ResNet if net == "resnet" else Transformer,
        "batch": lambda step: tuple(map(torch.from_numpy, batch(step))),
        "loss": lambda output, target: F.cross_entropy(output.flatten(0, -2), target.flatten()),
        "optimizer": lambda params: torch.optim.AdamW(params, lr=1e-2),
    }
    return twinrun.Case(**fields | changes)
