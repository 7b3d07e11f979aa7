"""The ways to run a JAX case, as they are written. They can be checked without JAX."""

import os
from collections.abc import Mapping

from twinrun._backends.settings import FiniteDifferences, Observed, Repeat, Settings
from twinrun._backends.shared import saving
from twinrun._backends.shared.parts import Accumulate
from twinrun._errors import NoEffect
from twinrun._spec import Spec

RECOMPUTED = "recomputed"
_MOST_DEVICES = 64
_DEVICES = "JAX_NUM_CPU_DEVICES"


class Jit(Settings):
    usage = "jit"
    summary = "the step under jax.jit, against the same run op by op"
    options = ("off",)
    hooked, opaque = False, True


class Sharded(Jit):
    usage = "sharded:N"
    summary = "under jax.jit, with the batch sharded over N devices"
    sweep = "sharded:2"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.devices = self.number(spec.argument, 2, _MOST_DEVICES)

    def environment(self) -> Mapping[str, str]:
        """JAX fixes its number of CPU devices when it starts."""
        import jax

        if os.environ.get(_DEVICES) == str(self.devices) or jax.device_count() >= self.devices:
            return {}
        return {_DEVICES: str(self.devices)}


class Remat(Settings):
    usage = "remat"
    summary = "the model under jax.checkpoint"

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if RECOMPUTED not in observed:
            raise NoEffect("no backward pass needed anything that the model computes")
        return "the model ran again during backward"


class Float64(Settings):
    usage = "float64"
    summary = "every float in float64"

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if self.usage not in observed:
            raise NoEffect(f"no layer ran in {self.usage}, as where each has a dtype of its own")
        if observed == other:
            raise NoEffect(f"the other side runs in {self.usage} too")
        return f"layers ran in {self.usage}"


class BFloat16(Float64):
    usage = "bfloat16"
    summary = "weights and inputs cast to bfloat16 in each step; the optimizer keeps its own type"


class Resume(saving.Resume):
    formats = ("orbax", "own")


ALL: tuple[type[Settings], ...] = (
    *(Repeat, Jit, Remat, Sharded, Float64, BFloat16),
    *(Accumulate, Resume, FiniteDifferences),
)
