"""Plain formulas for fused kernels that have no float64 version, or exist on one device only.

Each takes the operator's arguments by name, and gives None for a result that is only a workspace.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

MASKED = "twinrun.dropout_with_mask"

Results = Sequence[Tensor | None]


def masked(input: Tensor, p: float, mask: Tensor, **_: Any) -> Tensor:
    return input * mask * (1 / (1 - p) if p < 1 else 0)


def _gradients(
    forward: Callable[..., Results], names: Sequence[str], given: Results, named: dict[str, Any]
) -> Results:
    with torch.enable_grad():
        leaves = {
            name: named[name].detach().requires_grad_()
            for name in names
            if named.get(name) is not None
        }
        results = zip(forward(**named | leaves), given, strict=False)
        total: Any = sum((a * b).sum() for a, b in results if a is not None and b is not None)
        found = torch.autograd.grad(total, [*leaves.values()], materialize_grads=True)
    by_name = dict(zip(leaves, found, strict=True))
    return [by_name.get(name) for name in names]


def _attention(query: Tensor, key: Tensor, value: Tensor, **named: Any) -> Results:
    if named.get("dropout_p"):
        raise TypeError("the kernel kept its dropout mask")
    key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scale = named.get("scale")
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if (bias := named.get("attn_bias")) is not None:
        scores = scores + bias
    if named.get("is_causal"):
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    return [scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ value]


def _attention_backward(**named: Any) -> Results:
    gradient = named["grad_out"] if "grad_out" in named else named["grad_out_"]
    return _gradients(_attention, ("query", "key", "value", "attn_bias"), [gradient], named)


def _lstm(weights: Sequence[str], input: Tensor, hx_: Tensor, **named: Any) -> Results:
    w_input, w_hidden, *biases = (named[name] for name in weights)
    biases = biases if named["has_biases"] else [None, None]
    h, c, outputs = hx_, named["cx_"] if "cx_" in named else named["cx_tmp"], []
    steps = functional.linear(input, w_input, biases[0])
    for row in steps.flip(0) if named["reverse"] else steps:
        i, f, g, o = (row + functional.linear(h, w_hidden, biases[1])).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        outputs.append(h := o.sigmoid() * c.tanh())
    return [torch.stack(outputs[::-1] if named["reverse"] else outputs), h, c]


def _lstm_backward(**named: Any) -> Results:
    weights = [f"weight{number}" for number in range(1, 5)]
    given = [named[name] for name in ("grad_output", "grad_hy", "grad_cy")]
    return _gradients(partial(_lstm, weights), ["input", *weights, "hx_", "cx_tmp"], given, named)


def _batch_norm(input: Tensor, epsilon: float, **named: Any) -> Results:
    held = (named.get(name) for name in ("weight", "bias", "running_mean", "running_var"))
    factor = named["exponential_average_factor"]
    found: Results = torch.ops.aten.native_batch_norm(
        input, *held, named["training"], factor, epsilon
    )
    return found


def _batch_norm_backward(grad_output: Tensor, input: Tensor, **named: Any) -> Results:
    held = ("weight", "running_mean", "running_var", "save_mean", "save_var")
    found: Results = torch.ops.aten.native_batch_norm_backward(
        grad_output, input, *map(named.get, held), True, named["epsilon"], [True] * 3
    )
    return found


_ATTENTIONS = [f"_scaled_dot_product_{kind}_attention" for kind in ("efficient", "flash", "cudnn")]
BY_NAME: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ATTENTIONS, _attention),
    **{f"{name}_backward": _attention_backward for name in _ATTENTIONS},
    "mkldnn_rnn_layer": partial(_lstm, [f"weight{number}" for number in range(4)]),
    "mkldnn_rnn_layer_backward": _lstm_backward,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
}
# Arguments that no formula here reads, so they may be unknown.
WORKSPACES = frozenset(
    {"workspace", "reserveSpace", "logsumexp", "cum_seq_q", "cum_seq_k"}
    | {"philox_seed", "philox_offset"}
)
