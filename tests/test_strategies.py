"""`twinrun.strategies`."""

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

import twinrun
from twinrun import strategies as ts

SEARCH = settings(max_examples=500, phases=[Phase.generate])


@pytest.mark.parametrize(
    "wanted",
    [
        lambda t: t.numel() == 0,
        lambda t: t.ndim == 0,
        lambda t: t.ndim > 1 and 1 in t.shape,
        lambda t: t.numel() > 1 and t.stride(-1) == 2,
        lambda t: t.numel() > 1 and t.stride(0) == 0,
        lambda t: t.storage_offset() > 0,
        lambda t: t.ndim == 2 and not t.is_contiguous() and t.T.is_contiguous(),
        lambda t: (
            t.ndim == 4
            and not t.is_contiguous()
            and t.is_contiguous(memory_format=torch.channels_last)
        ),
        lambda t: t.numel() > 9 and bool((t == 0).any()),
    ],
)
def test_each_awkward_kind_is_drawn(wanted):
    assert wanted(find(ts.tensors(), wanted, settings=SEARCH))


@given(st.data(), ts.shapes(min_dims=1, max_dims=5, max_side=4), ts.dtypes("float", "integer"))
def test_a_tensor_has_the_shape_type_and_bounds_that_were_asked_for(data, shape, dtype):
    low, high = data.draw(st.sampled_from([(0.1, 3.3), (1.1, None), (None, 100.3)]))
    made = data.draw(ts.tensors(shape, dtype=dtype, low=low, high=high, device=ts.devices()))
    assert (made.shape, made.dtype) == (shape, dtype)
    values = made.cpu().double()
    assert (values >= (low or -999)).all() and (values <= (high or 999)).all()


@given(ts.tensors(dtype=ts.dtypes("complex", "bool")))
def test_other_kinds_are_drawn(tensor):
    assert tensor.is_complex() or tensor.dtype is torch.bool


def test_variants_are_those_that_can_run_here():
    drawn = {find(ts.variants("tf32", "device:xla", "float64"), lambda _: True)}
    assert drawn == ({"tf32"} if torch.cuda.is_available() else {"float64"})
    with pytest.raises(InvalidArgument, match="finds no xla device"):
        ts.variants("device:xla")
    with pytest.raises(twinrun.UsageError, match="Did you mean"):
        ts.variants("flaot64")


@pytest.mark.parametrize(
    "make",
    [
        lambda: ts.shapes(min_dims=3, max_dims=2),
        lambda: ts.dtypes("half"),
        lambda: ts.tensors(layout="nhwc"),
        lambda: ts.tensors(low=2, high=1),
    ],
)
def test_wrong_arguments_are_refused(make):
    with pytest.raises(InvalidArgument):
        make()


def test_a_failure_shrinks_to_a_small_input():
    def forgets_the_tail(x):
        return x[: max(len(x) // 4 * 4, min(len(x), 4))].sum(0)

    seen = []

    @given(ts.tensors(ts.shapes(min_dims=1, max_dims=3, max_side=40)))
    def check(x):
        seen.append(x)
        case = twinrun.Case.from_function(lambda x: x.sum(0), x, backward=False)
        twinrun.assert_same(case, forgets_the_tail, steps=1)

    with pytest.raises(twinrun.Disagreement):
        check()
    assert seen[-1].shape == (5,) and seen[-1].is_contiguous()
