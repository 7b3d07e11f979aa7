"""Hand-written Triton kernels against plain PyTorch."""

from dataclasses import replace

import pytest
import torch
from helpers import Apply, case, finds, fn, inference, quiet, seq
from test_cases import on_gpu
from torch import nn
from torch.nn import functional as F

import twinrun

pytestmark = pytest.mark.gpu
pytest.importorskip("triton", reason="needs Triton")
from triton_kernels import Silu, product, rms_norm  # noqa: E402


def around(layer, dtype=torch.float32):
    def model():
        return seq(a=nn.Linear(64, 300), own=layer(), b=nn.Linear(300, 4)).to(dtype)

    return on_gpu(inference(model=model, batch=lambda step: (torch.randn(256, 64).to(dtype), None)))


@pytest.mark.parametrize(("dtype", "wrong"), [(torch.float32, 2e-5), (torch.bfloat16, 0.2)])
def test_a_kernel_that_works_in_float32_is_no_other_formula(dtype, wrong):
    def normed(norm, eps):
        def forward(self, x):
            return norm(x, self.gains, eps)

        return around(lambda: Apply(forward, gains=nn.Parameter(torch.rand(300) + 0.5)), dtype)

    plain = normed(lambda x, gains, eps: F.rms_norm(x, (300,), gains, eps), 1e-5)
    assert "the same mathematics" not in quiet(plain, normed(rms_norm, 1e-5)).reason
    quiet(normed(rms_norm, 1e-5), plain)
    finds(plain, normed(rms_norm, wrong), ("forward", "own"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_kernel_that_refuses_float64(dtype):
    a, b = (torch.randn(shape, device="cuda", dtype=dtype) for shape in ((32, 256), (256, 32)))
    plain = twinrun.Case.from_function(torch.matmul, a, b, backward=False)
    quiet(plain, product)
    assert twinrun.compare(plain, lambda a, b: product(a, b, 32)).verdict == "diverged"


def test_a_kernel_in_training():
    def training(activation):
        base = around(lambda: fn(activation))
        return replace(
            case(),
            model=base.model,
            batch=lambda step: (base.batch(step)[0], torch.randint(4, (256,)).cuda()),
        )

    right, wrong = (training(lambda x, k=k: Silu.apply(x, k)) for k in (1.0, 1.001))
    quiet(training(F.silu), right)
    quiet(right, "autocast")
    quiet(right, "finite-differences", steps=1)
    finds(training(F.silu), wrong, ("backward", "own"))
