"""Every private part of PyTorch that twinrun leans on. tests/test_torch_private.py pins each."""

import os
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

Operator = torch._ops.OpOverload
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
COMPILED_ATTRIBUTE = "_compiled_call_impl"


def unobserved() -> AbstractContextManager[Any]:
    """Hide twinrun's own tensor operations from its dispatch mode."""
    guard: AbstractContextManager[Any] = torch._C._DisableTorchDispatch()
    return guard


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def in_function_transform() -> bool:
    """Under vmap or torch.func.grad, tensors are wrappers whose values cannot be read."""
    return bool(torch._C._are_functorch_transforms_active())


def version(tensor: torch.Tensor) -> int:
    """A count of in-place changes. Inference tensors keep none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def arguments(operator: Operator) -> list[tuple[str, bool]]:
    """Each argument's name, and whether the operator writes to it."""
    schema = operator._schema
    return [(a.name, bool(a.alias_info and a.alias_info.is_write)) for a in schema.arguments]


def convolution_backend(args: tuple[Any, ...]) -> str:
    """The library that `aten.convolution` picks for these arguments, in lower case."""
    return str(torch._C._select_conv_backend(*args[:9]).name.lower())


def keeps_running_statistics(module: torch.nn.Module) -> bool:
    is_norm = isinstance(module, torch.nn.modules.batchnorm._NormBase)
    return is_norm and bool(module.track_running_stats)


def iterates_spectral_norm(module: torch.nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    names = {type(thing).__name__ for thing in (module, *hooks)}
    return bool(names & {"_SpectralNorm", "SpectralNorm"})


def is_compiled(module: torch.nn.Module) -> bool:
    wrapped = type(module).__name__ == "OptimizedModule"
    return wrapped or vars(module).get(COMPILED_ATTRIBUTE) is not None
