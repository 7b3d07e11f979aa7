"""Each variant is quiet on a healthy model, shows that it took effect, and can fail."""

from functools import partial

import pytest
import torch
from helpers import (
    Apply,
    adam,
    case,
    edited,
    finds,
    fn,
    images,
    inference,
    net,
    quiet,
    seq,
    setting,
    undecided,
    vectors,
    vectors_in,
    wrap,
)
from torch import nn
from torch.nn import functional as F

from twinrun._backends.torch import versions


def attend(self, x):
    rows = x.flatten(2).transpose(1, 2)[:, None].contiguous()
    return F.scaled_dot_product_attention(self.q(rows), rows, rows)[:, 0].mean(1)


def mixed():
    return seq(
        stem=seq(conv=nn.Conv2d(3, 16, 3, padding=1), norm=nn.GroupNorm(4, 16), act=nn.ReLU()),
        drop=nn.Dropout(0.1),
        pool=nn.MaxPool2d(2),
        attn=Apply(attend, q=nn.Linear(16, 16)),
        head=nn.Linear(16, 4),
    )


MIXED = case(model=mixed, batch=images, optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9))
OTHER_THREADS = f"threads:{torch.get_num_threads() + 1}"


@pytest.mark.parametrize(
    "variant",
    [
        "repeat",
        "float64",
        "bfloat16",
        "float16",
        "autocast",
        "autocast:float16",
        "channels-last",
        "no-onednn",
        "prepacked",
        OTHER_THREADS,
        "fused-optimizer",
        "foreach-optimizer",
        "attention:math",
        "recompute",
        "recompute:attn,reentrant=true",
        "accumulate:3",
        "eval",
        "forward-only",
        "channels-last+fused-optimizer+recompute+accumulate:2",
        "bfloat16+channels-last+attention:math",
        "autocast+accumulate:2+foreach-optimizer",
        "eval+prepacked",
        "forward-only+accumulate:2",
    ],
)
def test_quiet_with_evidence(variant):
    report = quiet(MIXED, variant)
    assert len(report.coverage.evidence) == variant.count("+") + 1


@pytest.mark.parametrize(
    ("base", "variant"),
    [
        (case(), "channels-last"),
        (inference(model=nn.Tanh), "no-onednn"),
        (case(), "attention:math"),
        (case(), "device:cpu"),
        (case(), "accumulate:1"),
        (inference(model=nn.Tanh), OTHER_THREADS),
        (MIXED, f"threads:{torch.get_num_threads()}"),
        (MIXED, "attention:flash"),
        (case(), "fused-optimizer+channels-last"),
        (case(optimizer=partial(adam, fused=True)), "fused-optimizer"),
        (inference(), "fused-optimizer"),
        (inference(), "recompute"),
        (inference(), "eval"),
        (inference(), "forward-only"),
        (inference(model=nn.Tanh), "autocast"),
        (inference(model=nn.Tanh), "prepacked"),
        (
            inference(
                model=lambda: nn.Conv2d(3, 4, 1), batch=lambda s: (torch.randn(1, 3, 4, 4), None)
            ),
            "no-onednn",
        ),
    ],
)
def test_a_variant_with_no_effect_is_inconclusive(base, variant):
    undecided(base, variant, "no effect")


@pytest.mark.parametrize(
    ("base", "variant"),
    [
        (case(), "device:cuda:99"),
        (case(optimizer=torch.optim.RMSprop), "fused-optimizer"),
        (case(), "attention:eager"),
        (MIXED, "attention:cudnn"),
        (edited(case(), wrap("a.act", lambda old, x: old(x).float())), "bfloat16"),
    ],
)
def test_a_variant_that_cannot_run_is_inconclusive(base, variant):
    undecided(base, variant, "cannot run here")


def test_a_batch_too_small_to_split():
    undecided(case(), "accumulate:7", "a batch of 6 cannot be split into 7")


def test_channels_last_reaches_code_that_assumes_a_layout():
    by_memory = wrap("pool", lambda old, x: old(x.as_strided(x.shape, x.contiguous().stride())))
    finds(edited(MIXED, by_memory), "channels-last", ("forward", "pool"))
    viewing = wrap("pool", lambda old, x: old(x.view(4, -1).view(x.shape)))
    finds(edited(MIXED, viewing), "channels-last", ("forward", "pool"))


def test_prepacked_drops_a_padding_mode():
    finds(
        edited(MIXED, setting("stem.conv", padding_mode="reflect")),
        "prepacked",
        ("forward", "stem.conv"),
    )


def test_float16_overflow_is_placed():
    base = inference(
        model=lambda: seq(a=nn.Linear(8, 8), big=fn(lambda x: (x * 900).square() / 1e6))
    )
    assert "infinity" in str(finds(base, "float16", ("forward", "big")))
    quiet(base, "bfloat16")


def test_a_narrow_type_does_not_excuse_a_bug():
    def kernel(old, x):
        return old(x) * (1.5 if x.dtype == torch.bfloat16 else 1)

    finds(edited(case(), wrap("a.act", kernel)), "bfloat16", ("forward", "a.act"))
    narrow = case(model=lambda: net().bfloat16(), batch=vectors_in(torch.bfloat16))
    assert "bfloat16" in str(quiet(case(), narrow))
    finds(case(), edited(narrow, setting("a.norm", eps=1e-6)), ("forward", "a.norm"))


def test_masks_at_the_edge_of_the_type():
    def mask(x):
        return x.masked_fill(torch.arange(8) > 5, torch.finfo(x.dtype).min)

    # In torch 2.6, the default really is another in bfloat16.
    eps = None if versions.VERSION >= (2, 7) else 1e-7
    base = case(
        model=lambda: seq(a=nn.Linear(8, 8), mask=fn(mask), s=nn.Softmax(-1), n=nn.RMSNorm(8, eps))
    )
    for variant in ("float64", "bfloat16", "autocast:float16"):
        quiet(base, variant)


def test_accumulation_finds_rows_that_mix():
    centred = wrap("a.act", lambda old, x: old(x - x.mean(0)))
    finds(edited(case(), centred), "accumulate:2", ("forward", "a.act"))
    finds(edited(inference(), centred), "accumulate:6", ("forward", "a.act"))
    quiet(inference(), "accumulate:6")


def test_accumulation_of_a_mean_over_padded_tokens():
    base = case(batch=lambda step: (torch.randn(6, 8), torch.tensor([0, 1, 2, 3, -100, -100])))
    finds(base, "accumulate:2", ("loss", None))


def test_accumulation_of_a_sum():
    base = case(loss=partial(F.cross_entropy, reduction="sum"))
    assert "reduction=sum" in str(finds(base, "accumulate:2", ("loss", None)))
    quiet(base, "accumulate:2,reduction=sum")


def test_accumulation_with_time_first_and_routed_rows():
    def forward(self, x):
        rows = self.drop(self.a(x.transpose(0, 1).flatten(0, 1)))
        chosen = rows[:, 0] > 0
        rows = rows.index_put((chosen,), self.expert(rows[chosen]))
        return rows.unflatten(0, (5, -1)).mean(0) + self.position(torch.arange(5)).sum(0)

    def layers():
        return {
            "a": nn.Linear(8, 4),
            "expert": nn.Linear(4, 4),
            "position": nn.Embedding(5, 4),
        }

    base = case(
        model=lambda: Apply(forward, **layers(), drop=nn.Dropout(0.2)),
        batch=lambda step: (torch.randn(6, 5, 8), torch.randint(4, (6,))),
    )
    assert not quiet(base, "accumulate:2").coverage.skipped_tensors


def test_eval_notes_what_differs_by_design():
    def drop_path(self, x):
        return x * (torch.rand(len(x), 1) < 0.5) * 2 if self.training else x

    base = case(
        model=lambda: seq(
            a=nn.Linear(8, 8), norm=nn.BatchNorm1d(8), path=Apply(drop_path), drop=nn.Dropout()
        )
    )
    notes = " ".join(quiet(base, "eval").notes)
    assert "norm, drop" in notes and "by design: path" in notes


def test_eval_finds_a_path_that_differs():
    scaled = Apply(lambda self, x: F.dropout(x, 0.1, self.training) * (1 if self.training else 0.9))
    finds(case(model=lambda: seq(a=nn.Linear(8, 4), drop=scaled)), "eval", ("forward", "drop"))

    def always():
        return seq(a=nn.Linear(8, 4), drop=fn(lambda x: F.dropout(x, 0.5)))

    finds(case(model=always), "eval", ("forward", "drop"))


def test_eval_takes_the_transformer_fast_path():
    def layer():
        return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    base = case(
        model=lambda: seq(layer=layer(), pool=fn(lambda x: x.mean(1))),
        batch=lambda step: (torch.randn(6, 5, 8), torch.randint(4, (6,))),
    )
    assert quiet(base, "eval").verdict == "rounding"


def test_forward_only_finds_code_that_depends_on_gradients():
    moody = wrap("b.act", lambda old, x: old(x) * (1 if torch.is_grad_enabled() else 1.001))
    finds(edited(case(), moody), "forward-only", ("forward", "b.act"))


def test_repeat_is_exact():
    builds = []

    def model():
        builds.append(None)
        nudge = 1 + 2**-23 * (len(builds) > 2)
        return seq(a=nn.Linear(8, 4), last=fn(lambda x: x * nudge))

    finds(case(model=model), "repeat", ("forward", "last"))


def test_a_variant_as_the_reference():
    assert "in the reference" in str(quiet(MIXED, "fused-optimizer", reference="channels-last"))
    quiet(MIXED, "repeat", reference="float64")
    assert quiet(MIXED, "channels-last+repeat", reference="channels-last").verdict == "identical"
    quiet(MIXED, "autocast", reference="bfloat16")
    quiet(MIXED, "repeat", reference="forward-only")
    quiet(MIXED, "repeat", reference="accumulate:2")
    undecided(
        case(),
        "fused-optimizer",
        "the reference's channels-last had no effect",
        reference="channels-last",
    )


def test_a_stateful_loader_feeds_both_sides():
    loader = iter([vectors(step) for step in range(2)])
    quiet(case(batch=lambda step: next(loader)), "fused-optimizer")


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_eval_holds_a_spectral_norm_still(norm):
    assert "by design" in str(quiet(case(model=lambda: seq(a=norm(nn.Linear(8, 32)))), "eval"))


@pytest.mark.parametrize("variant", ["eval", "forward-only"])
def test_a_model_that_takes_gradients_cannot_run_without(variant):
    def forces(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.f(x).tanh().sum(), x, create_graph=True)[0]

    undecided(case(model=lambda: Apply(forces, f=nn.Linear(8, 8))), variant, "cannot run here")


def test_accumulation_over_packed_sequences_with_repeated_tokens():
    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(ids), lengths, True, False)
        return self.gru(packed)[1][0]

    base = case(
        model=lambda: Apply(forward, embed=nn.Embedding(3, 8), gru=nn.GRU(8, 8)),
        batch=lambda step: (
            (torch.randint(3, (4, 5)), torch.tensor([5, 3, 4, 2])),
            torch.arange(4),
        ),
    )
    quiet(base, "accumulate:2")


def test_an_average_that_the_step_keeps_under_dotted_names_is_held_in_lockstep():
    average = {}

    def step(model, batch, optimizers):
        weights = dict(model.named_parameters())
        pull = sum((weights[name] - own).square().sum() for name, own in average.items())
        model.zero_grad()
        (nn.functional.cross_entropy(model(batch[0]), batch[1]) + pull).backward()
        optimizers["optimizer"].step()
        for name, weight in weights.items():
            average[name] = 0.9 * average.get(name, weight.detach()) + 0.1 * weight.detach()

    quiet(case(step=step, loss=None), "float64", steps=3)
