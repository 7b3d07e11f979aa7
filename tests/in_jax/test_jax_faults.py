"""Bugs in a JAX case, in each phase, under JAX's transformations, and under XLA."""

from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import finds, quiet, slow, undecided
from nets import DEFAULTS, WIDTH, EqxBlock, Knobs, LinenBlock, NnxBlock, adamw, case, cross_entropy

import twinrun


def with_gradient(factor):
    passed = jax.custom_vjp(lambda x: x)
    passed.defvjp(lambda x: (x, None), lambda _, gradient: (gradient * factor,))
    return passed


@jax.custom_jvp
def wrong_slope(x):
    return x


wrong_slope.defjvp(lambda x, tangent: (x[0], tangent[0] * (x[0] > 0)))

BLOCK = {"nnx": "blocks.1", "linen": "LinenBlock_1", "equinox": "blocks.1"}
RESNET = {"net": "resnet"}
BUGS = {
    "eps": ("nnx", {"eps": 1e-6}, "forward", "blocks.1.norm"),
    "the form of GELU": ("linen", {"act": jax.nn.gelu}, "forward", "LinenBlock_1"),
    "a faint factor": ("equinox", {"branch": lambda x: x * 1.00001}, "forward", "blocks.1"),
    "the rate of dropout": ("equinox", {"rate": 0.2}, "forward", "blocks.1.drop"),
    "padding": ("linen", {"padding": "SAME", **RESNET}, "forward", "stem"),
    "a summed loss": ("nnx", {"loss": lambda *x: 20 * cross_entropy(*x)}, "loss", None),
    "custom_vjp": ("linen", {"branch": with_gradient(1.001)}, "backward", "LinenBlock_1"),
    "custom_vjp under vmap": ("equinox", {"branch": with_gradient(0.5)}, "backward", "blocks.1"),
    "custom_jvp": ("nnx", {"branch": wrong_slope}, "backward", "blocks.1"),
    "stop_gradient": ("nnx", {"branch": jax.lax.stop_gradient}, "backward", "blocks.1"),
    "stop_gradient under vmap": (
        *("equinox", {"branch": jax.lax.stop_gradient}),
        *("backward", "blocks.1"),
    ),
    "weight decay": ("nnx", {"optimizer": partial(adamw, weight_decay=1e-4)}, "update", None),
    "eps inside the root": ("linen", {"optimizer": partial(adamw, eps_root=1e-8)}, "update", None),
    "decay before Adam": (
        "equinox",
        {"optimizer": lambda _: optax.chain(optax.add_decayed_weights(1e-2), optax.adam(1e-2))},
        *("update", None),
    ),
    "momentum in NNX": ("nnx", {"momentum": 0.99, **RESNET}, "state", "norm"),
    "momentum in linen": ("linen", {"momentum": 0.1, **RESNET}, "state", "norm"),
    "momentum in Equinox": ("equinox", {"momentum": 0.99, **RESNET}, "state", "norm"),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_placed(name):
    library, knobs, *place = BUGS[name]
    base = case(library, knobs.get("net", "transformer"))
    (finding,) = finds(base, case(library, **knobs), tuple(place), steps=1).findings
    assert finding.where is None or "nets.py:" in finding.source


@pytest.mark.parametrize("branch", [with_gradient(1.001), jax.lax.stop_gradient])
def test_finite_differences_place_a_wrong_gradient(branch):
    finds(case(branch=branch), "finite-differences", ("backward", "blocks.1"), steps=1)


def vectors(step):
    return np.random.randn(4, 5, WIDTH), np.random.randint(WIDTH, size=(4, 5))


def of(model, **changes):
    fields = {"batch": vectors, "loss": cross_entropy, "optimizer": adamw}
    return twinrun.Case(model=model, **fields | changes)


class NnxStack(nnx.Module):
    def __init__(self, k):
        keys = jax.random.split(jax.random.key(0), 3)
        self.blocks = nnx.vmap(lambda key: NnxBlock(k, nnx.Rngs(key)))(keys)

    def __call__(self, x):
        layer = nnx.remat(lambda x, block: block(x))
        return nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)


class LinenStack(linen.Module):
    k: Knobs

    @linen.compact
    def __call__(self, x, train):
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        scan = linen.scan(lambda block, x, _: (block(x, train), None), **options)
        return scan(LinenBlock(self.k, name="blocks"), x, None)[0]


class EqxStack(eqx.Module):
    blocks: object

    def __call__(self, x, key):
        arrays, rest = eqx.partition(self.blocks, eqx.is_array)

        def layer(x, own):
            return jax.vmap(eqx.combine(own[0], rest))(x, jax.random.split(own[1], len(x))), None

        return jax.lax.scan(layer, x, (arrays, jax.random.split(key, 3)))[0]


def scanned(library, **knobs):
    def model():
        k, key = Knobs(**DEFAULTS | knobs), jax.random.key(0)
        if library == "linen":
            return (module := LinenStack(k)), module.init(key, vectors(0)[0], False)
        make = eqx.filter_vmap(lambda key: EqxBlock(k, nnx.Rngs(key)))
        return NnxStack(k) if library == "nnx" else EqxStack(make(jax.random.split(key, 3)))

    return of(model)


@pytest.mark.parametrize("library", ["nnx", *slow("linen", "equinox")])
def test_layers_under_scan(library):
    quiet(scanned(library), "float64", steps=1)
    wrong = scanned(library, eps=1e-6, branch=with_gradient(2))
    finds(scanned(library), wrong, ("forward", "blocks.norm"), ("backward", "blocks"), steps=1)


class Unrolled(nnx.Module):
    def __init__(self, eps):
        knobs = (Knobs(**DEFAULTS | {"eps": eps if n == 1 else 1e-5}) for n in range(3))
        self.blocks = nnx.List([NnxBlock(k, nnx.Rngs(n)) for n, k in enumerate(knobs)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize("library", ["nnx", *slow("linen", "equinox")])
def test_stacked_layers_are_paired_with_a_list_of_them(library):
    quiet(of(partial(Unrolled, 1e-5)), scanned(library))
    finds(scanned(library), of(partial(Unrolled, 1e-6)), ("forward", "blocks.1.norm"), steps=1)


class Layer(nnx.Module):
    def __init__(self, function):
        self.function, self.rngs = function, nnx.Rngs(1)

    def __call__(self, x):
        return self.function(self, x)


def around(function, **changes):
    def model():
        first, last = (nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(n)) for n in (0, 1))
        return nnx.Sequential(first, Layer(function), last)

    return of(model, **changes)


def noisy(keys):
    def function(layer, x):
        first, second = keys(layer.rngs)
        return x * jax.random.bernoulli(first, 0.5, x.shape) + jax.random.normal(second, x.shape)

    return around(function)


def test_random_numbers_are_shared_but_no_misuse_of_a_key_is_hidden():
    base = noisy(lambda rngs: (rngs(), rngs()))
    quiet(base, noisy(lambda rngs: jax.random.split(rngs())))
    finds(base, noisy(lambda rngs: (rngs(),) * 2), ("forward", "layers.1"))
    finds(noisy(lambda rngs: (rngs(),) * 2), base, ("forward", "layers.1"))
    finds(base, noisy(lambda rngs: jax.random.split(rngs.default.key[...])), ("state", None))
    fixed = [noisy(lambda _, n=n: jax.random.split(jax.random.key(n))) for n in (0, 1)]
    finds(*fixed, ("forward", "layers.1"))


def test_the_keys_of_rows_under_vmap():
    def by_row(keys, mapped=jax.vmap):
        def drop(row):
            return row[0] * jax.random.bernoulli(row[1], 0.5, row[0].shape)

        return around(lambda layer, x: mapped(drop)((x, keys(layer.rngs()))))

    base = by_row(partial(jax.random.split, num=4))
    finds(base, by_row(lambda key: jnp.stack([key] * 4)), ("forward", "layers.1"), steps=1)
    quiet(
        base, by_row(partial(jax.random.split, num=4), lambda f: partial(jax.lax.map, f)), steps=1
    )


def test_linens_streams_are_split_as_the_model_says():
    class Drops(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dropout(0.5, deterministic=False, rng_collection="noise")(x)

    def by_row(is_split):
        options = {"variable_axes": {}, "split_rngs": {"params": True, "noise": is_split}}
        return of(lambda: (linen.vmap(Drops, **options)(), {}), loss=None, optimizer=None)

    assert twinrun.compare(by_row(True), by_row(False), steps=1).verdict == "diverged"


def test_constants_in_bfloat16():
    def narrow(function):
        return twinrun.Case.from_function(function, jnp.linspace(-2, 2, 40, dtype=jnp.bfloat16))

    quiet(narrow(lambda x: x / 8**0.5), lambda x: x * 8**-0.5)
    finds(narrow(lambda x: x * 0.35), lambda x: x * 0.353, ("forward", ""))
    finds(narrow(lambda x: x / 8), lambda x: x / 63**0.5, ("forward", ""))
    finds(narrow(jax.nn.gelu), partial(jax.nn.gelu, approximate=False), ("forward", ""))


def test_sown_values_and_equinoxs_cache_of_rotary_tables():
    def sows(factor):
        return around(lambda layer, x: layer.sow(nnx.Intermediate, "aux", factor * x.sum()) * x)

    class Rotates(eqx.Module):
        rope: eqx.nn.RotaryPositionalEmbedding

        def __call__(self, x):
            return jax.vmap(self.rope)(x)

    def rotates(base):
        return of(
            lambda: Rotates(eqx.nn.RotaryPositionalEmbedding(WIDTH, base)),
            loss=None,
            optimizer=None,
        )

    finds(sows(1), sows(2), ("state", "layers.1"), steps=1)
    finds(rotates(1e4), rotates(5e5), ("forward", "rope"), steps=1)


def test_what_an_optimizer_has_yet_to_do_is_not_vouched_for():
    def by(optimizer):
        return around(lambda _, x: x, optimizer=lambda _: optimizer)

    adam = optax.adam(0.1)
    undecided(by(adam), by(optax.chain(optax.clip(1e3), adam)), "clipping or skipping")
    undecided(*(by(optax.MultiSteps(each, 4)) for each in (adam, optax.adamw(0.1))), "more steps")


def test_loops_and_branches():
    def flows(limit):
        def function(_, x):
            steps = jax.vmap(partial(jax.lax.while_loop, lambda n: n < limit, lambda n: n + 1))
            x = x * steps(jnp.arange(4.0))[:, None, None]
            return jax.lax.cond(x.sum() > 0, jnp.tanh, jnp.sin, x)

        return around(function)

    quiet(flows(2), "float64", steps=1)
    finds(flows(2), flows(1), ("forward", "layers.1"), steps=1)


@pytest.mark.parametrize(
    "function",
    [lambda x: jnp.floor(jnp.round(x * 7) / 49 * 49), lambda x: (x + 1.5 * 2**23) - 1.5 * 2**23],
    ids=["a division made a product", "rounding by a large sum"],
)
def test_jit_names_the_guilty_pass(function):
    rounds = around(lambda _, x: x + jax.lax.stop_gradient(function(x)))
    (finding,) = finds(rounds, "jit", ("forward", "layers.1"), steps=1).findings
    assert finding.passes == ("algsimp",)
    quiet(rounds, "jit,off=algsimp", steps=1)


def test_jit_bakes_in_what_python_draws():
    report = twinrun.compare(around(lambda _, x: x * np.random.rand(WIDTH)), "jit", steps=2)
    assert (report.findings[0].step, "traces once" in str(report)) == (1, True)


def test_a_cached_trace_does_not_serve_the_other_side():
    factors = []
    scaled = jax.jit(lambda x: x * factors[-1])

    def by(factor):
        return around(lambda _, x: factors.append(factor) or scaled(x))

    finds(by(1), by(2), ("forward", "layers.1"), steps=1)


def test_schedules_that_have_yet_to_part_do_not_agree():
    def until(step):
        rate = optax.piecewise_constant_schedule(1e-2, {step: 0.1})
        return around(lambda _, x: x, optimizer=partial(adamw, learning_rate=rate))

    quiet(until(100), until(100))
    undecided(until(100), until(200), "scheduler")


def test_a_resume_that_loses_the_optimizers_state():
    def save(folder, model, optimizers):
        np.savez(folder / "weights.npz", *jax.tree.leaves(nnx.state(model, nnx.Param)))

    def load(folder, model, optimizers):
        tree = jax.tree.structure(nnx.state(model, nnx.Param))
        nnx.update(model, jax.tree.unflatten(tree, np.load(folder / "weights.npz").values()))

    report = finds(around(lambda _, x: x, save=save, load=load), "resume:1", ("state", None))
    assert "was not restored" in str(report)


def test_a_failure_has_its_place():
    plain = around(lambda _, x: x)
    assert finds(plain, around(lambda _, x: x @ x), ("forward", "layers.1")).findings[0].exception
    undecided(plain, around(lambda _, x: x if x.sum() > 0 else -x), "lax.cond")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"step": lambda model, batch, optimizers: None}, "has no step"),
        ({"optimizer": lambda params: optax.adam}, "transformation of Optax's"),
        ({"model": lambda: linen.Dense(3)}, "module, variables"),
        ({"loss": lambda output, target: output}, "not one number"),
    ],
)
def test_a_wrong_case_is_explained(changes, words):
    with pytest.raises(twinrun.UsageError, match=words):
        twinrun.compare(replace(around(lambda _, x: x), **changes), "repeat")
