"""The private side of torch.distributed: what FSDP2 and ZeRO make of weights and optimizers.

Their modules take a second to import, so they are looked at only if the process has them.
tests/test_torch_private.py pins each name.
"""

import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from twinrun._side import Shard


def _is_a(thing: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(f"torch.distributed.{module}"), name, None)
    return kind is not None and isinstance(thing, kind)


def is_sharded(tensor: object) -> bool:
    return _is_a(tensor, "tensor", "DTensor")


def is_pending(tensor: object) -> bool:
    """Whether it stands for the result of a collective that may not have ended."""
    return _is_a(tensor, "_functional_collectives", "AsyncCollectiveTensor")


def awaited(pending: Any) -> Tensor:
    values: Tensor = pending.trigger_wait()
    return values


def _is_inside(*functions: str) -> bool:
    if "torch.distributed.pipelining" not in sys.modules:
        return False
    return any(frame.f_code.co_name in functions for frame, _ in traceback.walk_stack(None))


def is_inferring_shapes() -> bool:
    """Whether a pipeline is calling its stage on made-up inputs, before its first microbatch."""
    return _is_inside("_prepare_forward_infra", "_prepare_backward_infra")


def is_calling_a_stage() -> bool:
    return _is_inside("forward_one_chunk")


def with_unplaced_gradients(weights: Iterable[Any]) -> list[Any]:
    """List the weights whose gradients lie otherwise, as the partial sums of a norm's may."""
    sharded = (weight for weight in weights if is_sharded(weight) and is_sharded(weight.grad))
    return [weight for weight in sharded if weight.grad.placements != weight.placements]


def unwraps(tensor: Tensor) -> bool:
    """Whether its operators come down to plain ones and collectives."""
    return is_sharded(tensor) or is_pending(tensor)


def local(tensor: Any) -> Any:
    """The part that this rank holds, in its own memory."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def shard_of(tensor: Any) -> Shard | None:
    if not is_sharded(tensor):
        return None
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, start = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return Shard(tuple(tensor.shape), tuple(map(int, start)), tuple(local(tensor).shape))


def sharded_like(weight: Any, part: Tensor) -> Tensor:
    """A gradient or an optimizer's state for `weight`, of which this rank holds `part`."""
    if not is_sharded(weight):
        return part
    from torch.distributed.tensor import DTensor

    where = weight.device_mesh, weight.placements
    return DTensor.from_local(part, *where, shape=weight.shape, stride=weight.stride())


def is_unit(module: nn.Module) -> bool:
    return _is_a(module, "fsdp", "FSDPModule")


def class_of(module: nn.Module) -> type:
    """FSDP2 gives a module a class of its own."""
    return type(module).__bases__[-1] if is_unit(module) else type(module)


def reshard(model: nn.Module) -> None:
    """After a call with no backward pass, an outermost unit still holds its weights whole."""
    modules: Any = model.modules() if "torch.distributed.fsdp" in sys.modules else ()
    for module in modules:
        if is_unit(module) and module._get_fsdp_state()._is_root:
            module.reshard()


def worker_of(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer that makes this rank's updates, and keeps their state."""
    wraps = _is_a(optimizer, "optim", "ZeroRedundancyOptimizer") and hasattr(optimizer, "optim")
    worker: torch.optim.Optimizer = optimizer.optim if wraps else optimizer
    return worker


def is_faking() -> bool:
    """A DTensor's operator is first tried on fake tensors, to learn the shape of its result."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def expanded(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one of FSDP2's own operators as the plain ones that it is written in."""
    return operator._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def group_named(name: str) -> Any:
    return vars(torch.distributed.distributed_c10d)["_resolve_process_group"](name)


def group_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
