"""Every call that depends on the version of PyTorch, from 2.6 on."""

from functools import reduce
from typing import Any

import torch

VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

# From 2.9 on, each library has a switch for float32's precision beside the two older ones.
_BY_LIBRARY = VERSION >= (2, 9)
_CUDA_LIBRARIES = ("cuda.matmul", "cudnn.conv", "cudnn.rnn")


def allows_tf32(library: str) -> bool:
    """`library` is cuda.matmul, cudnn.conv or cudnn.rnn."""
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
