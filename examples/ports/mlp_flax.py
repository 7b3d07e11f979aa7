"""A port of mlp_torch.py that takes two of Flax's and Optax's defaults for PyTorch's."""

import jax
import numpy as np
import optax
from flax import nnx


class MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(20, 32, rngs=rngs)
        self.norm = nnx.LayerNorm(32, rngs=rngs)
        self.down = nnx.Linear(32, 5, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(nnx.tanh(self.norm(self.up(x))))


def model() -> nnx.Module:
    return MLP(nnx.Rngs(0))


def batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(step)
    x, target = (
        random.standard_normal((16, 20), np.float32),
        random.standard_normal((16, 5), np.float32),
    )
    return x, target


def loss(output: jax.Array, target: jax.Array) -> jax.Array:
    return ((output - target) ** 2).mean()


def optimizer(params: nnx.State) -> optax.GradientTransformation:
    return optax.adamw(1e-2)
