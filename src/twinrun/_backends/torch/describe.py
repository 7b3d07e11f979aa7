"""A model's modules and tensors as plain data, with the lines of code behind them."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from twinrun._backends.shared.describing import is_setting, schedule
from twinrun._backends.shared.users import is_users_file
from twinrun._backends.torch import arrays, private, sharding
from twinrun._errors import short_path
from twinrun._opening import Convention
from twinrun._side import ModelStructure, ModuleInfo, TensorInfo


def _is_outside_torch(filename: str) -> bool:
    return not filename.startswith((private.TORCH_FOLDER, "<frozen"))


def _caller(frame: FrameType | None) -> FrameType | None:
    while frame and not _is_outside_torch(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def is_called_by_user() -> bool:
    """Whether the function that asks was called from the user's code, perhaps through PyTorch."""
    frame = _caller(sys._getframe(2))
    return frame is not None and is_users_file(frame.f_code.co_filename)


@contextmanager
def noting_births(births: "WeakKeyDictionary[nn.Module, str]") -> Iterator[None]:
    """Note the line at which each module is put into another."""

    def note(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        frame = _caller(sys._getframe(1))
        if frame and module is not None and type(module).__hash__ is not None:
            births.setdefault(module, f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}")

    with nn.modules.module.register_module_module_registration_hook(note):
        yield


def sources(model: nn.Module, births: "WeakKeyDictionary[nn.Module, str]") -> dict[str, str | None]:
    """Find each module's own `forward`, or for one of PyTorch's, the line that made it."""
    found: dict[str, str | None] = {}
    for path, module in model.named_modules():
        forward = vars(module).get("forward") or inspect.getattr_static(
            type(module), "forward", None
        )
        code = getattr(inspect.unwrap(forward), "__code__", None) if callable(forward) else None
        born = births.get(module) if type(module).__hash__ is not None else None
        found[path] = line_of(code) or born
    return found


def line_of(code: CodeType | None) -> str | None:
    if code is None or not _is_outside_torch(code.co_filename):
        return None
    return f"{short_path(code.co_filename)}:{code.co_firstlineno}"


def structure(
    model: nn.Module, lines: Mapping[str, str | None], schedulers: Sequence[Any]
) -> ModelStructure:
    modules = {path: _described(module, lines.get(path)) for path, module in model.named_modules()}
    names: dict[int, list[str]] = {}
    weights = {id(weight) for weight in model.parameters()}
    every = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    for name, tensor in every:
        # A module that is registered twice is one module, and its weights are not tied.
        if arrays.is_plain(sharding.local(tensor)) and name.rpartition(".")[0] in modules:
            names.setdefault(id(tensor), []).append(name)
    tensors: dict[str, TensorInfo] = {}
    homes: dict[object, str] = {}
    for name, tensor in every:
        if (found := names.get(id(tensor))) and name == found[0]:
            first = homes.setdefault(arrays.place(sharding.local(tensor)), name)
            shared = None if first == name else first
            is_weight, shard = id(tensor) in weights, sharding.shard_of(tensor)
            frozen = is_weight and not tensor.requires_grad
            tensors[name] = TensorInfo(tuple(found), is_weight, shared, shard, frozen=frozen)
    return ModelStructure(modules, tensors, schedule(schedulers))


def with_beside(
    structure: ModelStructure,
    beside: Mapping[str, nn.Module],
    births: "WeakKeyDictionary[nn.Module, str]",
) -> ModelStructure:
    """Add the modules of models that no optimizer holds. Their tensors are no part of a layout."""
    modules = dict(structure.modules)
    for prefix, root in beside.items():
        lines = sources(root, births)
        for path, module in root.named_modules():
            modules[f"{prefix}.{path}" if path else prefix] = _described(module, lines[path])
    return replace(structure, modules=modules)


def _described(module: nn.Module, line: str | None) -> ModuleInfo:
    return ModuleInfo(sharding.class_of(module).__name__, line, _settings(module))


def conventions(model: nn.Module) -> dict[str, Convention]:
    found = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for name in ("running_mean", "running_var"):
            found[prefix + name] = Convention((name,), statistic=True)
        if (type(module).__name__, hasattr(module, "nf")) == ("Conv1D", True):  # GPT-2's
            found[f"{prefix}weight"] = Convention(("weight",), (1, 0))
        for kind in ("weight", "bias") if isinstance(module, nn.MultiheadAttention) else ():
            pieces = tuple(f"{part}_proj.{kind}" for part in "qkv")
            found[f"{prefix}in_proj_{kind}"] = Convention(pieces)
            found |= {prefix + piece.replace(".", "_"): Convention((piece,)) for piece in pieces}
    return found


def _settings(module: nn.Module) -> dict[str, object]:
    shared = {
        name: value
        for kind in reversed(sharding.class_of(module).__mro__[:-2])
        for name, value in vars(kind).items()
    }
    return {
        name: value
        for name, value in (shared | vars(module)).items()
        if not name.startswith("_") and is_setting(name, value)
    }
