"""From a case to a job: call its functions, and check what they return."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import paddle
from paddle.optimizer.lr import LRScheduler

from twinrun._backends.paddle import describe, optimizers, private
from twinrun._backends.paddle.job import Job, Layer, layers_of
from twinrun._backends.shared import cases
from twinrun._backends.shared.surroundings import Surroundings
from twinrun._case import has_backward, import_case
from twinrun._errors import UsageError
from twinrun._messages import Message
from twinrun._opening import Opening
from twinrun._report import Phase

T = TypeVar("T")


def seed_all(seed: int) -> None:
    cases.seed_python(seed)
    paddle.seed(seed)


@contextmanager
def generators_kept() -> Iterator[None]:
    state = paddle.get_rng_state()
    try:
        with cases.python_generators_kept():
            yield
    finally:
        paddle.set_rng_state(state)


def users_code(phase: Phase, function: Callable[..., T], *args: Any) -> T:
    return cases.users_code(private.FOLDER, phase, function, *args)


class Loaded:
    """A case with what it changes in the process."""

    def __init__(self, opening: Opening) -> None:
        source, self.opening = opening.source, opening
        self.name = str(source) if isinstance(source, Path) else opening.role
        folder = source.parent if isinstance(source, Path) else None
        self._around = Surroundings(folder, "paddle", (paddle.nn.Layer, paddle.optimizer.Optimizer))
        self.variables = self._around.variables
        self._type: Any = paddle.get_default_dtype()
        self.notes: list[Message] = []
        if isinstance(source, Path):
            with self.active(learning=True), private.naming(private.new_names()):
                seed_all(opening.seed)
                source, self.notes, _ = import_case(source)
        self.case = source

    @contextmanager
    def active(self, learning: bool = False) -> Iterator[None]:
        before = paddle.get_default_dtype()
        paddle.set_default_dtype(self._type)
        try:
            with self._around.learning() if learning else self._around.active():
                yield
        finally:
            self._type = paddle.get_default_dtype() if learning else self._type
            paddle.set_default_dtype(before)
            was_static = not paddle.in_dynamic_mode()
            paddle.disable_static()
        if was_static:
            raise UsageError(
                f"{self.name} calls paddle.enable_static(). Write the model as a paddle.nn.Layer: "
                "the variants eval, forward-only and graph-passes make programs of it."
            )

    def batch(self, step: int) -> Any:
        with self.active():
            seed_all(cases.seed_for(self.opening.seed, cases.BATCH_STREAM, step))
            batch = users_code(Phase.DATA, self.case.batch, step)
        cases.check_batch(self.name, step, batch, None if self.case.step else "paddle.to_tensor")
        return tuple(batch)

    def build(self) -> tuple[Job, describe.Births]:
        births = describe.Births()
        names = private.new_names()
        with self.active(learning=True), describe.noting_births(births):
            with private.naming(private.new_names()):
                other = self._call_model()
            with private.naming(names):
                model = self._call_model()
                # The caller's own model must stay as it is.
                shared = {*map(id, model.parameters())} & {*map(id, other.parameters())}
                model = copy.deepcopy(model) if shared or model is other else model
        case = self.case
        training = case.mode == "train" if case.mode else has_backward(case)
        if model.training != training or not training:
            set_mode(model, training)
        job = Job(model, {}, case, self.name, names, ported=self.opening.ported)
        with self.active(), private.naming(names):
            self._add_optimizers(job)
        return job, births

    def _call_model(self) -> Layer:
        seed_all(self.opening.seed + self.opening.reseeded)
        model = users_code(Phase.STATE, self.case.model)
        if not isinstance(model, paddle.nn.Layer):
            raise UsageError(
                f"{self.name}: model() returned {cases.describe(model)}, not a paddle.nn.Layer. "
                "Return the model; several go in a paddle.nn.LayerDict."
            )
        return model

    def _add_optimizers(self, job: Job) -> None:
        made = cases.make_optimizers(self.name, self.case, job.model, private.FOLDER)
        for optimizer in made.values():
            if not isinstance(optimizer, paddle.optimizer.Optimizer):
                raise UsageError(
                    f"{self.name}: the optimizer is {cases.describe(optimizer)}, not a "
                    "paddle.optimizer.Optimizer. Return one, built with parameters=params."
                )
            job.schedulers += filter(None, [self._scheduler(optimizer)])
        held = {id(weight) for one in made.values() for weight in optimizers.weights_of(one)}
        cases.check_held(self.name, job.model, held)
        job.optimizers = dict(made)
        job.schedulers = list({id(one): one for one in job.schedulers}.values())

    def _scheduler(self, optimizer: Any) -> LRScheduler | None:
        """One that twinrun steps. A case's own step() steps the one that its optimizer has."""
        if not self.case.scheduler:
            return None if self.case.step else optimizers.scheduler_of(optimizer)
        scheduler = users_code(Phase.STATE, self.case.scheduler, optimizer)
        if not isinstance(scheduler, LRScheduler):
            raise UsageError(
                f"{self.name}: scheduler(optimizer) returned {cases.describe(scheduler)}. "
                "Return one from paddle.optimizer.lr."
            )
        optimizer.set_lr_scheduler(scheduler)
        return scheduler


def set_mode(model: Layer, training: bool) -> None:
    """`Layer.eval` also switches a mode of the whole process."""
    for layer in layers_of(model).values():
        layer.training = training
