"""Every private part of PyTorch that twinrun leans on. tests/test_torch_private.py pins each."""

import copy
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.fx.graph_module import _format_import_block
from torch.package.importer import sys_importer
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)

from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import versions

__all__ = ["TorchDispatchMode"]

Operator = torch._ops.OpOverload
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
PYTREE_NODES = _pytree.SUPPORTED_NODES  # by type; it gains those that are registered later
_COMPILER_CONFIGS = [
    f"torch.{n}.config" for n in ("compiler", "_dynamo", "_functorch", "_inductor")
]
COMPILED_ATTRIBUTE = "_compiled_call_impl"
# In torch.autograd: what backward() and grad() both call, with their roots as first argument.
RUN_BACKWARD = "_engine_run_backward"


def unobserved() -> AbstractContextManager[Any]:
    """Hide twinrun's own tensor operations from its dispatch mode."""
    guard: AbstractContextManager[Any] = torch._C._DisableTorchDispatch()
    return guard


def no_modes() -> AbstractContextManager[Any]:
    """Set twinrun's dispatch mode aside, and leave room for those of an exporter."""
    guard: AbstractContextManager[Any] = _disable_current_modes()
    return guard


def math_attention_kept_on() -> AbstractContextManager[None]:
    """A GPU's fused attention has no float64, so `sdpa_kernel` must leave the plain kernel on."""
    switch = torch._C._set_sdp_use_math
    return patched(torch._C, "_set_sdp_use_math", lambda enabled: switch(True))


def lengths_kept_on_cpu() -> AbstractContextManager[None]:
    """Give `pack_padded_sequence` its lengths on the CPU, since it refuses them on a device."""
    pack = torch._VF._pack_padded_sequence

    def packed(input: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
        return pack(input, lengths.cpu(), batch_first)

    return patched(torch._VF, "_pack_padded_sequence", packed)


def nnpack_enabled() -> bool:
    return bool(torch._C._get_nnpack_enabled())


def global_hooks() -> dict[str, dict[int, Any]]:
    """Give the hooks that are registered for every module, or for every optimizer."""
    holders = vars(torch.nn.modules.module) | vars(sys.modules["torch.optim.optimizer"])
    kinds = ("_global_forward", "_global_backward", "_global_optimizer")
    return {name: hooks for name, hooks in holders.items() if name.startswith(kinds)}


def onnx_tables_kept(tables: dict[Any, Any]) -> AbstractContextManager[None]:
    """The ONNX exporter takes a second to build its table of operators, at each export."""
    try:
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        build = ONNXRegistry.from_torchlib
    except (ImportError, AttributeError):  # where it has moved, an export is only slower
        return nullcontext()

    def table(*given: Any, **named: Any) -> Any:
        if (key := (*given, *named.items())) not in tables:
            tables[key] = build(*given, **named)
        return tables[key]

    return patched(ONNXRegistry, "from_torchlib", staticmethod(table))


def source_of(graph: torch.fx.GraphModule) -> tuple[str, str]:
    """The source of its `forward`, and the imports that it needs."""
    code = graph.graph.python_code("self")
    return code.src, _format_import_block(code.globals, sys_importer)


def compiler_settings() -> dict[str, dict[str, Any]]:
    """The settings of torch.compile that are not at their defaults, by module."""
    found = {}
    for name in _COMPILER_CONFIGS:
        config = sys.modules.get(name)
        entries = config._config.items() if config else ()
        defaults = {key: entry.default for key, entry in entries if not versions.is_alias(entry)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # some are deprecated, and say so when they are read
            values = {key: getattr(config, key) for key in defaults}
        found[name] = {key: value for key, value in values.items() if value != defaults[key]}
    return found


def reset_compiler_setting(module: str, key: str) -> None:
    config = sys.modules[module]
    setattr(config, key, copy.deepcopy(config._config[key].default))


def draw_as_eager() -> None:
    """Compiled code takes its random numbers from the generator, as plain code does."""
    from torch._inductor import config

    config.fallback_random = True


def graphs_compiled() -> int:
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def running_node() -> Any:
    """The node of the backward graph that is running, or whose results are being added up."""
    return torch._C._current_autograd_node()


def in_compiled_backward() -> bool:
    return type(running_node()).__name__ == "CompiledFunctionBackward"


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do as torch.compiler.disable does, but import the compiler only at the first call."""
    made: Callable[..., Any] = _disable_dynamo(lambda *args: function(*args))
    return made


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """What torch.compile was given."""
    wrapped = type(module).__name__ == "OptimizedModule"
    inner: torch.nn.Module = module.get_submodule("_orig_mod") if wrapped else module
    return inner


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    generators = getattr(torch.get_device_module(device), "default_generators", ())
    if not generators:
        return None
    index = (
        torch.get_device_module(device).current_device() if device.index is None else device.index
    )
    found: torch.Generator = generators[index]
    return found


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def same_view(view: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """The operators that made `view`, applied to another base of the same layout."""
    made: torch.Tensor = view._view_func_unsafe(base)
    return made


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


@contextmanager
def underneath(mode: TorchDispatchMode) -> Iterator[None]:
    """Enter a mode below all others, which may then come and go while it stays."""

    def at_bottom(change: Callable[[], object]) -> None:
        above = []
        # The base class keeps flags that torch.compile reads, and they must nest as the modes do.
        while (other := _get_current_dispatch_mode()) not in (None, mode):
            above.append(other)
            TorchDispatchMode.__exit__(other, None, None, None)
        change()
        for other in reversed(above):
            TorchDispatchMode.__enter__(other)

    at_bottom(mode.__enter__)
    try:
        yield
    finally:
        at_bottom(lambda: _get_current_dispatch_mode() and mode.__exit__(None, None, None))


def keeps_graph() -> bool:
    """Whether the running backward pass was asked to retain its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def in_function_transform() -> bool:
    """Say whether vmap or torch.func.grad is active, whose wrapped tensors cannot be read."""
    return bool(torch._C._are_functorch_transforms_active())


def version(tensor: torch.Tensor) -> int:
    """A count of in-place changes. Inference tensors keep none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def arguments(operator: Operator) -> list[tuple[str, bool]]:
    """List each argument's name, and whether the operator writes to it."""
    schema = operator._schema
    return [(a.name, bool(a.alias_info and a.alias_info.is_write)) for a in schema.arguments]


def positional(operator: Operator) -> int:
    return sum(not argument.kwarg_only for argument in operator._schema.arguments)


def convolution_backend(args: tuple[Any, ...]) -> str:
    """The library that `aten.convolution` picks for these arguments, in lower case."""
    return str(torch._C._select_conv_backend(*args[:9]).name.lower())


def prepacked_transposed(layer: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """A transposed convolution on a weight in oneDNN's layout, as Inductor's freezing runs it."""
    how = layer.padding, layer.output_padding, layer.stride, layer.dilation, layer.groups
    kernels = torch.ops.mkldnn
    weight = kernels._reorder_convolution_transpose_weight(layer.weight, *how)
    return lambda input: kernels._convolution_transpose_pointwise(
        input, weight, layer.bias, *how, "none", [], ""
    )


def keeps_running_statistics(module: torch.nn.Module) -> bool:
    is_norm = isinstance(module, torch.nn.modules.batchnorm._NormBase)
    return is_norm and bool(module.track_running_stats)


def iterates_spectral_norm(module: torch.nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    names = {type(thing).__name__ for thing in (module, *hooks)}
    return bool(names & {"_SpectralNorm", "SpectralNorm"})


def is_compiled_function(function: Callable[..., Any]) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def faked(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What its meta or fake kernel gives for these arguments. Raises if it has neither."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.utils._pytree import tree_map_only

    mode = FakeTensorMode(allow_fallback_kernels=False, shape_env=ShapeEnv(), static_shapes=True)
    args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
    # It logs a traceback for each failure, besides raising it.
    log = logging.getLogger(FakeTensorMode.__module__)
    with mode, torch.no_grad(), patched(log, "disabled", True):
        return operator(*args, **kwargs)


def lacks_fake_kernel(error: Exception) -> bool:
    """Tell an operator that has no fake kernel from one whose fake kernel fails."""
    from torch._subclasses import fake_tensor as fake

    kinds = fake.UnsupportedOperatorException, fake.DynamicOutputShapeException
    absent = isinstance(error, (*kinds, fake.DataDependentOutputException, NotImplementedError))
    return absent or "no fake impl" in str(error)


def stored_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and indices of a sparse tensor, with any duplicates."""
    return tensor._values(), tensor._indices()


def is_compiled(module: torch.nn.Module) -> bool:
    wrapped = type(module).__name__ == "OptimizedModule"
    return wrapped or vars(module).get(COMPILED_ATTRIBUTE) is not None
