"""The ways to run a PyTorch case."""

from dataclasses import replace

from twinrun._errors import UsageError, suggest
from twinrun._frameworks.torch.engines.choice import NAMES
from twinrun._frameworks.torch.variants import (
    backends,
    differences,
    optimizers,
    parallel,
    precision,
    saving,
    schedule,
)
from twinrun._frameworks.torch.variants.base import Variant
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
    schedule.Eval,
    schedule.ForwardOnly,
    differences.FiniteDifferences,
    saving.Reload,
    saving.Resume,
    parallel.DDP,
    parallel.Zero,
    parallel.FSDP,
)
BY_NAME = {kind.name(): kind for kind in ALL}


def make(spec: Spec) -> Variant:
    if spec.name == "cuda":
        device = "cuda" if spec.argument is None else f"cuda:{spec.argument}"
        spec = replace(spec, name="device", argument=device)
    if spec.name not in BY_NAME:
        raise UsageError(
            f"There is no variant {spec.name!r}.{suggest(spec.name, [*BY_NAME, *NAMES, 'cuda'])} "
            "`twinrun variants` lists them; a case file's name ends in .py or .onnx."
        )
    return BY_NAME[spec.name](spec)
