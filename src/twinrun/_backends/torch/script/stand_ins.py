"""Plain formulas for fused kernels that have no float64 version, or exist on one device only.

Each takes the operator's arguments by name, and gives None for a result that is only a workspace.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from twinrun._backends.torch import attention, flags
from twinrun._backends.torch.operators import Facts

MASKED = "twinrun.dropout_with_mask"
KEPT = "kept"  # on a tape, a further argument of fused attention: its dropout mask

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


def _attention(known: Facts, **named: Any) -> Results:
    if named.get("dropout_p") and KEPT not in named:
        raise TypeError("the kernel's dropout mask is not known")
    formula = attention.Formula(known, named, named.get(KEPT))
    return [formula.output()] if known.name in attention.FORWARDS else formula.gradients()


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


def _cudnn_rnn(input: Tensor, hx: Tensor, weight: Sequence[Tensor], **named: Any) -> Results:
    """Run PyTorch's own cells. A weight that is named by its number replaces the listed one."""
    if named["dropout"] and named["train"]:
        raise TypeError("the kernel's dropout masks are not known")
    cell: Any = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[named["mode"]]
    state = hx if named.get("cx") is None else (hx, named["cx"])
    weights = [named.get(str(number), own) for number, own in enumerate(weight)]
    shared = state, weights, named["weight_stride0"] >= 4, named["num_layers"], 0.0, True
    with flags.using({"cudnn.enabled": False}):
        if sizes := named["batch_sizes"]:
            found = cell(input, torch.tensor(sizes), *shared, named["bidirectional"])
        else:
            found = cell(input, *shared, named["bidirectional"], named["batch_first"])
    return [*found]


def _cudnn_rnn_backward(**named: Any) -> Results:
    weights = {str(number): own for number, own in enumerate(named["weight"])}
    names = ["input", "hx", *["cx"] * (named.get("cx") is not None), *weights]
    given = [named.get(name) for name in ("grad_output", "grad_hy", "grad_cy")]
    return _gradients(_cudnn_rnn, names, given, named | weights)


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


_BY_NAME: dict[str, Callable[..., Any]] = {
    "mkldnn_rnn_layer": partial(_lstm, [f"weight{number}" for number in range(4)]),
    "mkldnn_rnn_layer_backward": _lstm_backward,
    "_cudnn_rnn": _cudnn_rnn,
    "_cudnn_rnn_backward": _cudnn_rnn_backward,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
}
# Arguments that no formula here reads, so they may be unknown.
WORKSPACES = frozenset(
    {"workspace", "reserveSpace", "logsumexp", "cum_seq_q", "cum_seq_k"}
    | {"philox_seed", "philox_offset", "reserve", "weight_buf", "dropout_state"}
)


def find(known: Facts) -> Callable[..., Any] | None:
    is_attention = known.name in (*attention.FORWARDS, *attention.BACKWARDS)
    return partial(_attention, known) if is_attention else _BY_NAME.get(known.name)
