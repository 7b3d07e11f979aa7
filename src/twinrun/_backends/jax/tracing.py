"""Trace the model, the loss and the gradients of a step, on one batch or one part of it."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from jax.interpreters import partial_eval as pe

from twinrun._backends.jax import functions, models, private
from twinrun._backends.jax.marks import Called, Marker, marked_loss
from twinrun._backends.jax.precision import is_float
from twinrun._backends.jax.survey import Survey
from twinrun._backends.shared import cases
from twinrun._backends.shared.trees import Trees
from twinrun._case import Case, function_of
from twinrun._compare import paths
from twinrun._errors import UsageError, user_traceback
from twinrun._report import Phase
from twinrun._side import Failed, Failure, Role

FOLDER = jax.__path__[0]
BATCH = Trees((jax.Array, np.ndarray), (), lambda _: True, lambda array: array)
# A jitted function's cache must not serve one side with what was traced for the other.
_SIDE = jax.make_user_context()
_ANCHOR = ""  # no slot of a batch
_NEEDS_VALUES = (
    *(jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError),
    *(jax.errors.TracerIntegerConversionError, jax.errors.NonConcreteBooleanIndexError),
)


@dataclass(frozen=True)
class Given:
    """The tensors that a traced step takes, by name. `batch` goes by slot."""

    weights: dict[str, Any]
    state: dict[str, Any]
    batch: dict[str, Any]
    key: Any

    @property
    def tree(self) -> tuple[Any, ...]:
        return self.weights, self.state, self.batch, self.key


@dataclass(frozen=True, eq=False)
class Program:
    """A traced function. That of a step gives its loss, weights, state and gradients, in a dict."""

    closed: ClosedJaxpr
    results: Any  # their shapes, in their tree
    called: Mapping[str, Called]
    is_shallow: bool = False

    @cached_property
    def survey(self) -> Survey:
        return Survey().add(self.closed)

    def result(self, leaves: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.results), leaves)

    @cached_property
    def without_gradient(self) -> set[str]:
        """The weights that the loss does not depend on. JAX gives them zeros."""
        jaxpr = self.closed.jaxpr
        blank = (e for e in jaxpr.eqns if all(isinstance(v, Literal) for v in e.invars))
        zeros = {e.outvars[0] for e in blank if [v.val for v in e.invars] == [0] and e.outvars}
        gradients = self.result(jaxpr.outvars).get("gradients", {}).items()
        return {n for n, v in gradients if (not v.val if isinstance(v, Literal) else v in zeros)}

    @cached_property
    def forward(self) -> "Program":
        """The same, up to its loss."""
        jaxpr = self.closed.jaxpr
        roles = [getattr(equation.params.get("mark"), "role", None) for equation in jaxpr.eqns]
        if Role.LOSS not in roles:
            return self
        results = {n: tree for n, tree in self.result(jaxpr.outvars).items() if n != "gradients"}
        equations = jaxpr.eqns[: roles.index(Role.LOSS) + 1]
        about = jaxpr.debug_info.with_unknown_names()
        shorter = jaxpr.replace(eqns=equations, outvars=jax.tree.leaves(results), debug_info=about)
        return replace(self, closed=ClosedJaxpr(shorter, self.closed.consts), results=results)

    def unread(self) -> list[bool]:
        """Tell, for each of its arguments, whether no result depends on it."""
        jaxpr = self.closed.jaxpr
        return [not used for used in pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]]


def trace(function: Any, *arguments: Any) -> Program:
    closed, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return Program(closed, results, {})


@dataclass(frozen=True, eq=False)
class Tracer:
    """Traces a case's steps.

    Attributes:
        name: What messages call the case.
        cast: The type to which the weights and the inputs are cast.
        recomputes: The model runs under `jax.checkpoint`.
    """

    case: Case
    model: models.Model
    name: str
    seed: int
    cast: Any = None
    recomputes: bool = False

    @property
    def has_backward(self) -> bool:
        function = function_of(self.case)
        return function.backward if function else self.case.loss is not None

    def trace(
        self, given: Given, batch: Any, share: float, bridged: frozenset[tuple[Role, str, str]]
    ) -> Program:
        """Raise `Failed` if the case's own code fails, with the modules' marks and without."""
        trees = models.trees_for(self.model.kinds)
        try:
            return self._trace(given, batch, share, Marker(trees, bridged))
        except Failed:
            with suppress(Failed):
                return self._trace(given, batch, share, Marker(trees, is_shallow=True))
            raise

    def _trace(self, given: Given, batch: Any, share: float, marker: Marker) -> Program:
        phase, function = Phase.FORWARD, function_of(self.case)

        def losses(weights: Any, moving: Any, state: Any, arrays: Any, key: Any) -> Any:
            nonlocal phase
            named, marker.anchor = (arrays | moving).items(), moving.get(_ANCHOR)
            slots = {leaf.slot: id(leaf.value) for leaf in BATCH.of_batch(batch)}
            inputs, target = BATCH.swap(
                batch, {slots[slot]: value for slot, value in named if slot}
            )
            output, found = self._forward(weights, state, key, marker, inputs)
            if not self.has_backward:
                return None, found
            phase = Phase.LOSS
            if self.case.loss:
                cases.check_loss(self.name, loss := self.case.loss(output, target), jax.Array)
            else:
                loss = functions.pulled(output, self.seed)
            loss = marked_loss((loss if share == 1 else loss * share).reshape(()))
            phase = Phase.BACKWARD
            return loss, found | {"loss": loss}

        def step(weights: Any, state: Any, arrays: Any, key: Any) -> Any:
            moving = {n: x for n, x in arrays.items() if function and is_float(x.dtype)}
            moving |= {_ANCHOR: np.float32(-0.0)} if marker.bridged else {}
            if not self.has_backward:
                return losses(weights, moving, state, arrays, key)[1]
            pull = jax.grad(losses, (0, 1), has_aux=True)
            (gradients, of_inputs), found = pull(weights, moving, state, arrays, key)
            return found | {"gradients": gradients | {f"<{n}>": x for n, x in of_inputs.items()}}

        try:
            with _SIDE((self, marker.is_shallow, marker.bridged)), private.numbers_unrounded():
                program = trace(step, *given.tree)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            failed, path = marker.failed_in or (None, None)
            text, needs_values = user_traceback(error, (FOLDER,)), isinstance(error, _NEEDS_VALUES)
            text += (
                "\ntwinrun traces a step, as jax.jit does. Use jax.numpy and lax.cond."
                * needs_values
            )
            failure = Failure(phase, path if failed is error else None, text, needs_values)
            raise Failed(failure) from None
        return replace(program, called=marker.called, is_shallow=marker.is_shallow)

    def _forward(
        self, weights: Any, state: Any, key: Any, marker: Marker, inputs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Call the model. Of the weights, only those that the call itself changes come back."""
        found: dict[str, Any] = {}

        def apply(weights: Any, state: Any, given: models.Arguments) -> Any:
            tree = models.like(self.model.weights, self._cast(weights))
            output, after, changed = self.model.apply(tree, state, key, marker, given)
            before, named = models.by_name(tree), models.by_name(after).items()
            moved = {name: weight for name, weight in named if weight is not before[name]}
            modules = {*self.model.modules, *marker.called}
            changed = {
                n if n in state else _as_attribute(n, modules): x for n, x in changed.items()
            }
            return output, {"weights": moved, "state": changed}

        def run(*args: Any, **kwargs: Any) -> Any:
            bound = partial(apply, given=self._cast((args, kwargs)))
            output, left = (jax.checkpoint(bound) if self.recomputes else bound)(weights, state)
            found.update(left)
            return output

        output = marker.call("", self.model.modules[""], run, *models.arguments(inputs))
        return _cast(output, np.float32) if self.cast else output, found

    def _cast(self, tree: Any) -> Any:
        function = function_of(self.case)
        pinned = [tree[0][place] for place in function.pinned] if function and tree else []
        return _cast(tree, self.cast, pinned) if self.cast else tree


def _as_attribute(name: str, modules: Collection[str]) -> str:
    """Name a value that a module has sown, as `router.aux[0]`."""
    path = next(path for path in paths.outwards(name)[1:] if path in modules)
    attribute, *rest = re.findall(r"[^.\[\]]+", name.removeprefix(f"{path}."))
    return paths.join(path, attribute) + "".join(f"[{key}]" for key in rest)


def _cast(tree: Any, dtype: Any, pinned: Any = ()) -> Any:
    kept = {*map(id, BATCH.tensors(pinned))}
    floats = (x for x in BATCH.tensors(tree) if is_float(x.dtype) and id(x) not in kept)
    return BATCH.swap(tree, {id(x): x.astype(dtype) for x in floats})
