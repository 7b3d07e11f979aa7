"""Weights that are fused, permuted, folded or merged."""

from dataclasses import replace

import pytest
import torch
from helpers import (
    Apply,
    case,
    edited,
    finds,
    fn,
    images,
    inference,
    quiet,
    seq,
    setting,
    undecided,
    vectors_in,
    wrap,
)
from llamas import llama, llama_case
from torch import nn

import twinrun

ORDER = torch.arange(32).flip(0)


def permuted(model, order=ORDER):
    model.a.up.weight.data, model.a.up.bias.data = (w[ORDER] for w in model.a.up.parameters())
    model.a.down.weight.data = model.a.down.weight[:, order]


@pytest.mark.parametrize("base", [case(), inference()], ids=["training", "inference"])
def test_permuted_weights(base):
    assert "weights-not-copied" in quiet(base, edited(base, permuted), steps=3).note_codes
    wrong = edited(base, lambda model: permuted(model, ORDER.roll(1)))
    assert "a.down.weight" in str(finds(base, wrong, ("forward", "a")))
    finds(base, edited(base, lambda model: permuted(model, ORDER.flip(0))), ("state", "a.up"))


def test_the_training_of_permuted_weights_is_compared():
    def damped(model):
        model.a.up.weight.register_hook(lambda gradient: gradient * 0.99)

    finds(case(), edited(case(), permuted, damped), ("backward", "a"))


def attention(fused, order=slice(None)):
    def apart(self, x):
        return (self.q(x) * self.k(x)).sum(-1, keepdim=True) * self.v(x)

    def together(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return (q * k).sum(-1, keepdim=True) * v

    layers = {name: nn.Linear(8, 4) for name in "qkv"}
    if fused:
        orders = torch.arange(4).flip(0), order, slice(None)
        qkv = nn.Linear(8, 12)
        for name, weight in qkv.named_parameters():
            parts = zip(layers.values(), orders, strict=True)
            weight.data = torch.cat([getattr(layer, name)[rows] for layer, rows in parts])
    return seq(mix=Apply(together, qkv=qkv) if fused else Apply(apart, **layers))


def test_weights_that_are_fused_and_permuted_in_training():
    apart = case(model=lambda: attention(False))
    quiet(apart, case(model=lambda: attention(True, torch.arange(4).flip(0))), steps=3)
    finds(apart, case(model=lambda: attention(True)), ("forward", "mix"))


def normed():
    def unit(inputs):
        return seq(conv=nn.Conv2d(inputs, 4, 3), norm=nn.BatchNorm2d(4), act=nn.Tanh())

    model = seq(a=unit(3), b=unit(4))
    model(torch.randn(4, 3, 12, 12) + 1)
    return model


def folded(forgets=None):
    @torch.no_grad()
    def change(model):
        for name, unit in model.named_children():
            gain = (unit.norm.running_var + unit.norm.eps).rsqrt()
            unit.conv.weight *= gain.view(-1, 1, 1, 1)
            unit.conv.bias.sub_(unit.norm.running_mean * (name != forgets)).mul_(gain)
            unit.norm = nn.Identity()

    return change


def test_a_folded_batch_norm():
    base = inference(model=normed, batch=images)
    quiet(base, edited(base, folded()))
    report = finds(base, edited(base, folded(forgets="b")), ("forward", "b"))
    assert "check how b.conv.bias was converted" in str(report)


def scaled(model):
    model.a.norm.weight.data *= 3
    model.a.up.weight.data /= 3


def test_a_factor_that_moves_between_weights_trains_otherwise():
    quiet(inference(), edited(inference(), scaled))
    assert undecided(case(), edited(case(), scaled), "").reason_code == "converted-weights"


def test_a_conversion_excuses_no_other_weight():
    def faint(model):
        model.b.up.weight.data *= 1 + 1e-6

    finds(inference(), edited(inference(), scaled, faint), ("state", "b.up"))


def test_rows_that_no_token_reads_are_no_conversion():
    def model():
        return seq(embed=nn.Embedding(9, 4), a=nn.Linear(4, 4), b=nn.Linear(4, 4, bias=False))

    def converted(model):
        model.embed.weight.data[7:] = model.embed.weight.data[7:].flip(0)
        model.a.weight.data, model.a.bias.data = (w.flip(0) for w in model.a.parameters())
        model.b.weight.data = model.b.weight.flip(1)

    base = inference(model=model, batch=lambda step: (torch.arange(6), None))
    finds(base, edited(base, converted), ("state", "embed"))


def test_a_weight_that_differs_and_is_not_used_is_no_conversion():
    def with_spare(shift):
        def model():
            built = Apply(lambda self, x: self.used(x), used=fn(torch.tanh), spare=nn.Linear(2, 2))
            built.spare.bias.data += shift
            return built

        return inference(model=model)

    finds(with_spare(0), with_spare(1), ("state", "spare"))


def test_a_merged_adapter():
    from peft import LoraConfig, get_peft_model

    def of(merge=None, scale=2.0):
        def model():
            config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
            adapted = get_peft_model(llama(), config)
            adapted.base_model.model.model.layers[1].self_attn.v_proj.scaling["default"] = scale
            return (merge and getattr(adapted, merge)()) or adapted

        return llama_case(model, loss=None, optimizer=None)

    quiet(of(), of("merge_adapter"), steps=1)
    quiet(of(), of("merge_and_unload"), steps=1)
    place = "forward", "base_model.model.model.layers.1.self_attn.v_proj"
    finds(of(), of("merge_and_unload", scale=1.0), place, steps=1)


def test_a_small_adapter_that_is_merged_in_16_bits():
    def adapted(model):
        def forward(self, x):
            return self.base(x) + self.low(x)

        low = nn.Linear(16, 4, bias=False)
        low.weight.data = model.head.weight.detach() * 0.02
        model.head = Apply(forward, base=model.head, low=low)

    def merged(model):
        model.head.weight.data *= 1.02

    quiet(narrow(edited(inference(), adapted)), narrow(edited(inference(), merged)))


def test_an_adapter_that_was_left_out_is_found_in_16_bits():
    def adapted(model):
        model.head = Apply(
            lambda self, x: self.base(x) + 1e-3 * self.low(x), base=model.head, low=nn.Linear(16, 4)
        )

    report = twinrun.compare(narrow(edited(inference(), adapted)), narrow(inference()))
    assert report.verdict == "diverged"
    assert "may hide a scattered error" in str(
        quiet(narrow(inference()), narrow(edited(inference(), scaled)))
    )


def wide_layer():
    return seq(norm=nn.LayerNorm(8), up=nn.Linear(8, 64), act=nn.Tanh(), head=nn.Linear(64, 64))


def folded_gain(factor):
    def change(model):
        model.norm.weight.data *= 1.37
        model.up.weight.data *= factor / 1.37

    return change


@pytest.mark.parametrize("factor", [1.02, 0.98])
def test_a_wrong_factor_is_told_from_rounding_to_16_bits(factor):
    base = inference(model=wide_layer)
    quiet(narrow(base), narrow(edited(base, folded_gain(1))))
    report = twinrun.compare(narrow(base), narrow(edited(base, folded_gain(factor))), steps=1)
    assert report.verdict == "diverged" and report.findings[0].phase == "forward", str(report)


def test_an_adapter_that_is_merged_at_half_strength_in_16_bits():
    def of(strength=None):
        def change(model):
            low = nn.Linear(64, 64, bias=False)
            low.weight.data *= 0.02
            if strength is None:
                model.head = Apply(
                    lambda self, x: self.base(x) + self.low(x), base=model.head, low=low
                )
            else:
                model.head.weight.data += strength * low.weight

        return narrow(edited(inference(model=wide_layer), change))

    quiet(of(), of(1))
    finds(of(), of(0.5), ("forward", "head"))


def test_a_factor_on_one_weight_shows_below_the_rounding_of_the_others():
    def leaning(model):
        model.up.bias.data *= 1.0125

    base = inference(model=wide_layer)
    report = finds(narrow(base), narrow(edited(base, folded_gain(1), leaning)), ("forward", ""))
    assert "as if the reference's up.bias were 1.01" in str(report)


def test_autocast_gives_converted_weights_no_room_of_their_own():
    base = inference(model=wide_layer)
    for factor, verdict in ((1, "rounding"), (1.001, "diverged")):
        converted = edited(base, folded_gain(factor))
        report = twinrun.compare(under_autocast(base), under_autocast(converted), steps=1)
        assert report.verdict == verdict, str(report)


def with_folded_norms(forgets=None):
    """Each layer's first gain moves into the projections that follow it."""

    @torch.no_grad()
    def change(model):
        for number, layer in enumerate(model.model.layers):
            for name in {"q_proj", "k_proj", "v_proj"} - {forgets if number else None}:
                layer.self_attn.get_submodule(name).weight *= layer.input_layernorm.weight
            layer.input_layernorm.weight.fill_(1)

    return change


def gained_llama(*changes):
    def model():
        built = llama(initializer_range=0.02, use_cache=False)
        for layer in built.model.layers:
            nn.init.normal_(layer.input_layernorm.weight, 1, 0.2)
        return built

    return edited(llama_case(model, loss=None, optimizer=None), *changes)


def test_a_projection_that_a_fold_has_forgotten():
    right, wrong, cast = with_folded_norms(), with_folded_norms("k_proj"), nn.Module.bfloat16
    report = twinrun.compare(gained_llama(), gained_llama(wrong), steps=1)
    assert report.findings[0].phase == "forward", str(report)
    assert report.findings[0].where.startswith("model.layers.1")
    quiet(gained_llama(cast), gained_llama(right, cast), steps=1)
    undecided(gained_llama(cast), gained_llama(wrong, cast), "k_proj was not compared", steps=1)
    other_eps = setting("model.layers.0.input_layernorm", variance_epsilon=2e-6)
    undecided(gained_llama(cast), gained_llama(right, other_eps, cast), "1e-06 -> 2e-06", steps=1)


def under_autocast(base):
    return edited(base, wrap("", lambda forward, x: torch.autocast("cpu")(forward)(x)))


def narrow(base):
    return replace(edited(base, nn.Module.bfloat16), batch=vectors_in(torch.bfloat16))


def test_converted_weights_in_a_script(scripts):
    flip = "model[4].weight.data = model[4].weight.flip(1)"
    flips = "model[3].forward = lambda x: x.tanh().flip(1)"
    scripts.against("model[2].p = 0", flip, flips).agrees("taken as converted")
    scripts.replay("model[2].p = 0", flip).finds((0, "state", "4"))
