"""The short ways give the answers of the long ones, and are taken."""

import gc
import itertools
import os
import re
import subprocess
import sys
import tempfile
import weakref
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import (
    Apply,
    case,
    edited,
    finds,
    fn,
    quiet,
    scale_gradient,
    seq,
    setting,
    split_matmuls,
    undecided,
    wrap,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from torch import nn

import twinrun
from twinrun._backends.torch import arrays, trees
from twinrun._backends.torch.relaid import Relaid
from twinrun._errors import NoRoom
from twinrun._judge import patterns, spreading, update
from twinrun._judge.distance import distance
from twinrun._judge.stored import beyond_rounding, how_far_beyond
from twinrun._trace.spill import recycling
from twinrun._trace.store import Store

TYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
PAIRS = [(own, own) for own in TYPES] + [(np.float32, np.float64), (ml_dtypes.bfloat16, np.float32)]
ODD = [np.nan, np.inf, -np.inf, 0.0, -0.0, 5e-324, 1e-160, 1e-40, 6e-8, 7e3, -1e9, -3.4e38, 1e300]


@contextmanager
def compiled(on):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spreading, "_WORTH_LOADING", 0 if on else np.inf)
        patch.setattr(spreading, "_FOR_A_THREAD", spreading.BLOCK)
        yield


def both_ways(function, *args):
    for on in (True, False):
        with compiled(on):
            yield function(*args)


@st.composite
def pairs(draw, types=PAIRS):
    """Up to three blocks, of any scale, with some odd values on one side or on both."""
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    size = draw(st.sampled_from([1, 7, 100, spreading.BLOCK, 2 * spreading.BLOCK + 5]))
    theirs = random.normal(size=size) * draw(st.sampled_from([1, 1e-6, 1e-42, 1e-200, 1e200]))
    own = theirs * (1 + draw(st.sampled_from([0, 1e-7, 1e-2])) * random.normal(size=size))
    for value in draw(st.lists(st.sampled_from(ODD), max_size=4)):
        at = draw(st.integers(0, size - 1))
        for array in draw(st.sampled_from([[own], [theirs], [own, theirs]])):
            array[at] = value
    kinds = draw(st.sampled_from(types))
    with np.errstate(all="ignore"):
        return own.astype(kinds[0]), theirs.astype(kinds[1])


@given(pairs())
def test_the_compiled_distance_is_the_plain_one(pair):
    fused, plain = both_ways(distance, *pair)
    assert (fused.misplaced, fused.error.peak, fused.size.peak) == (
        plain.misplaced,
        plain.error.peak,
        plain.size.peak,
    )
    for own, theirs in ((fused.error, plain.error), (fused.size, plain.size)):
        assert own.rms == pytest.approx(theirs.rms, rel=1e-12, abs=1e-320)


@given(pairs())
def test_the_compiled_count_of_stored_differences_is_the_plain_one(pair):
    (fused, apart), (plain, expected) = both_ways(how_far_beyond, *pair)
    assert (fused, bool(apart)) == (plain, bool(expected))
    if apart:
        assert apart.error.peak == pytest.approx(expected.error.peak, rel=1e-7, abs=0)
        assert apart.error.rms == pytest.approx(expected.error.rms, rel=1e-5, abs=1e-320)


@given(pairs(PAIRS[:1]), st.sampled_from([1e-45, 3e-45, 1e-38]))
def test_float32_is_counted_without_a_cast_as_with_one(pair, tiny):
    candidate, reference = (np.resize(array, 3 * spreading.BLOCK + 1) for array in pair)
    candidate[-9:-1], reference[-9:-1] = tiny * np.arange(8), tiny
    with compiled(False):
        assert how_far_beyond(candidate, reference)[0] == beyond_rounding(candidate, reference)


def test_diff_of_float32_files_imports_nothing_slow(tmp_path):
    values = np.random.default_rng(0).random(1 << 20, np.float32)
    for name, array in (("a", values), ("b", values * np.float32(1.001) + 1e-4)):
        save_file({"weight": array}, tmp_path / f"{name}.safetensors")
    command = [sys.executable, "-X", "importtime", "-m", "twinrun", "diff", *tmp_path.iterdir()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert not re.search(r"\| +(torch|numba|ml_dtypes)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("dtype", TYPES[:4])
def test_the_compiled_count_tells_neighbours_at_the_edges_of_a_type(dtype):
    info, word = ml_dtypes.finfo(dtype), f"u{np.dtype(dtype).itemsize}"
    edges = np.array([0, info.smallest_normal, 1, 1.5, info.max, np.inf], dtype)
    steps = np.arange(-3, 4).astype(word)
    counts = set()
    for around in np.concatenate([edges, -edges]).view(word)[:, None] + steps:
        for own, theirs in itertools.product(around.view(dtype).reshape(-1, 1), repeat=2):
            fused, plain = both_ways(beyond_rounding, own.repeat(70), theirs.repeat(70))
            assert fused == plain, (own, theirs)
            counts.add(fused)
    assert counts == {0, 70}


@given(pairs(PAIRS[:1]), st.booleans())
def test_the_compiled_units_of_an_update_are_the_plain_ones(pair, as_excess):
    arrays, terms = (*pair, pair[1][::-1], pair[1]), (2.0**-24, 2.0**-22, 1e-38)
    fused, plain = both_ways(update._worst, arrays, terms, as_excess)
    assert fused == pytest.approx(plain, rel=1e-9, abs=0)


EVERY_HALF = """
import ml_dtypes, numpy as np
from twinrun._judge import spreading
for dtype in (np.float16, ml_dtypes.bfloat16):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    own = spreading._readable(values)
    found = spreading.loops().norms(own, spreading._readable(np.ones(1 << 16, dtype)), 1)
    np.testing.assert_array_equal(found[:, 2], abs(values.astype(float) - 1))
"""


@pytest.mark.parametrize("processor", [{}, {"NUMBA_CPU_NAME": "generic"}])
def test_every_16_bit_number_is_read_right(processor):
    subprocess.run([sys.executable, "-c", EVERY_HALF], check=True, env=os.environ | processor)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "twinrun", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "typer" in loaded
    assert not loaded & {"torch", "paddle", "onnx", "numba", "numpy", "psutil", "jinja2"}


def test_a_file_is_not_written_over_while_its_array_is_in_use():
    with recycling():
        loaded = Store(memory=0).keep(np.ones(1 << 20)).load()
        for value in (2, 3):
            assert Store(memory=0).keep(np.full(1 << 20, value)).load().min() == value
        assert (loaded == 1).all()


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda x: 2 * x, "constant factor, 2"),
        (lambda x: x.T, "transpose"),
        (lambda x: x[::-1], "another order"),
        (lambda x: x + (np.arange(1000) == 999)[:, None], "only one row differs: [999, :]"),
    ],
)
def test_patterns_are_found_in_a_large_tensor(change, words):
    theirs = np.random.default_rng(0).normal(size=(1000, 1000))
    assert words in patterns.describe(change(theirs), theirs)


def test_a_rewritten_norm_takes_no_run_of_the_step_in_float64(runs):
    def norm(plain, x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, False, True) + 1e-5).sqrt()

    def model():
        return seq(a=nn.Linear(8, 16), norm=nn.LayerNorm(16, 1e-5, False), b=nn.Linear(16, 4))

    quiet(case(model=model), edited(case(model=model), wrap("norm", norm)), steps=1)
    assert runs == {(0, False): 4}


def growing(step):
    return torch.randn(600 + step, 8), torch.randint(4, (600 + step,))


def from_step_2(wrong):
    return wrap("a.act", lambda plain, x: wrong(plain, x) if len(x) > 601 else plain(x))


@pytest.mark.parametrize(
    "wrong, phase",
    [
        (lambda plain, x: plain(x) * 1.000001, "forward"),
        (lambda plain, x: plain(scale_gradient(x, 1.001)), "backward"),
        (lambda plain, x: plain(x).detach(), "backward"),
        (lambda plain, x: 1 / 0, "forward"),
    ],
)
def test_a_fault_after_equal_steps_is_found_at_its_step(wrong, phase):
    late = edited(case(batch=growing), from_step_2(wrong))
    assert finds(case(batch=growing), late, (phase, "a.act"), steps=4).findings[0].step == 2


def test_a_reference_that_stops_being_finite_after_equal_steps():
    overflowing = edited(case(batch=growing), from_step_2(lambda plain, x: x / 0))
    undecided(overflowing, overflowing, "not finite", steps=4)


def test_a_late_fault_in_place_is_found_though_all_bits_were_equal():
    def reusing(scratch):
        def act(x):
            if scratch is None or len(x) < 602:
                return x.tanh()
            return scratch.setdefault(len(x), torch.empty_like(x)).copy_(x.tanh())

        def model():
            act_layer = fn(act)
            both = lambda self, x: self.act(x) + self.act(2 * x)  # noqa: E731
            return Apply(both, act=act_layer)

        return case(model=model, batch=growing, loss=None, optimizer=None)

    assert twinrun.compare(reusing(None), reusing({}), steps=3).findings[0].step == 2


def test_a_faint_fault_in_a_large_tensor_is_not_dropped_with_its_twin():
    def rows(step):
        return torch.randn(4096, 8), torch.randint(4, (4096,))

    faint = edited(case(batch=rows), setting("b.norm", eps=1.001e-5), split_matmuls)
    quiet(case(batch=rows), edited(case(batch=rows), split_matmuls), steps=1)
    finds(case(batch=rows), faint, ("forward", "b.norm"), steps=1)


def test_a_large_array_may_change_once_it_is_kept():
    store, array, kept = Store(memory=0), np.zeros(3 << 20, np.float32), []
    for value in range(12):
        array[:] = value
        kept += [store.keep(array), store.keep(array[:2000])]
    assert [(own.load().min(), own.load().max()) for own in kept] == [
        (value, value) for value in range(12) for _ in range(2)
    ]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("size", [1 << 12, 1 << 20])
def test_a_full_disk_is_never_read_as_zeros(monkeypatch, size):
    with open("/dev/full", "r+b", buffering=0) as full:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda prefix: full)
        with pytest.raises(NoRoom, match=r"No space left.*\nSet TMPDIR"):
            Store(memory=0).keep(np.ones(size)).load()


def test_a_file_of_an_earlier_check_is_not_written_again(monkeypatch):
    made, plain = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **how: made.append(1) or plain(**how))
    with recycling():
        earlier = Store(memory=0).keep(np.ones(1 << 12))
    with recycling():
        del earlier
        gc.collect()
        Store(memory=0).keep(np.ones(1 << 12))
    assert len(made) == 2


def test_reading_a_models_output_does_not_keep_it_alive():
    output = torch.ones(3)
    alive = weakref.ref(output)
    gc.disable()
    try:
        assert len(trees.leaves({"logits": [output]})) == 1
        del output
        assert alive() is None
    finally:
        gc.enable()


def test_a_channels_last_tensor_is_read_again_after_a_change_that_autograd_misses():
    relaid, array = Relaid(), np.random.default_rng(0).random((2, 8, 64, 64), np.float32)
    made = relaid.made_like(array, torch.empty(array.shape, memory_format=torch.channels_last))
    assert relaid.read(made) is array
    made.data[1, 2, 3, 4] = 7
    assert np.argwhere(relaid.read(made) != array).tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize(
    "shape", [(2, 40, 67, 31), (1, 700, 3, 50), (2, 9, 21, 13, 11), (300, 200)]
)
def test_channels_last_is_read_in_the_usual_order(shape, dtype):
    usual = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    turned = usual.movedim(1, -1).contiguous().movedim(-1, 1) if usual.dim() > 2 else usual.T
    for own in (turned, turned.conj()):
        assert np.array_equal(Relaid().read(own), arrays.to_array(own.contiguous()))
