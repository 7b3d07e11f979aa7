"""What a device can do, and what it is doing."""

from functools import cache

import torch
from torch import Tensor

from twinrun._backends.torch import private, versions
from twinrun._backends.torch.operators import Facts

_PRODUCTS = frozenset(
    {"mm", "addmm", "bmm", "baddbmm", "addbmm", "_addmm_activation", "_trilinear"}
    | {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
)


@cache
def has_float64(device: torch.device) -> bool:
    """MPS has none, nor have some of Intel's GPUs."""
    try:
        with private.unobserved():
            torch.zeros(1, dtype=torch.float64, device=device).add_(1)
    except (TypeError, RuntimeError):
        return False
    return True


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Nothing runs then, and no tensor can be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@cache
def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def uses_tf32(known: Facts, made: Tensor) -> bool:
    """Whether an operator was allowed to round its operands. cuDNN is, unless told otherwise."""
    if made.dtype not in (torch.float32, torch.complex64) or not has_tf32(made.device):
        return False
    if "convolution" in known.name:
        cudnn = torch.backends.cudnn.enabled and versions.allows_tf32("cudnn.conv")
        return cudnn or versions.allows_tf32("cuda.matmul")
    if known.name.startswith("_cudnn_rnn"):
        return versions.allows_tf32("cudnn.rnn")
    return known.name in _PRODUCTS and versions.allows_tf32("cuda.matmul")
