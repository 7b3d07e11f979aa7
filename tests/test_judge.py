import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from twinrun._judge import limits
from twinrun._judge.distance import distance
from twinrun._judge.ruling import Context, Outcome, Sample, judge
from twinrun._judge.update import judge_update
from twinrun._trace.store import Store

SEEDS = st.integers(0, 2**32 - 1)
SCALES = st.integers(-25, 3).map(lambda power: 10.0**power)
ORDINARY = arrays(np.float32, 20, elements=st.floats(-1000, 1000, width=32))


def exact(seed, scale=1.0, size=500):
    return np.random.default_rng(seed).standard_normal(size) * scale


def single(values):
    return values.astype(np.float32)


@given(ORDINARY, ORDINARY)
def test_distance_is_the_plain_formula(a, b):
    error, found = a.astype(np.float64) - b, distance(a, b)
    assert found.error.peak == np.abs(error).max() and not found.misplaced
    assert found.error.rms == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-12, abs=0)


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_distance_over_many_blocks_of_huge_or_tiny_values(scale):
    values = np.linspace(0, 1, 100_000) * scale
    assert distance(values * 1.5, values).relative == pytest.approx(0.5)


@given(ORDINARY, st.sampled_from([np.nan, np.inf, -np.inf, np.finfo(np.float32).min]))
def test_special_values_must_be_in_the_same_places(values, special):
    marked = values.copy()
    marked[3] = special
    assert distance(marked, values).misplaced == distance(values, marked).misplaced == 1
    same = distance(marked, marked)
    assert not same.misplaced and not same.error.peak and same.size.peak <= 1000


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_mask_does_not_hide_an_error(mask):
    wide = exact(0)
    wrong = wide * 1.0001
    wide[::2] = wrong[::2] = mask
    ruling = judge(Sample(single(wide), single(wrong), wide, wrong), Context())
    assert ruling.outcome is Outcome.FORMULA


@given(SEEDS, SCALES)
def test_the_ruling_does_not_depend_on_scale(seed, scale):
    wide = exact(seed, scale)
    noisy, wrong = wide * (1 + 2 * limits.FLOAT32 * exact(seed + 1)), wide * (1 + 1e-8)

    def outcome(candidate, wide_candidate):
        return judge(
            Sample(single(wide), single(candidate), wide, wide_candidate), Context()
        ).outcome

    assert outcome(noisy, wide) is Outcome.ROUNDING
    assert outcome(wrong, wrong) is Outcome.FORMULA
    assert outcome(wide * 1.0001, wide) is Outcome.KERNEL
    assert outcome(noisy, None) is Outcome.UNDECIDED


def test_only_long_sums_get_more_room():
    wide = exact(0)
    sample = Sample(single(wide), single(wide * (1 + 300 * limits.FLOAT32)), wide, wide)
    assert judge(sample, Context(terms=16)).outcome is Outcome.KERNEL
    assert judge(sample, Context(terms=4096)).outcome is Outcome.LONG_SUM


def test_an_implausible_floor_excuses_nothing():
    wide = exact(0)
    sample = Sample(single(wide), single(wide * 1.4), exact(1), exact(1) + 0.4 * wide)
    assert judge(sample, Context()).outcome is Outcome.FORMULA


def test_an_update_that_skips_one_element_is_wrong_in_bfloat16():
    before = exact(0).astype(ml_dtypes.bfloat16)
    wide = before.astype(np.float64) * 0.5
    after = wide.astype(ml_dtypes.bfloat16)
    skipped = after.copy()
    largest = np.abs(wide).argmax()
    skipped[largest] = before[largest]
    context = Context(precision=limits.UNITS["bfloat16"])
    assert (
        judge_update(Sample(after, after, wide, wide), before, context).outcome is Outcome.ROUNDING
    )
    assert (
        judge_update(Sample(after, skipped, wide, wide), before, context).outcome is Outcome.KERNEL
    )


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64, np.bool_])
def test_arrays_come_back_from_disk(dtype):
    values = exact(0, size=(100, 90)).astype(dtype).T
    back = Store(memory=0).keep(values).load()
    assert back.dtype == values.dtype and np.array_equal(back, values)
