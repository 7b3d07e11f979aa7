"""One JAX case, run one way."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinrun._backends.jax import describe, models, saving, variants
from twinrun._backends.jax.building import Loaded
from twinrun._backends.jax.draws import Draws
from twinrun._backends.jax.engine import Xla
from twinrun._backends.jax.hooking import shown
from twinrun._backends.jax.marks import Called
from twinrun._backends.jax.precision import FLOATS, Types, is_float
from twinrun._backends.jax.stacks import Stack, stacks_in
from twinrun._backends.jax.stepping import Part, State, Step
from twinrun._backends.jax.tracing import BATCH, Given, Program, Tracer
from twinrun._backends.registry import JAX
from twinrun._backends.shared import cases, parts
from twinrun._backends.shared.context import StepContext
from twinrun._case import function_of
from twinrun._compare import paths
from twinrun._judge import limits
from twinrun._messages import Message, Note
from twinrun._opening import Checkpoint, Convention, Opening
from twinrun._script import OPTIMIZER
from twinrun._side import (
    REWINDS,
    Entry,
    Failed,
    Hook,
    Keep,
    ModelStructure,
    OperatorStats,
    Plan,
    Run,
    Snapshot,
    TensorInfo,
    Traits,
)
from twinrun._trace.store import Store

_UNMARKED = Note.JUDGED_WHOLE("the model fails with hooks, so it was checked as a whole")


def _is_typed_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype)


def _is_random(name: str, state: Mapping[str, Any]) -> bool:
    """Whether it is a key, or counts the uses of one. Two libraries keep those differently."""
    return _is_typed_key(state[name]) or _is_typed_key(state.get(f"{paths.parent(name)}.key"))


class JaxSide:
    def __init__(self, opening: Opening) -> None:
        made = [JAX.variant(spec) for spec in opening.specs]
        self._loaded = loaded = Loaded(opening)
        self._opening, self.variants = opening, tuple(each for each in made if each.hooked)
        by_kind: dict[type, Any] = {type(variant): variant for variant in made}
        self._is_function = bool(function_of(loaded.case))
        split = by_kind.get(parts.Accumulate)
        self._parts = split.parts_of(self._is_function) if split else parts.Parts()
        self._upcast = FLOATS if variants.Float64 in by_kind else frozenset[str]()
        jits = [variant for variant in made if isinstance(variant, variants.Jit)]
        self.engine = Xla(jits) if opening.with_engine else None
        self._model = model = loaded.model()
        self._optimizer = loaded.optimizer(model)
        cast = jnp.bfloat16 if variants.BFloat16 in by_kind else None
        recomputes = variants.Remat in by_kind
        self._tracer = Tracer(loaded.case, model, loaded.name, opening.seed, cast, recomputes)
        self._built = self._first = self._state_of(model)
        self._buffers = [name for name in model.state if not _is_random(name, model.state)]
        if opening.checkpoint:
            with self._active(0):
                held = model, self._optimizer, self._built
                self._first = saving.load(loaded, *held, opening.checkpoint)
        self._programs: dict[tuple[object, ...], Program] = {}
        self._seeds: dict[int, set[int]] = {}  # of each step's draws
        self._early: list[Snapshot] = []
        self._called: Mapping[str, Called] = {}
        self.stacks: tuple[Stack, ...] = ()
        self._compiles = self._is_unmarked = False
        with suppress(Failed), self._active(0):  # the step itself will report it
            self._early = [self.batch(0, Store().keep)]
            program = self._split(0, self._early[0], Plan(), Types())[0].program
            shapes = {name: weight.shape for name, weight in self._built.weights.items()}
            self._called = program.called
            self.stacks = tuple(stacks_in(program.forward.closed, shapes))

    def _state_of(self, model: models.Model) -> State:
        held = dict(self._optimizer.state) if self._optimizer else {}
        return State(models.by_name(model.weights), dict(model.state), held)

    @contextmanager
    def _active(self, step: int) -> Iterator[None]:
        with self._loaded.configured(), self._loaded.code.running(step), ExitStack() as stack:
            if jax.default_backend() != "cpu":  # where float32 products are otherwise narrower
                stack.enter_context(jax.default_matmul_precision("highest"))
            yield

    @cached_property
    def _modules(self) -> dict[str, Any]:
        """In the order in which they are called. A list of modules is one too, as in PyTorch."""
        found = {path: called.module for path, called in self._called.items()}
        found |= {path: m for path, m in self._model.modules.items() if path not in found}
        names = (*found, *map(paths.parent, (*self._built.weights, *self._buffers)))
        return {path: found.get(path, []) for name in names for path in paths.outwards(name)[::-1]}

    @cached_property
    def structure(self) -> ModelStructure:
        modules = {
            path: describe.module_info(module, self._called.get(path), self._opening.ported)
            for path, module in self._modules.items()
        }
        frozen, order = self._frozen, {path: number for number, path in enumerate(modules)}
        weights = sorted(self._built.weights, key=describe.rank_in_layer)
        tensors = {name: TensorInfo((name,), True, frozen=name in frozen) for name in weights}
        tensors |= {name: TensorInfo((name,), False) for name in self._buffers}
        tensors = dict(sorted(tensors.items(), key=lambda item: order[paths.parent(item[0])]))
        with suppress(Failed), self._active(0):
            if self._optimizer:
                return ModelStructure(modules, tensors, self._optimizer.schedule)
        return ModelStructure(modules, tensors)

    @cached_property
    def _frozen(self) -> frozenset[str]:
        with suppress(Failed), self._active(0):
            return self._optimizer.frozen if self._optimizer else frozenset()
        return frozenset()

    @cached_property
    def conventions(self) -> Mapping[str, Convention]:
        found, tensors = {}, self._built.weights | self._built.other
        for name in self.structure.tensors:
            layer, shape = self._modules[paths.parent(name)], tensors[name].shape
            rows = sum(stack.path in paths.outwards(name) for stack in self.stacks)
            if convention := describe.convention(paths.last(name), layer, shape[rows:]):
                found[name] = convention
        return found

    @cached_property
    def _biased(self) -> dict[str, float]:
        """Give the momentum of each of Flax's running variances, in a port."""
        names = (n for n in self.conventions if paths.last(n) == "var" and self._opening.ported)
        return {name: self._modules[paths.parent(name)].momentum for name in names}

    @property
    def traits(self) -> Traits:
        return Traits(
            backward=self._tracer.has_backward,
            own_step=False,
            exact=self._opening.exact,
            by_design=False,
            compiles=self._compiles,
            function=self._is_function,
            rounds_settings=True,
            rounds_constants=True,
            has_shared_keys=any(self._seeds.values()),
            library=self._model.library + ", stacked" * bool(self.stacks),
            variables=self._loaded.code.variables,
        )

    @property
    def notes(self) -> tuple[Message, ...]:
        return (*self._loaded.code.notes, *[_UNMARKED] * self._is_unmarked)

    @property
    def learning(self) -> Mapping[str, tuple[int, ...]]:
        return {name: () for name in self._built.weights if name not in self._frozen}

    @property
    def constants(self) -> frozenset[str]:
        return frozenset()

    def _snapshot(self, state: State, keep: Keep) -> Snapshot:
        named = state.weights | {name: state.other[name] for name in self._buffers}
        values = {Entry(name): value for name, value in named.items()} | state.optimizer
        keys = {name: value for name, value in state.other.items() if name not in named}
        return Snapshot({entry: keep(shown(value)) for entry, value in values.items()}, keys)

    def _restored(self, snapshot: Snapshot, types: Types) -> State:
        def load(entry: Entry, like: Any) -> Any:
            return np.asarray(snapshot.arrays[entry].load(), types.wider(np.asarray(like).dtype))

        built = self._built
        return State(
            {name: load(Entry(name), like) for name, like in built.weights.items()},
            {name: load(Entry(name), built.other[name]) for name in self._buffers}
            | snapshot.private,
            {entry: load(entry, like) for entry, like in built.optimizer.items()},
        )

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        types = Types(self._upcast)
        state = self._state_of(self._loaded.model()) if anew else self._first
        return self._snapshot(state, lambda array: keep(types.cast(array, array.dtype)))

    def batch(self, step: int, keep: Keep, anew: bool = False) -> Snapshot:
        if self._early and not (step or anew):
            early = self._early[0]
            return replace(early, arrays={e: keep(s.load()) for e, s in early.arrays.items()})
        with self._loaded.configured():
            batch = tuple(self._loaded.code.batch(step))
            arrays = {
                Entry(leaf.slot): keep(_as_jax_takes_it(leaf.value, BATCH.read(leaf)))
                for leaf in BATCH.of_batch(batch)
            }
        return Snapshot(arrays, batch)

    def _split(self, step: int, batch: Snapshot, plan: Plan, types: Types) -> list[Part]:
        """Cut the batch into its parts, and give each with its program."""
        tensors, plain = dict[str, Any](), []
        for slot, value, is_tensor in BATCH.of_batch(batch.private):
            array = batch.arrays[Entry(slot)].load()
            if _is_typed_key(value):
                tensors[slot] = jax.random.wrap_key_data(array, impl=jax.random.key_impl(value))
            elif is_tensor:
                tensors[slot] = np.asarray(array, jax.dtypes.canonicalize_dtype(value.dtype))
            else:
                plain.append(batch.arrays[Entry(slot)].digest)
        key = jax.random.key(cases.seed_for(self._opening.seed, cases.STEP_STREAM, step) >> 1)
        found = []
        for number, (part, share) in enumerate(self._cut(tensors)):
            given = Given(self._built.weights, self._built.other, part, key)
            program = self._program(step, given, batch.private, share, plan, tuple(plain))
            wide = {slot: types.cast(value, value.dtype) for slot, value in part.items()}
            found.append(Part(program, wide, jax.random.fold_in(key, number) if number else key))
        return found

    def _cut(self, tensors: dict[str, Any]) -> Iterator[tuple[dict[str, Any], float]]:
        if (split := self._parts).number == 1:
            yield tensors, 1.0
            return
        inputs = [value.shape for slot, value in tensors.items() if slot.startswith("inputs")]
        for rows, share in split.rows(size := parts.batch_size(inputs, split.axis)):
            part = dict(tensors)
            for slot, value in tensors.items():
                if (axis := split.along(value.shape, size)) is not None:
                    part[slot] = value[(slice(None),) * axis + (slice(rows.start, rows.stop),)]
                elif _is_typed_key(value):
                    part[slot] = jax.random.fold_in(value, rows.start)
            yield part, share

    def _program(
        self, step: int, given: Given, batch: Any, share: float, plan: Plan, plain: object
    ) -> Program:
        """Run op by op, a model's Python code runs in every step. Under `jax.jit` it runs once."""
        bridged = frozenset((k.site.role, k.site.path, k.slot) for k in plan.bridged)
        shapes = tuple((slot, value.shape, value.dtype) for slot, value in given.batch.items())
        self._programs = {k: p for k, p in self._programs.items() if k[0] in (0, step)}
        known, key = self._programs, (step, shapes, plain, share, bridged)
        if self.engine and not self.engine.aim.modules:
            known, key = self.engine.programs, (0, *key[1:])
        if key not in known:
            known[key] = self._tracer.trace(given, batch, share, bridged)
        self._compiles |= known[key].survey.compiles
        self._is_unmarked |= known[key].is_shallow
        return known[key]

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        types = Types(self._upcast | (plan.upcast & FLOATS), plan.round_to)
        # Beside an engine both sides pass the same keys, and JAX draws for itself.
        is_shared = self._opening.with_engine is None and self._opening.shares_draws
        draws = Draws(hook, not self._opening.exact) if is_shared else None
        held = self._restored(state, types), self._optimizer, self._buffers, self._biased
        taken, split = Step(StepContext(hook, plan), types, *held, draws, self.engine), []
        try:
            with self._active(step), cases.quietly():
                split = self._split(step, batch, plan, types)
                if self._optimizer and self._tracer.has_backward:
                    self._optimizer.trace()
                with types.active():
                    taken.take(split)
        except Failed as error:
            return replace(self._summary(step, split, plan, draws), failure=error.failure)
        after = self._snapshot(taken.state, plan.keep) if plan.keep else None
        return replace(self._summary(step, split, plan, draws), after=after)

    @cached_property
    def _weight_types(self) -> set[str]:
        cast = [self._tracer.cast] if self._tracer.cast else []
        types = (*cast, *(weight.dtype for weight in self._built.weights.values()))
        return {np.dtype(dtype).name for dtype in types if is_float(dtype)}

    def _summary(self, step: int, split: list[Part], plan: Plan, draws: Draws | None) -> Run:
        stats = defaultdict[str | None, OperatorStats](OperatorStats)
        observed, products = set[str](), set[str]()
        for survey in (part.program.survey for part in split):
            observed, products = observed | survey.observed, products | survey.products
            for path, found in survey.by_module(plan.depth).items():
                stats[path].add(found)
        if draws and not plan.upcast:
            self._seeds[step] = draws.seeds
            observed.update([REWINDS] * bool(draws.seeds & self._seeds.get(step - 1, set())))
            for path in draws.unshared if self._opening.ported else ():
                stats[path].drew_unshared = True
        used = products or {t for path, s in stats.items() if path is not None for t in s.types}
        observed |= {"float64"} if self._upcast else used
        stats[""].types |= self._weight_types
        used = used | self._weight_types
        for found in stats.values() if self._upcast else ():
            found.types = {"float64"} if found.types else set()
        used = {"float64"} if self._upcast else used & {*FLOATS, "float64"}
        precision = max(used, key=limits.UNITS.__getitem__, default="float32")
        return Run(precision, dict(stats), frozenset(observed))

    def save(self, state: Snapshot, checkpoint: Checkpoint) -> str:
        held = self._model, self._optimizer, self._restored(state, Types())
        with self._active(0):
            return saving.save(self._loaded, *held, checkpoint)

    def rates(self, steps: int) -> Iterable[float]:
        if self._optimizer is None:
            return ()
        with self._active(0):
            found = self._optimizer.rates_at(np.arange(steps))
        return () if found is None else found.tolist()

    def helpers(self, state: Snapshot) -> Mapping[str, Mapping[str, object]]:
        return {OPTIMIZER: {"kind": "the optimizer"}}


def _as_jax_takes_it(value: Any, array: Any) -> Any:
    if _is_typed_key(value):
        return np.asarray(jax.random.key_data(value))
    is_tensor = isinstance(value, np.ndarray) and is_float(value.dtype)
    return np.asarray(array, jax.dtypes.canonicalize_dtype(value.dtype) if is_tensor else None)
