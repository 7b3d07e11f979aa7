"""Layers under other kernels, with their sizes drawn by Hypothesis. Run it with pytest."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import twinrun
from twinrun import strategies as ts

quick = settings(max_examples=12, deadline=None, derandomize=True, database=None)
kernels = pytest.mark.twinrun("prepacked", "no-onednn")
channels, batch_sizes = st.integers(1, 24), st.integers(1, 9)


def check(layer, inputs, variant):
    twinrun.assert_same(twinrun.Case.from_function(layer, inputs), variant, steps=1)


@kernels
@quick
@given(data=st.data(), batch=batch_sizes, before=channels, after=channels)
def test_convolution(variant, data, batch, before, after):
    torch.manual_seed(0)
    images = data.draw(ts.tensors((batch, before, 12, 12)))
    check(nn.Conv2d(before, after, 3, padding=1), images, variant)


@kernels
@quick
@given(data=st.data(), batch=batch_sizes, before=channels, after=channels)
def test_transposed_convolution(variant, data, batch, before, after):
    torch.manual_seed(0)
    images = data.draw(ts.tensors((batch, before, 12, 12)))
    check(nn.ConvTranspose2d(before, after, 2, stride=2), images, variant)


@kernels
@quick
@given(data=st.data(), batch=batch_sizes, before=channels, after=channels)
def test_linear(variant, data, batch, before, after):
    torch.manual_seed(0)
    rows = data.draw(ts.tensors((batch, 16 * before)))
    case = twinrun.Case.from_function(nn.Linear(16 * before, after), rows, backward=False)
    # In float32 a linear layer uses oneDNN only once it is prepacked.
    reference = "prepacked" if variant == "no-onednn" else None
    twinrun.assert_same(case, variant, reference=reference, steps=1)
