"""The step itself: the user's own, or forward, loss, backward and update."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import paddle
from paddle.optimizer.lr import ReduceOnPlateau

from twinrun._backends.paddle.context import RunContext
from twinrun._backends.paddle.job import Job
from twinrun._backends.paddle.saved_state import set_gradient
from twinrun._backends.shared import cases
from twinrun._backends.shared.context import Pruned
from twinrun._case import Case, has_backward
from twinrun._report import Phase


def take_step(case: Case, job: Job, batch: Any, context: RunContext) -> Any:
    """Take a step, and give what it returned, which is often its loss."""
    returned, model = None, job.model if job.wrapper is None else job.wrapper
    with paddle.set_grad_enabled(has_backward(case) and not job.pruned), suppress(Pruned):
        if case.step:
            returned = case.step(model, batch, dict(job.optimizers))
        else:
            returned = _usual_step(case, job, model, batch, context)
    for scheduler in job.schedulers if context.plan.update and not job.pruned else ():
        context.phase = Phase.UPDATE
        cases.advance(job.name, scheduler, returned, ReduceOnPlateau)
    return returned


def _usual_step(case: Case, job: Job, model: Any, batch: Any, context: RunContext) -> Any:
    inputs, target = batch

    def loss() -> Any:
        for weight in job.weights().values():
            set_gradient(weight, None)
        context.phase = Phase.FORWARD
        if isinstance(inputs, Mapping):
            output = model(**inputs)
        else:
            output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
        if not case.loss:
            return None
        context.phase = Phase.LOSS
        cases.check_loss(job.name, value := case.loss(output, target), paddle.Tensor)
        value.backward()
        return value

    closures = [one for one in job.optimizers.values() if isinstance(one, paddle.optimizer.LBFGS)]
    value = loss() if job.pruned or not closures else None
    for optimizer in () if job.pruned else job.optimizers.values():
        if optimizer in closures:
            value = optimizer.step(loss)
        else:
            optimizer.step()
    return value
