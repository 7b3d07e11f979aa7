"""The networks of the speed benchmark, each as the parts of a case."""

import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "corpus"))
from zoo import ZOO

BILLION_BYTES = 2 * 1_100_048_384


def resnet():
    from transformers import AutoModelForImageClassification

    return {
        "model": partial(AutoModelForImageClassification.from_pretrained, "microsoft/resnet-50"),
        "batch": lambda step: (torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))),
        "loss": lambda output, target: F.cross_entropy(output.logits, target),
        "optimizer": lambda params: torch.optim.SGD(params, lr=1e-3, momentum=0.9),
    }


def language(name):
    from transformers import AutoModelForCausalLM

    def batch(step):
        ids = torch.randint(49_000, (4, 128))
        return {"input_ids": ids, "labels": ids}, None

    return {
        "model": partial(
            AutoModelForCausalLM.from_pretrained,
            name,
            attn_implementation="eager",
            dtype=torch.float32,
        ),
        "batch": batch,
        "loss": lambda output, target: output.loss,
        "optimizer": lambda params: torch.optim.AdamW(params, lr=5e-5),
    }


def billion():
    """A Llama in the shape of TinyLlama, for inference. Its weights repeat a block of noise."""
    from transformers import LlamaConfig, LlamaForCausalLM

    def model():
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
        config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=4)
        with torch.device("meta"):
            built = LlamaForCausalLM._from_config(
                config, attn_implementation="eager", dtype=torch.bfloat16
            )
        built.to_empty(device="cpu").model.rotary_emb.__init__(config)
        for weight in built.parameters():
            rows = weight.data.view(-1, 256, weight.shape[-1]) if weight.ndim > 1 else weight.data
            rows.copy_(0.02 * torch.randn(rows.shape[1:]) + (weight.ndim == 1))
        return built

    return {"model": model, "batch": lambda step: (torch.randint(32_000, (1, 128)), None)}


def deep(layers):
    def block():
        return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Tanh())

    return {
        "model": lambda: nn.Sequential(*(block() for _ in range(layers // 4))),
        "batch": lambda step: (torch.randn(8, 32), torch.randn(8, 32)),
        "loss": F.mse_loss,
        "optimizer": torch.optim.AdamW,
    }


MODELS = {
    "resnet50": resnet,
    "distilgpt2": partial(language, "distilbert/distilgpt2"),
    "smollm2": partial(language, "HuggingFaceTB/SmolLM2-135M"),
    "billion": billion,
    "small-gpt": lambda: dict(vars(ZOO["gpt"])),
    "layers-100": partial(deep, 100),
    "layers-1000": partial(deep, 1000),
}


def _reordered(layer, x):
    """The same products, added in two parts."""
    weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
    # The math library may cut in the middle itself, and SmolLM2 (576 wide) would keep every bit.
    cut, rows = len(weight) // 2 + 5 * (len(weight) % 288 == 0), x.flatten(0, -2)
    result = torch.addmm(rows[:, :cut] @ weight[:cut], rows[:, cut:], weight[cut:])
    return (result if layer.bias is None else result + layer.bias).unflatten(0, x.shape[:-1])


def _norm_by_hand(layer, x):
    x = x - x.mean(-1, keepdim=True)
    return x * (x.square().mean(-1, keepdim=True) + layer.eps).rsqrt() * layer.weight + layer.bias


def rounding_differently(parts):
    """The same model, in which every linear layer and norm adds in another order."""
    ways = {"Linear": _reordered, "Conv1D": _reordered, "LayerNorm": _norm_by_hand}

    def model():
        built = parts["model"]()
        for layer in built.modules():
            if way := ways.get(type(layer).__name__):
                layer.forward = way.__get__(layer)
        return built

    return parts | {"model": model}
