"""Find where a Paddle script's steps begin and end, and report each to an observer.

A step begins when the model is called. In training it ends when every optimizer that has gradients
has stepped; where one never does, the model's next call ends it.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import paddle
from paddle import nn

from twinrun._backends.paddle import operators, optimizers, private
from twinrun._backends.paddle.job import Layer
from twinrun._backends.paddle.script import functions
from twinrun._backends.paddle.script.model import Found, ObjectRegistry, find
from twinrun._backends.paddle.script.step import Light, Unwatched, Watched, between_steps
from twinrun._backends.shared.context import Escape
from twinrun._backends.shared.patching import patched
from twinrun._script import Enough, Observer


class Session:
    """Watches a script's steps for as long as the process lasts."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._objects, self._plain = observer, ObjectRegistry(), nn.Layer.__call__
        self._patches, self._of_step = ExitStack(), ExitStack()
        self._open_step: tuple[Unwatched, Found] | None = None
        self._thread = self._depth = self._first_called = 0
        self._stepped: set[int] = set()
        self._seeds: set[int] = set()
        self._over = self._began = self._stepping = False
        self._opened_in_eval = self._has_trained = False

    def attach(self) -> None:
        def call(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(layer, args, kwargs)

        self._patches.enter_context(patched(nn.Layer, "__call__", call))
        self._patches.enter_context(private.around_translated(self._translated))
        # From the start, since the script may import Paddle's functions by name.
        self._patches.enter_context(operators.installed(True))
        self._patches.enter_context(functions.installed(self._functions))
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._forked)

    def _functions(self) -> functions.Functions | None:
        here = self._thread == threading.get_ident() and paddle.in_dynamic_mode()
        return self._open_step[0].functions if self._open_step and here else None

    def _forked(self) -> None:
        if self._began:
            self._stop()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """Paddle's translator must not read the hooks."""
        if self._open_step:
            self._open_step[0].compiled()
        with patched(nn.Layer, "__call__", self._plain), operators.intercepted(None):
            yield

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Surround twinrun's own work. What goes wrong there ends the watching, not the script."""
        try:
            yield
        except Enough:
            self._stop()
        except (Exception, Escape) as error:
            self._stop()
            self._observer.fail((error.__cause__ or error) if isinstance(error, Escape) else error)

    def _leave(self) -> None:
        opened, self._open_step = self._open_step, None
        if opened:
            opened[0].leave()
        self._of_step.close()
        self._stepped.clear()

    def _stop(self) -> None:
        self._over = True
        self._leave()
        self._patches.close()

    def _call(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = partial(self._plain, layer)
        elsewhere = self._open_step and self._thread != threading.get_ident()
        if self._over or elsewhere or not paddle.in_dynamic_mode():
            return run(*args, **kwargs)
        if not self._depth:
            with self._guarded():
                self._turn(layer)
        if not (self._open_step and id(layer) in self._open_step[1].layers):
            return run(*args, **kwargs)
        (step, found), self._depth = self._open_step, self._depth + 1
        try:
            result = step.call(run, layer, args, kwargs)
        finally:
            self._depth -= 1
        if (
            not (self._depth or found.trains or paddle.is_grad_enabled())
            and layer is found.job.model
        ):
            with self._guarded():
                self._close()
        return result

    def _turn(self, layer: Layer) -> None:
        """An outermost call may end one step, and may begin the next."""
        if self._open_step:
            step, found = self._open_step
            step.check()
            if id(layer) not in found.layers:
                return
            again = id(layer) == self._first_called
            idle = found.trains and self._opened_in_eval and not (step.passes or self._stepped)
            if idle and (found.job.model.training or (again and self._has_trained)):
                self._leave()  # an evaluation for which no_grad() was forgotten
            elif (self._stepped and not self._stepping) if found.trains else again:
                self._close()
            else:
                return
        if self._over or not layer.parameters() or paddle.io.get_worker_info():
            return
        new = find(self._objects, paddle.is_grad_enabled())
        if new and id(layer) in new.layers and self._observer.wants(new.trains):
            self._open(new, layer)

    def _open(self, found: Found, layer: Layer) -> None:
        self._began, self._thread, self._first_called = True, threading.get_ident(), id(layer)
        self._opened_in_eval = not found.job.model.training
        self._has_trained |= found.trains and not self._opened_in_eval
        if (steering := self._observer.begin(found)) is None:
            step = Unwatched()
        elif self._observer.light:
            step = Light(found, steering.first)
        else:
            step = Watched(found, steering, self._seeds)
        self._open_step = step, found
        for optimizer in found.job.optimizers.values():
            for name in ("step", "minimize"):
                hooked = partial(self._update, optimizer, getattr(optimizer, name))
                self._of_step.enter_context(patched(optimizer, name, hooked))

    def _update(self, optimizer: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._stepping or not self._open_step:
            return run(*args, **kwargs)
        (step, found), self._stepping = self._open_step, True
        try:
            result = step.update(optimizer, run, *args, **kwargs)
        finally:
            self._stepping = False
        self._stepped.add(id(optimizer))
        waiting = (one for one in found.job.optimizers.values() if id(one) not in self._stepped)
        if not any(_has_gradient(w) for one in waiting for w in optimizers.weights_of(one)):
            with self._guarded():
                self._close()
        return result

    def _close(self) -> None:
        if self._open_step:
            step, found = self._open_step
            taken, prints = step.finish()
            self._leave()
            self._observer.end(found, taken, prints)

    def _at_exit(self) -> None:
        error, opened = getattr(sys, "last_value", None), self._open_step
        with suppress(SystemExit), self._guarded():
            if isinstance(error, Escape):
                raise error
            if error is not None and self._began:
                self._leave()
                self._observer.crashed(opened[0].failure(error) if opened else between_steps(error))
            elif opened and (self._stepped or not opened[1].trains):
                self._close()
            elif opened and (opened[0].passes or not self._opened_in_eval):
                self._observer.unfinished(backward=bool(opened[0].passes))
        self._stop()


def _has_gradient(weight: Any) -> bool:
    """Say whether a weight has a gradient other than the zeros that `clear_grad` leaves."""
    with operators.handled_by(None):
        gradient = private.dense_gradient(weight)
        return gradient is not None and bool(gradient.numpy().any())
