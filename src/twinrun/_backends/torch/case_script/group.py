"""The process group of a case that runs on ranks, and its compiler."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import private
from twinrun._backends.torch.engines.choice import CompileSettings
from twinrun._backends.torch.variants.backends import Device
from twinrun._backends.torch.variants.base import Variant
from twinrun._backends.torch.variants.on_ranks import WHOLE_AXIS, OnRanks
from twinrun._errors import CannotRun
from twinrun._spec import Spec

AXES = ("pp", "tp", "dp")  # in the order in which they change the model


def join(folder: Path, variants: Sequence[Variant]) -> None:
    """The ranks meet through a file. On CUDA each has a device of its own."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    devices = [variant.device for variant in variants if isinstance(variant, Device)]
    on_cuda = any(device.type == "cuda" for device in devices)
    if any(device.type not in ("cpu", "cuda") or device.index is not None for device in devices):
        raise CannotRun("ranks run on the CPU, or on `cuda` with no number")
    if on_cuda:
        if not distributed.is_nccl_available():
            raise CannotRun("this PyTorch has no NCCL")
        if (present := torch.cuda.device_count()) < ranks:
            raise CannotRun(f"{ranks} ranks need as many GPUs, not {present}")
        torch.cuda.set_device(rank)
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_cuda else "gloo",
        f"file://{folder / 'group'}",
        rank=rank,
        world_size=ranks,
    )
    axes = [variant for variant in variants if isinstance(variant, OnRanks)]
    if len(axes) > 1:
        from torch.distributed.device_mesh import init_device_mesh

        sizes = {axis.mesh_axis: axis.ranks for axis in axes}
        names = tuple(
            name for name in ("pp", "dp", WHOLE_AXIS, "tp") if name in {*sizes, WHOLE_AXIS}
        )
        shape = tuple(sizes.get(name, 1) for name in names)
        mesh = init_device_mesh("cuda" if on_cuda else "cpu", shape, mesh_dim_names=names)
        for axis in axes:
            axis.mesh = mesh


@contextmanager
def without_own_compile(note_call: Callable[[], None]) -> Iterator[None]:
    """Leave a case's own torch.compile out. It is judged by itself, in one process."""

    def as_it_is(model: Any = None, **kwargs: Any) -> Any:
        return as_it_is if model is None else model

    with (
        patched(torch, "compile", as_it_is),
        patched(nn.Module, "compile", lambda *args, **kwargs: note_call()),
    ):
        yield


def compile_parts(parts: Sequence[nn.Module], spec: Spec) -> None:
    private.draw_as_eager()
    settings = {"backend": spec.argument or "inductor", "mode": spec.options.get("mode")}
    for part in parts:
        part.forward = torch.compile(  # type: ignore[call-overload]
            part.forward, dynamic=CompileSettings(spec).dynamic, **settings
        )
