"""The private parts of Paddle's dynamic graph that twinrun leans on. Its tests pin each."""

import ctypes
import glob
import math
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import paddle
from paddle.base import core, unique_name
from paddle.jit.dy2static.program_translator import ProgramTranslator, StaticFunction

from twinrun._backends.shared.patching import patched
from twinrun._side import Array

FOLDER = os.path.dirname(paddle.__file__) + os.sep
# What Tensor.backward and paddle.autograd.backward both call: roots, their gradients, and flags.
BACKWARD = core.eager, "run_backward"
RUN_BACKWARD = core.eager.run_backward
DTYPES = core.DataType, core.VarDesc.VarType
_TRANSLATE = StaticFunction.__call__
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "mod", "matmul")
_METHODS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in ("gt", "ge", "lt", "le", "eq", "ne")),
    *("_getitem_dygraph", "_setitem_dygraph", "clone", "contiguous", "detach", "copy_"),
    "clear_gradient",
)


@cache
def operators() -> list[tuple[Any, str, Callable[..., Any]]]:
    """List each holder and name by which Python reaches a kernel. Paddle has no other hook."""
    found: list[tuple[Any, str, Callable[..., Any]]] = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "paddle" and "libpaddle" not in name and "legacy" not in name:
            found += [
                (module, key, value) for key, value in vars(module).items() if _is_kernel(value)
            ]
    return found + [(paddle.Tensor, name, vars(paddle.Tensor)[name]) for name in _METHODS]


def _is_kernel(value: Any) -> bool:
    return isinstance(value, types.BuiltinFunctionType) and str(value.__module__).endswith(".ops")


def overwrite(tensor: Any, array: Array) -> None:
    """Overwrite a tensor in the array's type and shape, unseen by autograd."""
    place = tensor.place
    device = paddle.CUDAPlace(place.gpu_device_id()) if place.is_gpu_place() else paddle.CPUPlace()
    memory = tensor.get_tensor()
    # An RNN's weights lie end to end in one block, where wider values would run into the next.
    if is_dense(tensor) and array.nbytes > math.prod(tensor.shape) * tensor.element_size():
        memory._clear()
    memory.set(array, device)


def is_dense(tensor: Any) -> bool:
    return bool(tensor.is_dense() and tensor._is_initialized())


def version(tensor: Any) -> int:
    return int(tensor._inplace_version())


def dense_gradient(weight: Any) -> Any:
    """An embedding's may hold only the rows that were used."""
    gradient = weight._grad_ivar()
    if gradient is None or not gradient.is_selected_rows():
        return gradient
    rows, values = paddle.to_tensor(gradient.rows()), gradient._get_tensor_from_selected_rows()
    return paddle.index_add(paddle.zeros_like(weight), rows, 0, values)


def give_gradient(weight: Any, gradient: Any) -> None:
    """Set a weight's gradient, even if that has been one of rows."""
    weight._copy_gradient_from(gradient)


def padding_rows(table: Any) -> tuple[int, ...]:
    return () if table._padding_idx is None else (table._padding_idx,)


def new_names() -> Any:
    """An optimizer's checkpoint goes by names that count all the layers that a process has made."""
    return unique_name.UniqueNameGenerator()


def naming(names: Any) -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = unique_name.guard(names)
    return guard


def generator_seed() -> int:
    return int(core.default_cpu_generator().initial_seed())


@contextmanager
def plainly(note: Callable[[], object]) -> Iterator[None]:
    """Functions under `to_static` run as they are written, and `note` is told of each call."""

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        note()
        return function._call_dygraph_function(*args, **kwargs)

    with patched(StaticFunction, "__call__", call if is_translating() else _TRANSLATE):
        yield


def around_translated(
    surround: Callable[[], AbstractContextManager[Any]],
) -> AbstractContextManager[None]:
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with surround():
            return _TRANSLATE(function, *args, **kwargs)

    return patched(StaticFunction, "__call__", call)


def blank() -> Any:
    return core.eager.Tensor()


def current_place() -> Any:
    return paddle.base.framework._current_expected_place()


def translating() -> AbstractContextManager[None]:
    return patched(StaticFunction, "__call__", _TRANSLATE)


def is_translating() -> bool:
    return bool(ProgramTranslator().enable_to_static)


@cache
def _thread_counter() -> Callable[[], int] | None:
    """Paddle can set the number of threads, and only its math library can tell it."""
    for path in glob.glob(os.path.join(glob.escape(FOLDER), "libs", "*")):
        for word, name in (
            ("mklml_intel", "MKL_Get_Max_Threads"),
            ("openblas", "openblas_get_num_threads"),
        ):
            if word in os.path.basename(path) and (found := getattr(ctypes.CDLL(path), name, None)):
                return found  # type: ignore[no-any-return]
    return None


def threads() -> int | None:
    counter = _thread_counter()
    return counter() if counter else None


@contextmanager
def on_threads(number: int) -> Iterator[None]:
    before = threads()
    core.set_num_threads(number)
    try:
        yield
    finally:
        core.set_num_threads(before or 1)
