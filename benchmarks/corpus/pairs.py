"""Pairs of recipes whose right verdict is known by construction."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import zoo
from edits import (
    Edit,
    both,
    model_edit,
    optimizer_edit,
    original,
    rewrite,
    setting,
    swap,
    wrong_backward,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo import ZOO


@dataclass(frozen=True)
class Pair:
    """`network` against `edit(network)`. A harmless pair has no phase."""

    name: str
    network: str
    edit: Edit
    phase: str | None = None
    where: str | None = None


def split_linear(self, x):
    half = x.shape[-1] // 2
    y = F.linear(x[..., half:], self.weight[:, half:], self.bias)
    return y + F.linear(x[..., :half], self.weight[:, :half])


def unfolded_conv(self, x):
    if self.groups > 1:
        return original(self)(x)
    columns = F.unfold(x, self.kernel_size, 1, self.padding, self.stride)
    y = self.weight.flatten(1) @ columns
    y = y if self.bias is None else y + self.bias[:, None]
    return y.unflatten(-1, (math.isqrt(y.shape[-1]), -1))


def layer_norm(self, x, correction=0):
    spread = x.var(-1, keepdim=True, correction=correction)
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(spread + self.eps) * self.weight + self.bias


def erf_gelu(self, x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def log_softmax_loss(logits, target):
    logits = logits.flatten(0, -2)
    return (logits.logsumexp(-1) - logits.gather(-1, target.reshape(-1, 1))[:, 0]).mean()


def unrolled_lstm(self, x, forget_bias=0.0):
    ends = []
    for w_ih, w_hh, b_ih, b_hh in self.all_weights:
        h = c = x.new_zeros(x.shape[0], self.hidden_size)
        outputs = []
        for column in x.unbind(1):
            i, f, g, o = (F.linear(column, w_ih, b_ih) + F.linear(h, w_hh, b_hh)).chunk(4, -1)
            c = (f + forget_bias).sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        x = torch.stack(outputs, 1)
        ends.append((h, c))
    return x, tuple(torch.stack(part) for part in zip(*ends, strict=False))


def through(dtype):
    """A forward whose result passes through a narrower type."""
    return lambda self, x: (y := original(self)(x)).to(dtype).to(y.dtype)


def one_element_off(self, x):
    y = original(self)(x).contiguous()
    error = torch.zeros_like(y)
    error.view(-1)[-1] = 1e-3
    return y + error


def last_row_zeroed(grad):
    return torch.cat([grad[:-1], torch.zeros_like(grad[-1:])])


def repeat_at(step, batch):
    return lambda now: batch(now - 1 if now == step else now)


def untie(model):
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())


def attention(**changes):
    return lambda self, q, k, v: zoo.attend_by_hand(q, k, v, **changes)


def recomputed(**options):
    return lambda self, x: checkpoint(original(self), x, use_reentrant=False, **options)


CHANNELS_LAST = model_edit(lambda model: model.to(memory_format=torch.channels_last))
SPLIT = rewrite(nn.Linear, split_linear)
BY_HAND = both(rewrite(zoo.Attention, attention(), "attend"), rewrite(nn.LayerNorm, layer_norm))

HARMLESS = [
    *(Pair("split-matmul", net, SPLIT) for net in ZOO),
    *(Pair("fused-optimizer", net, optimizer_edit(fused=True)) for net in ZOO),
    *(Pair("log-softmax-loss", net, swap(loss=log_softmax_loss)) for net in ZOO),
    *(Pair("channels-last", net, CHANNELS_LAST) for net in ("alexnet", "deconv", "seresnext")),
    *(Pair("unfolded-conv", net, rewrite(nn.Conv2d, unfolded_conv)) for net in ("alexnet", "deconv", "seresnext")),
    *(Pair("attention-and-norm-by-hand", net, BY_HAND) for net in ("gpt", "moe")),
    *(Pair("erf-gelu", net, rewrite(nn.GELU, erf_gelu)) for net in ("gpt", "moe")),
    Pair("recomputed-blocks", "gpt", rewrite(zoo.Block, recomputed())),
    Pair("unrolled", "lstm", rewrite(nn.LSTM, unrolled_lstm)),
    Pair("tanh-from-sigmoid", "mlp", rewrite(nn.Tanh, lambda self, x: 2 * torch.sigmoid(2 * x) - 1)),
]  # fmt: skip

BUGS = [
    Pair("norm-eps", "gpt", setting("blocks.2.ln1", eps=1e-6), "forward", "blocks.2.ln1"),
    Pair("tanh-gelu", "gpt", setting("blocks.1.mlp.act", approximate="tanh"), "forward", "blocks.1.mlp.act"),
    Pair("tanh-gelu", "moe", setting("blocks.1.mlp.experts.2.act", approximate="tanh"), "forward", "blocks.1.mlp.experts.2.act"),
    Pair("unbiased-variance", "gpt", rewrite("blocks.3.ln2", lambda self, x: layer_norm(self, x, 1)), "forward", "blocks.3.ln2"),
    Pair("mask-off-by-one", "gpt", rewrite("blocks.1.attn", attention(peek=1), "attend"), "forward", "blocks.1.attn"),
    Pair("attention-scale", "moe", rewrite("blocks.1.attn", attention(scale=1.001), "attend"), "forward", "blocks.1.attn"),
    Pair("dropout-rate", "gpt", setting("blocks.2.drop", p=0.101), "forward", "blocks.2.drop"),
    Pair("half-precision-leak", "mlp", rewrite("4", through(torch.float16)), "forward", "4"),
    Pair("half-precision-leak", "seresnext", rewrite("blocks.2.expand", through(torch.float16)), "forward", "blocks.2.expand"),
    Pair("one-element", "alexnet", rewrite("features.4", one_element_off), "forward", "features.4"),
    Pair("one-element", "deconv", rewrite("deconv", one_element_off), "forward", "deconv"),
    Pair("reflect-padding", "seresnext", setting("blocks.1.grouped", padding_mode="reflect"), "forward", "blocks.1.grouped"),
    Pair("norm-eps", "seresnext", setting("blocks.2.bn2", eps=2e-5), "forward", "blocks.2.bn2"),
    Pair("response-norm-alpha", "alexnet", setting("features.2", alpha=0.011), "forward", "features.2"),
    Pair("forget-bias", "lstm", rewrite("lstm", lambda self, x: unrolled_lstm(self, x, 1e-3)), "forward", "lstm"),
    Pair("eps-among-harmless-changes", "gpt", both(both(SPLIT, BY_HAND), setting("blocks.2.ln2", eps=1e-6)), "forward", "blocks.2.ln2"),
    Pair("eps-among-harmless-changes", "seresnext", both(CHANNELS_LAST, setting("blocks.3.bn3", eps=2e-5)), "forward", "blocks.3.bn3"),
    Pair("gradient-scaled", "mlp", wrong_backward("3", lambda grad: grad * 1.0001), "backward", "3"),
    Pair("gradient-scaled", "gpt", wrong_backward("blocks.2.mlp.act", lambda grad: grad * 1.001), "backward", "blocks.2.mlp.act"),
    Pair("gradient-scaled-among-harmless-changes", "seresnext", both(CHANNELS_LAST, wrong_backward("blocks.1.grouped", lambda grad: grad * 1.001)), "backward", "blocks.1.grouped"),
    Pair("gradient-misses-last-row", "deconv", wrong_backward("deconv", last_row_zeroed), "backward", "deconv"),
    Pair("detached-gate", "seresnext", rewrite("blocks.2.gate", lambda self, x: x.sigmoid().detach()), "backward", "blocks.2.gate"),
    Pair("recompute-loses-rng", "gpt", rewrite("blocks.1.drop", recomputed(preserve_rng_state=False)), "backward", "blocks.1.drop"),
    Pair("frozen-layer", "alexnet", model_edit(lambda model: model.features[4].weight.requires_grad_(False)), "backward", "features.4"),
    Pair("label-smoothing", "mlp", swap(loss=partial(F.cross_entropy, label_smoothing=1e-3)), "loss"),
    Pair("adam-eps", "gpt", optimizer_edit(eps=1e-7), "update"),
    Pair("adam-beta2", "lstm", optimizer_edit(betas=(0.9, 0.998)), "update"),
    Pair("weight-decay", "moe", optimizer_edit(weight_decay=0.09), "update"),
    Pair("weight-decay", "seresnext", optimizer_edit(weight_decay=0.0), "update"),
    Pair("nesterov", "alexnet", optimizer_edit(nesterov=True), "update"),
    Pair("dampening", "mlp", optimizer_edit(dampening=0.001), "update"),
    Pair("norm-momentum", "seresnext", setting("blocks.1.bn2", momentum=0.099), "state", "blocks.1.bn2"),
    Pair("recompute-updates-statistics-twice", "seresnext", rewrite("blocks.2", recomputed()), "state", "blocks.2.bn1"),
    Pair("untied-head", "gpt", model_edit(untie), "state", "head"),
    Pair("repeated-batch", "lstm", swap(batch=repeat_at(2, zoo.tokens)), "data"),
]  # fmt: skip

PAIRS = HARMLESS + BUGS
