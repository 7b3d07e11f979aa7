"""One step of a script, from its model's first call to its optimizer's last update."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from twinrun._backends.shared import watching
from twinrun._backends.torch import arrays, private, trees
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.precision import TF32, with_beside, with_tf32
from twinrun._backends.torch.script.draws import Draws
from twinrun._backends.torch.script.marks import Gaps, MarkedBoundaries, MarkedTraining
from twinrun._backends.torch.script.model import Found
from twinrun._backends.torch.script.sums import Sums
from twinrun._backends.torch.script.tape import Tape
from twinrun._backends.torch.script.taping import Taping
from twinrun._backends.torch.script.team import has_group
from twinrun._errors import user_traceback
from twinrun._report import Phase
from twinrun._script import Fingerprint, Steering, Taken
from twinrun._side import Failed, Failure, Plan, Run

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Unwatched:
    """A step that is only counted."""

    @property
    def passes(self) -> int:
        """How many backward passes are known to have begun."""
        return 0

    def call(self, run: Callable[..., Any], module: nn.Module, given: Arguments) -> Any:
        return run(*given[0], **given[1])

    def compiled(self, run: Callable[..., Any], given: Arguments) -> Any:
        return run(*given[0], **given[1])

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        pass

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        pass

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """An optimizer's closure runs."""
        yield

    def finish(self) -> tuple[Taken | None, Mapping[str, Fingerprint]]:
        return None, {}

    def check(self) -> None:
        """Raise an error if the step can be watched no further."""

    def failure(self, error: BaseException) -> Failure:
        if isinstance(error, Failed):
            return error.failure
        return Failure(Phase.STATE, None, user_traceback(error, (private.TORCH_FOLDER,)))

    def leave(self) -> None:
        """Take every patch away. The script's own state is left as it is."""


class Watched(Unwatched):
    def __init__(self, found: Found, steering: Steering, seeds: set[int], every_draw: bool) -> None:
        self._job = job = found.job
        self._context = context = RunContext(steering.hook, Plan())
        self._tape = tape = Tape(steering.keep, buckets=has_group())
        weights = job.weights()
        for entry, tensor in found.tensors().items():
            tape.hold(entry, tensor, learnt=entry.name in weights)
        for entry, tensor in found.beside().items() if job.beside else ():
            tape.hold(entry, tensor, learnt=isinstance(tensor, nn.Parameter))
        self._marks = found.unseeded.marks if found.unseeded else dict
        self._mark = self._marks()
        sums, self._gaps = Sums(), Gaps(steering.guide)
        self._boundaries = MarkedBoundaries(job, context, tape, sums, self._gaps)
        self._training = MarkedTraining(job, context, tape, self._gaps)
        self._draws = Draws(context, tape, steering, seeds)
        self._mode = Taping(context, tape, self._draws, sums, job.observed)
        self._mode.every_draw = every_draw
        self._stack = ExitStack()
        self._stack.enter_context(self._training.passes_hooked())
        self._stack.enter_context(sums.watching())
        self._stack.enter_context(private.underneath(self._mode))

    def call(self, run: Callable[..., Any], module: nn.Module, given: Arguments) -> Any:
        def noting(*args: Any, **kwargs: Any) -> Any:
            try:
                return run(*args, **kwargs)
            finally:
                self._note_unseeded()

        self._note_unseeded()
        return self._boundaries.around(noting if self._mark else run, module, *given)

    def _note_unseeded(self) -> None:
        """Numbers from a generator that nothing has seeded are not the same in another run."""
        if self._mark != (mark := self._marks()) and self._context.call:
            self._context.current_stats().drew_unshared = True
        self._mark = mark

    @property
    def passes(self) -> int:
        return self._context.passes

    def compiled(self, run: Callable[..., Any], given: Arguments) -> Any:
        """A compiler must not trace the hooks, and its kernels are out of the tape's sight."""
        self._context.current_stats().compiled = True
        with private.no_modes():
            result = run(*given[0], **given[1])
        with self._context.aside():
            self._tape.after_compiled([*trees.tensors(result)])
        return result

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._training.before_update(optimizer)
        self._context.phase = Phase.UPDATE

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._training.after_update(optimizer)
        self._context.phase = Phase.FORWARD

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        before, self._context.phase = self._context.phase, Phase.FORWARD
        yield
        self._context.phase = before

    def finish(self) -> tuple[Taken | None, Mapping[str, Fingerprint]]:
        job, context = self._job, self._context
        self.check()
        self._training.finish(None)
        self.leave()
        dtype = arrays.main_type(job.model.parameters()) or job.own_type
        precision = dtype if dtype == torch.float64 else self._boundaries.cast or dtype
        name = with_tf32(arrays.type_name(precision), TF32 in job.observed)
        name = with_beside(job, context.stats, name)
        taken = Taken(
            Run(name, dict(context.stats), frozenset(job.observed)),
            self._tape.program(),
            frozenset(self._boundaries.given),
            frozenset(self._gaps.bridged),
            frozenset(self._boundaries.muted),
            job.device.type,
            frozenset(self._draws.redrawn),
        )
        return taken, {}

    def check(self) -> None:
        watching.check_length(len(self._tape))

    def failure(self, error: BaseException) -> Failure:
        return Failure(*self._context.place_of(error, own_step=True), super().failure(error).text)

    def leave(self) -> None:
        self._mode.resting = True
        self._stack.close()
        self._gaps.forget()
        self._boundaries.forget()
