"""One Paddle case, run one way."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from twinrun._case import has_backward
from twinrun._errors import Unavailable, UsageError
from twinrun._frameworks.paddle import arrays, describe, operators, optimizers, private, saving
from twinrun._frameworks.paddle.arrays import trees
from twinrun._frameworks.paddle.boundaries import Boundaries
from twinrun._frameworks.paddle.building import Loaded, seed_all
from twinrun._frameworks.paddle.draws import Draws, keep_all
from twinrun._frameworks.paddle.engines.base import PaddleEngine
from twinrun._frameworks.paddle.job import layers_of
from twinrun._frameworks.paddle.kernels import Kernels
from twinrun._frameworks.paddle.memory import Memory, set_gradient
from twinrun._frameworks.paddle.passages import Passages
from twinrun._frameworks.paddle.preparing import prepare
from twinrun._frameworks.paddle.ranks import Sharing
from twinrun._frameworks.paddle.stepping import take_step
from twinrun._frameworks.paddle.training import Shower, Training
from twinrun._frameworks.paddle.variants import Eval, Variant
from twinrun._frameworks.paddle.watch import Escape, Watch, failure_of
from twinrun._frameworks.paddle.widen import Widen
from twinrun._frameworks.shared import cases
from twinrun._frameworks.shared.trees import copied
from twinrun._frameworks.shared.undo import Changes
from twinrun._messages import Message
from twinrun._opening import Checkpoint, Convention
from twinrun._report import Phase
from twinrun._side import Entry, Failure, Keep, Plan, Run, Snapshot, Tap, Traits

_NOT_NARROWED = "twinrun cannot round a Paddle case to a narrower type"


class PaddleSide:
    def __init__(
        self, loaded: Loaded, variants: Sequence[Variant], engine: PaddleEngine | None
    ) -> None:
        self._loaded, self.engine = loaded, engine
        self.variants = tuple(
            variant for variant in variants if not variant.opaque or variant.tapped
        )
        opening = loaded.opening
        self._job, births = loaded.build()
        prepare(self._job, variants, opening.beside)
        self.layout = describe.layout(self._job, births)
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
            self._built, self._changes = Memory(self._job), Changes()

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
            return Memory(self._loaded.build()[0]).snapshot(keep)
        with self._loaded.active():
            self._built.restore_variables()
            self._latest = Memory(self._job).snapshot(keep)
        self._first = self._first or self._latest
        return self._latest

    def close(self) -> None:
        """Put back the caller's tensors."""
        if self._first:
            with self._loaded.active():
                self._first.private.restore(self._first.arrays, variables=False)

    def batch(self, step: int, keep: Keep, anew: bool = False) -> Snapshot:
        assert self._latest
        memory, values = self._latest.private, self._latest.arrays
        with self._loaded.active():
            batch, self._changes = memory.changes_by(lambda: self._loaded.batch(step), values)
        found = trees.read_all(trees.of_batch(batch))
        return Snapshot({Entry(slot): keep(array) for slot, array in found.items()}, batch)

    def save(self, state: Snapshot, checkpoint: Checkpoint) -> str:
        state.private.restore(state.arrays)
        with self._active():
            return saving.save(self._loaded.case, self._job, checkpoint)

    def helpers(self, state: Snapshot) -> Mapping[str, Mapping[str, object]]:
        state.private.restore(state.arrays)
        return optimizers.helpers([*self._job.optimizers.values()])

    def _fresh_batch(self, batch: Snapshot, widen: Widen | None) -> Any:
        """A model may change its inputs, so each run gets its own."""
        given = [leaf for leaf in trees.of_batch(batch.private) if arrays.is_plain(leaf.value)]
        values = [batch.arrays[Entry(leaf.slot)].load() for leaf in given]
        values = self._sharing.own_rows(values) if self._sharing else values
        made = {}
        for (_, tensor, _), array in zip(given, values, strict=True):
            dtype = arrays.type_name(tensor.dtype)
            made[id(tensor)] = arrays.made(array, widen.wider(dtype, True) if widen else dtype)
            made[id(tensor)].stop_gradient = tensor.stop_gradient
        return copied(batch.private, made)

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, tap: Tap) -> Run:
        job, watch, after = self._job, Watch(tap, plan), None
        if plan.round_to:
            failure: Failure | None = Failure(Phase.FORWARD, None, _NOT_NARROWED, unsupported=True)
            return Run(self._own_type, {}, frozenset(), failure)
        widen = Widen(plan.widen, self._own_type) if plan.widen else None
        with ExitStack() as stack:
            stack.enter_context(self._active())
            if plan.keep is None or plan.widen:
                stack.enter_context(cases.quietly())
            state.private.restore(self._changes.over(state.arrays), widen)
            self._changes.redo()
            failure = self._step(step, self._fresh_batch(batch, widen), watch, widen)
            for weight in job.weights().values() if not (job.own_step and plan.keep) else ():
                set_gradient(weight, None)
            if plan.keep and not failure:
                after = Memory(job).snapshot(plan.keep)
                self._latest = self._latest if widen else after
        return Run(self._own_type, dict(watch.work), frozenset(watch.signs), failure, after)

    def _kernels(self, watch: Watch, seed: int, widen: Widen | None) -> Kernels:
        job, beside_program = self._job, self._loaded.opening.with_engine is not None
        draw = None if beside_program else Draws(watch, seed)
        return Kernels(watch, keep_all(draw) if job.keeps_all else draw, widen, job.ported)

    def _note_compiling(self) -> None:
        self._compiles = True

    def _step(self, step: int, batch: Any, watch: Watch, widen: Widen | None) -> Failure | None:
        job, seed = self._job, cases.seed_for(self._loaded.opening.seed, cases.STEP_STREAM, step)
        seed += self._sharing.rank.number if self._sharing else 0
        training = Training(job, watch, Shower(watch))
        try:
            with ExitStack() as stack:
                if job.threads:
                    stack.enter_context(private.on_threads(job.threads))
                if self._sharing:
                    stack.enter_context(self._sharing.running(wide=widen is not None))
                if widen:
                    stack.enter_context(widen.same_function())
                if self.engine:
                    stack.enter_context(self.engine.running(wide=widen is not None))
                stack.enter_context(private.plainly(self._note_compiling))
                stack.enter_context(
                    Boundaries(job.model, watch, Passages(watch)).tapped(self.engine)
                )
                stack.enter_context(training.tapped())
                stack.enter_context(operators.intercepted(self._kernels(watch, seed, widen)))
                seed_all(seed)
                try:
                    returned = take_step(self._loaded.case, job, batch, watch)
                except (UsageError, Unavailable):
                    raise
                except (Exception, SystemExit) as error:
                    if watch.own_error:
                        raise watch.own_error from None
                    return failure_of(error, watch, job.own_step)
                training.finish(returned)
        except Escape as escape:
            raise escape.__cause__ or escape from None
        return None
