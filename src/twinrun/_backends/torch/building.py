"""From a case to a job: call its functions, and check what they return."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import nn

from twinrun._backends.shared import cases
from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.undo import Changes
from twinrun._backends.torch import arrays, describe, flags, private, stepping, trees
from twinrun._backends.torch.copied import Copied
from twinrun._backends.torch.functions.calling import Wrapper
from twinrun._backends.torch.functions.lowering import Lowered
from twinrun._backends.torch.job import Job, held_by
from twinrun._backends.torch.surroundings import Surroundings
from twinrun._backends.torch.unsteered import Unsteered, quantization_of
from twinrun._backends.torch.variants.base import Variant
from twinrun._case import Case, function_of, has_backward, import_case
from twinrun._errors import CannotRun, UsageError
from twinrun._function import NO_TRAINING
from twinrun._messages import Message
from twinrun._report import Phase

T = TypeVar("T")

_PLAIN_CALL = nn.Module.__call__


def users_code(phase: Phase, function: Callable[..., T], *args: Any) -> T:
    return cases.users_code(private.TORCH_FOLDER, phase, function, *args)


class Loaded:
    """A case with what it changes in the process. Two sides may share one."""

    def __init__(
        self,
        source: Case | Path,
        role: str,
        seed: int,
        alone: bool = False,
        like: Lowered | None = None,
    ) -> None:
        """Load a case. `alone` says that nothing else in this process will use its model.

        `like` is the reference's function, if this case is its candidate.
        """
        self.seed = seed
        self.name = str(source) if isinstance(source, Path) else role
        self.surroundings = Surroundings(source.parent if isinstance(source, Path) else None)
        self.notes: list[Message] = []
        self.names: dict[str, Any] = {}  # of its file
        self.compiles = False
        self.compile_arguments: dict[str, Any] = {}
        self.ran_uncompiled = False  # a function that it compiled was called outside the model
        self.draws = False  # a step of it has drawn random numbers
        self.may_be_unsteered = False  # its model need not run in lockstep
        self.is_quantized = False
        self._batch: tuple[int, Any] | None = None
        self.changes = Changes()  # that the latest batch made
        self._shares_model: bool | None = False if alone else None
        if isinstance(source, Path):
            with self.surroundings.learning(), self.noting_compile():
                flags.seed_all(seed)
                source, self.notes, self.names = import_case(source)
        self.function: Lowered | None = None
        if given := function_of(source):
            if alone:
                raise CannotRun(NO_TRAINING)
            with self.surroundings.active(), torch.compiler.set_stance("force_eager"):
                flags.seed_all(seed)
                self.function = Lowered(given, self.name, like)
            source, self._shares_model = self.function.case(), False
            self.notes += self.function.notes
            self.compiles |= private.is_compiled_function(given.function)
        self.case = source

    @contextmanager
    def active(self, copied: Copied | None) -> Iterator[None]:
        """The process as one side of this case has it."""
        with self.surroundings.active(), copied.standing_in() if copied else nullcontext():
            yield

    def check_machine(self, variants: Sequence[Variant]) -> None:
        """Asking for a GPU starts CUDA, which reads CUDA_VISIBLE_DEVICES only then."""
        with self.surroundings.active():
            for variant in variants:
                variant.check_machine()

    def without_backward(self) -> None:
        assert self.function
        self.function.backward, self._batch = False, None
        self.case = self.function.case()

    @contextmanager
    def noting_compile(self) -> Iterator[None]:
        plain = torch.compile

        def compile_(model: Any = None, **kwargs: Any) -> Any:
            made = plain(model, **kwargs)
            if kwargs.get("disable") or not describe.is_called_by_user():
                return made
            self.compiles = True
            self.compile_arguments.clear()
            self.compile_arguments.update(kwargs)
            if model is None or isinstance(model, nn.Module):
                return made

            @functools.wraps(made)
            def noting(*args: Any, **kwargs: Any) -> Any:
                # Modules are hooked everywhere in a step but inside an engine.
                if not torch.compiler.is_compiling() and nn.Module.__call__ is not _PLAIN_CALL:
                    self.ran_uncompiled = True
                return made(*args, **kwargs)

            return noting

        with patched(torch, "compile", compile_):
            yield

    def has_batch(self, step: int) -> bool:
        return self._batch is not None and self._batch[0] == step

    def batch(self, step: int, anew: bool = False) -> Any:
        if not anew and self._batch and self.has_batch(step):
            return self._batch[1]
        self.changes = Changes()
        with self.surroundings.active():
            flags.seed_all(cases.seed_for(self.seed, cases.BATCH_STREAM, step))
            batch = users_code(Phase.DATA, self.case.batch, step)
        cases.check_batch(self.name, step, batch, None if self.case.step else "torch.from_numpy")
        self._batch = step, tuple(batch)
        return self._batch[1]

    def build(self, variants: Sequence[Variant]) -> tuple[Job, dict[str, str | None]]:
        """The job, and the source line of each of its modules."""
        births: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        # A function is built already, and cannot change the process as a model() may.
        around = self.surroundings.active if self.function else self.surroundings.learning
        with around(), self.noting_compile(), describe.noting_births(births):
            model = self._call_model()
            if self._shares_model is None:
                # The later one is used, since model() may have left it in a global.
                earlier = _Remains(model)
                del model
                model = self._call_model()
                self._shares_model = earlier.overlaps(model)
                del earlier
            lines = describe.sources(model, births)
            if self.function and isinstance(model, Wrapper):
                lines[""] = describe.line_of(self.function.calling.code)
            # A variant may convert the weights that a function closes over, which are the caller's.
            closes_over = bool(variants and self.function and self.function.calling.weights)
            copied = self._copy(model) if self._shares_model or closes_over else None
            if copied and closes_over:
                copied.tensors_are_named = True
            model = copied.model if copied else model
        self.compiles |= any(map(private.is_compiled, model.modules()))
        with self.active(copied):
            self._materialize(model)
            _set_mode(model, self.case)
            own_type = arrays.main_type(model.parameters()) or arrays.main_type(
                trees.tensors(self.batch(0))
            )
            job = Job(self.case, self.name, model, own_type or torch.float32, copied=copied)
            if next(model.parameters(), None) is None:
                places = (tensor.device for tensor in trees.tensors(self.batch(0)))
                job.batch_device = next((d for d in places if d.type != "cpu"), job.batch_device)
            job.function = self.function.calling if self.function else None
            for variant in variants:
                variant.prepare(job)
            self._add_optimizers(job, variants)
            for variant in variants:
                variant.prepare_optimizers(job)
        return job, lines

    def _call_model(self) -> nn.Module:
        flags.seed_all(self.seed)
        model = users_code(Phase.STATE, self.case.model)
        is_unsteered = quantization_of(model) if isinstance(model, nn.Module) else callable(model)
        if self.may_be_unsteered and is_unsteered:
            raise Unsteered(self, model)
        self.is_quantized = bool(is_unsteered)
        if not isinstance(model, nn.Module):
            fix = (
                "Return the model."
                if model is None
                else "Wrap it in one; several go in an nn.ModuleDict."
            )
            raise UsageError(
                f"{self.name}: model() returned {cases.describe(model)}, not a "
                f"torch.nn.Module. {fix}"
            )
        if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            raise UsageError(
                f"{self.name}: model() has tensors on the meta device. Give them values."
            )
        return model

    def _copy(self, model: nn.Module) -> Copied:
        """The caller's own model must stay as it is."""
        try:
            return Copied(model)
        except Exception as error:
            raise UsageError(
                f"{self.name}: model() returns the same model each time, and it cannot be copied "
                f"({error}). Build a new one in model()."
            ) from None

    def _materialize(self, model: nn.Module) -> None:
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            inputs = self.batch(0)[0]
            modes = {module: module.training for module in model.modules()}
            flags.seed_all(self.seed + 1)
            with torch.no_grad():
                users_code(Phase.FORWARD, stepping.call_model, model.eval(), inputs)
            for module, training in modes.items():
                module.training = training

    def _add_optimizers(self, job: Job, variants: Sequence[Variant]) -> None:
        case = self.case
        made = cases.make_optimizers(self.name, case, job.model, private.TORCH_FOLDER)
        function = "optimizer(params)" if case.optimizer else "optimizers(model)"
        job.optimizers = {name: self._checked(one, function) for name, one in made.items()}
        cases.check_held(self.name, job.model, held_by(job.optimizers.values()))
        for variant in variants:
            job.optimizers = {n: variant.wrap_optimizer(o) for n, o in job.optimizers.items()}
        for optimizer in job.optimizers.values() if case.scheduler else ():
            scheduler = case.scheduler and users_code(Phase.STATE, case.scheduler, optimizer)
            if not callable(getattr(scheduler, "step", None)) and (
                scheduler or len(job.optimizers) == 1
            ):
                raise UsageError(
                    f"{self.name}: scheduler(optimizer) returned {cases.describe(scheduler)}, "
                    "which has no step(). Return a learning-rate scheduler."
                )
            job.schedulers += [scheduler] if scheduler else []

    def _checked(self, optimizer: Any, function: str) -> torch.optim.Optimizer:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(
                f"{self.name}: {function} gave {cases.describe(optimizer)}, not a "
                "torch.optim.Optimizer. Return the optimizer; for several, define "
                "optimizers(model)."
            )
        return optimizer


def _set_mode(model: nn.Module, case: Case) -> None:
    """A model that trains with some layers in eval, such as a frozen BatchNorm, keeps them so."""
    training = case.mode == "train" if case.mode else has_backward(case)
    # A frozen TorchScript module has no mode.
    if hasattr(model, "training") and (model.training != training or not training):
        model.train(training)


def _storages(model: nn.Module) -> list[torch.UntypedStorage]:
    tensors = (t for t in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(t))
    return [t.untyped_storage() for t in tensors if arrays.is_plain(t) and t.numel()]


class _Remains:
    """What is left of a model once it is dropped, so that two need not fit in memory at once."""

    def __init__(self, model: nn.Module) -> None:
        self._modules, self._storages = (
            WeakValueDictionary({id(m): m for m in model.modules()}),
            WeakSet(_storages(model)),
        )
        # Memory that is lent, as by NumPy, outlives its storage.
        self._lent = [storage for storage in self._storages if not storage.resizable()]

    def overlaps(self, model: nn.Module) -> bool:
        addresses = {storage.data_ptr() for storage in self._storages}
        shares_memory = any(storage.data_ptr() in addresses for storage in _storages(model))
        return shares_memory or any(id(module) in self._modules for module in model.modules())
