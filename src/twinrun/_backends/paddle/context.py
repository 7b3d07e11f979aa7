"""What the parts of one run share: the hook, and where in the step it is."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import paddle

from twinrun._backends.paddle import operators, private
from twinrun._backends.paddle.arrays import Tensor
from twinrun._errors import user_traceback
from twinrun._report import Phase
from twinrun._side import Call, Failure, Hook, Key, OperatorStats, Plan

_NO_KERNEL = re.compile(r"kernel with key .* is not registered|kernel `\w+` is not registered")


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
    own_error: Exception | None = None  # Paddle's backward pass makes another of whatever it meets
    bridges: dict[Key, Tensor] = field(default_factory=dict)  # where else backward may start
    over: bool = False  # though a later backward pass may yet come through the step's graph
    zeroed: bool = False  # a gradient that the reference lacks was replaced by zeros
    observed: set[str] = field(default_factory=set)
    stats: dict[str | None, OperatorStats] = field(
        default_factory=lambda: defaultdict(OperatorStats)
    )

    @property
    def in_backward(self) -> bool:
        return self.phase is Phase.BACKWARD

    @property
    def call(self) -> Call | None:
        if self.calls:
            return self.calls[-1]
        return self.in_backward_of if self.in_backward else None

    def current_stats(self) -> OperatorStats:
        return self.stats[self.call.path if self.call else None]

    @contextmanager
    def aside(self, gradients: bool = False) -> Iterator[None]:
        """For twinrun's own work in the middle of the user's step."""
        try:
            with operators.handled_by(None), paddle.set_grad_enabled(gradients):
                yield
        except Exception as error:
            self.own_error = error
            raise Escape from error


def failure_of(error: BaseException, context: RunContext, own_step: bool) -> Failure:
    path = context.failed_in[1] if context.failed_in and context.failed_in[0] is error else None
    phase = context.phase
    if path is None and phase is Phase.BACKWARD and context.in_backward_of:
        path = context.in_backward_of.path
    elif path is None and phase is Phase.FORWARD and own_step:
        phase = Phase.LOSS  # in the user's step, outside the model
    unsupported = isinstance(error, MemoryError) or bool(_NO_KERNEL.search(str(error)))
    return Failure(phase, path, user_traceback(error, (private.FOLDER,)), unsupported)
