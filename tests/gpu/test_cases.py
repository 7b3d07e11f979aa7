"""Cases on a GPU. `make test-gpu` runs these on a real one, or else on the stand-in."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    Apply,
    case,
    edited,
    finds,
    fn,
    inference,
    places,
    quiet,
    seq,
    split_matmuls,
    undecided,
    wrap,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import twinrun
from twinrun._backends.torch import devices, draws, on_device
from twinrun._compare.lockstep import entries
from twinrun._judge.distance import distance
from twinrun._trace.store import Store, digest

pytestmark = pytest.mark.gpu
ON_STAND_IN = "STANDIN_CUDA" in os.environ


def on_gpu(base):
    def batch(step):
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, base.batch(step))

    return replace(base, model=lambda: base.model().cuda(), batch=batch)


def around(layer, *shape):
    """A training case on the CPU whose first module is `layer()`."""

    def model():
        first = layer()
        with torch.random.fork_rng(devices=[]):
            width = first(torch.zeros(shape))[0].numel()
        return seq(first=first, flat=nn.Flatten(), head=nn.Linear(width, 4))

    return case(model=model, batch=lambda step: (torch.randn(shape), torch.randint(4, shape[:1])))


def off_by(factor):
    """A fault of one narrow kernel, which float64 does not share."""

    def forward(plain, *args, **kwargs):
        result = plain(*args, **kwargs)
        return result if result.dtype == torch.float64 else result * factor

    return forward


def attention(attend=F.scaled_dot_product_attention, length=21, **options):
    def forward(self, x):
        q, k, v = (t.unflatten(-1, (2, 8)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        return self.drop(attend(q, k, v, **{"dropout_p": 0.1, "is_causal": True} | options))

    def layer():
        return Apply(forward, qkv=nn.Linear(16, 48), drop=nn.Dropout(0.1))

    return around(layer, 8, length, 16)


def mixed():
    def layer():
        return seq(conv=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8), drop=nn.Dropout(0.3))

    return around(layer, 4, 3, 12, 12)


@pytest.mark.parametrize(
    "more", ["", "+tf32", "+channels-last", "+autocast", "+bfloat16", "+fused-optimizer"]
)
def test_the_cpu_against_the_gpu(more):
    base = replace(mixed(), optimizer=lambda weights: torch.optim.SGD(weights, 0.1, 0.9))
    assert "cuda" in str(quiet(base, f"cuda{more}").coverage.evidence)


@pytest.mark.parametrize("kernel", ["fused", "capturable"])
def test_adams_kernels_take_their_settings_in_float32(kernel):
    def adam(**options):
        return on_gpu(case(optimizer=lambda weights: torch.optim.AdamW(weights, **options)))

    quiet(adam(), adam(**{kernel: True}))
    finds(adam(), adam(**{kernel: True}, betas=(0.9, 0.9991)), ("update", None))


@pytest.mark.skipif(ON_STAND_IN, reason="needs cuDNN")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_cudnns_recurrent_layers(kind):
    def layer():
        cell = kind(16, 32, 2, batch_first=True, bidirectional=True)
        return Apply(lambda self, x: self.rnn(x)[0], rnn=cell)

    quiet(base := around(layer, 8, 12, 16), "cuda")
    faulty = edited(base, wrap("first.rnn", lambda plain, x: plain(x * 1.001)))
    finds(base, on_gpu(faulty), ("forward", "first.rnn"))


def test_dropouts_mask_has_the_layout_of_its_input():
    def forward(x):
        output, mask = torch.native_dropout(x.mT, 0.5, True)
        assert mask.stride() == output.stride() == x.mT.stride()
        return output

    quiet(around(lambda: fn(forward), 8, 4, 16), "cuda")


def test_a_black_box():
    base = replace(wide(), loss=None, optimizer=None)

    def box():
        model = base.model()
        return lambda x: model(torch.as_tensor(x).cuda()).cpu().numpy()

    quiet(base, replace(base, model=box))


def test_a_gpu_kernel_fault_is_placed():
    kernel = wrap("head", lambda old, x: old(x) * (1.001 if x.is_cuda else 1))
    finds(edited(mixed(), kernel), "cuda", ("forward", "head"))


@pytest.mark.parametrize("how", [":aot_eager", "", ",mode=reduce-overhead"])
def test_a_compiled_model_with_dropout(how):
    if how != ":aot_eager":
        pytest.importorskip("triton", reason="needs Triton")
    quiet(attention(), f"cuda+compile{how}")


def test_the_scores_behind_a_cuda_graphs_integers():
    pytest.importorskip("triton", reason="needs Triton")
    picks = edited(inference(), wrap("head", lambda plain, x: plain(x).argmax(-1)))
    quiet(on_gpu(picks), "compile,mode=reduce-overhead", steps=4)


@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="needs NCCL")
@pytest.mark.parametrize("variant", ["ddp", "zero", "fsdp"])
def test_ranks(variant):
    quiet(case(), f"cuda+{variant}:{min(torch.cuda.device_count(), 2)}")


@pytest.mark.skipif(ON_STAND_IN, reason="a rank would need the real thing")
@pytest.mark.parametrize("variant", ["tp", "pp"])
def test_split_models_need_nccl(variant):
    undecided(on_gpu(case()), f"{variant}:2", "needs NCCL")
    quiet(case(), f"cuda+{variant}:{min(torch.cuda.device_count(), 2)}", steps=1)


def test_a_function_and_its_pinned_input():
    def packed(x, lengths):
        assert lengths.is_cpu
        return nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True).data.tanh()

    x, of = torch.randn(8, 8, 4), twinrun.Case.from_function
    assert (
        "backward" in quiet(of(packed, x, torch.arange(8, 0, -1), pinned=1), "cuda").coverage.phases
    )
    quiet(of(lambda a: F.gelu(a @ a.mT), x.cuda()), "autocast")


@pytest.mark.parametrize(
    "variant",
    ["float64", "attention:math", "autocast", "autocast:float16", "accumulate:2", "device:cpu"],
)
def test_fused_attention_shares_its_dropout(variant):
    quiet(on_gpu(attention()), variant)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_each_fused_kernel_takes_the_mask_of_the_plain_one(kernel):
    report = twinrun.compare(
        on_gpu(attention(length=64)),
        f"autocast+attention:{kernel}",
        reference="autocast+attention:math",
        steps=1,
    )
    if "No available kernel" in report.reason and not ON_STAND_IN:
        pytest.skip(f"this GPU has no {kernel} attention")
    assert report.verdict == "rounding", str(report)


def test_grouped_queries_and_a_learnt_bias_share_their_dropout():
    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (-1, 8)).transpose(1, 2)
        q, k, v = heads.split([4, 2, 2], 1)
        grouped = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, enable_gqa=True)
        return grouped + F.scaled_dot_product_attention(q, q, q, self.bias, dropout_p=0.2)

    def layer():
        return Apply(forward, qkv=nn.Linear(16, 64), bias=nn.Parameter(torch.randn(4, 7, 7)))

    quiet(around(layer, 4, 7, 16), "cuda")
    quiet(around(layer, 4, 7, 16), "cuda+autocast")


def test_a_fault_in_attention_is_not_hidden_by_its_dropout():
    def faulty(*args, **kwargs):
        return off_by(1.002)(F.scaled_dot_product_attention, *args, **kwargs)

    finds(on_gpu(attention()), on_gpu(attention(faulty)), ("forward", "first"), steps=1)


@pytest.mark.skipif(not ON_STAND_IN, reason="a real kernel cannot be given a fault")
def test_a_kernel_whose_backward_pass_draws_another_mask_is_found(monkeypatch):
    import standin_cuda

    def parts(kernel, seed, **named):
        return plain(kernel, seed + ("grad_out_" in named), **named)

    plain = standin_cuda._attention_parts
    monkeypatch.setattr(standin_cuda, "_attention_parts", parts)
    finds(attention(), "cuda", ("backward", "first"), steps=1)


def test_a_model_that_insists_on_a_fused_kernel_has_a_float64_run():
    def fused(*args, **kwargs):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if args[0].is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(*args, **kwargs)

    quiet(on_gpu(attention()), on_gpu(edited(attention(fused), split_matmuls)))


def language_model(name):
    hf = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.AutoConfig.for_model(name, **sizes, intermediate_size=64, use_cache=False)
    kind = hf.AutoModelForMaskedLM if name == "bert" else hf.AutoModelForCausalLM

    def batch(step):
        ids, mask = torch.randint(64, (4, 7)), torch.arange(7) < torch.tensor([[7], [5], [4], [7]])
        return {"input_ids": ids, "attention_mask": mask.long()}, ids

    def loss(output, ids):
        return F.cross_entropy(output.logits.flatten(0, 1), ids.flatten())

    return on_gpu(case(model=lambda: kind.from_config(config), batch=batch, loss=loss))


@pytest.mark.parametrize("name", ["bert", "gpt2"])
@pytest.mark.parametrize(
    "variant", ["autocast", "float64", "recompute", "accumulate:2", "attention:eager"]
)
def test_language_models_with_dropout_and_padding_are_quiet(name, variant):
    quiet(language_model(name), variant)


@pytest.mark.parametrize(
    ("name", "path"),
    [("bert", "bert.encoder.layer.1.attention.self"), ("gpt2", "transformer.h.1.attn")],
)
def test_a_fault_in_a_language_models_attention_is_placed(name, path):
    def spoil(model):
        def forward(*args, **kwargs):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(F, "scaled_dot_product_attention", faulty)
                return plain(*args, **kwargs)

        def faulty(*args, **kwargs):
            return off_by(1.02)(attend, *args, **kwargs)

        attend, module = F.scaled_dot_product_attention, model.get_submodule(path)
        plain, module.forward = module.forward, forward

    base = language_model(name)
    finds(base, edited(base, spoil), ("forward", path), steps=1)


def convolution():
    return around(lambda: nn.Conv2d(64, 16, 3), 4, 64, 8, 8)


@pytest.mark.parametrize("factor", [1.01, 1.0005])
@pytest.mark.parametrize("place", [on_gpu, replace])
def test_tf32_hides_no_fault_in_a_convolution(place, factor):
    faulty = on_gpu(edited(convolution(), wrap("first", off_by(factor))))
    finds(place(convolution()), faulty, ("forward", "first"), steps=1)


def test_cudnns_default_tf32_is_rounding():
    def by_products(self, x):
        return self.patch.weight.flatten(1) @ F.unfold(x, 4, stride=4) + self.patch.bias[:, None]

    def patches(forward):
        return on_gpu(around(lambda: Apply(forward, patch=nn.Conv2d(3, 8, 4, 4)), 4, 3, 8, 8))

    quiet(convolution(), on_gpu(convolution()))
    line = quiet(on_gpu(convolution()), "device:cpu").coverage.kernel_sensitivity
    assert ON_STAND_IN or line < 1e-3  # the stand-in has the CPU's bits once TF32 is off
    quiet(patches(by_products), patches(lambda self, x: self.patch(x).flatten(2)))


@pytest.mark.parametrize("variant", ["finite-differences", "compile:aot_eager", "export", "tf32"])
def test_a_convolution_in_tf32_is_quiet_under(variant):
    quiet(on_gpu(convolution()), variant, steps=1)


def pointwise():
    return on_gpu(around(lambda: nn.Conv2d(64, 128, 1, 2, bias=False), 16, 64, 24, 24))


@pytest.mark.parametrize("variant", ["channels-last", "channels-last+accumulate:2"])
def test_cudnn_may_use_tf32_in_one_layout_alone(variant):
    quiet(pointwise(), variant)


def test_tf32_hides_no_fault_of_a_compiler():
    def faulty(plain, x):
        return off_by(1.001 if torch.compiler.is_compiling() else 1)(plain, x)

    report = twinrun.compare(
        on_gpu(edited(convolution(), wrap("first", faulty))), "compile:aot_eager", steps=1
    )
    assert report.verdict == "diverged" and "TF32 switched off" in str(report), str(report)


def test_the_devices_generator_is_the_one_to_restore():
    def twice(save, restore):
        def forward(x):
            state, first = save(), F.dropout(x, 0.5)
            restore(state)
            return first + F.dropout(x, 0.5)

        return on_gpu(around(lambda: fn(forward), 8, 16))

    once = on_gpu(around(lambda: fn(lambda x: 2 * F.dropout(x, 0.5)), 8, 16))
    quiet(once, twice(torch.cuda.get_rng_state, torch.cuda.set_rng_state))
    finds(once, twice(torch.get_rng_state, torch.set_rng_state), ("forward", "first"), steps=1)


def reseeded(x):
    torch.manual_seed(5)
    return F.dropout(F.dropout(x, 0.2) + torch.rand(16).to(x.device), 0.2)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: F.rrelu(x, training=True),
        lambda x: F.rrelu(x.clone(), training=True, inplace=True),
        lambda x: x * torch.empty_like(x).random_(3),
        lambda x: x[:, torch.randperm(16, device=x.device)],
        lambda x: F.dropout(x * torch.rand(()).item(), 0.3) + torch.randn_like(x),
        reseeded,
    ],
)
def test_draws_are_the_same_on_the_cpu_and_the_gpu(forward):
    quiet(around(lambda: fn(forward), 8, 16), "cuda")


def test_a_check_leaves_the_devices_generator_alone():
    state = torch.cuda.get_rng_state()
    quiet(attention(), "cuda", steps=1)
    assert torch.cuda.get_rng_state().equal(state)


def test_lengths_stay_on_the_cpu():
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.layer(x), lengths, batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0].sum(1)

    def batch(step):
        return (torch.randn(3, 5, 8), torch.tensor([5, 3, 2])), torch.randint(4, (3,))

    quiet(case(model=lambda: Apply(forward, layer=nn.Linear(8, 4)), batch=batch), "cuda")


def test_code_that_is_written_for_the_cpu_is_no_finding():
    def noise(x):
        return torch.empty_like(x).normal_(generator=torch.Generator().manual_seed(0))

    for forward in (noise, lambda x: x + torch.ones(16), lambda x: x.new_tensor(x.numpy())):
        undecided(around(lambda forward=forward: fn(forward), 8, 16), "cuda", "cannot run")


WATCHING_CUDA = """
import os, sys, torch, twinrun

def spy(module, name):
    def asked(*args, **kwargs):
        seen.append(os.environ.get("CUDA_VISIBLE_DEVICES"))
        return plain(*args, **kwargs)

    plain = getattr(module, name)
    setattr(module, name, asked)

seen = []
if "STANDIN_CUDA" in os.environ:
    torch.cuda.is_initialized = lambda: bool(seen)
for name in ("is_available", "device_count", "get_rng_state", "get_rng_state_all", "_lazy_init"):
    spy(torch.cuda, name)
for name in ("is_available", "device_count"):
    spy(torch.accelerator, name)
print(twinrun.compare("case.py", "cuda", steps=1).verdict, seen[0])
"""


def test_a_case_chooses_its_gpu_before_cuda_starts(write):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    write("case.py", f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '{first},-1'")
    ran = subprocess.run([sys.executable, "-c", WATCHING_CUDA], capture_output=True, text=True)
    assert ran.stdout.split()[1:] == [f"{first},-1"], ran.stderr


NO_FLOAT64 = """
import sys
sys.path.append("..")
import test_cases as t
from helpers import *
quiet(t.attention(), "cuda")
quiet(t.on_gpu(case()), t.on_gpu(edited(case(), split_matmuls)))
quiet(t.on_gpu(case()), "autocast")
quiet(t.on_gpu(case()), "compile:aot_eager")
undecided(t.on_gpu(case()), "float64", "has no float64")
faulty = edited(case(), wrap("a.up", t.off_by(1.01)))
finds(t.on_gpu(case()), t.on_gpu(faulty), ("forward", "a.up"), steps=1)
assert twinrun.compare(t.on_gpu(case()), "finite-differences").verdict != "diverged"
"""


@pytest.mark.skipif(not ON_STAND_IN, reason="only the stand-in can give up float64")
def test_a_device_without_float64_is_judged_by_shaking():
    environment = os.environ | {"STANDIN_NO_DOUBLE": "1"}
    folder, command = os.path.dirname(__file__), [sys.executable, "-c", NO_FLOAT64]
    ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_nothing_is_read_while_a_graph_is_captured(monkeypatch):
    def forward(self, x):
        monkeypatch.setattr(devices, "is_capturing", lambda: True)
        self.inner(x.detach())
        monkeypatch.undo()
        return x

    report = quiet(*[on_gpu(around(lambda: Apply(forward, inner=nn.Tanh()), 8, 16))] * 2, steps=1)
    plain = quiet(*[on_gpu(around(lambda: fn(lambda x: x), 8, 16))] * 2, steps=1)
    assert report.coverage.tensors == plain.coverage.tensors


@pytest.fixture
def copied(monkeypatch):
    """The size of each large tensor that is copied to the host."""
    sizes, plain = [], on_device.TensorOnDevice._copy_to_host
    monkeypatch.setattr(
        on_device.TensorOnDevice, "_copy_to_host", lambda own: sizes.append(own.size) or plain(own)
    )
    return sizes


def wide():
    def model():
        return seq(a=nn.Linear(256, 256), act=nn.Tanh(), b=nn.Linear(256, 256), c=nn.Linear(256, 4))

    return on_gpu(
        case(model=model, batch=lambda step: (torch.randn(256, 256), torch.randint(4, (256,))))
    )


def test_tensors_are_compared_on_their_device(copied, monkeypatch):
    assert quiet(wide(), wide()).verdict == "identical"
    assert copied == []
    monkeypatch.setattr(entries, "close_up", lambda *args: None)  # which a report needs
    assert quiet(wide(), edited(wide(), split_matmuls)).verdict == "rounding"
    assert copied == []
    finds(wide(), edited(wide(), wrap("b", off_by(1.001))), ("forward", "b"))


def test_a_steps_random_numbers_are_drawn_once(monkeypatch):
    calls, plain = [], draws._fill
    monkeypatch.setattr(draws, "_fill", lambda *how: calls.append(how) or plain(*how))
    base = edited(wide(), wrap("act", lambda plain, x: F.dropout(plain(x), 0.1)))
    finds(base, edited(base, wrap("b", off_by(1.001))), ("forward", "b"))
    assert len(calls) == 2 and not on_device._drawn


def test_a_gradient_that_is_cut_off_on_the_device():
    report = twinrun.compare(wide(), edited(wide(), wrap("b", lambda plain, x: plain(x.detach()))))
    assert places(report)[0] == ("backward", "b"), str(report)


def test_copies_leave_a_device_that_runs_short_of_memory(copied, monkeypatch):
    answers = iter([True] * 20)
    monkeypatch.setattr(on_device, "_granted", {})
    monkeypatch.setattr(on_device, "_memory", lambda device: (next(answers, False), 1))
    finds(wide(), edited(wide(), split_matmuls, wrap("b", off_by(1.001))), ("forward", "b"))
    assert len(copied) > 20 and not on_device._kept


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_device_and_the_host_give_the_same_digests_and_distances(dtype, monkeypatch):
    from twinrun._backends.torch.arrays import to_array

    monkeypatch.setattr(on_device, "_CHUNK", 1 << 16)
    plain = torch.randn(300, 300, generator=torch.Generator().manual_seed(0)).to(dtype)
    changed, masked = plain.clone(), plain.clone()
    changed.view(torch.uint8)[-1, -plain.element_size()] ^= 1
    masked[-1, :2] = torch.tensor([torch.finfo(dtype).min, torch.nan], dtype=dtype)
    tensors = plain, changed, masked, -plain, plain.flip(0), plain.T
    with on_device.staying(torch.device("cuda")):
        here, there = ([to_array(t.to(place)) for t in tensors] for place in ("cpu", "cuda"))
        assert [*map(digest, here)] == [*map(digest, there)]
        assert len({*map(digest, [*there, to_array(plain.view(100, 900).cuda())])}) == 7
        for a, b in zip(here, there, strict=True):
            expected, found = distance(a, here[0]), distance(Store().keep(b).load(), there[0])
            assert found.misplaced == expected.misplaced
            assert found.error.rms == pytest.approx(expected.error.rms, rel=1e-9)
            assert found.size.peak == expected.size.peak
            assert np.asarray(b).tobytes() == a.tobytes()
