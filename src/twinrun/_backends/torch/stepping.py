"""The step itself: the user's own, or forward, loss, backward and update."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from twinrun._backends.shared import cases
from twinrun._backends.shared.context import Pruned
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.splitting import split
from twinrun._case import has_backward
from twinrun._report import Phase


def call_model(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    spread = isinstance(inputs, tuple) and not isinstance(inputs, nn.utils.rnn.PackedSequence)
    return model(*inputs) if spread else model(inputs)


def take_step(job: Job, batch: Any, context: RunContext) -> Any:
    """Take a step, and give what it returned, which is often its loss."""
    returned = None
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(has_backward(job.case) and not job.pruned))
        if job.autocast:
            # The cache would keep serving a weight after an update.
            stack.enter_context(torch.autocast(job.device.type, job.autocast, cache_enabled=False))
        if job.case.step:
            with suppress(Pruned):
                returned = job.case.step(job.model, batch, dict(job.optimizers))
        else:
            returned = _usual_step(job, batch, context)
    if context.plan.update and not job.pruned:
        context.phase = Phase.UPDATE
        for scheduler in job.schedulers:
            cases.advance(job.name, scheduler, returned, ReduceLROnPlateau)
    return returned


def _usual_step(job: Job, batch: Any, context: RunContext) -> Tensor | None:
    closures = [o for o in job.optimizers.values() if isinstance(o, torch.optim.LBFGS)]

    def losses() -> Tensor | None:
        job.model.zero_grad()
        for optimizer in job.optimizers.values():
            optimizer.zero_grad()
        found = job.schedule(batch) if job.schedule else []
        for number, (part, share) in enumerate(() if job.schedule else split(batch, job.parts), 1):
            with ExitStack() as stack:
                for no_sync in job.unsynchronised if number < job.parts.number else ():
                    stack.enter_context(no_sync())
                found += _forward_and_back(job, part, share, context)
        return sum(found[1:], found[0]) if found else None

    loss = losses() if job.pruned or not closures else None
    for optimizer in () if job.pruned else job.optimizers.values():
        if optimizer in closures:
            loss = optimizer.step(losses)
        else:
            optimizer.step()
    return loss


def _forward_and_back(job: Job, batch: Any, share: float, context: RunContext) -> list[Tensor]:
    context.phase = Phase.FORWARD
    output = (job.call or call_model)(job.model, batch[0])
    if not job.case.loss:
        return []
    context.phase = Phase.LOSS
    cases.check_loss(job.name, loss := job.case.loss(output, batch[1]), Tensor)
    del output
    loss = loss if share == 1 else loss * share
    loss.backward()
    return [loss.detach()]
