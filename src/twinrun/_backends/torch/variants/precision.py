"""Variants that change the float type."""

import re
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor

from twinrun._backends.settings import Observed
from twinrun._backends.torch import arrays, devices, flags, precision, versions
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.variants.base import Variant
from twinrun._errors import CannotRun, NoEffect, Unavailable
from twinrun._messages import Reason
from twinrun._spec import Spec

_TYPE_CLASH = re.compile(
    r"same dtype|same type|scalar type|mixed dtype|should be the same|dtypes? must match"
    r"|unsupported (ScalarType|dtype)|unsafe to autocast|Found dtype|without overflow"
    r"|does not match|expected .*(dtype|type)",
    re.IGNORECASE,
)


class _Retyped(Variant):
    def explains(self, error: BaseException) -> bool:
        is_about_types = re.search(r"type", str(error), re.IGNORECASE)
        return bool(is_about_types and _TYPE_CLASH.search(str(error)))


class _Cast(_Retyped):
    dtype: ClassVar[torch.dtype]

    def prepare(self, job: Job) -> None:
        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        if job.own_type == self.dtype:
            raise NoEffect(f"the case is in {self.usage} already")
        job.model.to(self.dtype)
        job.conversions.append(convert)
        job.precision = self.usage

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if f"type:{self.usage}" not in observed:
            raise NoEffect(f"no operator ran in {self.usage}")
        return f"operators ran in {self.usage}"


class Float64(_Cast):
    usage = "float64"
    summary = "the same function in float64, whatever types the model asks for"
    dtype = torch.float64

    def prepare(self, job: Job) -> None:
        if not devices.has_float64(job.device):
            raise CannotRun(f"{job.device} has no float64")
        super().prepare(job)
        job.upcasted = True


class BFloat16(_Cast):
    usage = "bfloat16"
    summary = "weights and inputs in bfloat16"
    dtype = torch.bfloat16


class Float16(_Cast):
    usage = "float16"
    summary = "weights and inputs in float16"
    dtype = torch.float16

    def prepare_optimizers(self, job: Job) -> None:
        for optimizer in job.optimizers.values() if self.sweeping else ():
            eps = optimizer.defaults.get("eps")
            if isinstance(eps, float) and torch.tensor(eps, dtype=self.dtype) == 0:
                raise Unavailable(
                    Reason.CANNOT_RUN(
                        f"{type(optimizer).__name__}'s eps of {eps:g} is zero in float16, so its "
                        "update "
                        "divides by zero; see autocast:float16"
                    )
                )


class Autocast(_Retyped):
    usage = "autocast[:TYPE]"
    summary = "forward pass and loss under torch.autocast, in bfloat16 (default) or float16"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._type = self.choice(spec.argument or "bfloat16", ("bfloat16", "float16"))

    def prepare(self, job: Job) -> None:
        job.autocast = getattr(torch, self._type)

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        sign = f"type:{self._type}"
        if sign not in observed:
            raise NoEffect(f"no operator of this model is one that autocast runs in {self._type}")
        if not bits_differ and not any(s.startswith("type:") for s in observed ^ other):
            raise NoEffect(f"the model runs in {self._type} without it")
        return f"autocast ran operators in {self._type}"


class TF32(Variant):
    usage = "tf32"
    summary = "float32 matrix products and convolutions in TF32, on a CUDA device"
    sweep = "cuda+tf32"

    def check_machine(self) -> None:
        if not (torch.cuda.is_available() and devices.has_tf32(torch.device("cuda"))):
            raise CannotRun("TF32 needs a CUDA device, Ampere or newer")

    def prepare_optimizers(self, job: Job) -> None:
        if job.device.type != "cuda":
            raise NoEffect("the model is not on a CUDA device; write cuda+tf32")
        if arrays.main_type(job.model.parameters()) != torch.float32:
            raise NoEffect("the model is not in float32")
        job.asks_for_tf32 = True

    def running(self, job: Job, wide: bool) -> AbstractContextManager[Any]:
        return flags.using(versions.tf32_switches(True))

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if precision.TF32 not in observed:
            raise NoEffect("the model has no matrix product or convolution")
        if precision.TF32 in other and not bits_differ:
            raise NoEffect("the other side uses TF32 too, as cuDNN does by default")
        return "matrix products ran on CUDA with TF32 allowed"
