"""One training step: the case's own, or the usual one."""

from typing import Any

import nnabla as nn
import numpy as np

from twinrun._backends.nnabla import arrays
from twinrun._backends.nnabla.arrays import TREES
from twinrun._backends.nnabla.boundary import HookedModel
from twinrun._backends.nnabla.context import RunContext
from twinrun._backends.nnabla.job import Job, arguments
from twinrun._backends.nnabla.solvers import HookedSolver, see_applied
from twinrun._backends.shared.cases import describe
from twinrun._errors import UsageError
from twinrun._report import Phase
from twinrun._side import Role, Seen, Site


def take_step(job: Job, number: int, batch: Any, context: RunContext) -> None:
    case, model = job.case, HookedModel(job, context)
    solvers = {
        name: HookedSolver(solver, job.names, context, case.step is not None)
        for name, solver in job.solvers.items()
    }
    if case.step:
        with context.at(Phase.LOSS, None):
            _see_loss(case.step(model, batch, solvers), context)
        context.check()
        if not context.count(""):
            raise UsageError(
                f"{job.name}: step() did not run the model that it was given. Call model(...) in "
                "it, and forward() on the result or the loss."
            )
    else:
        _usual_step(job, model, batch, context)
        for solver in solvers.values():
            solver.update()
    context.check()
    for name, weight in job.weights.items() if (case.loss or case.step) and not solvers else ():
        see_applied(context, Site(Role.APPLIED_GRADIENT, name), weight)
    with context.at(Phase.UPDATE, None):
        job.schedule(number + 1)
    job.require_known_parameters()
    for name, variable in job.tensors.items():
        if context.plan.update or not (solvers and name in job.weights):
            context.see(Site(Role.FINAL, name), Seen({"": arrays.read(variable.data)}))


def _usual_step(job: Job, model: HookedModel, batch: Any, context: RunContext) -> None:
    args, kwargs = arguments(batch[0])
    output, eager = model(*args, **kwargs), nn.get_auto_forward()
    if not job.case.loss:
        if not eager:
            nn.forward_all([leaf.value for leaf in TREES.leaves(output)])
        return
    with context.at(Phase.LOSS, None):
        context.check()
        loss = job.case.loss(output, batch[1])
        if not isinstance(loss, nn.Variable):
            raise UsageError(
                f"{job.name}: loss(output, target) returned {describe(loss)}. "
                "Return an nn.Variable."
            )
        if not eager:
            loss.forward()
        _see_loss(loss, context)
    with context.at(Phase.BACKWARD, None):
        loss.backward()


def _see_loss(loss: Any, context: RunContext) -> None:
    if isinstance(loss, nn.Variable):
        values = arrays.read(loss.data)
    elif isinstance(loss, float | np.ndarray | np.floating):
        values = np.array(loss, np.float32)
    else:
        return
    for role in (Role.LOSS, Role.TOTAL_LOSS):
        context.see(Site(role), Seen({"": values.reshape(()) if values.size == 1 else values}))
