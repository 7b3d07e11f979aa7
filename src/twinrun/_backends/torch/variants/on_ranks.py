"""What all variants on several ranks share. Each rank has made its group before it prepares."""

from collections.abc import Iterator
from typing import Any, ClassVar

from torch import distributed, nn

from twinrun._backends.settings import Observed
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.variants.base import Variant
from twinrun._errors import CannotRun
from twinrun._report import count
from twinrun._spec import Spec

MOST_RANKS = 64
WHOLE_AXIS = "whole"  # of a mesh; it has one rank
_LONGEST_TIMEOUT = 86_400


class OnRanks(Variant):
    """One axis of a mesh of ranks. `mesh` is set before it prepares, if it has other axes too."""

    hooked = False
    options: ClassVar[tuple[str, ...]] = ("timeout",)
    engine: ClassVar[str]
    format: ClassVar[str] = "dcp"  # of its checkpoints, unless the case has its own
    needs_nccl: ClassVar[bool] = False  # on a GPU, where gloo would crash
    mesh: Any = None

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.ranks = self.number(spec.argument, 1, MOST_RANKS)
        named = spec.options.get("timeout")
        self.timeout = named and self.number(named, 1, _LONGEST_TIMEOUT)

    def check_machine(self) -> None:
        if not (distributed.is_available() and distributed.is_gloo_available()):
            raise CannotRun("this PyTorch has no torch.distributed")

    def own_mesh(self, job: Job) -> Any:
        from torch.distributed.device_mesh import init_device_mesh

        if (
            self.needs_nccl
            and job.device.type == "cuda"
            and "nccl" not in distributed.get_backend()
        ):
            raise CannotRun(
                f"on a GPU it needs NCCL, and a GPU for each rank. Write cuda+{self.text}, or "
                "build the model on the CPU"
            )
        if self.mesh is None:
            return init_device_mesh(job.device.type, (self.ranks,))
        return self.mesh[self.mesh_axis]

    def compiled_parts(self, job: Job) -> list[nn.Module]:
        return job.stage or [*callable_parts(job.model)]

    def own_rows(self, job: Job, batch: Any) -> Any:
        return batch

    def between_steps(self, job: Job) -> None:
        """What the wrapper would do as its next call begins."""

    def check_step(self) -> None:
        """Raise `CannotRun` if the step has bypassed the variant."""

    def check_failure(self, error: BaseException) -> None:
        """Raise `Unavailable` if a failure comes of how the batch was split."""

    def explains(self, error: BaseException) -> bool:
        return "DTensor" in str(error) or "sharding strategy" in str(error)

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        text = f"it ran on {count(self.ranks, 'rank')} under {self.engine}"
        names = sorted({sign.partition("::")[2].strip("_") for sign in observed if "c10d" in sign})
        return f"{text}, with {', '.join(names)}" if names else text


def callable_parts(model: nn.Module) -> Iterator[nn.Module]:
    """The model, or if it only holds others, those."""
    if type(model).forward is nn.Module.forward and "forward" not in vars(model):
        for child in model.children():
            yield from callable_parts(child)
    elif any(True for _ in model.parameters()):
        yield model
