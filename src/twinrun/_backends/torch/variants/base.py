"""What a variant is made of. A new one is a subclass, listed in `__init__.py`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from torch.optim import Optimizer

from twinrun._backends.settings import Settings
from twinrun._backends.torch.job import Job


class Variant(Settings):
    """One way to run a PyTorch case. Each of its methods is optional, except `evidence`."""

    differs_by_design: ClassVar[bool] = False
    moves_tokens: ClassVar[bool] = False  # it gives the model its tokens in another layout
    sweeping = False

    def check_machine(self) -> None:
        """Raise `CannotRun` if no case could run so here."""

    def helpers(self) -> list["Variant"]:
        """Changes that the other side needs for the comparison to be fair."""
        return []

    def prepare(self, job: Job) -> None:
        """Change the job before its optimizers are built, or raise `CannotRun` or `NoEffect`."""

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Give an optimizer's replacement, before a scheduler is made for it."""
        return optimizer

    def prepare_optimizers(self, job: Job) -> None:
        """Change the job once its optimizers are built."""

    def running(self, job: Job, wide: bool) -> AbstractContextManager[Any]:
        """Surround each run. `wide` is the run in float64, which special kernels must leave out."""
        return nullcontext()

    def explains(self, error: BaseException) -> bool:
        """Whether a failure only means that the model was not written to run this way."""
        return False
