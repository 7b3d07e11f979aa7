"""A check of one GPT against `jit` in JAX, and against `compile` in PyTorch.

Each is a later step, so with no compilation, as a multiple of the compiled training step.
"""

import statistics
import time
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

import twinrun

LAYERS, WIDTH, HEADS, TOKENS, SHAPE, STEPS = 4, 384, 6, 4096, (8, 128), 7


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2)])
        sizes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        self.qkv, self.out, self.up, self.down = (nnx.Linear(*s, rngs=rngs) for s in sizes)

    def __call__(self, x):
        heads = (t.reshape(*SHAPE, HEADS, -1) for t in jnp.split(self.qkv(self.norms[0](x)), 3, -1))
        x = x + self.out(jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class TorchBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        sizes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        self.qkv, self.out, self.up, self.down = (nn.Linear(*size) for size in sizes)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x)), approximate="tanh"))


def in_jax():
    rngs = nnx.Rngs(0)
    first, last = nnx.Embed(TOKENS, WIDTH, rngs=rngs), nnx.Linear(WIDTH, TOKENS, rngs=rngs)
    return nnx.Sequential(first, *(Block(rngs) for _ in range(LAYERS)), last)


def in_torch():
    blocks = (TorchBlock() for _ in range(LAYERS))
    return nn.Sequential(nn.Embedding(TOKENS, WIDTH), *blocks, nn.Linear(WIDTH, TOKENS))


def jax_loss(output, target):
    return optax.softmax_cross_entropy_with_integer_labels(output, target).mean()


def torch_loss(output, target):
    return functional.cross_entropy(output.flatten(0, 1), target.flatten())


def bare_jax(ids):
    (graph, weights), optimizer = nnx.split(in_jax()), optax.adamw(1e-3)
    state = optimizer.init(weights)

    @jax.jit
    def step(weights, state):
        gradients = jax.grad(lambda w: jax_loss(nnx.merge(graph, w)(ids), ids))(weights)
        changes, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state

    while True:
        weights, state = jax.block_until_ready(step(weights, state))
        yield


def bare_torch(ids):
    model, ids = torch.compile(in_torch()), torch.from_numpy(ids)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        optimizer.zero_grad()
        torch_loss(model(ids), ids).backward()
        optimizer.step()
        yield


def later_step(times):
    return statistics.median(end - start for start, end in pairwise([*times][2:]))


def cost(variant, bare, convert, **case):
    ids, begun = np.random.randint(TOKENS, size=SHAPE), {}

    def batch(step):
        begun.setdefault(step, time.perf_counter())
        return (convert(np.random.randint(TOKENS, size=SHAPE)),) * 2

    plain = later_step(time.perf_counter() for _ in zip(range(STEPS), bare(ids), strict=False))
    twinrun.assert_same(twinrun.Case(batch=batch, **case), variant, steps=STEPS)
    steps = later_step(begun.values()) / plain
    print(f"{variant}: {steps:.1f} bare steps of {plain:.2f} s", flush=True)
    return steps


ours = cost(
    "jit", bare_jax, np.asarray, model=in_jax, loss=jax_loss, optimizer=lambda _: optax.adamw(1e-3)
)
like = cost(
    "compile",
    bare_torch,
    torch.from_numpy,
    model=in_torch,
    loss=torch_loss,
    optimizer=torch.optim.AdamW,
)
print(f"the check of JAX costs {ours / like:.2f} times that of PyTorch")
