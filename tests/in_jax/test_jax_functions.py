"""One JAX function as a case, a Pallas kernel too."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import finds, quiet
from jax.experimental import pallas

import twinrun

X = jnp.asarray(np.random.default_rng(0).normal(size=(8, 16)), jnp.float32)
of = twinrun.Case.from_function


def softmax_kernel(eps=0.0, slope=1.0):
    def kernel(x, out):
        powers = jnp.exp(x[...] - x[...].max(-1, keepdims=True))
        out[...] = powers / (powers.sum(-1, keepdims=True) + eps)

    rows = pallas.BlockSpec((4, 16), lambda i: (i, 0))

    @jax.custom_vjp
    def run(x):
        options = {"grid": (2,), "in_specs": [rows], "out_specs": rows, "interpret": True}
        return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)

    run.defvjp(lambda x: (run(x),) * 2, lambda y, g: (slope * y * (g - (g * y).sum(-1)[:, None]),))
    return run


def test_a_pallas_kernel():
    base = of(jax.nn.softmax, X)
    quiet(base, softmax_kernel())
    finds(base, softmax_kernel(eps=1e-4), ("forward", ""))
    finds(base, softmax_kernel(slope=1.001), ("backward", ""))
    quiet(of(softmax_kernel(), X), "jit")
    finds(of(softmax_kernel(slope=1.1), X), "finite-differences", ("backward", ""))


def test_a_function_under_variants():
    for variant in ("float64", "bfloat16", "remat", "finite-differences"):
        quiet(of(lambda x, n: jnp.tanh(x @ x.T) ** n, X, 2), variant)


def test_chosen_outputs():
    def wrong(x):
        return x * 2, x + 1.001

    quiet(of(lambda x: (x + x, x + 1), X, outputs=0), wrong)
    finds(of(lambda x: (x + x, x + 1), X, backward=False), wrong, ("forward", ""))
