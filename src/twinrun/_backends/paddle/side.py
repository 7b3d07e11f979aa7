"""One Paddle case, run one way."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from twinrun._backends.paddle import arrays, describe, operators, optimizers, private, saving
from twinrun._backends.paddle.arrays import trees
from twinrun._backends.paddle.boundaries import Boundaries
from twinrun._backends.paddle.building import Loaded, seed_all
from twinrun._backends.paddle.context import RunContext, failure_of
from twinrun._backends.paddle.draws import Draws, keep_all
from twinrun._backends.paddle.engines.base import PaddleEngine
from twinrun._backends.paddle.gradient_hooks import GradientHooks
from twinrun._backends.paddle.job import layers_of
from twinrun._backends.paddle.kernels import Kernels
from twinrun._backends.paddle.preparing import prepare
from twinrun._backends.paddle.ranks import Sharing
from twinrun._backends.paddle.saved_state import SavedState, set_gradient
from twinrun._backends.paddle.stepping import take_step
from twinrun._backends.paddle.training import Shower, Training
from twinrun._backends.paddle.upcast import Upcast
from twinrun._backends.paddle.variants import Eval
from twinrun._backends.settings import Settings
from twinrun._backends.shared import cases
from twinrun._backends.shared.context import unwrapping_escapes
from twinrun._backends.shared.trees import copied
from twinrun._backends.shared.undo import Changes
from twinrun._case import has_backward
from twinrun._errors import Unavailable, UsageError
from twinrun._messages import Message
from twinrun._opening import Checkpoint, Convention
from twinrun._report import Phase
from twinrun._side import Entry, Failure, Hook, Keep, Plan, Run, Snapshot, Traits

_NOT_NARROWED = "twinrun cannot round a Paddle case to a narrower type"


class PaddleSide:
    def __init__(
        self, loaded: Loaded, variants: Sequence[Settings], engine: PaddleEngine | None
    ) -> None:
        self._loaded, self.engine = loaded, engine
        self.variants = tuple(
            variant for variant in variants if not variant.opaque or variant.hooked
        )
        opening = loaded.opening
        self._job, births = loaded.build()
        prepare(self._job, variants, opening.beside)
        self.structure = describe.structure(self._job, births)
        if opening.checkpoint:
            with self._active():
                saving.load(loaded.case, self._job, opening.checkpoint)
        self._sharing = Sharing(self._job, opening.rank) if opening.rank else None
        self._own_type = arrays.main_type(self._job.weights().values()) or "float32"
        self._compiles = False
        self._first: Snapshot | None = None
        self._latest: Snapshot | None = None
        if engine:
            engine.attach(self._job)
        with self._loaded.active():
            self._built, self._changes = SavedState(self._job), Changes()

    @property
    def traits(self) -> Traits:
        job = self._job
        return Traits(
            backward=has_backward(self._loaded.case) and not job.pruned,
            own_step=job.own_step,
            exact=self._loaded.opening.exact,
            by_design=any(isinstance(variant, Eval) for variant in self.variants),
            compiles=self._compiles,
            rounds_settings=True,
            variables=self._loaded.variables,
        )

    @property
    def notes(self) -> tuple[Message, ...]:
        return (*self._loaded.notes, *self._job.notes)

    @property
    def learning(self) -> Mapping[str, tuple[int, ...]]:
        tables = (t for t in layers_of(self._job.model).values() if type(t) is paddle.nn.Embedding)
        rows = {id(table.weight): private.padding_rows(table) for table in tables}
        weights = self._job.weights().items()
        return {name: rows.get(id(w), ()) for name, w in weights if not w.stop_gradient}

    @property
    def constants(self) -> frozenset[str]:
        return frozenset()

    @property
    def conventions(self) -> Mapping[str, Convention]:
        return describe.conventions(self._job.model)

    @contextmanager
    def _active(self) -> Iterator[None]:
        with self._loaded.active(), private.naming(self._job.names):
            yield

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        if anew:
            return SavedState(self._loaded.build()[0]).snapshot(keep)
        with self._loaded.active():
            self._built.restore_variables()
            self._latest = SavedState(self._job).snapshot(keep)
        self._first = self._first or self._latest
        return self._latest

    def close(self) -> None:
        """Put back the caller's tensors."""
        if self._first:
            with self._loaded.active():
                self._first.private.restore(self._first.arrays, variables=False)

    def batch(self, step: int, keep: Keep, anew: bool = False) -> Snapshot:
        assert self._latest
        saved, values = self._latest.private, self._latest.arrays
        with self._loaded.active():
            batch, self._changes = saved.changes_by(lambda: self._loaded.batch(step), values)
        found = trees.read_all(trees.of_batch(batch))
        return Snapshot({Entry(slot): keep(array) for slot, array in found.items()}, batch)

    def save(self, state: Snapshot, checkpoint: Checkpoint) -> str:
        state.private.restore(state.arrays)
        with self._active():
            return saving.save(self._loaded.case, self._job, checkpoint)

    def helpers(self, state: Snapshot) -> Mapping[str, Mapping[str, object]]:
        state.private.restore(state.arrays)
        return optimizers.helpers([*self._job.optimizers.values()])

    def _fresh_batch(self, batch: Snapshot, upcast: Upcast | None) -> Any:
        """A model may change its inputs, so each run gets its own."""
        given = [leaf for leaf in trees.of_batch(batch.private) if arrays.is_plain(leaf.value)]
        values = [batch.arrays[Entry(leaf.slot)].load() for leaf in given]
        values = self._sharing.own_rows(values) if self._sharing else values
        made = {}
        for (_, tensor, _), array in zip(given, values, strict=True):
            dtype = arrays.type_name(tensor.dtype)
            made[id(tensor)] = arrays.made(array, upcast.wider(dtype, True) if upcast else dtype)
            made[id(tensor)].stop_gradient = tensor.stop_gradient
        return copied(batch.private, made)

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        job, context, after = self._job, RunContext(hook, plan), None
        if plan.round_to:
            failure: Failure | None = Failure(Phase.FORWARD, None, _NOT_NARROWED, unsupported=True)
            return Run(self._own_type, {}, frozenset(), failure)
        upcast = Upcast(plan.upcast, self._own_type) if plan.upcast else None
        with ExitStack() as stack:
            stack.enter_context(self._active())
            if plan.keep is None or plan.upcast:
                stack.enter_context(cases.quietly())
            state.private.restore(self._changes.over(state.arrays), upcast)
            self._changes.redo()
            failure = self._step(step, self._fresh_batch(batch, upcast), context, upcast)
            for weight in job.weights().values() if not (job.own_step and plan.keep) else ():
                set_gradient(weight, None)
            if plan.keep and not failure:
                after = SavedState(job).snapshot(plan.keep)
                self._latest = self._latest if upcast else after
        return Run(self._own_type, dict(context.stats), frozenset(context.observed), failure, after)

    def _kernels(self, context: RunContext, seed: int, upcast: Upcast | None) -> Kernels:
        job, beside_program = self._job, self._loaded.opening.with_engine is not None
        draw = None if beside_program else Draws(context, seed)
        return Kernels(context, keep_all(draw) if job.keeps_all else draw, upcast, job.ported)

    def _note_compiling(self) -> None:
        self._compiles = True

    def _step(
        self, step: int, batch: Any, context: RunContext, upcast: Upcast | None
    ) -> Failure | None:
        job, seed = self._job, cases.seed_for(self._loaded.opening.seed, cases.STEP_STREAM, step)
        seed += self._sharing.rank.number if self._sharing else 0
        training = Training(job, context, Shower(context))
        with unwrapping_escapes(), ExitStack() as stack:
            if job.threads:
                stack.enter_context(private.on_threads(job.threads))
            if self._sharing:
                stack.enter_context(self._sharing.running(wide=upcast is not None))
            if upcast:
                stack.enter_context(upcast.same_function())
            if self.engine:
                stack.enter_context(self.engine.running(wide=upcast is not None))
            stack.enter_context(private.plainly(self._note_compiling))
            stack.enter_context(
                Boundaries(job.model, context, GradientHooks(context)).hooked(self.engine)
            )
            stack.enter_context(training.hooked())
            stack.enter_context(operators.intercepted(self._kernels(context, seed, upcast)))
            seed_all(seed)
            try:
                returned = take_step(self._loaded.case, job, batch, context)
            except (UsageError, Unavailable):
                raise
            except (Exception, SystemExit) as error:
                if context.own_error:
                    raise context.own_error from None
                return failure_of(error, context, job.own_step)
            training.finish(returned)
        return None
