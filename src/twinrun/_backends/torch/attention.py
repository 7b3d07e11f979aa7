"""Fused attention as a plain formula, and the dropout mask that its kernels keep to themselves.

Attention is linear in its values and in its mask. So a kernel shows its mask when it is run on
unit vectors, and takes another if the formula's result for the difference of the two is added.
The kernel still runs with its own dropout, forward and backward, and any fault of its stays.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.torch import arrays, devices, private
from twinrun._backends.torch.operators import Facts, Keywords

FORWARDS = tuple(
    f"_scaled_dot_product_{kind}_attention" for kind in ("efficient", "flash", "cudnn")
)
BACKWARDS = tuple(f"{name}_backward" for name in FORWARDS)


def drops(known: Facts, named: Keywords) -> bool:
    """Whether it is a fused kernel with dropout, forward or backward."""
    is_fused = known.name in (*FORWARDS, *BACKWARDS)
    return is_fused and 0 < named.get("dropout_p", 0) < 1 and arrays.is_plain(named["query"])


class Formula:
    """One call of a fused kernel, computed by plain operators in the device's widest type.

    Args:
        known: The kernel, forward or backward.
        named: Its arguments.
        mask: Multiplies the attention weights, with dropout's scale. None keeps them all.
    """

    def __init__(self, known: Facts, named: Keywords, mask: Tensor | None) -> None:
        query, scale, self._named = named["query"], named.get("scale"), named
        self._type = torch.float64 if devices.has_float64(query.device) else torch.float32
        self._query, self._key, self._value = map(self._for_each_head, ("query", "key", "value"))
        self._scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = self._query @ self._key.mT * self._scale
        if (bias := named.get("attn_bias")) is not None:
            scores = scores + bias
        if named.get("is_causal"):
            rows, columns = scores.shape[-2:]
            # Flash attention lines up the last query with the last key, and the others the first.
            diagonal = 1 + (columns - rows if "flash" in known.name else 0)
            future = scores.new_ones(rows, columns, dtype=torch.bool).triu(diagonal)
            scores = scores.masked_fill(future, -math.inf)
        blind = scores.isneginf().all(-1, keepdim=True)
        self._weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        self._mask = 1.0 if mask is None else mask.to(self._type) / (1 - named["dropout_p"])

    def _for_each_head(self, name: str) -> Tensor:
        tensor: Tensor = self._named[name].to(self._type)
        return tensor.repeat_interleave(self._named["query"].shape[-3] // tensor.shape[-3], -3)

    def output(self) -> Tensor:
        return torch.matmul(self._weights * self._mask, self._value)

    def gradients(self) -> list[Tensor | None]:
        """Give the gradients of the query, the key, the value and the bias."""
        named, weights = self._named, self._weights
        given = named["grad_out" if "grad_out" in named else "grad_out_"].to(self._type)
        of_weights = given @ self._value.mT * self._mask
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        by_head = of_scores.mT @ self._query * self._scale, (weights * self._mask).mT @ given
        heads, bias = named["key"].shape[-3], named.get("attn_bias")
        return [
            of_scores @ self._key * self._scale,
            *(gradient.unflatten(-3, (heads, -1)).sum(-3) for gradient in by_head),
            None if bias is None else of_scores.sum_to_size(bias.shape),
        ]


def drawn_mask(
    operator: private.Operator, named: Keywords, generator: torch.Generator, state: Tensor
) -> Tensor:
    """The weights that a kernel keeps if it begins with this state of its generator."""
    tensors = ((name, value) for name, value in named.items() if isinstance(value, Tensor))
    blank = {name: arrays.empty_like(tensor, tensor.dtype).zero_() for name, tensor in tensors}
    blank["value"] = value = torch.zeros_like(named["value"])
    columns, (length, width), after = [], value.shape[-2:], generator.get_state()
    for start in range(0, length, width):
        value.zero_()[..., start : start + width, :].diagonal(0, -2, -1).fill_(1)
        generator.set_state(state)
        columns.append(operator(**named | blank)[0][..., : length - start] != 0)
    generator.set_state(after)
    return torch.cat(columns, -1)


def _name_of(philox: Sequence[Tensor]) -> Hashable:
    """A kernel hands its generator's state to its backward pass, which draws the mask again."""
    return tuple(tuple(tensor.reshape(-1).tolist()) for tensor in philox)


class Masks:
    """Makes the fused kernels of one step drop the weights that are asked for."""

    def __init__(self) -> None:
        self._masks: dict[Hashable, tuple[Tensor, Tensor | None]] = {}  # wanted, less the drawn

    def impose(
        self, known: Facts, named: Keywords, results: Any, drawn: Tensor, wanted: Tensor
    ) -> None:
        """Change a forward kernel's output in place, from that of its `drawn` mask."""
        change = None if drawn.equal(wanted) else wanted.to(torch.int8) - drawn.to(torch.int8)
        philox = results[2:4] if "efficient" in known.name else results[6:8]
        self._masks[_name_of(philox)] = wanted, change
        if change is not None:
            results[0].add_(Formula(known, named, change).output())

    def _find(self, named: Keywords) -> tuple[Tensor | None, Tensor | None]:
        name = _name_of([named["philox_seed"], named["philox_offset"]])
        return self._masks.get(name, (None, None))

    def imposed(self, named: Keywords) -> Tensor | None:
        """The mask of a backward kernel's forward pass, if that was seen."""
        return self._find(named)[0]

    def backward(self, operator: private.Operator, known: Facts, named: Keywords) -> Any:
        if (change := self._find(named)[1]) is None:
            return operator(**named)
        formula, output = Formula(known, named, change), named["out"]
        as_drawn = arrays.empty_like(output, output.dtype).copy_(output - formula.output())
        results = operator(**named | {"out": as_drawn})
        for result, more in zip(results, formula.gradients(), strict=False):
            if result is not None and more is not None:
                result.add_(more)
        return results
