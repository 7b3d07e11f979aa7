"""Find where a script's steps begin and end, and report each to an observer.

A step begins when the model is called. In training it ends when every optimizer that has gradients
has stepped, and none is still to get them; where one never does, the model's next call ends it.
"""

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from twinrun._backends.shared.context import Escape
from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import devices, private, sharding, versions
from twinrun._backends.torch.job import held_by
from twinrun._backends.torch.script import collectives
from twinrun._backends.torch.script.light import Light, LightAndWatched
from twinrun._backends.torch.script.model import Found, find, is_lazy
from twinrun._backends.torch.script.object_registry import ObjectRegistry
from twinrun._backends.torch.script.step import Arguments, Unwatched, Watched
from twinrun._backends.torch.script.team import has_group
from twinrun._backends.torch.script.unseeded import Unseeded
from twinrun._backends.torch.script.waiting import Waiting
from twinrun._backends.torch.training import overflowed
from twinrun._errors import Unavailable, UsageError
from twinrun._messages import Reason
from twinrun._script import Enough, Observer

# A frozen model that is called more often before the trained one is preparing a data set.
_MOST_EARLY_CALLS = 16
_CAPTURED = (
    "the script captures its model or optimizer in a CUDA graph, whose replays cannot be watched. "
    "Run it with the capture switched off"
)


class Session:
    """Watches a script's steps for as long as the process lasts."""

    current: ClassVar["Session | None"] = None

    def __init__(self, observer: Observer) -> None:
        self._observer, self._objects = observer, ObjectRegistry()
        self._plain = nn.Module.__call__
        self._step: Unwatched | None = None
        self._found: Found | None = None
        self._latest: Found | None = None  # of the step before
        self._unseeded = Unseeded() if observer.records and not observer.light else None
        self._early_calls = 0  # of models beside the trained one, which has yet to be called
        self._owner = 0, 0  # the process and thread of the step
        self._first_called = 0
        self._depth = self._stepping = 0
        self._stepped: set[int] = set()
        self._waiting = Waiting()
        self._strangers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._strangers_as_of = (0, False)
        self._seeds: set[int] = set()
        self.observed: set[str] = set()  # of the watched steps
        self.calls = 0  # of any module: a sign of life
        self._began = self._compiling = self._paced = False
        self._over = self._opened_in_eval = self._has_trained = False

    def attach(self) -> None:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
                return plain(module, *args, **kwargs)
            return self._call(module, (args, kwargs))

        plain, Session.current = self._plain, self
        nn.Module.__call__ = call  # type: ignore[method-assign]
        torch.compile = self._noting(torch.compile)
        register_optimizer_step_pre_hook(private.uncompiled(self._before_step))
        register_optimizer_step_post_hook(private.uncompiled(self._after_step))
        collectives.see_into_hooks()
        versions.note_reductions()
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._forked)

    def paced(self) -> "Session":
        """Serve a script of twinrun's own, which says where each step begins and ends."""
        self._paced = True
        return self

    def found(self, model: nn.Module) -> Found:
        return Found(self._objects, [model], None, self._objects.trains())

    def scalers(self) -> list[torch.amp.GradScaler]:
        return [
            scaler for scaler in self._objects.every(torch.amp.GradScaler) if scaler.is_enabled()
        ]

    @contextmanager
    def step(self, model: nn.Module) -> Iterator[None]:
        with self._guarded():
            if not self._over:
                sharding.reshard(model)
                self._open(self.found(model), model)
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception):
                self._crash(error)
            self._stop()
            raise
        with self._guarded():
            self._close()

    def _forked(self) -> None:
        self._over |= self._began
        self._step = None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Surround twinrun's own work. What goes wrong there ends the watching, not the script."""
        try:
            yield
        except Enough:
            self._stop()
        except (Exception, Escape) as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._stop()
        self._observer.fail((error.__cause__ or error) if isinstance(error, Escape) else error)

    def _stop(self) -> None:
        self._over, self._latest = True, None
        self._drop()
        if nn.Module.__call__.__module__ == __name__:
            nn.Module.__call__ = self._plain  # type: ignore[method-assign]

    def _stop_if_captured(self) -> None:
        if not self._over and devices.is_capturing():
            self._fail(Unavailable(Reason.CANNOT_RUN(_CAPTURED)))

    def _is_elsewhere(self) -> bool:
        return self._owner != (os.getpid(), threading.get_ident()) and not private.in_backward()

    def _call(self, module: nn.Module, given: Arguments) -> Any:
        run: Callable[..., Any] = functools.partial(self._plain, module)
        self.calls += 1
        self._stop_if_captured()
        outermost = not (self._over or self._paced or self._depth or private.in_backward())
        if outermost and ((not self._began and is_lazy(module)) or sharding.is_inferring_shapes()):
            with self._inside():
                return run(*given[0], **given[1])
        if outermost:
            with self._guarded():
                self._turn(private.unwrapped(module))
        step, found = self._step, self._found
        if step and self._is_elsewhere():
            return run(*given[0], **given[1])
        if private.is_compiled(module):
            run = functools.partial(self._compiled, run)
        if id(module) not in (found.paths if found else ()):
            module = private.unwrapped(module)
        if not (step and found and id(module) in found.paths):
            return run(*given[0], **given[1])
        with self._inside():
            result = step.call(run, module, given)
        if outermost and len(found.job.optimizers) > 1:
            with self._guarded():
                self._waiting.called(module, result, self._objects.held())
        infers = not (found.trains or self._paced or torch.is_grad_enabled())
        if infers and not self._depth and module is found.job.model:
            with self._guarded():
                self._close()
        return result

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _compiled(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        step = self._step if self._step and not self._is_elsewhere() else Unwatched()
        compiling, self._compiling = self._compiling, True
        try:
            with patched(nn.Module, "__call__", self._plain):
                result = step.compiled(run, (args, kwargs))
        finally:
            self._compiling = compiling
        with self._guarded():
            self._close_if_updated()
        return result

    def _noting(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def compile_(model: Any = None, **kwargs: Any) -> Any:
            made = plain(model, **kwargs)
            if model is None or made is model or isinstance(model, nn.Module | type):
                return made

            @functools.wraps(made)
            def compiled(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling():
                    return made(*args, **kwargs)
                return self._compiled(made, *args, **kwargs)

            return compiled

        return compile_

    def _turn(self, module: nn.Module) -> None:
        """An outermost call may end one step, and may begin the next."""
        if not (self._found and self._found.trains):
            sharding.reshard(module)
        trains = torch.is_grad_enabled() and self._objects.trains()
        if self._step and self._found:
            if self._is_elsewhere():
                return
            self._step.check()
            if self._early_calls and self._is_no_step(self._found, module, trains):
                self._drop()
            elif self._early_calls:
                return
            elif self._was_evaluation(module):
                self._drop()
        if self._step and self._found:
            again = id(module) == self._first_called or trains
            is_over = (self._stepped and not self._stepping) if self._found.trains else again
            is_trained = id(module) in self._found.paths and not self._found.is_beside(module)
            if not is_over or (self._found.trains and not is_trained):
                return
            if self._waiting.holds_step(module):
                return
            self._close()
        if self._over or torch.utils.data.get_worker_info() or private.in_function_transform():
            return
        if not trains and self._may_lead_a_step(module):
            trains = True
        if not self._observer.wants(trains):
            return
        if self._strangers_as_of != (now := (self._objects.version, trains)):
            self._strangers_as_of = now
            self._strangers.clear()
        if id(module) in self._strangers:
            return
        found = find(self._objects, trains, self._observer.hooks_beside, module)
        if found is None or id(module) not in found.paths:
            self._strangers[id(module)] = module
        elif not is_lazy(found.job.model) and (
            not found.is_beside(module) or self._may_lead_a_step(module)
        ):
            self._open(found, module)

    def _may_lead_a_step(self, module: nn.Module) -> bool:
        """Whether it is a teacher or an encoder, and the trained model is ready to follow it."""
        if not (self._observer.hooks_beside and self._objects.trains()):
            return False
        held, weights = self._objects.held(), [*module.parameters()]
        if self._early_calls or not weights or any(id(weight) in held for weight in weights):
            return False
        trained = (root for root in self._objects.roots() if held & {*map(id, root.parameters())})
        return any(root.training for root in trained) or self._opened_in_eval

    def _is_no_step(self, found: Found, module: nn.Module, trains: bool) -> bool:
        """Count a call in a step that only models beside the trained one have entered."""
        if id(module) not in found.paths:
            return False
        if found.is_beside(module):
            self._early_calls += 1
            return self._early_calls > _MOST_EARLY_CALLS
        self._early_calls, self._first_called = 0, id(module)
        return not trains

    def _drop(self) -> None:
        step, self._step, self._found = self._step, None, None
        if step:
            step.leave()

    def _was_evaluation(self, module: nn.Module) -> bool:
        """Whether the open step is only calls in eval mode for which no_grad() was forgotten."""
        step, found = self._step, self._found
        if not (step and found and found.trains and id(module) in found.paths):
            return False
        again = self._has_trained and id(module) == self._first_called
        idle = self._opened_in_eval and not (step.passes or self._stepped)
        return idle and (found.job.model.training or again)

    def _open(self, found: Found, module: nn.Module) -> None:
        self._began, self._waiting = True, Waiting()
        self._early_calls = int(found.is_beside(module))
        if self._latest:
            self._latest.look_again()
        found.unseeded = None if self._paced else self._unseeded
        steering = self._observer.begin(found)
        self._found, self._first_called = found, id(module)
        self._opened_in_eval = not found.job.model.training
        self._has_trained |= found.trains and not self._opened_in_eval
        self._owner = os.getpid(), threading.get_ident()
        if steering is None:
            self._step = Unwatched()
        elif steering.also_full:
            self._step = LightAndWatched(found, steering, self._seeds)
        elif self._observer.light:
            self._step = Light(found, steering.first)
        else:
            self._step = Watched(found, steering, self._seeds, self._paced)

    def _close(self) -> None:
        step, found = self._step, self._found
        if step and found:
            taken, prints = step.finish()
            self.observed |= found.job.observed
            self._step = self._found = None
            self._stepped.clear()
            self._latest = found
            if found.unseeded:
                found.unseeded.step_ends()
            self._observer.end(found, taken, prints)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._stop_if_captured()
        # An optimizer that wraps another, or calls its base class, comes here twice.
        self._stepping += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if self._over or self._stepping > 1:
            return None
        if not callable(closure):
            self._begin_update(optimizer)
            return None

        def evaluate(*given: Any, **named: Any) -> Any:
            if evaluations:
                with (self._step or Unwatched()).evaluating():
                    return closure(*given, **named)
            evaluations.append(None)
            stepping, self._stepping = self._stepping, 0
            try:
                loss = closure(*given, **named)
            finally:
                self._stepping = stepping
            self._begin_update(optimizer)
            return loss

        evaluations: list[None] = []
        if "closure" in kwargs:
            return args, kwargs | {"closure": evaluate}
        return (args[0], evaluate, *args[2:]), kwargs

    def _is_ours(self, optimizer: Any) -> bool:
        optimizers = self._found.job.optimizers.values() if self._found else ()
        return any(optimizer is other for other in optimizers) and not overflowed(optimizer)

    def _begin_update(self, optimizer: Any) -> None:
        with self._guarded():
            if self._step and self._is_ours(optimizer):
                self._stepped.add(id(optimizer))
                self._waiting.stepped(optimizer)
                self._place_gradients(optimizer)
                self._step.before_update(optimizer)

    def _place_gradients(self, optimizer: Any) -> None:
        """Do what the optimizer would do itself, so that gradients lie as their weights do."""
        if not (has_group() and isinstance(self._step, Watched)):
            return
        for weight in sharding.with_unplaced_gradients(held_by([optimizer]).values()):
            if self._observer.records:  # which must not change a bit
                raise UsageError(
                    "a gradient lies on the ranks otherwise than its weight, as under "
                    "SequenceParallel. Record one process, and replay this script against it"
                )
            weight.grad = weight.grad.redistribute(placements=weight.placements)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._stepping -= 1
        if self._stepping or not (self._step and self._found and self._is_ours(optimizer)):
            return
        with self._guarded():
            self._step.after_update(optimizer)
            self._close_if_updated()

    def _close_if_updated(self) -> None:
        busy = self._stepping or self._compiling or self._depth or self._paced
        if busy or private.in_backward() or not (self._found and self._stepped):
            return
        optimizers = self._found.job.optimizers.values()
        done = held_by(o for o in optimizers if id(o) in self._stepped)
        complete = all(key in done or w.grad is None for key, w in held_by(optimizers).items())
        if complete and not self._waiting.holds_step():
            self._close()

    def _crash(self, error: BaseException) -> None:
        failure = (self._step or Unwatched()).failure(error)
        self._stop()
        self._observer.crashed(failure)

    def _at_exit(self) -> None:
        error, latest = getattr(sys, "last_value", None), self._latest
        if isinstance(error, Escape):
            with suppress(SystemExit):
                self._fail(error)
        elif error is not None:
            self._crash(error)
        with suppress(SystemExit), self._guarded():
            if self._found and (self._stepped or not self._found.trains):
                self._close()
            elif self._step and (
                self._step.passes or not (self._opened_in_eval or self._early_calls)
            ):
                self._observer.unfinished(backward=bool(self._step.passes))
        if latest:
            latest.look_again()
        self._stop()
        collectives.let_threads_finish()
