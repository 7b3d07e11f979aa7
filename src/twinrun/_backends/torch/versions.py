"""Every call that depends on the version of PyTorch, from 2.6 on."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import reduce, wraps
from typing import Any

import torch
import torch.backends.opt_einsum  # older versions import it at the first einsum
from torch._compile import _disable_dynamo
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

from twinrun._backends.shared.patching import patched

VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
_finfo = torch.finfo  # the float64 run stands in for it

# From 2.9 on, each library has a switch for float32's precision beside the two older ones.
_BY_LIBRARY = VERSION >= (2, 9)
_CUDA_LIBRARIES = ("cuda.matmul", "cudnn.conv", "cudnn.rnn")


def allows_tf32(library: str) -> bool:
    """Say whether `library` may use TF32. It is cuda.matmul, cudnn.conv or cudnn.rnn."""
    if _BY_LIBRARY:
        return bool(backend(library).fp32_precision == "tf32")
    return bool(backend(library if library == "cuda.matmul" else "cudnn").allow_tf32)


def tf32_switches(allowed: bool) -> dict[str, Any]:
    """The switches that decide whether CUDA's float32 products use TF32."""
    found = {"matmul_precision": "high" if allowed else "highest", "cudnn.allow_tf32": allowed}
    names = (f"{library}.fp32_precision" for library in _CUDA_LIBRARIES if _BY_LIBRARY)
    return found | dict.fromkeys(names, "tf32" if allowed else "ieee")


def backend(path: str) -> Any:
    """What torch.backends has at a dotted path."""
    return reduce(getattr, filter(None, path.split(".")), torch.backends)


def accelerator() -> str | None:
    """The type of the accelerator that is present."""
    present = torch.accelerator.is_available()
    device = torch.accelerator.current_accelerator() if present else None
    return device.type if device else None


def is_built_for_a_device() -> bool:
    """Asking whether one is present would start CUDA before a case has chosen its GPU."""
    if VERSION >= (2, 7):
        return torch.accelerator.current_accelerator() is not None
    return bool(
        torch.backends.cuda.is_built() or torch.backends.mps.is_built() or torch.version.xpu
    )


def has_switch(path: str) -> bool:
    """Whether torch.backends has this attribute."""
    if path.endswith("fp32_precision"):
        return _BY_LIBRARY
    return VERSION >= (2, 7) or not path.endswith("allow_fp16_accumulation")


def switches_thawed() -> AbstractContextManager[Any]:
    """PyTorch's own test utilities forbid setting its switches, from the moment of their import."""
    module = vars(torch.backends)["m"] if _BY_LIBRARY else torch.backends
    guard: AbstractContextManager[Any] = module.__allow_nonbracketed_mutation()
    return guard


def is_alias(setting: Any) -> bool:
    """Whether an entry of a compiler's config only stands for another."""
    return VERSION >= (2, 7) and setting.alias is not None


def recompile_limits(each: int, accumulated: int) -> dict[str, int]:
    """Dynamo's settings for how often it compiles one function."""
    name = "recompile_limit" if VERSION >= (2, 7) else "cache_size_limit"
    return {name: each, f"accumulated_{name}": accumulated}


def rms_norm_eps(dtype: torch.dtype) -> float:
    """The default of `rms_norm`. From 2.7 on, 16-bit inputs take float32's."""
    return _finfo(torch.promote_types(dtype, torch.float32) if VERSION >= (2, 7) else dtype).eps


def shards_on_cpu() -> bool:
    """Whether FSDP2 runs without a GPU."""
    return VERSION >= (2, 7)


def unguarded_module(program: torch.export.ExportedProgram) -> Any:
    """An exported program's module, which does not check the shapes of its inputs."""
    if VERSION >= (2, 9):
        return program.module(check_guards=False)
    (module := program.module())._forward_pre_hooks.clear()
    return module


def check_of_shapes(program: torch.export.ExportedProgram) -> Callable[..., object]:
    """That check by itself. It takes the inputs, and raises `AssertionError` or `RuntimeError`."""
    module = program.module()
    if VERSION >= (2, 9):
        return getattr(module, "_guards_fn", lambda *inputs: None)
    return lambda *inputs: [hook(module, inputs, {}) for hook in module._forward_pre_hooks.values()]


def function_arguments_mapped(change: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """No torch function mode sees what the `apply` of an autograd.Function is given.

    From 2.14 on that is C code, so an `apply` that was looked up earlier is out of reach.
    """
    function = torch.autograd.function
    holder = function.Function if VERSION >= (2, 14) else function._SingleLevelFunction

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return super(holder, cls).apply(*change(args), **kwargs)

    return patched(holder, "apply", classmethod(apply))


def how_to_skip_caches() -> str:
    holder = "compiler" if VERSION >= (2, 9) else "_inductor"
    return f"torch.{holder}.config.force_disable_caches = True"


def how_to_skip_pass(name: str) -> str:
    from torch._inductor import config

    if hasattr(config, "disabled_passes"):
        return f'torch._inductor.config.disabled_passes = "{name}"'
    return f"this PyTorch has no switch for {name}, so use torch.compiler.disable on this module"


class DispatchMode(TorchDispatchMode):
    """Lets torch.compile work as ever, and sees only the operators that its code calls."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    # Before that method, Dynamo compiled nothing under any mode but PyTorch's own.
    if not hasattr(TorchDispatchMode, "ignore_compile_internals"):

        @classmethod
        def is_infra_mode(cls) -> bool:
            return True

        def __init_subclass__(cls) -> None:
            cls.__torch_dispatch__ = _unless_compiling(cls.__torch_dispatch__)  # type: ignore[method-assign]


def _unless_compiling(dispatch: Callable[..., Any]) -> Any:
    @wraps(dispatch)
    def call(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._guards.CompileContext.try_get() or torch._guards.TracingContext.try_get():
            return func(*args, **kwargs or {})
        return dispatch(mode, func, types, args, kwargs)

    return _disable_dynamo(call)


def gradient_edge(tensor: torch.Tensor) -> tuple[GradientEdge, object]:
    """Give a tensor's edge, and an object that must live as long as the edge is used.

    In older versions, an edge into an `autograd.Function` does not keep its node alive.
    """
    edge = get_gradient_edge(tensor)
    if hasattr(edge, "ownership_token"):
        return edge, None
    with torch.enable_grad():
        return edge, tensor.view_as(tensor).grad_fn


_reducing = threading.local()
_REDUCERS = (
    *("allreduce", "allreduce_coalesced", "reduce"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
)


def reduction_name(reduction: Any) -> str:
    """Name the ReduceOp that a collective operator was given.

    Older versions hide it there, so `note_reductions` takes it from the call. DDP's own sums.
    """
    if hasattr(reduction, "op"):
        return str(torch.distributed.ReduceOp.RedOpType(reduction.op()).name)
    return str(getattr(_reducing, "name", "SUM"))


def note_reductions() -> None:
    """Watch the reductions that Python asks of a process group, for the rest of the process."""

    ops: Any

    def noting(plain: Callable[..., Any]) -> Callable[..., Any]:
        def reduce_(*args: Any, **kwargs: Any) -> Any:
            given = (getattr(value, "reduceOp", value) for value in (*args, *kwargs.values()))
            kinds = (value.op if type(value) is ops else value for value in given)
            _reducing.name = next((k.name for k in kinds if isinstance(k, ops.RedOpType)), "SUM")
            try:
                return plain(*args, **kwargs)
            finally:
                _reducing.name = "SUM"

        return reduce_

    if VERSION < (2, 13) and torch.distributed.is_available():
        group, ops = torch.distributed.ProcessGroup, torch.distributed.ReduceOp
        for name in _REDUCERS:
            setattr(group, name, noting(getattr(group, name)))
