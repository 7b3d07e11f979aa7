"""`Case.from_function`: one operator under a variant, or beside another function."""

import itertools

import numpy as np
import pytest
import torch
from faulty import a_thousandth, with_backward
from helpers import case, finds, quiet, undecided
from torch import nn
from torch.nn import functional as F

import twinrun
from twinrun import UsageError

of = twinrun.Case.from_function
FORWARD, BACKWARD = ("forward", ""), ("backward", "")
_names = itertools.count()


@pytest.fixture
def x():
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x / 2**0.5))


@pytest.mark.parametrize(
    "variant",
    [
        *("repeat", "float64", "bfloat16", "float16", "autocast", "recompute", "forward-only"),
        *("compile:aot_eager", "export", "onnxruntime", "finite-differences"),
    ],
)
def test_a_function_agrees_under_each_variant(variant, x):
    report = quiet(of(lambda a, b: gelu(a @ b), x, x.T.flip(0)), variant)
    assert ("backward" in report.coverage.phases) == (
        variant not in ("forward-only", "onnxruntime")
    )


@pytest.mark.parametrize("variant", ["accumulate:2", "ddp:2", "resume:1", "fused-optimizer"])
def test_what_needs_a_training_does_not_apply(variant, x):
    assert twinrun.compare(of(gelu, x), variant).verdict == "inconclusive"


def test_another_function_is_judged_forward_and_backward(x):
    quiet(of(F.gelu, x), gelu)
    quiet(of(F.gelu, x), of(gelu, x.clone()))
    report = finds(of(gelu, x), lambda x: F.gelu(x, approximate="tanh"), FORWARD)
    assert "forward pass of lambda() (tests/test_functions.py:" in str(report)
    finds(of(gelu, x), with_backward(gelu, a_thousandth), BACKWARD)
    finds(of(gelu, x), lambda x: gelu(x.detach()), BACKWARD)
    quiet(of(gelu, x, backward=False), lambda x: gelu(x.detach()))
    finds(of(gelu, x), lambda x: gelu(x)[:4], FORWARD)
    finds(of(gelu, x), of(gelu, x + 1), ("data", None))


def test_only_the_inputs_that_ask_for_it_get_a_gradient(x):
    def half_right(a, b):
        return a * b.detach()

    finds(of(torch.mul, x, x + 1), half_right, BACKWARD)
    asking = x.clone().requires_grad_()
    quiet(of(torch.mul, asking, x + 1), half_right)
    assert asking.grad is None
    statistics = torch.zeros(16), torch.ones(16)
    report = quiet(of(F.batch_norm, x, *statistics, None, None, True), "float64")
    assert "no derivative for input 1, 2" in str(report) and "backward" in report.coverage.phases
    assert not statistics[0].any()


def softmax(a):
    return np.exp(a) / np.exp(a).sum(1, keepdims=True)


@pytest.mark.parametrize(
    "other",
    [
        softmax,
        lambda a: softmax(a.astype(np.float32)),
        lambda a: softmax(a.astype(np.float64)).astype(np.float32),
        lambda a: softmax(np.asarray(a)),
        lambda a: torch.from_numpy(softmax(a.detach().numpy())),
    ],
)
def test_a_numpy_function_may_be_on_either_side(other, x):
    assert "NumPy" in str(quiet(of(F.softmax, x, 1), of(other, x)))
    quiet(of(other, x), of(F.softmax, x, 1))
    finds(of(lambda a: F.softmax(a * 1.0001, 1), x), other, FORWARD)


def test_arrays_are_inputs_too(x):
    quiet(of(softmax, x.double().numpy()), lambda a: torch.softmax(a, 1))
    quiet(of(softmax, x.numpy()), of(F.softmax, x.bfloat16(), 1))
    quiet(of(torch.tanh, x.numpy()[::-1]), np.tanh)
    finds(of(lambda a: a.var(1), x.numpy()), lambda a: torch.var(a, 1), FORWARD)
    quiet(of(torch.argmax, x), np.argmax)


@pytest.mark.parametrize("seed", range(8))
def test_a_reference_that_adds_in_float64_excuses_cancellation(seed):
    terms = torch.randn(5, generator=torch.Generator().manual_seed(seed))
    terms[-1] -= terms.sum() * 0.999
    quiet(of(lambda a: np.sum(a, dtype=np.float64), terms), torch.sum, steps=1)


def test_a_faulty_kernel_is_found_when_it_is_the_reference(x):
    def kernel(a):
        return a.tanh() * (1.002 if a.dtype == torch.float32 else 1)

    for candidate in ("float64", torch.tanh, np.tanh):
        assert "the case itself" in str(finds(of(kernel, x), candidate, FORWARD))

    def naive(a):
        return (a * a).mean(1) - a.mean(1) ** 2

    quiet(of(naive, x + 100), lambda a: a.var(1, correction=0))


def test_outputs_are_chosen_by_position_or_name(x):
    def other_ties(a):
        return a.amax(1), a.shape[1] - 1 - a.flip(1).argmax(1)

    tied = x.round()
    finds(of(lambda a: a.max(1), tied, backward=False), other_ties, FORWARD)
    quiet(of(lambda a: a.max(1), tied, outputs=0, backward=False), other_ties)
    quiet(of(lambda a: a.max(1), x, outputs="values"), lambda a: a.amax(1))
    quiet(of(lambda a: {"a": a.sin(), "b": a.cos()}, x, outputs=["b"]), torch.cos)
    finds(of(lambda a: a.max(1), x), lambda a: a.amax(1), FORWARD)
    undecided(of(lambda a: a.amax(1), x), lambda a: a.max(1), "Choose among them")
    with pytest.raises(UsageError, match="Did you mean 'values'"):
        twinrun.compare(of(lambda a: a.max(1), x, outputs="value"), "repeat")


def test_the_gradients_of_two_outputs_are_told_apart(x):
    def crossed(a):
        return (
            a.sin().detach() + a.cos() - a.cos().detach(),
            a.cos().detach() + a.sin() - a.sin().detach(),
        )

    assert BACKWARD in [
        (f.phase, f.where)
        for f in twinrun.compare(of(lambda a: (a.sin(), a.cos()), x), crossed).findings
    ]


def add_into(a, b):
    a.add_(b)


def test_an_operator_may_work_in_place(x):
    before = x.clone()
    for own in (torch.Tensor.add_, add_into):
        for other in ("float64", "compile:aot_eager", torch.add, lambda a, b: np.add(a, b, out=a)):
            assert "in place" in str(quiet(of(own, x, x.flip(0)), other))
    finds(of(add_into, x, x.flip(0)), lambda a, b: None, FORWARD)
    assert torch.equal(x, before)


def test_an_input_that_is_spoilt_is_a_finding(x):
    def spoils(a):
        result = a + 1
        a.data.view(-1)[5] = 0
        return result

    assert "after the call" in str(finds(of(lambda a: a + 1, x), spoils, FORWARD))


@pytest.mark.parametrize(
    "view", [lambda x: x[:, ::2], lambda x: x[1:], lambda x: x[0].expand(3, 16)]
)
def test_an_input_keeps_its_layout(view, x):
    seen = []

    def notes(a):
        seen.append((a.dtype, a.stride(), a.storage_offset()))
        return a.sin()

    given = view(x)
    quiet(of(notes, given), "repeat")
    assert {*seen} == {(torch.float32, given.stride(), given.storage_offset())}
    ignores = lambda a: a.as_strided(a.shape, [1] * a.ndim, 0).sin()  # noqa: E731
    assert twinrun.compare(of(torch.sin, given), ignores).verdict == "diverged"


def test_a_pinned_input_is_left_as_it_is(x):
    def scaled(a, scale):
        assert scale.dtype in (torch.float32, torch.float64) and scale.device.type == "cpu"
        return a * scale.sum().to(a)

    quiet(of(scaled, x, torch.ones(3), pinned=1), "bfloat16")
    finds(of(scaled, x, torch.ones(3)), "bfloat16", FORWARD)


def packed(a, lengths):
    return nn.utils.rnn.pack_padded_sequence(a, lengths, batch_first=True).data


def test_a_packed_sequence_is_not_held_to_its_fake_kernel(x):
    base = of(packed, x, torch.arange(8, 0, -1), pinned=1)
    quiet(base, "float64")
    finds(base, lambda a, lengths: packed(a * 1.001, lengths), FORWARD)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_gradients_inputs_and_outputs(x):
    rows = torch.tensor([1, 3, 3])
    sparse = of(lambda i, weight: F.embedding(i, weight, sparse=True), rows, x)
    quiet(sparse, F.embedding)
    finds(sparse, lambda i, weight: F.embedding(i, weight, 3, sparse=True), BACKWARD)
    for matrix in (x.relu().to_sparse(), x.relu().to_sparse_csr()):
        quiet(of(torch.sparse.mm, matrix, x.T), "float64")
        quiet(of(torch.sparse.mm, matrix, x.T), "finite-differences")
    product = of(torch.sparse.mm, x.relu().to_sparse(), x.T)
    finds(product, lambda a, b: a.detach().to_dense() @ b, BACKWARD)
    quiet(of(lambda a: a.to_sparse() * 2, x), lambda a: a * 2)


def test_complex_numbers(x):
    z = torch.complex(x, x.flip(0))
    quiet(of(torch.fft.fft, z), "float64")
    quiet(of(torch.fft.fft, z), np.fft.fft)
    quiet(of(torch.fft.rfft, x), lambda a: torch.fft.fft(a)[:, :9])
    finds(of(lambda z: z * z, z), lambda z: z * z.conj(), FORWARD)
    finds(of(lambda z: z * z, z), with_backward(torch.square, lambda _, z, g: 2 * z * g), BACKWARD)


def custom(function, fake):
    @torch.library.custom_op(f"tests::declared{next(_names)}", mutates_args=())
    def operator(a: torch.Tensor) -> torch.Tensor:
        return function(a)

    if fake:
        operator.register_fake(fake)
    return operator


def test_results_are_compared_with_what_the_fake_kernel_declares(x):
    def total(a):
        return a.sum(1)

    quiet(of(custom(total, lambda a: a.new_empty(a.shape[0])), x), "bfloat16")
    wrong_shape = custom(total, lambda a: a.new_empty(a.shape[1]))
    report = finds(of(total, x, backward=False), lambda a: wrong_shape(a) + 0, FORWARD)
    assert "has shape [8], and its fake kernel declares [16]" in str(report)
    always_float = of(custom(total, lambda a: torch.empty(a.shape[0])), x)
    quiet(always_float, "repeat")
    assert "is bfloat16, and its fake kernel declares float32" in str(
        finds(always_float, "bfloat16", FORWARD)
    )
    assert "no fake kernel" in str(quiet(of(custom(total, None), x), "repeat"))
    quiet(of(lambda a: a.relu().nonzero(), x), "repeat")


def test_a_module_keeps_its_paths_and_its_state(x):
    layers = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8))
    other = nn.Sequential(layers[0], nn.BatchNorm1d(8, eps=1e-3))
    finds(of(layers, x), other, ("forward", "1"))
    quiet(of(lambda a: layers(a), x), "repeat")
    assert layers[0].weight.grad is None and not layers[1].running_mean.any()


def test_a_case_file_may_hold_one(write, cli):
    text = "import torch, twinrun\ncase = twinrun.Case.from_function(torch.tanh, torch.randn(9))"
    done = cli("check", write("op.py", start=text), "--against", "finite-differences")
    assert done.returncode == 0 and "9 elements" in done.stdout


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda x: of(x), "Pass the function itself"),
        (lambda x: of(gelu, x, outputs=[]), "positions or names"),
        (lambda x: of(gelu, x, pinned=1), "among the 1 inputs"),
        (lambda x: of(gelu, x, backward="no"), "True or False"),
        (lambda x: twinrun.compare(of(gelu, x.to("meta")), "repeat"), "meta device"),
        (lambda x: twinrun.compare(of(gelu, x), case()), "Only one of the two"),
        (lambda x: twinrun.compare(case(), gelu), "Case.from_function"),
    ],
)
def test_wrong_usage_is_explained(make, words, x):
    with pytest.raises(UsageError, match=words):
        make(x)


def test_a_function_that_fails_or_gives_nothing_does_not_agree(x):
    undecided(of(lambda a: a.view(3), x), "repeat", "is invalid for input")
    undecided(of(lambda a: np.reshape(a, 3), x.numpy()), "repeat", "cannot reshape")
    undecided(of(lambda a: None, x), "repeat", "returned None")
    undecided(of(gelu, x), gelu, "nothing was compared", ignore="*")


def test_large_results_hide_no_fault_among_the_small():
    sweep = of(torch.exp, torch.linspace(-5, 40, 100))
    finds(sweep, lambda x: x.clamp(min=0).exp(), FORWARD)
    quiet(sweep, lambda x: (x / 2).exp() ** 2)
    quiet(sweep, lambda x: x.expm1() + 1)


def test_a_candidate_must_work_in_the_same_place(x):
    pair = of(lambda a, b: a.add_(b), x, x.flip(0))
    finds(pair, lambda a, b: b.add_(a), FORWARD)
    quiet(pair, lambda a, b: a.sub_(-b))


def test_a_backward_pass_must_not_overwrite_an_input(x):
    square = with_backward(torch.square, lambda right, x, gradient: x.mul_(2) * gradient)
    assert "overwrites input 0" in str(finds(of(torch.square, x), square, BACKWARD))


def test_duplicates_in_a_sparse_input_reach_the_function():
    twice = torch.sparse_coo_tensor([[0, 0, 1]], [1.0, 2, 3], (3,), check_invariants=True)
    squares = of(lambda s: s.to_dense().square().sum(), twice, backward=False)
    finds(squares, lambda s: s._values().square().sum(), FORWARD)
    quiet(of(lambda s: s.to_dense().square(), twice), "finite-differences")


def test_pytorch_code_that_fails_is_not_tried_on_arrays(x):
    flipped = of(lambda x: x.flip(0), x)
    assert "step must be greater" in str(finds(flipped, lambda x: x[::-1], FORWARD))
    quiet(flipped, lambda x: x[::-1].astype(np.float64))
    quiet(flipped, lambda x: x.copy()[::-1])


def test_a_fake_kernel_that_fails_or_declares_other_strides_is_a_finding(x):
    failing = custom(torch.sin, lambda x: x.new_empty(x.shape[5]))
    assert "fails where the real one runs" in str(finds(of(failing, x), "repeat", FORWARD))
    turned = custom(torch.sin, lambda x: x.new_empty(x.shape[::-1]).T)
    assert "has strides [16, 1]" in str(finds(of(turned, x), "repeat", FORWARD))


def test_a_zero_that_a_narrow_kernel_misses_by_its_own_rounding_is_no_fault():
    quiet(of(lambda x: F.layer_norm(x, (1,)), torch.tensor([1.541])), "bfloat16")


def product(factor):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient @ weight, factor * torch.einsum("bo,bi->oi", gradient, x)

    return Product.apply


def test_the_gradients_of_weights_that_a_function_closes_over_are_compared():
    layer, x = nn.Linear(8, 4, bias=False), torch.randn(6, 8)
    own, right, wrong = layer.weight.detach().clone().requires_grad_(), product(1), product(1.001)
    plain = of(lambda x: layer(x), x)
    for weight in (layer.weight, own):
        quiet(plain, lambda x, w=weight: right(x, w))
        report = finds(plain, lambda x, w=weight: wrong(x, w), BACKWARD)
        assert "layer_weight" in str(report)
    finds(of(lambda x: wrong(x, own), x), "finite-differences", BACKWARD)
    for variant in (
        "finite-differences",
        "bfloat16",
        "float64",
        "compile:aot_eager",
        "onnxruntime",
    ):
        quiet(plain, variant, steps=1)
    quiet(plain, "bfloat16+compile:aot_eager", steps=1)
    quiet(of(lambda x: right(x, own), x), "compile:aot_eager", steps=1)
    assert layer.weight.grad is None and layer.weight.dtype == torch.float32

    turned = own.detach().T.contiguous()
    quiet(plain, lambda x: x @ turned)
    turned.requires_grad_()
    undecided(plain, lambda x: x @ turned, "closes over weights")
    quiet(plain, lambda x: x @ turned, ignore=["closure-gradients"])


def test_a_backward_pass_must_not_overwrite_its_incoming_gradient(x):
    twice = with_backward(lambda x: 2 * x, lambda right, x, gradient: gradient.mul_(2))
    report = finds(of(lambda x: 2 * x, x), twice, BACKWARD)
    assert "overwrites the gradient of its output" in str(report)


def test_a_kernel_must_not_write_into_the_gaps_of_an_input():
    def careless(x):
        x.detach().as_strided((1,), (1,), 1).data.fill_(1)
        return x.sin()

    report = finds(of(torch.sin, torch.randn(16)[::2]), careless, ("forward", ""))
    assert "writes outside input 0" in str(report)
