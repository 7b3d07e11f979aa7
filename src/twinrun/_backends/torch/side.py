"""One PyTorch case, run one way."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from twinrun._backends.shared.cases import STEP_STREAM, quietly, seed_for
from twinrun._backends.shared.context import unwrapping_escapes
from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.undo import Changes
from twinrun._backends.shared.users import is_users_file
from twinrun._backends.torch import arrays, describe, devices, flags, private, trees, versions
from twinrun._backends.torch.boundaries import Boundaries
from twinrun._backends.torch.building import Loaded
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.draws import Draws
from twinrun._backends.torch.engines.base import TorchEngine
from twinrun._backends.torch.engines.listing import listed
from twinrun._backends.torch.functions import inputs
from twinrun._backends.torch.functions.declared import Declared
from twinrun._backends.torch.kernels import Kernels
from twinrun._backends.torch.narrow import Narrow
from twinrun._backends.torch.precision import TF32, with_beside, with_tf32
from twinrun._backends.torch.saved_state import SavedState
from twinrun._backends.torch.segments import TorchSegments
from twinrun._backends.torch.stepping import take_step
from twinrun._backends.torch.training import Training
from twinrun._backends.torch.upcast import Upcast
from twinrun._backends.torch.variants.base import Variant
from twinrun._case import has_backward
from twinrun._errors import Unavailable, UsageError, is_out_of_room, user_traceback
from twinrun._graph import Float64
from twinrun._messages import Message, Note, Reason
from twinrun._opening import Convention
from twinrun._report import some
from twinrun._side import (
    REWINDS,
    Draw,
    Entry,
    Failed,
    Failure,
    Hook,
    Keep,
    Plan,
    Run,
    Snapshot,
    Traits,
)

_NO_KERNEL = re.compile(
    r"not implemented for '|No available kernel|No viable backend|Could not run 'aten::|could not "
    r"create a primitive"
)
_NESTED = Note.CASE_ADVICE(
    "nn.TransformerEncoder zeroes padded rows in eager inference, and captured graphs do not; "
    "build it with enable_nested_tensor=False to compare the rest"
)
_COMPILED = Reason.COMPILED_CODE(
    "the case compiles a function that runs outside its model, such as its loss or its step, and "
    "that ran uncompiled\nAll else agrees. Compile only the model, or parts of it."
)
_CLOSED_OVER = (
    "closure-gradients",
    "each function closes over weights that the other does not hold. Pass them in",
)


class TorchSide:
    def __init__(
        self,
        loaded: Loaded,
        variants: Sequence[Variant],
        helpers: Sequence[Variant] = (),
        exact: bool = False,
        engine: TorchEngine | None = None,
        hooks_beside: bool = False,
        shows_attributes: bool = False,
    ) -> None:
        """Build the case. `helpers` adapt it to the other's variants, and need no evidence."""
        self._loaded, self._exact = loaded, exact
        self.variants = tuple(variants)
        self.engine = engine
        self._all_variants = (*variants, *helpers)
        self._job, lines = loaded.build(self._all_variants)
        self._job.shows_attributes = shows_attributes
        self.structure = describe.structure(self._job.model, lines, self._job.schedulers)
        self._first: Snapshot | None = None
        self._latest: Snapshot | None = None
        self._blind = self._uses_tf32 = False
        self._cast: torch.dtype | None = None
        if engine:
            self._job.engine = engine
            engine.attach(self._job.model)
        with self._active():
            self._built, self._changes = SavedState(self._job), Changes()
        if hooks_beside and not self._job.function:
            self._job.beside = self._job.apart_from_model(self._built.modules)
            self.structure = describe.with_beside(
                self.structure, self._job.beside, WeakKeyDictionary()
            )

    def _active(self) -> AbstractContextManager[None]:
        return self._loaded.active(self._job.copied)

    @property
    def traits(self) -> Traits:
        job, function = self._job, self._loaded.function
        lone = function.lone_weights if function and function.backward else b""
        return Traits(
            backward=has_backward(job.case) and not job.pruned,
            own_step=job.case.step is not None,
            exact=self._exact,
            by_design=any(variant.differs_by_design for variant in self.variants),
            compiles=self._loaded.compiles,
            blind_spot=_COMPILED if self._blind else None,
            function=job.function is not None,
            foreign=bool(job.function and job.function.foreign),
            upcasts=devices.has_float64(job.device),
            runs_passively=job.function is None,
            shares_draws=self._loaded.draws,
            batch_changes_state=bool(self._changes),
            moves_tokens=any(variant.moves_tokens for variant in self.variants),
            variables=self._loaded.surroundings.variables,
            scaler=job.scaler,
            not_shown={_CLOSED_OVER: lone} if lone else {},
        )

    @property
    def device(self) -> torch.device:
        return self._job.device

    @property
    def notes(self) -> tuple[Message, ...]:
        return (*self._loaded.notes, *self._job.notes)

    @property
    def learning(self) -> Mapping[str, tuple[int, ...]]:
        padding = {
            id(module.weight): (module.padding_idx,)
            for module in self._job.model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.padding_idx is not None
        }
        weights = self._job.weights().items()
        return {name: padding.get(id(w), ()) for name, w in weights if w.requires_grad}

    @property
    def constants(self) -> frozenset[str]:
        return self._loaded.function.constants if self._loaded.function else frozenset()

    @property
    def conventions(self) -> Mapping[str, Convention]:
        return describe.conventions(self._job.model)

    def rates(self, steps: int) -> list[float]:
        """Give the learning rates that its first scheduler would set, for a port's to meet."""
        job, found = self._loaded.build(self._all_variants)[0], []
        with self._active(), quietly(), suppress(Exception):  # it may end, or need a loss
            for _ in range(steps):
                found.append(float(job.schedulers[0].optimizer.param_groups[0]["lr"]))
                job.schedulers[0].step()
        return found

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        if anew:
            return SavedState(self._loaded.build(self._all_variants)[0]).snapshot(keep)
        with self._active():
            self._built.restore_variables()
            self._first = self._latest = SavedState(self._job).snapshot(keep)
        return self._first

    def close(self) -> None:
        """Put back the caller's tensors and generators. Plain variables show one run's steps."""
        if self._first and self._latest:
            with self._active():
                self._latest.private.restore(self._latest.arrays)
                self._first.private.restore(self._first.arrays, variables=False)

    def rewind(self) -> None:
        """Go back to the start, the case's plain variables too, for the next candidate."""
        if self._first:
            with self._active():
                self._first.private.restore(self._first.arrays)
        self._latest = self._first

    def batch(self, step: int, keep: Keep, anew: bool = False) -> Snapshot:
        assert self._latest
        loaded, saved = self._loaded, self._latest.private
        copied = self._job.copied

        def make() -> Any:
            with copied.redirecting() if copied else nullcontext():
                return loaded.batch(step, anew=True)

        # A repeat calls the case's batch() for itself, since the data is part of what must repeat.
        if anew or self._exact or not (loaded.has_batch(step) and saved.covers(loaded.changes)):
            with self._active():
                _, loaded.changes = saved.changes_by(make, self._latest.arrays)
        batch, self._changes = loaded.batch(step), loaded.changes
        values = ((leaf.slot, trees.read(leaf)) for leaf in trees.of_batch(batch))
        return Snapshot(
            {Entry(slot): keep(array) for slot, array in values if array is not None}, batch
        )

    def _fresh_batch(self, batch: Snapshot, upcast: Upcast | None) -> Any:
        """A model may change its inputs, so each run gets its own."""
        made: dict[int, Tensor] = {}
        function = self._job.function
        for slot, tensor, _ in trees.of_batch(batch.private):
            if not isinstance(tensor, Tensor):
                continue
            base = tensor.detach()
            base = base if function and function.is_pinned(slot) else self._job.converted(base)
            if arrays.is_plain(base):
                dtype = upcast.wider(base.dtype, always=True) if upcast else None
                make = inputs.laid_out if function else arrays.made_like
                array = batch.arrays[Entry(slot)].load()
                if (shape := array.shape[: base.ndim]) != base.shape:  # a free axis at another size
                    base = base.new_empty(shape)
                base = make(array, base, dtype)
            track = inputs.writable if function else Tensor.requires_grad_
            made[id(tensor)] = track(base, tensor.requires_grad)
        return trees.copied(batch.private, made)

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        job, context = self._job, RunContext(hook, plan)
        saved: SavedState = state.private
        job.observed.clear()
        if plan.keep and not plan.upcast and self._latest:
            self._latest = state  # an earlier try at this step must not keep its optimizer's state
        self._loaded.ran_uncompiled = False
        types = plan.upcast or {"float32", arrays.type_name(job.own_type)}
        upcast = Upcast(frozenset(types), job.own_type) if plan.upcast or job.upcasted else None
        declared = None
        if job.function and plan.keep and not (step or upcast or self.engine):
            declared = Declared(context)
        with ExitStack() as stack:
            stack.enter_context(self._active())
            if job.function:
                stack.enter_context(patched(job.function, "context", context))
            if plan.keep is None or plan.upcast:
                stack.enter_context(quietly())
            values = self._changes.over(state.arrays)
            if upcast and plan.upcast:
                stack.enter_context(saved.upcasted(values, upcast))
            else:
                saved.restore(values)
            self._changes.redo()
            fresh = self._fresh_batch(batch, upcast)
            is_main = plan.keep and plan.depth is None and not (plan.passive or plan.upcast)
            if plan.keep and is_main and not (job.function or self.engine):
                flow = stack.enter_context(context.following(plan.keep))
                for entry, tensor in saved.tensors():
                    flow.hold(tensor, values[entry], entry)
                for slot, tensor, _ in trees.of_batch(fresh):
                    if arrays.is_plain(tensor):
                        flow.hold(tensor, batch.arrays[Entry(slot)])
            gaps = inputs.Gaps(fresh[0] if declared else ())
            failure = self._step(step, fresh, context, saved, upcast, declared)
            if not job.case.step or plan.keep is None:
                for weight in job.weights().values():
                    weight.grad = None
            # A snapshot of an upcast run gives only arrays, to lay over one of a real run.
            after = (
                Snapshot(SavedState(job).snapshot(plan.keep).arrays)
                if plan.upcast and plan.keep
                else None
            )
            if plan.keep and not (failure or plan.upcast):
                self._latest = after = SavedState(job).snapshot(plan.keep)
        self._loaded.draws |= any(w.drew or w.drew_unshared for w in context.stats.values())
        self._blind |= self._loaded.ran_uncompiled and self.engine is not None
        if (
            plan.inputs_after
            and "_nested_tensor_from_mask" in job.observed
            and _NESTED not in job.notes
        ):
            job.notes.append(_NESTED)
        flaws = (*declared.flaws(), *context.spoiled(), *gaps.flaws()) if declared else ()
        if declared and (names := some(declared.undeclared)):
            job.notes.append(
                Note.LEFT_OUT(f"no fake kernel declares the shapes and types of {names}")
            )
        precision = with_beside(job, context.stats, self._precision(context, batch))
        segments, observed = None if failure else self._segments(context), frozenset(job.observed)
        return Run(precision, dict(context.stats), observed, failure, after, flaws, segments)

    def _segments(self, context: RunContext) -> TorchSegments | None:
        """A user's code may ask whether a layer has returned its very input."""
        if context.dataflow is None:
            return None
        modules = self._job.named_modules()
        callers = {context.callers[call] for call in context.dataflow.gave_back}
        codes = (by and getattr(modules[by.path].forward, "__code__", None) for by in callers)
        may_ask = any(not code or is_users_file(code.co_filename) for code in codes)
        return TorchSegments(context.dataflow, may_ask)

    def _step(
        self,
        step: int,
        batch: Any,
        context: RunContext,
        saved: SavedState,
        upcast: Upcast | None,
        declared: Declared | None,
    ) -> Failure | None:
        job, plan, seed = self._job, context.plan, seed_for(self._loaded.seed, STEP_STREAM, step)
        training = Training(job, context, saved.before_update)

        def choose(requested: Draw, fresh: bool) -> Draw:
            return context.hook.draw(context.call, requested, fresh)

        draws = Draws(seed, choose)
        with unwrapping_escapes(), ExitStack() as stack:
            for variant in self._all_variants:
                stack.enter_context(variant.running(job, wide=upcast is not None))
            if not plan.tf32:
                stack.enter_context(flags.using(versions.tf32_switches(False)))
            stack.enter_context(self._loaded.noting_compile())
            if self._loaded.compiles:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if upcast:
                stack.enter_context(upcast.same_function(context.current_stats))
            stack.enter_context(Boundaries(job, context).hooked())
            stack.enter_context(training.hooked())
            if plan.listing:
                stack.enter_context(listed(plan.listing, job.model, self.engine))
            if self.engine:
                stack.enter_context(self.engine.running(upcast, self._loaded.draws))
                upcast = upcast if self.engine.float64 is Float64.EXACT else None
            # Some operators take another path under a dispatch mode, so an untouched run has
            # one only if it must. The first step shows what the run draws, and its kernels.
            noted = not step if plan.passive else plan.depth != 0 or (plan.keep and not self.engine)
            if noted or upcast or plan.round_to or self._loaded.draws:
                narrow = Narrow(plan.round_to) if plan.round_to else None
                stack.enter_context(Kernels(context, job.observed, draws, upcast, narrow, declared))
            if job.copied and job.copied.tensors_are_named:
                stack.enter_context(job.copied.redirecting())
            flags.seed_all(seed)
            try:
                returned = take_step(job, batch, context)
            except (UsageError, Unavailable):
                raise
            except (Exception, SystemExit) as error:
                return self._failure(error, context)
            training.finish(returned)
        job.observed.update([REWINDS] if not job.function and draws.seeds.would_repeat() else [])
        return None

    def _failure(self, error: BaseException, context: RunContext) -> Failure:
        phase, path = context.place_of(error, self._job.case.step is not None)
        unsupported = (
            isinstance(error, MemoryError | torch.OutOfMemoryError)
            or is_out_of_room(str(error))
            or (bool(self.variants) and bool(_NO_KERNEL.search(str(error))))
            or any(variant.explains(error) for variant in self._all_variants)
            or (self.engine is not None and self.engine.explains(error))
        )
        text = user_traceback(getattr(error, "inner_exception", error), (private.TORCH_FOLDER,))
        return Failure(phase, path, str(error) if isinstance(error, Failed) else text, unsupported)

    def _precision(self, context: RunContext, batch: Snapshot) -> str:
        job = self._job
        dtype = arrays.main_type(job.model.parameters()) or job.own_type
        # A run with fewer hooks does not see an autocast inside the model.
        self._cast = (
            context.cast if context.plan.depth is None and context.plan.keep else self._cast
        )
        if (cast := context.autocast or self._cast) and dtype != torch.float64:
            return arrays.type_name(cast)
        name = (self.engine and self.engine.precision) or job.precision or arrays.type_name(dtype)
        self._uses_tf32 |= TF32 in job.observed  # an untouched run shows no operators
        return with_tf32(name, self._uses_tf32 and context.plan.tf32)
