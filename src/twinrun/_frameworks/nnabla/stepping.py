"""One training step: the case's own, or the usual one."""

from typing import Any

import nnabla as nn
import numpy as np

from twinrun._errors import UsageError
from twinrun._frameworks.nnabla import arrays
from twinrun._frameworks.nnabla.arrays import TREES
from twinrun._frameworks.nnabla.boundary import TappedModel
from twinrun._frameworks.nnabla.job import Job, arguments
from twinrun._frameworks.nnabla.solvers import TappedSolver, see_applied
from twinrun._frameworks.nnabla.watch import Watch
from twinrun._frameworks.shared.cases import describe
from twinrun._report import Phase
from twinrun._side import Role, Seen, Site


def take_step(job: Job, number: int, batch: Any, watch: Watch) -> None:
    case, model = job.case, TappedModel(job, watch)
    solvers = {
        name: TappedSolver(solver, job.names, watch, case.step is not None)
        for name, solver in job.solvers.items()
    }
    if case.step:
        with watch.at(Phase.LOSS, None):
            _see_loss(case.step(model, batch, solvers), watch)
        watch.check()
        if not watch.count(""):
            raise UsageError(
                f"{job.name}: step() did not run the model that it was given. Call model(...) in "
                "it, and forward() on the result or the loss."
            )
    else:
        _usual_step(job, model, batch, watch)
        for solver in solvers.values():
            solver.update()
    watch.check()
    for name, weight in job.weights.items() if (case.loss or case.step) and not solvers else ():
        see_applied(watch, Site(Role.APPLIED_GRADIENT, name), weight)
    with watch.at(Phase.UPDATE, None):
        job.schedule(number + 1)
    job.require_known_parameters()
    for name, own in job.tensors.items():
        if watch.plan.update or not (solvers and name in job.weights):
            watch.see(Site(Role.FINAL, name), Seen({"": arrays.read(own.data)}))


def _usual_step(job: Job, model: TappedModel, batch: Any, watch: Watch) -> None:
    args, kwargs = arguments(batch[0])
    output, eager = model(*args, **kwargs), nn.get_auto_forward()
    if not job.case.loss:
        if not eager:
            nn.forward_all([leaf.value for leaf in TREES.leaves(output)])
        return
    with watch.at(Phase.LOSS, None):
        watch.check()
        loss = job.case.loss(output, batch[1])
        if not isinstance(loss, nn.Variable):
            raise UsageError(
                f"{job.name}: loss(output, target) returned {describe(loss)}. "
                "Return an nn.Variable."
            )
        if not eager:
            loss.forward()
        _see_loss(loss, watch)
    with watch.at(Phase.BACKWARD, None):
        loss.backward()


def _see_loss(loss: Any, watch: Watch) -> None:
    if isinstance(loss, nn.Variable):
        values = arrays.read(loss.data)
    elif isinstance(loss, float | np.ndarray | np.floating):
        values = np.array(loss, np.float32)
    else:
        return
    for role in (Role.LOSS, Role.TOTAL_LOSS):
        watch.see(Site(role), Seen({"": values.reshape(()) if values.size == 1 else values}))
