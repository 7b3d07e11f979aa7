"""PyTorch's global switches and the global generators."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from twinrun._backends.shared import cases
from twinrun._backends.shared.saved import refill
from twinrun._backends.torch import private, versions

Flags = Mapping[str, Any]
_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _backends(*paths: str) -> dict[str, _Switch]:
    """Make switches of those attributes of torch.backends that this version has."""
    places = {path: path.rpartition(".")[::2] for path in paths if versions.has_switch(path)}
    holders = {path: (versions.backend(holder), name) for path, (holder, name) in places.items()}
    return {path: (partial(getattr, *at), partial(setattr, *at)) for path, at in holders.items()}


def _set_deterministic(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


def _flushes_denormals() -> bool:
    """PyTorch has no getter. The switch is the processor's, so Python's floats obey it too."""
    return not sys.float_info.min / 2


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


def _hooks(hooks: dict[int, Any]) -> _Switch:
    return hooks.copy, partial(refill, hooks)


def _autocast(device: str) -> dict[str, _Switch]:
    return {
        f"autocast.{device}.{what}": (partial(get, device), partial(put, device))
        for what, get, put in (
            ("enabled", torch.is_autocast_enabled, torch.set_autocast_enabled),
            ("dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    }


_CUDA = torch.backends.cuda
# Broad switches come before the narrow ones that they also set.
_USUAL: dict[str, _Switch] = {
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "deterministic": (
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        _set_deterministic,
    ),
    "matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "flash_sdp": (_CUDA.flash_sdp_enabled, _CUDA.enable_flash_sdp),
    "math_sdp": (_CUDA.math_sdp_enabled, _CUDA.enable_math_sdp),
    "efficient_sdp": (_CUDA.mem_efficient_sdp_enabled, _CUDA.enable_mem_efficient_sdp),
    "cudnn_sdp": (_CUDA.cudnn_sdp_enabled, _CUDA.enable_cudnn_sdp),
    "fastpath": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    **_backends(
        "mkldnn.enabled",
        "mkldnn.deterministic",
        "cudnn.enabled",
        "cudnn.benchmark",
        "cudnn.deterministic",
        "cudnn.allow_tf32",
        "fp32_precision",
        "cuda.matmul.fp32_precision",
        "cudnn.conv.fp32_precision",
        "cudnn.rnn.fp32_precision",
        "mkldnn.matmul.fp32_precision",
        "mkldnn.conv.fp32_precision",
        "mkldnn.rnn.fp32_precision",
    ),
}
_RARE: dict[str, _Switch] = {
    "default_device": (torch.get_default_device, _set_default_device),
    "flush_denormal": (_flushes_denormals, torch.set_flush_denormal),
    "narrow_math_sdp": (
        _CUDA.fp16_bf16_reduction_math_sdp_allowed,
        _CUDA.allow_fp16_bf16_reduction_math_sdp,
    ),
    "nnpack": (private.nnpack_enabled, torch.backends.nnpack.set_flags),
    **_autocast("cpu"),
    **_autocast("cuda"),
    **_backends(
        "cudnn.fp32_precision",
        "mkldnn.fp32_precision",
        "cuda.matmul.allow_fp16_accumulation",
        "cuda.matmul.allow_fp16_reduced_precision_reduction",
        "cuda.matmul.allow_bf16_reduced_precision_reduction",
        "opt_einsum.enabled",
        "opt_einsum.strategy",
        "quantized.engine",
    ),
}
_HOOKS = {name: _hooks(hooks) for name, hooks in private.global_hooks().items()}
_NUMPY: dict[str, _Switch] = {"numpy": (np.geterr, lambda errors: np.seterr(**errors))}
# A backend's precision also sets its operators'.
_SWITCHES = _backends("fp32_precision") | _RARE | _USUAL | _HOOKS | _NUMPY


def current() -> Flags:
    found = {}
    for name, (get, _) in _SWITCHES.items():
        # The older precision getters refuse to answer once the newer setters have been used.
        with suppress(RuntimeError):
            found[name] = get()
    return found


_AT_FIRST = current()


def for_another_process() -> Flags:
    """Give the switches less the global hooks, which would replace the other process's own."""
    return {name: value for name, value in current().items() if name not in _HOOKS}


def worth_listing() -> Flags:
    """The usual switches, and those of the rare ones that have been changed."""
    changed = {
        name for name, value in current().items() if name in _RARE and value != _AT_FIRST[name]
    }
    listed = (_USUAL.keys() - {"gradients"}) | changed
    return {name: value for name, value in current().items() if name in listed}


def _apply(flags: Flags) -> None:
    for name, value in flags.items():
        get, put = _SWITCHES[name]
        with suppress(RuntimeError):
            if get() == value:
                continue
        with versions.switches_thawed():
            put(value)


@contextmanager
def using(flags: Flags) -> Iterator[None]:
    """Set some switches, and afterwards put all of them back, whoever changed them."""
    before = current()
    try:
        _apply(flags)
        yield
    finally:
        _apply(before)


def seed_all(seed: int) -> None:
    cases.seed_python(seed)
    if versions.is_built_for_a_device():
        torch.manual_seed(seed)
    else:
        # torch.manual_seed formats the whole call stack for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)


def generator_states() -> tuple[Any, ...]:
    devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), devices


def set_generator_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    torch.cuda.set_rng_state_all(states[3])


@contextmanager
def generators_kept() -> Iterator[None]:
    """A device that has not started yet is left with the seed that it would have had."""
    seed, state = torch.initial_seed(), torch.get_rng_state()
    started = [module for module in (torch.cuda, torch.xpu) if module.is_initialized()]
    states = [module.get_rng_state_all() for module in started]
    of_mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    try:
        with cases.python_generators_kept():
            yield
    finally:
        if versions.is_built_for_a_device():
            torch.manual_seed(seed)
        torch.set_rng_state(state)
        for module, own in zip(started, states, strict=True):
            module.set_rng_state_all(own)
        if of_mps is not None:
            torch.mps.set_rng_state(of_mps)
