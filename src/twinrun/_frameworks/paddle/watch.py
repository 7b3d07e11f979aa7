"""What the parts of one run share: the tap, and where in the step it is."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import paddle

from twinrun._frameworks.paddle import operators
from twinrun._frameworks.paddle.arrays import Tensor
from twinrun._report import Phase
from twinrun._side import Call, Plan, Tap, Work


class Escape(BaseException):
    """Carries one of twinrun's own errors past the `except Exception` of the user's code."""


@dataclass
class Watch:
    tap: Tap
    plan: Plan
    phase: Phase = Phase.FORWARD
    calls: list[Call] = field(default_factory=list)  # the tapped calls in progress
    passes: int = 0  # backward passes begun
    in_backward_of: Call | None = None
    failed_in: tuple[BaseException, str] | None = None
    own_error: Exception | None = None  # Paddle's backward pass makes another of whatever it meets
    bridges: list[Tensor] = field(default_factory=list)
    zeroed: bool = False  # a gradient that the reference lacks was replaced by zeros
    signs: set[str] = field(default_factory=set)
    work: dict[str | None, Work] = field(default_factory=lambda: defaultdict(Work))

    @property
    def in_backward(self) -> bool:
        return self.phase is Phase.BACKWARD

    @property
    def call(self) -> Call | None:
        if self.calls:
            return self.calls[-1]
        return self.in_backward_of if self.in_backward else None

    def current_work(self) -> Work:
        return self.work[self.call.path if self.call else None]

    @contextmanager
    def aside(self, gradients: bool = False) -> Iterator[None]:
        """For twinrun's own work in the middle of the user's step."""
        try:
            with operators.handled_by(None), paddle.set_grad_enabled(gradients):
                yield
        except Exception as error:
            self.own_error = error
            raise Escape from error
