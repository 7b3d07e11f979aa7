"""One PyTorch case, run one way."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from twinrun._case import has_backward
from twinrun._errors import (
    Unavailable,
    UsageError,
    is_out_of_room,
    user_traceback,
)
from twinrun._frameworks.shared.cases import STEP_STREAM, quietly, seed_for
from twinrun._frameworks.shared.patching import patched
from twinrun._frameworks.shared.undo import Changes
from twinrun._frameworks.torch import arrays, describe, devices, flags, private, trees, versions
from twinrun._frameworks.torch.boundaries import Boundaries
from twinrun._frameworks.torch.building import Loaded
from twinrun._frameworks.torch.draws import Draws
from twinrun._frameworks.torch.engines.base import TorchEngine
from twinrun._frameworks.torch.engines.listing import listed
from twinrun._frameworks.torch.frugal import halving_what_is_saved
from twinrun._frameworks.torch.functions import inputs
from twinrun._frameworks.torch.functions.declared import Declared
from twinrun._frameworks.torch.kernels import Kernels
from twinrun._frameworks.torch.memory import Memory
from twinrun._frameworks.torch.narrow import Narrow
from twinrun._frameworks.torch.precision import TF32, with_beside, with_tf32
from twinrun._frameworks.torch.stepping import take_step
from twinrun._frameworks.torch.training import Training
from twinrun._frameworks.torch.variants.base import Variant
from twinrun._frameworks.torch.watch import Escape, Watch
from twinrun._frameworks.torch.widen import Widen
from twinrun._graph import Float64
from twinrun._messages import Message, Note, Reason
from twinrun._opening import Convention
from twinrun._report import Phase, some
from twinrun._side import (
    REWINDS,
    Draw,
    Entry,
    Failed,
    Failure,
    Keep,
    Plan,
    Run,
    Snapshot,
    Tap,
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
        taps_beside: bool = False,
        shows_attributes: bool = False,
    ) -> None:
        """`helpers` adapt this side to the other's variants, and need no evidence."""
        self._loaded, self._exact = loaded, exact
        self.variants = tuple(variants)
        self.engine = engine
        self._all_variants = (*variants, *helpers)
        self._job, lines = loaded.build(self._all_variants)
        self._job.shows_attributes = shows_attributes
        self.layout = describe.layout(self._job.model, lines, self._job.schedulers)
        self._first: Snapshot | None = None
        self._latest: Snapshot | None = None
        self._blind = self._uses_tf32 = False
        self._cast: torch.dtype | None = None
        if engine:
            self._job.engine = engine
            engine.attach(self._job.model)
        with self._active():
            self._built, self._changes = Memory(self._job), Changes()
        if taps_beside and not self._job.function:
            self._job.beside = self._job.apart_from_model(self._built.modules)
            self.layout = describe.with_beside(self.layout, self._job.beside, WeakKeyDictionary())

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
            widens=devices.has_float64(job.device),
            skims=job.function is None,
            skims_at_once=all(variant.is_evident for variant in self._all_variants),
            shares_draws=self._loaded.draws,
            batch_changes_state=bool(self._changes),
            variables=self._loaded.surroundings.variables,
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

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        if anew:
            return Memory(self._loaded.build(self._all_variants)[0]).snapshot(keep)
        with self._active():
            self._built.restore_variables()
            self._first = self._latest = Memory(self._job).snapshot(keep)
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
        loaded, memory = self._loaded, self._latest.private
        copied = self._job.copied

        def make() -> Any:
            with copied.redirecting() if copied else nullcontext():
                return loaded.batch(step, anew=True)

        # A repeat calls the case's batch() for itself, since the data is part of what must repeat.
        if anew or self._exact or not (loaded.has_batch(step) and memory.covers(loaded.changes)):
            with self._active():
                _, loaded.changes = memory.changes_by(make, self._latest.arrays)
        batch, self._changes = loaded.batch(step), loaded.changes
        values = ((leaf.slot, trees.read(leaf)) for leaf in trees.of_batch(batch))
        return Snapshot(
            {Entry(slot): keep(array) for slot, array in values if array is not None}, batch
        )

    def _fresh_batch(self, batch: Snapshot, widen: Widen | None) -> Any:
        """A model may change its inputs, so each run gets its own."""
        made: dict[int, Tensor] = {}
        function = self._job.function
        for slot, tensor, _ in trees.of_batch(batch.private):
            if not isinstance(tensor, Tensor):
                continue
            own = tensor.detach()
            own = own if function and function.is_pinned(slot) else self._job.converted(own)
            if arrays.is_plain(own):
                dtype = widen.wider(own.dtype, always=True) if widen else None
                make = inputs.laid_out if function else arrays.made_like
                array = batch.arrays[Entry(slot)].load()
                if (shape := array.shape[: own.ndim]) != own.shape:  # a free axis at another size
                    own = own.new_empty(shape)
                own = make(array, own, dtype)
            track = inputs.writable if function else Tensor.requires_grad_
            made[id(tensor)] = track(own, tensor.requires_grad)
        return trees.copied(batch.private, made)

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, tap: Tap) -> Run:
        job, watch = self._job, Watch(tap, plan)
        memory: Memory = state.private
        job.signs.clear()
        self._loaded.ran_uncompiled = False
        types = plan.widen or {"float32", arrays.type_name(job.own_type)}
        widen = Widen(frozenset(types), job.own_type) if plan.widen or job.widened else None
        declared = None
        if job.function and plan.keep and not (step or widen or self.engine):
            declared = Declared(watch)
        with ExitStack() as stack:
            stack.enter_context(self._active())
            if job.function:
                stack.enter_context(patched(job.function, "watch", watch))
            if plan.keep is None or plan.widen:
                stack.enter_context(quietly())
            if widen and plan.widen:
                stack.enter_context(memory.widened(self._changes.over(state.arrays), widen))
            else:
                memory.restore(self._changes.over(state.arrays))
            self._changes.redo()
            fresh = self._fresh_batch(batch, widen)
            gaps = inputs.Gaps(fresh[0] if declared else ())
            failure = self._step(step, fresh, watch, memory, widen, declared)
            if not job.case.step or plan.keep is None:
                for weight in job.weights().values():
                    weight.grad = None
            # A snapshot of a widened run gives only arrays, to lay over one of a real run.
            after = (
                Snapshot(Memory(job).snapshot(plan.keep).arrays)
                if plan.widen and plan.keep
                else None
            )
            if plan.keep and not (failure or plan.widen):
                self._latest = after = Memory(job).snapshot(plan.keep)
        self._loaded.draws |= any(w.drew or w.drew_unshared for w in watch.work.values())
        self._blind |= self._loaded.ran_uncompiled and self.engine is not None
        if (
            plan.inputs_after
            and "_nested_tensor_from_mask" in job.signs
            and _NESTED not in job.notes
        ):
            job.notes.append(_NESTED)
        flaws = (*declared.flaws(), *watch.spoiled(), *gaps.flaws()) if declared else ()
        if declared and (names := some(declared.undeclared)):
            job.notes.append(
                Note.LEFT_OUT(f"no fake kernel declares the shapes and types of {names}")
            )
        precision = with_beside(job, watch.work, self._precision(watch, batch))
        transcript = watch.scribe.transcript() if plan.transcribed and not failure else None
        signs = frozenset(job.signs)
        return Run(precision, dict(watch.work), signs, failure, after, flaws, transcript)

    def _step(
        self,
        step: int,
        batch: Any,
        watch: Watch,
        memory: Memory,
        widen: Widen | None,
        declared: Declared | None,
    ) -> Failure | None:
        job, plan, seed = self._job, watch.plan, seed_for(self._loaded.seed, STEP_STREAM, step)
        training = Training(job, watch, memory.before_update)

        def choose(own: Draw, fresh: bool) -> Draw:
            return watch.tap.draw(watch.call, own, fresh)

        draws = Draws(seed, choose)
        try:
            with ExitStack() as stack:
                for variant in self._all_variants:
                    stack.enter_context(variant.running(job, wide=widen is not None))
                if not plan.tf32:
                    stack.enter_context(flags.using(versions.tf32_switches(False)))
                stack.enter_context(self._loaded.noting_compile())
                if self._loaded.compiles:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                if widen:
                    stack.enter_context(widen.same_function())
                if widen and plan.frugal:
                    stack.enter_context(halving_what_is_saved(job, watch))
                stack.enter_context(Boundaries(job, watch).tapped())
                stack.enter_context(training.tapped())
                if plan.listing:
                    stack.enter_context(listed(plan.listing, job.model, self.engine))
                if self.engine:
                    stack.enter_context(self.engine.running(widen, self._loaded.draws))
                    widen = widen if self.engine.float64 is Float64.EXACT else None
                # Some operators take another path under a dispatch mode, so an untouched run has
                # one only if it must.
                noted = not plan.passive and (plan.depth != 0 or (plan.keep and not self.engine))
                if noted or widen or plan.round_to or self._loaded.draws:
                    narrow = Narrow(plan.round_to) if plan.round_to else None
                    stack.enter_context(Kernels(watch, job.signs, draws, widen, narrow, declared))
                if job.copied and job.copied.tensors_are_named:
                    stack.enter_context(job.copied.redirecting())
                flags.seed_all(seed)
                try:
                    returned = take_step(job, batch, watch)
                except (UsageError, Unavailable):
                    raise
                except (Exception, SystemExit) as error:
                    return self._failure(error, watch)
                training.finish(returned)
        except Escape as escape:
            raise escape.__cause__ or escape from None
        job.signs.update([REWINDS] if not job.function and draws.seeds.would_repeat() else [])
        return None

    def _failure(self, error: BaseException, watch: Watch) -> Failure:
        path = watch.failed_in[1] if watch.failed_in and watch.failed_in[0] is error else None
        phase = watch.phase
        if path is None and phase is Phase.BACKWARD and watch.in_backward_of:
            path = watch.in_backward_of.path
        elif path is None and phase is Phase.FORWARD and self._job.case.step:
            phase = Phase.LOSS  # in the user's step, outside the model
        unsupported = (
            isinstance(error, MemoryError | torch.OutOfMemoryError)
            or is_out_of_room(str(error))
            or (bool(self.variants) and bool(_NO_KERNEL.search(str(error))))
            or any(variant.explains(error) for variant in self._all_variants)
            or (self.engine is not None and self.engine.explains(error))
        )
        text = user_traceback(getattr(error, "inner_exception", error), (private.TORCH_FOLDER,))
        return Failure(phase, path, str(error) if isinstance(error, Failed) else text, unsupported)

    def _precision(self, watch: Watch, batch: Snapshot) -> str:
        job = self._job
        own = arrays.main_type(job.model.parameters()) or job.own_type
        # A run with fewer taps does not see an autocast inside the model.
        self._cast = watch.cast if watch.plan.depth is None and watch.plan.keep else self._cast
        if (cast := watch.autocast or self._cast) and own != torch.float64:
            return arrays.type_name(cast)
        name = (self.engine and self.engine.precision) or job.precision or arrays.type_name(own)
        self._uses_tf32 |= TF32 in job.signs  # an untouched run shows no operators
        return with_tf32(name, self._uses_tf32 and watch.plan.tf32)
