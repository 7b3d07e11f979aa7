"""Call a language model on the same tokens in another layout.

A model says what it can do by the names of its arguments, which are those that transformers and
the common reference implementations use.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from twinrun._backends.torch import trees
from twinrun._errors import CannotRun

MASK, POSITIONS, LABELS = "attention_mask", "position_ids", "labels"
CACHES = ("past_key_values", "cache_params", "kv_cache", "cache", "past")
_COLUMNS = ("input_pos", "cache_position")  # a tensor of the tokens' columns
_START = "start_pos"  # the first one's column
_IGNORED_LABEL = -100
_DECODER = "decoder_"


def parameters_of(model: nn.Module) -> list[str]:
    """Name a model's arguments. PEFT's wrappers pass on what they do not name."""
    inner = getattr(model, "get_base_model", lambda: model)()
    return [*inspect.signature(inner.forward).parameters]


@dataclass(frozen=True)
class TokenInputs:
    """A model's inputs by name, of which `slot` holds the tokens."""

    given: dict[str, Any]
    slot: str
    takes: list[str]
    first_position: int

    @classmethod
    def of(cls, model: nn.Module, inputs: Any, decoder: bool = False) -> "TokenInputs":
        takes = parameters_of(model)
        positional = inputs if isinstance(inputs, tuple) else (inputs,)
        given = dict(
            inputs if isinstance(inputs, Mapping) else zip(takes, positional, strict=False)
        )
        usual = [f"{_DECODER}input_ids"] * decoder + ["input_ids", *given]
        ids = (
            name
            for name in usual
            if isinstance(value := given.get(name), Tensor) and name not in (MASK, LABELS)
            if value.ndim == 2 and not (value.is_floating_point() or value.dtype == torch.bool)
        )
        if (slot := next(ids, None)) is None:
            raise CannotRun("no input holds token ids, as integers of shape [rows, length]")
        # RoBERTa and its kin count positions from after the padding's.
        tables = (m for path, m in model.named_modules() if path.endswith("position_embeddings"))
        padding = next((getattr(table, "padding_idx", None) for table in tables), None)
        return cls(given, slot, takes, 0 if padding is None else padding + 1)

    @property
    def ids(self) -> Tensor:
        ids: Tensor = self.given[self.slot]
        return ids

    @property
    def prefix(self) -> str:
        return _DECODER * self.slot.startswith(_DECODER)

    @property
    def has_decoder(self) -> bool:
        return f"{_DECODER}input_ids" in self.takes

    def per_token(self) -> dict[str, Tensor]:
        """Give the inputs that have a value for each token."""
        return {
            name: value
            for name, value in self.given.items()
            if isinstance(value, Tensor) and value.shape == self.ids.shape
            if name.startswith(_DECODER) == bool(self.prefix)
            if not (name == LABELS and self.has_decoder)
        }

    def real(self) -> Tensor:
        mask = self.per_token().get(self.prefix + MASK)
        return torch.ones_like(self.ids, dtype=torch.bool) if mask is None else mask != 0


def decode(model: nn.Module, inputs: TokenInputs, prompt: int, cache: Any) -> None:
    """Give a model its prompt, and then one token at a time."""
    length, takes = inputs.ids.shape[1], inputs.takes
    name = next((name for name in CACHES if name in takes), None)
    if name is None and not {*_COLUMNS, _START}.intersection(takes):
        raise CannotRun(
            f"the model takes no cache (as {', '.join(CACHES)}) and no place in one (as "
            f"{', '.join((*_COLUMNS, _START))}). Write its decoding loop as a second case"
        )
    given = {key: value for key, value in inputs.given.items() if key != LABELS}
    pieces = {key: value for key, value in inputs.per_token().items() if key != LABELS}
    for start, end in zip([0, *range(prompt, length)], range(prompt, length + 1), strict=True):
        for key, value in pieces.items():
            given[key] = value[:, 0 if key.endswith(MASK) else start : end].contiguous()
        columns = torch.arange(start, end, device=inputs.ids.device)
        offered = {**dict.fromkeys(_COLUMNS, columns), _START: start, "use_cache": True}
        given |= {key: value for key, value in offered.items() if key in takes}
        if name is None:
            model(**given)
            continue
        output = model(**given | {name: cache})
        if (cache := _cache_in(output, name)) is None:
            raise CannotRun(
                f"the model does not return its cache. Return (logits, {name}), or write its "
                "decoding loop as a second case"
            )
        if (encoded := getattr(output, "encoder_last_hidden_state", None)) is not None:
            given = {k: v for k, v in given.items() if k.startswith(_DECODER) or k == MASK}
            given["encoder_outputs"] = (encoded,)


def _cache_in(output: Any, name: str) -> Any:
    if isinstance(output, tuple) and not hasattr(output, name):
        return output[-1] if len(output) > 1 else None
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def left_padded(model: nn.Module, inputs: TokenInputs) -> Any:
    """Call a model with each row's tokens at its right end, behind unequal padding."""
    needed = [inputs.prefix + name for name in (MASK, POSITIONS)[: 1 + bool(inputs.prefix)]]
    if lacking := [name for name in needed if name not in inputs.takes]:
        raise CannotRun(f"the model takes no {lacking[0]}, which would tell it of the padding")
    real = inputs.real()
    rows, columns = real.nonzero(as_tuple=True)
    lengths, positions = real.sum(1), real.cumsum(1)[real] - 1
    # Rows of one length would all be padded alike, so each second one is padded on the right too.
    behind = (lengths == lengths[0]).all() * (torch.arange(len(real), device=real.device) % 2)
    width = real.shape[1] + 3
    moved = rows, positions + width - (lengths + behind)[rows]
    given = _relaid(inputs, (rows, columns), moved, (len(real), width), positions)
    mask = inputs.given.get(needed[0], inputs.ids).new_zeros(len(real), width)
    given[needed[0]] = mask.index_put_(moved, mask.new_ones(()))
    return _call(model, inputs, given, (rows, columns), moved)


def packed(model: nn.Module, inputs: TokenInputs) -> Any:
    """Call a model with all rows end to end in one, told apart by their positions alone."""
    if inputs.has_decoder or POSITIONS not in inputs.takes:
        raise CannotRun(f"only a decoder that takes {POSITIONS} can tell packed sequences apart")
    real = inputs.real()
    rows, columns = real.nonzero(as_tuple=True)
    moved = torch.zeros_like(rows), torch.arange(len(rows), device=real.device)
    given = _relaid(inputs, (rows, columns), moved, (1, len(rows)), real.cumsum(1)[real] - 1)
    given.pop(MASK, None)
    given |= {"use_cache": False} if "use_cache" in inputs.takes else {}
    return _call(model, inputs, given, (rows, columns), moved)


_Index = tuple[Tensor, Tensor]


def _relaid(
    inputs: TokenInputs, old: _Index, new: _Index, shape: tuple[int, int], positions: Tensor
) -> dict[str, Any]:
    values = {name: tensor[old] for name, tensor in inputs.per_token().items()}
    if (name := inputs.prefix + POSITIONS) in inputs.takes and name not in values:
        values[name] = positions + inputs.first_position
    if LABELS in values and not inputs.has_decoder and any(name in inputs.takes for name in CACHES):
        # A causal model shifts its labels, and no earlier token predicts the first.
        values[LABELS] = values[LABELS].masked_fill(positions == 0, _IGNORED_LABEL)
    return inputs.given | {
        name: flat.new_full(shape, _IGNORED_LABEL * (name == LABELS)).index_put_(new, flat)
        for name, flat in values.items()
    }


def _call(
    model: nn.Module, inputs: TokenInputs, given: dict[str, Any], old: _Index, new: _Index
) -> Any:
    """Give the model's results in the batch's own layout, which the case's loss expects."""
    output = model(**given)
    height, width = given[inputs.slot].shape

    def restored(tensor: Tensor) -> Tensor:
        """A result that is one column short has a value between each token and the next."""
        short = width - tensor.shape[1]
        has_next = (old[0].roll(-1) == old[0]) & (old[1].roll(-1) > old[1])
        before, after = ([axis[has_next] if short else axis for axis in at] for at in (old, new))
        shape = len(inputs.ids), inputs.ids.shape[1] - short, *tensor.shape[2:]
        return tensor.new_zeros(shape).index_put(tuple(before), tensor[tuple(after)])

    relaid = (
        tensor
        for _, tensor, _ in trees.leaves(output)
        if tensor.shape[:2] in ((height, width), (height, width - 1))
        if inputs.prefix or not inputs.has_decoder
    )
    return trees.swap(output, {id(tensor): restored(tensor) for tensor in relaid})
