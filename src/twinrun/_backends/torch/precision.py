"""The float type in which a step ran."""

from collections.abc import Mapping

from twinrun._backends.torch import arrays
from twinrun._backends.torch.job import Job
from twinrun._judge import limits
from twinrun._side import BESIDE, OperatorStats

TF32 = "tf32"  # as a precision, and as the sign of a run in which an operator was allowed it


def with_tf32(precision: str, used: bool) -> str:
    return TF32 if used and precision == "float32" else precision


def with_beside(job: Job, stats: Mapping[str | None, OperatorStats], precision: str) -> str:
    """The narrowest type of the model and of those beside it that were called.

    The work of the wider ones is marked with their own type.
    """
    roots = {path.partition(".")[0] for path in stats if path and path.startswith(BESIDE)}
    types = {root: arrays.main_type(job.beside[root].parameters()) for root in roots}
    own = {root: arrays.type_name(dtype) for root, dtype in types.items() if dtype}
    own = {root: name for root, name in own.items() if limits.UNITS[name] > limits.UNITS[precision]}
    narrowest = max([precision, *own.values()], key=limits.UNITS.__getitem__)
    for path, done in stats.items() if own else ():
        if path is not None and path.partition(".")[0] not in own:
            done.precision = precision
    return narrowest
