"""A network with so many ReLUs that rounding flips one in nearly every run."""

import torch
import transformers as hf
from helpers import case, edited, finds, quiet, scale_gradient, seq, wrap
from torch import nn


def wide_net():
    def layer(inputs):
        return seq(conv=nn.Conv2d(inputs, 16, 3, padding=1), norm=nn.BatchNorm2d(16), act=nn.ReLU())

    return seq(
        a=layer(3), b=layer(16), c=layer(16), pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten()
    )


BASE = case(
    model=wide_net, batch=lambda step: (torch.randn(16, 3, 48, 48), torch.randint(16, (16,)))
)


def coarse_norms(graph):
    """Channels-last BatchNorm sums in float32: harmless, and far from the reference's bits."""
    for module in graph.modules():
        if type(module) is nn.Conv2d:
            module.__class__ = ChannelsLastConv


class ChannelsLastConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).contiguous(memory_format=torch.channels_last)


def test_flips_in_every_nudged_run_are_no_fault():
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1], num_labels=5)
    resnet = case(
        model=lambda: hf.ResNetForImageClassification(config),
        batch=lambda step: (torch.randn(16, 3, 96, 96), torch.randint(5, (16,))),
        loss=lambda output, target: nn.functional.cross_entropy(output.logits, target),
    )
    quiet(resnet, "channels-last", seed=1, steps=1)


def test_a_small_steady_fault_is_still_found():
    wrong = wrap("b.conv", lambda old, x: old(scale_gradient(x, 1.0005)))
    finds(BASE, edited(BASE, coarse_norms, wrong), ("backward", "b.conv"), steps=1)

    quiet(BASE, [coarse_norms], steps=1)

    def narrow_only(graph):
        def fault(old, x):
            return old(x if x.dtype == torch.float64 else scale_gradient(x, 1.3))

        coarse_norms(graph)
        if "b.conv" in dict(graph.named_modules()):
            wrap("b.conv", fault)(graph)

    finds(BASE, [narrow_only], ("backward", "b.conv"), steps=1)
