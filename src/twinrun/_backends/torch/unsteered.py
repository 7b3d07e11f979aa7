"""Candidates that cannot run in lockstep: a black box, and a quantized model."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from twinrun._backends.shared import cases
from twinrun._backends.torch import arrays, flags, private, stepping, trees
from twinrun._backends.torch.surroundings import Surroundings
from twinrun._case import Case
from twinrun._dump import FLOAT8_BITS, PRECISIONS, ROW, Dump, Grid, Quantization
from twinrun._errors import UsageError
from twinrun._report import Phase
from twinrun._side import Array
from twinrun._trace.store import digest, glance


class _Loaded(Protocol):
    name: str
    seed: int
    case: Case
    surroundings: Surroundings


class Unsteered(Exception):
    """A candidate's model can only be run as it is. This is also what runs it."""

    def __init__(self, loaded: _Loaded, model: Any) -> None:
        self._loaded, self._model = loaded, model
        self._quantization = quantization_of(model) if isinstance(model, nn.Module) else None
        self.trains = bool(loaded.case.optimizer or loaded.case.optimizers or loaded.case.step)

    def __call__(self, step: int, inputs: Mapping[str, Array]) -> Dump:
        loaded, shown = self._loaded, dict[str, Array]()
        if (precision := loaded.case.precision) not in (None, *PRECISIONS):
            raise UsageError(
                f'{loaded.name}: precision is {precision!r}. Set it to "float16" or "bfloat16".'
            )
        with loaded.surroundings.active(), torch.no_grad(), ExitStack() as stack:
            flags.seed_all(cases.seed_for(loaded.seed, cases.BATCH_STREAM, step))
            batch = cases.users_code(private.TORCH_FOLDER, Phase.DATA, loaded.case.batch, step)
            cases.check_batch(loaded.name, step, batch)
            if isinstance(self._model, nn.Module):
                given = batch[0]
                self._watch(self._model.eval(), shown, stack)
            else:
                given = _in_numpy(batch[0])
            run = stepping.call_model
            output = cases.users_code(private.TORCH_FOLDER, Phase.FORWARD, run, self._model, given)
        results = {
            slot if slot[:1].isalpha() else f"output.{slot}".rstrip("."): array
            for slot, array in _arrays_in(output)
        }
        precision = precision or self._narrowest(shown)
        return Dump(
            loaded.name,
            {name: glance(array) for name, array in (shown | results).items()},
            precision,
            self._quantization,
            outputs=tuple(results),
            weights=self._weights if self._quantization else None,
        )

    def _weights(self) -> Iterator[tuple[str, Array]]:
        for name, weight in self._model.named_parameters():
            plain = weight if arrays.is_plain(weight) else weight.dequantize()
            yield name, arrays.to_array(plain.float().cpu())
        for path, module in self._model.named_modules():
            for name, held in _packed(module):
                yield f"{path}.{name}", arrays.to_array(held.dequantize())

    @staticmethod
    def _narrowest(shown: Mapping[str, Array]) -> str | None:
        return next((a.dtype.name for a in shown.values() if a.dtype.name in PRECISIONS[1:]), None)

    @staticmethod
    def _watch(model: nn.Module, shown: dict[str, Array], stack: ExitStack) -> None:
        seen = set[bytes]()

        def keep(name: str, made: Any, once: bool = False) -> None:
            for _, array in [*_arrays_in(made)][:1]:
                while name in shown:
                    name += "'"
                shown.update({} if once and digest(array) in seen else {name: array})
                seen.add(digest(array))

        def watch(path: str, module: nn.Module) -> None:
            stack.enter_context(module.register_forward_hook(lambda _, x, made: keep(path, made)))
            if next(module.children(), None) is None or callable(getattr(module, "weight", None)):
                before = module.register_forward_pre_hook(
                    lambda _, x: keep(f"{path}.input", x, True)
                )
                stack.enter_context(before)

        for path, module in model.named_modules():
            if path and not isinstance(module, nn.Identity):
                watch(path, module)


def _in_numpy(inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return {name: _in_numpy(value) for name, value in inputs.items()}
    if type(inputs) in (tuple, list):
        return type(inputs)(map(_in_numpy, inputs))
    return np.array(arrays.to_array(inputs.cpu())) if isinstance(inputs, Tensor) else inputs


def _arrays_in(output: Any, slot: str = "") -> Iterator[tuple[str, Array]]:
    """Copy the tensors of a result, whichever library has made them."""
    first = output
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, float):
        yield slot, np.array(output)
    elif isinstance(output, Mapping | tuple | list):
        for name, item in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from _arrays_in(item, f"{slot}.{name}".lstrip("."))
    elif isinstance(output, Tensor):
        if (array := trees.read(trees.Leaf(slot, output, False))) is not None:
            yield slot, np.array(array)
    elif hasattr(output, "__array__"):
        yield slot, np.array(output)


def _is_torch_ao(module: nn.Module) -> bool:
    home = type(module).__module__
    return home.startswith("torch.ao.nn.") and ".quantized." in home


def _packed(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Give the weights that a module of torch.ao's holds in place of parameters."""
    for name in ("weight", "bias") if _is_torch_ao(module) else ():
        getter = getattr(module, f"get_{name}", None) or getattr(module, name, None)
        found = getter() if callable(getter) else None
        named = found.items() if isinstance(found, Mapping) else [(name, found)]
        yield from ((name, held) for name, held in named if isinstance(held, Tensor))


def quantization_of(model: nn.Module) -> Quantization | None:
    """Read what torchao's weights and torch.ao's modules declare. None if there are neither."""
    weights, activations, is_static = list[tuple[int, Grid]](), None, False
    for weight in model.parameters():
        if type(weight).__module__.startswith("torchao"):
            weights.append((weight.numel(), _torchao_grid(weight)))
            ways = "act_quant_kwargs", "activation_quantization", "input_quant_func"
            for way in filter(None, (getattr(weight, name, None) for name in ways)):
                bits = FLOAT8_BITS if "float8" in str(way).lower() else 8
                is_coarse = "PerTensor" in str(way) or "reduce_range=True" in str(way)
                activations = Grid(bits - is_coarse, None if is_coarse else ROW)
    for module in model.modules():
        home = type(module).__module__
        if not _is_torch_ao(module):
            continue
        is_embedding = "Embedding" in type(module).__name__
        is_static |= not is_embedding and hasattr(module, "scale") and ".dynamic" not in home
        # Its kernels take activations in 7 bits, lest their sums overflow.
        activations = activations if is_embedding or "Packed" in str(type(module)) else Grid(7)
        for _, held in _packed(module):
            if held.is_quantized:
                per_tensor = held.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric)
                bits = 4 if held.dtype == torch.quint4x2 else 8
                group = None if per_tensor else held.numel() // len(held)
                weights.append((held.numel(), Grid(bits, group)))
    return Quantization(tuple(weights), activations, is_static) if weights or is_static else None


def _torchao_grid(weight: Any) -> Grid:
    inner = getattr(weight, "original_weight_tensor", weight)
    stored = (getattr(inner, name) for name in inner.__tensor_flatten__()[0])
    data = max(stored, key=lambda tensor: tensor.nbytes)
    declared = str(getattr(inner, "target_dtype", "")).rpartition("int")[2]
    bits = int(declared) if declared.isdigit() else round(8 * data.nbytes / weight.numel())
    bits = FLOAT8_BITS if "float8" in str(data.dtype) else bits
    bits -= bool(getattr(inner, "reduce_range", False))
    return Grid(bits, int(math.prod(np.atleast_1d(getattr(inner, "block_size", weight.shape)))))
