"""What the parts of one run share: the hook, and where in the step it is."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from twinrun._backends.torch import arrays, private
from twinrun._backends.torch.transcript import Scribe
from twinrun._report import Phase
from twinrun._side import Array, Call, Failure, Hook, OperatorStats, Plan, Site


class Escape(BaseException):
    """Carries one of twinrun's own errors past the `except Exception` of the user's code."""


@dataclass
class RunContext:
    hook: Hook
    plan: Plan
    phase: Phase = Phase.FORWARD
    calls: list[Call] = field(default_factory=list)  # the hooked calls in progress
    passes: int = 0  # backward passes begun
    in_backward_of: Call | None = None
    failed_in: tuple[BaseException, str] | None = None
    loss_scale: float = 1.0  # a GradScaler's, which is divided out of what the hook sees
    autocast: torch.dtype | None = None  # around an outermost call
    casts: Counter[torch.dtype | None] = field(default_factory=Counter)  # around the inner calls
    bridges: list[Tensor] = field(default_factory=list)
    results: set[object] = field(default_factory=set)  # the places of a function's outputs
    spared: list[tuple[str, Tensor, int]] = field(default_factory=list)  # its inputs, and versions
    stats: dict[str | None, OperatorStats] = field(
        default_factory=lambda: defaultdict(OperatorStats)
    )
    scribe: Scribe = field(default_factory=Scribe)

    @property
    def call(self) -> Call | None:
        if self.calls:
            return self.calls[-1]
        return self.in_backward_of if private.in_backward() else None

    @property
    def cast(self) -> torch.dtype | None:
        """The type of an autocast around the model, or around most of its layers."""
        return self.autocast or max(self.casts, key=self.casts.__getitem__, default=None)

    def current_stats(self) -> OperatorStats:
        call = self.call
        return self.stats[call.path if call else None]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For twinrun's own work in the middle of the user's step."""
        try:
            with private.unobserved(), torch.no_grad():
                yield
        except Exception as error:
            raise Escape from error

    def spare_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.spared.append(("the gradient of its output", gradient, private.version(gradient)))

    def spoiled(self) -> list[Failure]:
        """What a function was given, and wrote to after its forward pass."""
        return [
            Failure(Phase.BACKWARD, "", f"it overwrites {what}, which its caller may need")
            for what, tensor, version in self.spared
            if private.version(tensor) != version
        ]

    def needs(self, site: Site) -> bool:
        return self.plan.needed is None or site in self.plan.needed

    def read(self, tensor: Tensor | None, scale: float = 1.0, needed: bool = True) -> Array | None:
        if (plain := None if tensor is None else arrays.dense(tensor)) is None:
            return None
        return arrays.to_array(plain if scale == 1 else plain / scale, any_layout=not needed)
