"""The ways to run a PyTorch case."""

from dataclasses import replace

from twinrun._backends.registry import TORCH
from twinrun._backends.torch.engines.choice import NAMES
from twinrun._backends.torch.variants import (
    backends,
    differences,
    optimizers,
    parallel,
    pipeline,
    precision,
    saving,
    schedule,
    tensor_parallel,
    tokens,
)
from twinrun._backends.torch.variants.base import Variant
from twinrun._errors import UsageError, suggest
from twinrun._spec import Spec

ALL: tuple[type[Variant], ...] = (
    schedule.Repeat,
    backends.Device,
    precision.Float64,
    precision.BFloat16,
    precision.Float16,
    precision.Autocast,
    precision.TF32,
    backends.ChannelsLast,
    backends.NoOneDNN,
    backends.Prepacked,
    backends.Threads,
    optimizers.Fused,
    optimizers.Foreach,
    backends.Attention,
    schedule.Recompute,
    schedule.Accumulate,
    tokens.Decode,
    tokens.LeftPadded,
    tokens.Packed,
    schedule.Eval,
    schedule.ForwardOnly,
    differences.FiniteDifferences,
    saving.Reload,
    saving.Resume,
    parallel.DDP,
    parallel.Zero,
    parallel.FSDP,
    tensor_parallel.TensorParallel,
    pipeline.Pipeline,
)


def make(spec: Spec) -> Variant:
    if spec.name == "cuda":
        device = "cuda" if spec.argument is None else f"cuda:{spec.argument}"
        spec = replace(spec, name="device", argument=device)
    if spec.name not in (names := TORCH.variant_names):
        raise UsageError(
            f"There is no variant {spec.name!r}.{suggest(spec.name, [*names, *NAMES, 'cuda'])} "
            "`twinrun variants` lists them; a case file's name ends in .py or .onnx."
        )
    if not isinstance(variant := TORCH.variant(spec), Variant):
        raise UsageError(f"{spec.name} must be a subclass of twinrun.extend.torch.Variant.")
    return variant
