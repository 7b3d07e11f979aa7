"""One rank of a case under DataParallel, over gloo."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle
from paddle import distributed
from paddle.base import core

from twinrun._backends.paddle import arrays
from twinrun._backends.paddle.job import Job
from twinrun._backends.shared.patching import patched
from twinrun._errors import CannotRun, NoEffect
from twinrun._opening import Rank
from twinrun._side import Array

_LOOPBACK = "127.0.0.1"


def _join(rank: Rank) -> None:
    """Paddle's own store would listen on every address, so each rank is a client of twinrun's."""
    address = f"{_LOOPBACK}:{rank.port}"
    os.environ.update(
        PADDLE_TRAINER_ID=str(rank.number),
        PADDLE_TRAINERS_NUM=str(rank.size),
        PADDLE_CURRENT_ENDPOINT=address,
        PADDLE_TRAINER_ENDPOINTS=",".join([address] * rank.size),
        PADDLE_DISTRI_BACKEND="gloo",
    )
    store = core.TCPStore(_LOOPBACK, rank.port, False, rank.size)
    with patched(core, "create_or_get_global_tcp_store", lambda: store):
        distributed.init_parallel_env()


class Sharing:
    def __init__(self, job: Job, rank: Rank) -> None:
        if not hasattr(core, "ProcessGroupGloo"):
            raise CannotRun("this Paddle was built without gloo")
        if job.pruned or not (job.case and (job.case.loss or job.case.step)):
            raise NoEffect("the case has no backward pass")
        self._job, self.rank = job, rank
        _join(rank)
        job.wrapper = paddle.DataParallel(job.model, find_unused_parameters=True)

    def own_rows(self, batch: list[Array]) -> list[Array]:
        rows, size = next((len(array) for array in batch if array.ndim), 0), self.rank.size
        if not rows or rows % size:
            raise CannotRun(f"{size} ranks cannot share a batch of {rows} rows evenly")
        mine = np.split(np.arange(rows), size)[self.rank.number]
        return [array[mine] if array.shape[:1] == (rows,) else array for array in batch]

    @contextmanager
    def running(self, wide: bool) -> Iterator[None]:
        """DataParallel's buckets keep their type, so a run in float64 takes the mean itself."""
        assert self._job.wrapper is not None
        if not wide:
            yield
            return
        with self._job.wrapper.no_sync(), patched(self._job, "after_backward", self._average):
            yield

    def _average(self) -> None:
        for weight in (w for w in self._job.weights().values() if not w.stop_gradient):
            gradient = weight.grad if arrays.is_plain(weight.grad) else None
            ones = paddle.full([1], float(gradient is not None), weight.dtype)
            both = paddle.concat(
                [(paddle.zeros_like(weight) if gradient is None else gradient).flatten(), ones]
            )
            distributed.all_reduce(both)
            if both[-1]:
                weight.grad = both[:-1].reshape(weight.shape) / self.rank.size
