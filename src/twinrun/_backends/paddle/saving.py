"""A job's checkpoint: by the case's own code, or as Paddle's manual has it."""

import paddle

from twinrun._backends.paddle.building import users_code
from twinrun._backends.paddle.job import Job
from twinrun._case import Case
from twinrun._errors import UsageError
from twinrun._opening import Checkpoint
from twinrun._report import Phase


def _is_own(case: Case, job: Job, checkpoint: Checkpoint) -> bool:
    by_case = checkpoint.format == "own" or (not checkpoint.format and bool(case.save or case.load))
    if by_case and not (case.save and case.load):
        raise UsageError(
            f"{job.name} needs both save(folder, model, optimizers) and load(folder, model, "
            "optimizers). Define them, or choose format=paddle."
        )
    return by_case


def save(case: Case, job: Job, checkpoint: Checkpoint) -> str:
    if _is_own(case, job, checkpoint) and case.save:
        users_code(Phase.STATE, case.save, checkpoint.folder, job.model, dict(job.optimizers))
        return "the case's own save() and load()"
    for number, holder in enumerate((job.model, *job.optimizers.values())):
        path = str(checkpoint.folder / str(number))
        users_code(Phase.STATE, paddle.save, holder.state_dict(), path)
    return "paddle.save"


def load(case: Case, job: Job, checkpoint: Checkpoint) -> None:
    if _is_own(case, job, checkpoint) and case.load:
        users_code(Phase.STATE, case.load, checkpoint.folder, job.model, dict(job.optimizers))
        return
    for number, holder in enumerate((job.model, *job.optimizers.values())):
        state = paddle.load(str(checkpoint.folder / str(number)))
        users_code(Phase.STATE, holder.set_state_dict, state)
