"""What the parts of one Paddle run share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import paddle

from twinrun._backends.paddle import operators, private
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.shared.context import Escape, StepContext
from twinrun._errors import user_traceback
from twinrun._side import Failure, Key

_NO_KERNEL = re.compile(r"kernel with key .* is not registered|kernel `\w+` is not registered")


@dataclass
class RunContext(StepContext):
    own_error: Exception | None = None  # Paddle's backward pass makes another of whatever it meets
    bridges: dict[Key, Tensor] = field(default_factory=dict)  # where else backward may start
    over: bool = False  # though a later backward pass may yet come through the step's graph
    zeroed: bool = False  # a gradient that the reference lacks was replaced by zeros
    observed: set[str] = field(default_factory=set)

    @contextmanager
    def aside(self, gradients: bool = False) -> Iterator[None]:
        """Surround twinrun's own work in the middle of the user's step."""
        try:
            with operators.handled_by(None), paddle.set_grad_enabled(gradients):
                yield
        except Exception as error:
            self.own_error = error
            raise Escape from error


def failure_of(error: BaseException, context: RunContext, own_step: bool) -> Failure:
    phase, path = context.place_of(error, own_step)
    unsupported = isinstance(error, MemoryError) or bool(_NO_KERNEL.search(str(error)))
    return Failure(phase, path, user_traceback(error, (private.FOLDER,)), unsupported)
