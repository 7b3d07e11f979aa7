"""A job's checkpoint: by the case's own code, or as Paddle's manual has it."""

import paddle

from twinrun._backends.paddle.building import users_code
from twinrun._backends.paddle.job import Job
from twinrun._backends.shared.saving import is_own
from twinrun._case import Case
from twinrun._opening import Checkpoint
from twinrun._report import Phase


def save(case: Case, job: Job, checkpoint: Checkpoint) -> str:
    if is_own(case, job.name, checkpoint, "paddle") and case.save:
        users_code(Phase.STATE, case.save, checkpoint.folder, job.model, dict(job.optimizers))
        return "the case's own save() and load()"
    for number, holder in enumerate((job.model, *job.optimizers.values())):
        path = str(checkpoint.folder / str(number))
        users_code(Phase.STATE, paddle.save, holder.state_dict(), path)
    return "paddle.save"


def load(case: Case, job: Job, checkpoint: Checkpoint) -> None:
    if is_own(case, job.name, checkpoint, "paddle") and case.load:
        users_code(Phase.STATE, case.load, checkpoint.folder, job.model, dict(job.optimizers))
        return
    for number, holder in enumerate((job.model, *job.optimizers.values())):
        state = paddle.load(str(checkpoint.folder / str(number)))
        users_code(Phase.STATE, holder.set_state_dict, state)
