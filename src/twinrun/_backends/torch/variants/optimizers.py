"""Variants that choose an optimizer's kernels."""

from typing import ClassVar

from twinrun._backends.settings import Observed
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.variants.base import Variant
from twinrun._errors import CannotRun, NoEffect


class _Kernels(Variant):
    setting: ClassVar[str]

    def prepare_optimizers(self, job: Job) -> None:
        if not job.optimizers:
            raise NoEffect("the case has no optimizer")
        able = [o for o in job.optimizers.values() if self.setting in o.defaults]
        if not able:
            names = ", ".join(type(optimizer).__name__ for optimizer in job.optimizers.values())
            raise CannotRun(f"{names} has no {self.setting} implementation")
        for optimizer in able:
            for settings in (optimizer.defaults, *optimizer.param_groups):
                settings.update(
                    {n: n == self.setting for n in ("fused", "foreach") if n in settings}
                )

    def explains(self, error: BaseException) -> bool:
        return self.setting in str(error).lower() and "support" in str(error)

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        kernels = sorted(sign for sign in observed - other if sign.startswith(f"_{self.setting}_"))
        if not kernels:
            raise NoEffect(f"no {self.setting} kernel ran that the other side did not run too")
        return f"the update ran {', '.join(kernels[:3])}"


class Fused(_Kernels):
    usage = "fused-optimizer"
    summary = "the optimizer's fused kernel"
    setting = "fused"


class Foreach(_Kernels):
    usage = "foreach-optimizer"
    summary = "the optimizer's multi-tensor kernels"
    setting = "foreach"
