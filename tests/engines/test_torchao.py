"""Models that torchao has quantized."""

import pytest
import torch
from following import IDS, of
from helpers import edited, finds, quiet, setting, undecided
from llamas import llama
from torchao import quantization as ao

BASE = of(lambda: llama(hidden_size=64, intermediate_size=96), IDS)
UP = "model.layers.1.mlp.up_proj"
CONFIGS = {
    "int8 weights": ao.Int8WeightOnlyConfig(),
    "int8": ao.Int8DynamicActivationInt8WeightConfig(),
    "int4 weights": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int4 and int8": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    "float8 weights": ao.Float8WeightOnlyConfig(),
}


def quantized(name, change=lambda weight: None):
    return edited(
        BASE,
        lambda model: ao.quantize_(model, CONFIGS[name]),
        lambda model: change(model.get_submodule(UP).weight),
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_sound_quantization_is_rounding(name):
    assert "quantization-loss" in quiet(BASE, quantized(name), steps=1).note_codes


@pytest.mark.parametrize(
    "name, change",
    [
        ("int8 weights", lambda weight: weight.scale.copy_(weight.scale.flip(0))),
        ("int8", lambda weight: weight.scale.mul_(1.1)),
        ("int4 weights", lambda weight: weight.zero_point.add_(2)),
        ("int4 weights", lambda weight: weight.scale.mul_(1.2)),
        ("int4 weights", lambda weight: weight.scale[-1].zero_()),
        ("float8 weights", lambda weight: weight.scale.mul_(2)),
    ],
)
def test_a_fault_is_placed(name, change):
    finds(BASE, quantized(name, change), ("forward", UP), steps=1)


def test_the_code_between_quantized_layers_gets_none_of_their_room():
    attention = "model.layers.1.self_attn"
    wrong = edited(quantized("int4 weights"), setting(attention, scaling=0.2525))
    finds(BASE, wrong, ("forward", attention), steps=1)


def test_a_wrong_weight_that_the_noise_hides_does_not_agree():
    lost = quantized("int4 weights", lambda weight: weight.qdata[:, -1].zero_())
    undecided(BASE, lost, f"{UP}.weight was not compared", steps=1)
