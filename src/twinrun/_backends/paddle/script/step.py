"""One step of a script, from its model's first call to its optimizer's last update."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import paddle

from twinrun._backends.paddle import arrays, operators, optimizers, private
from twinrun._backends.paddle.arrays import Tensor, trees
from twinrun._backends.paddle.boundaries import Arguments, Boundaries, Keywords
from twinrun._backends.paddle.context import RunContext, failure_of
from twinrun._backends.paddle.job import Layer, layers_of
from twinrun._backends.paddle.script.functions import Functions
from twinrun._backends.paddle.script.marks import MarkedGradientHooks, MarkedShower
from twinrun._backends.paddle.script.model import Found
from twinrun._backends.paddle.script.tape import Tape
from twinrun._backends.paddle.script.taping import Taping
from twinrun._backends.paddle.training import Training
from twinrun._backends.shared import watching
from twinrun._backends.shared.patching import patched
from twinrun._errors import user_traceback
from twinrun._report import Phase
from twinrun._script import Fingerprint, Steering, Taken
from twinrun._side import Failure, Plan, Run
from twinrun._trace.store import digest

Function = Callable[..., Any]


def between_steps(error: BaseException) -> Failure:
    return Failure(Phase.STATE, None, user_traceback(error, (private.FOLDER,)))


class Unwatched:
    """A step that is only counted."""

    def __init__(self) -> None:
        self.passes = 0
        self.functions: Functions | None = None
        self._stack = ExitStack()
        self._stack.enter_context(patched(*private.BACKWARD, self._counted))

    def _counted(self, roots: list[Tensor], *args: Any) -> None:
        self.passes += 1
        self.backward(roots, *args)

    def backward(self, roots: list[Tensor], *args: Any) -> None:
        private.RUN_BACKWARD(roots, *args)

    def call(self, run: Function, layer: Layer, args: Arguments, kwargs: Keywords) -> Any:
        return run(*args, **kwargs)

    def compiled(self) -> None:
        """A function under `to_static` is about to run."""

    def update(self, optimizer: Any, run: Function, *args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)

    def finish(self) -> tuple[Taken | None, Mapping[str, Fingerprint]]:
        self.leave()
        return None, {}

    def check(self) -> None:
        """Raise an error if the step can be watched no further."""

    def failure(self, error: BaseException) -> Failure:
        return between_steps(error)

    def leave(self) -> None:
        self._stack.close()


class Watched(Unwatched):
    def __init__(self, found: Found, steering: Steering, seeds: set[int]) -> None:
        super().__init__()
        self._precision = arrays.main_type(found.job.weights().values()) or "float32"
        self._context = context = RunContext(steering.hook, Plan())
        self._tape = tape = Tape(steering.keep, found.tensors(), self._precision)
        self._gradient_hooks = MarkedGradientHooks(context, tape, steering.guide)
        self._boundaries = Boundaries(found.job.model, context, self._gradient_hooks)
        self._training = Training(found.job, context, MarkedShower(context, tape, steering.guide))
        self._taping = Taping(context, tape, steering, seeds)
        self.functions = Functions(context, tape)
        self._stack.enter_context(operators.handled_by(self._taping))

    def backward(self, roots: list[Tensor], *args: Any) -> None:
        self._training.backward(private.RUN_BACKWARD, roots, *args)

    def call(self, run: Function, layer: Layer, args: Arguments, kwargs: Keywords) -> Any:
        return self._boundaries.around(run, layer, args, kwargs)

    def compiled(self) -> None:
        self._context.current_stats().compiled = True
        self._tape.lacks = "the operators of a function under to_static"

    def update(self, optimizer: Any, run: Function, *args: Any, **kwargs: Any) -> Any:
        return self._training.update(optimizer, run, *args, **kwargs)

    def finish(self) -> tuple[Taken | None, Mapping[str, Fingerprint]]:
        self.check()
        self._training.finish(None)
        self.leave()
        context, empty = self._context, frozenset[Any]()
        run = Run(self._precision, dict(context.stats), frozenset(context.observed))
        given, redrawn = frozenset(self._gradient_hooks.given), frozenset(self._taping.redrawn)
        device, bridged = paddle.get_device().partition(":")[0], frozenset(context.bridges)
        context.over = True
        return Taken(run, self._tape.program(), given, bridged, empty, device, redrawn), {}

    def check(self) -> None:
        watching.check_length(self._tape.length)

    def failure(self, error: BaseException) -> Failure:
        return failure_of(error, self._context, own_step=True)


class Light(Unwatched):
    """A step of which only hashes and norms are kept, with nothing put between its tensors."""

    def __init__(self, found: Found, first: bool) -> None:
        super().__init__()
        self._job, self._trains, self._depth = found.job, found.trains, 0
        self._paths = {id(layer): path for path, layer in layers_of(found.job.model).items()}
        self._prints = watching.Prints(_fingerprint, found.tensors() if first else {})

    def backward(self, roots: list[Tensor], *args: Any) -> None:
        for loss in () if self._depth else roots:
            self._prints.add(Phase.LOSS, "loss", "", loss)
        self._inside(super().backward, roots, *args)

    def _inside(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return run(*args, **kwargs)
        finally:
            self._depth -= 1

    def call(self, run: Function, layer: Layer, args: Arguments, kwargs: Keywords) -> Any:
        if self._depth:
            return run(*args, **kwargs)
        path = self._paths[id(layer)]
        for slot, tensor, _ in trees.of_call(layer, args, kwargs):
            self._prints.add(Phase.DATA, path, f"input {slot}", tensor if tensor.is_leaf else None)
        output = self._inside(run, *args, **kwargs)
        for slot, tensor, _ in trees.leaves(output):
            self._prints.add(Phase.FORWARD, path, f"output {slot}".strip(), tensor)
        return output

    def update(self, optimizer: Any, run: Function, *args: Any, **kwargs: Any) -> Any:
        held = {*map(id, optimizers.weights_of(optimizer))}
        # Backward reaches the last layers first.
        for name, weight in reversed(self._job.weights().items()):
            gradient = private.dense_gradient(weight) if id(weight) in held else None
            self._prints.add(Phase.BACKWARD, name, "gradient", gradient)
        return run(*args, **kwargs)

    def finish(self) -> tuple[Taken | None, Mapping[str, Fingerprint]]:
        self.leave()
        weights = self._job.weights() if self._trains or self.passes else {}
        return None, self._prints.end(self._job.buffers(), weights)


def _fingerprint(tensor: Tensor) -> Fingerprint | None:
    if not arrays.is_plain(tensor):
        return None
    array = arrays.to_array(tensor)
    norm = float(np.linalg.norm(array.astype(np.float64).ravel())) if array.size else math.nan
    return Fingerprint(digest(array), norm)
