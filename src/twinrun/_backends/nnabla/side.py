"""One NNabla case, run one way."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from twinrun._backends.nnabla import checkpoints
from twinrun._backends.nnabla.arrays import NNABLA_FOLDER
from twinrun._backends.nnabla.batches import Batch
from twinrun._backends.nnabla.context import RunContext
from twinrun._backends.nnabla.job import Extras, Globals, Job, call, seed_all
from twinrun._backends.nnabla.naming import conventions
from twinrun._backends.nnabla.saved_state import SavedState
from twinrun._backends.nnabla.stepping import take_step
from twinrun._backends.settings import Settings
from twinrun._backends.shared.cases import BATCH_STREAM, STEP_STREAM, check_batch, quietly, seed_for
from twinrun._backends.shared.context import Escape
from twinrun._backends.shared.undo import Changes
from twinrun._case import Case, has_backward
from twinrun._errors import Unavailable, UsageError, user_traceback
from twinrun._messages import Message
from twinrun._opening import Checkpoint, Opening
from twinrun._report import Phase
from twinrun._script import SCHEDULER
from twinrun._side import Failure, Hook, Keep, ModelStructure, Plan, Run, Snapshot, Traits

_ONLY_FLOAT32 = Failure(Phase.FORWARD, None, "NNabla runs in float32 only", unsupported=True)

_NOT_RUN = "the two files differ in it, and the check does not run it"


@dataclass(frozen=True)
class Loaded:
    name: str
    case: Case
    globals: Globals
    extras: Extras
    notes: Sequence[Message]


class NNablaSide:
    engine = None

    def __init__(self, loaded: Loaded, opening: Opening, variants: Sequence[Settings]) -> None:
        self._loaded, self._opening = loaded, opening
        self.variants, self.notes = tuple(variants), tuple(loaded.notes)
        self._first_batch: Batch | None = None
        self._first: Snapshot | None = None
        self._latest: Snapshot | None = None
        self._imported = _copy(loaded.globals.scope)
        with loaded.globals.active(learning=True):
            self._job, self.structure = self._build()
            self._built, self._changes = SavedState(self._job), Changes()
        self.conventions = conventions(self.structure)
        self.traits = Traits(
            backward=has_backward(loaded.case),
            own_step=loaded.case.step is not None,
            exact=opening.exact,
            by_design=False,
            upcasts=False,
            rounds_settings=True,
            variables=loaded.globals.surroundings.variables,
            not_shown={
                (name, _NOT_RUN): content for name, content in loaded.extras.not_run.items()
            },
        )

    def _build(self) -> tuple[Job, ModelStructure]:
        loaded, opening = self._loaded, self._opening
        batch = self._first_batch = self._first_batch or self._make_batch(0)
        seed_all(seed_for(opening.seed, 0, opening.reseeded))
        job = Job(loaded.name, loaded.case, loaded.globals.scope, loaded.extras)
        output, structure = job.survey(batch.fresh())
        if opening.checkpoint and checkpoints.load_network(job, opening.checkpoint, output):
            _, structure = job.survey(batch.fresh())
        job.make_solvers()
        if opening.checkpoint:
            checkpoints.load(job, opening.checkpoint)
            _, structure = job.survey(batch.fresh())
            checkpoints.require_same_parameters(job)
        schedule = {**checkpoints.helpers(job).get(SCHEDULER, {}), **job.extras.schedule}
        return job, replace(structure, schedule=schedule)

    def _make_batch(self, step: int) -> Batch:
        seed_all(seed_for(self._opening.seed, BATCH_STREAM, step))
        given = call(Phase.DATA, self._loaded.case.batch, step)
        check_batch(self._loaded.name, step, given)
        return Batch.of(given)

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        if not anew:
            with self._loaded.globals.active():
                self._built.restore_variables()
                self._first = self._latest = SavedState(self._job).snapshot(keep)
            return self._first
        self.close()
        loaded_globals = self._loaded.globals
        scope, loaded_globals.scope = loaded_globals.scope, _copy(self._imported)
        try:
            with loaded_globals.active():
                return SavedState(self._build()[0]).snapshot(keep)
        finally:
            loaded_globals.scope = scope

    def close(self) -> None:
        """A module that the caller made gets its parameters back."""
        if self._first:
            self._first.private.restore(self._first.arrays, variables=False)

    def batch(self, step: int, keep: Keep, anew: bool = False) -> Snapshot:
        assert self._latest
        if self._first_batch and not (step or anew):
            self._changes = Changes()  # it was made before the first state was saved
            return self._first_batch.snapshot(keep)
        saved: SavedState = self._latest.private
        with self._loaded.globals.active():
            batch, self._changes = saved.changes_by(
                lambda: self._make_batch(step), self._latest.arrays
            )
            return batch.snapshot(keep)

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        job, seed = self._job, seed_for(self._opening.seed, STEP_STREAM, step)
        context, observed = RunContext(hook, plan, seed), frozenset(job.extras.observed)
        if plan.upcast or plan.round_to:
            return Run("float32", {}, observed, _ONLY_FLOAT32)
        with ExitStack() as stack:
            stack.enter_context(self._loaded.globals.active())
            if plan.keep is None:
                stack.enter_context(quietly())
            state.private.restore(state.arrays)
            self._changes.redo()
            fresh = batch.private.fresh(batch.arrays)
            seed_all(seed)
            failure = _failure_of(lambda: take_step(job, step, fresh, context), context)
            after = SavedState(job).snapshot(plan.keep) if plan.keep and not failure else None
        self._latest = after or self._latest
        return Run("float32", dict(context.stats), observed, failure, after)

    def save(self, state: Snapshot, checkpoint: Checkpoint) -> str:
        assert self._first_batch
        with self._loaded.globals.active():
            state.private.restore(state.arrays)
            return checkpoints.save(self._job, checkpoint, self._first_batch.fresh())

    def helpers(self, state: Snapshot) -> Mapping[str, Mapping[str, object]]:
        state.private.restore(state.arrays)
        return checkpoints.helpers(self._job)


def _copy(scope: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _copy(inner) if isinstance(inner, dict) else inner for name, inner in scope.items()
    }


def _failure_of(step: Callable[[], None], context: RunContext) -> Failure | None:
    try:
        step()
    except (Exception, SystemExit, Escape) as raised:
        error = context.error or raised
        if isinstance(error, Escape):
            raise error.__cause__ or error from None
        if isinstance(error, UsageError | Unavailable | KeyboardInterrupt):
            raise error from None
        text = user_traceback(error, (NNABLA_FOLDER,))
        return Failure(context.phase, context.path, text, isinstance(error, MemoryError))
    return None
