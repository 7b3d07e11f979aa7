"""From a function to a case. Trial calls tell how to call it, and which inputs get a gradient."""

import re
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from twinrun._backends.shared.cases import describe
from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import arrays, trees
from twinrun._backends.torch.functions import closed
from twinrun._backends.torch.functions.calling import Calling, Wrapper, is_sparse
from twinrun._backends.torch.functions.cotangent import pulled
from twinrun._backends.torch.functions.foreign import Foreign, is_meant_for_arrays
from twinrun._backends.torch.functions.inputs import Inputs, is_array, mapped
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.saved_state import SavedState
from twinrun._case import Case
from twinrun._errors import NothingCompared, UsageError
from twinrun._function import Function
from twinrun._judge.verdict import nothing_compared
from twinrun._messages import Message, Note
from twinrun._report import count, some
from twinrun._trace.store import Store

_NO_DERIVATIVE = re.compile(
    r"derivative for .* is not implemented|no autograd formula|not differentiable with respect to"
    r"|don't support automatic differentiation|must implement either the backward or vjp"
    r"|cannot have requires_grad"
)
_NONE: frozenset[int] = frozenset()


class _Spy(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.used_numpy = False
        self.constants: list[Tensor] = []  # outputs that an operator gives no gradient on purpose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used_numpy |= func in (Tensor.numpy, Tensor.__array__)
        result = func(*args, **kwargs or {})
        several = [t for t in result if isinstance(t, Tensor)] if isinstance(result, tuple) else []
        if any(tensor.requires_grad for tensor in several):
            self.constants += [tensor for tensor in several if not tensor.requires_grad]
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        plain = FunctionCtx.mark_non_differentiable

        def mark(ctx: Any, *tensors: Tensor) -> None:
            self.constants += tensors
            plain(ctx, *tensors)

        with self, patched(FunctionCtx, "mark_non_differentiable", mark):
            yield


@dataclass(frozen=True)
class _Outcome:
    output: Any = None
    error: BaseException | None = None
    used_numpy: bool = False
    written: tuple[int, ...] = ()
    returned: tuple[int, ...] = ()
    constants: tuple[Tensor, ...] = ()
    weights: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def lacks_derivative(self) -> bool:
        return bool(self.error and _NO_DERIVATIVE.search(str(self.error)))

    @property
    def has_gradient(self) -> bool:
        return any(tensor.requires_grad for tensor in trees.tensors(self.output))


class Lowered:
    """A function as a case. `like` is its reference, whose inputs with gradients it must share."""

    def __init__(self, given: Function, name: str, like: "Lowered | None" = None) -> None:
        self._given, self._name, self._inputs = given, name, Inputs(given.inputs)
        self.calling = Calling(given.function, self._inputs.sparse, given.pinned)
        self.notes: list[Message] = []
        self.backward: bool = given.backward and (like is None or like.backward)
        self.tracked = self._inputs.asked or frozenset(range(len(self._inputs.floats)))
        self._is_guess = not self._inputs.asked and like is None
        if like and len(like._inputs.floats) == len(self._inputs.floats):
            self.tracked = like.tracked
        self.results: int | None = None  # how many tensors it gives; None if it fails
        self.constants: frozenset[str] = frozenset()
        self.in_place = False
        self.lone_weights = b""  # tells apart those that it closes over, and the other does not
        outcome = self._find_way()
        if not outcome.error:
            self._shape_results(outcome, like)
        self._closed = self.calling.weights = outcome.weights
        if like:
            names = closed.twins(like._closed, self._closed)
            like._keep_weights({name: name for name in names})
            self._keep_weights(names)

    def _keep_weights(self, names: Mapping[str, str]) -> None:
        """`names` gives its own name for each of the reference's."""
        self.calling.weights = {
            reference: self._closed[candidate] for reference, candidate in names.items()
        }
        lone = {name: weight for name, weight in self._closed.items() if name not in names.values()}
        self.lone_weights = b"".join(closed.contents(lone).values())

    def _find_way(self) -> _Outcome:
        may_be_foreign = not isinstance(self._given.function, nn.Module)
        if self._inputs.were_arrays and may_be_foreign and not self._given.borrowed:
            if not (outcome := self._as_foreign(takes_tensors=False)).error:
                return outcome
            if self._try(_NONE).error:
                return self._as_foreign(takes_tensors=False, anyway=True)
        first = self._try(self.tracked if self.backward else _NONE)
        if first.has_gradient:
            return first
        plain = self._try(_NONE) if first.error and self.backward else first
        if plain.error and not (plain.used_numpy or self._inputs.were_arrays):
            may_be_foreign &= is_meant_for_arrays(self._given.function, plain.error)
        if may_be_foreign and (plain.error or plain.used_numpy):
            if not (outcome := self._as_foreign(takes_tensors=False)).error:
                return outcome
            if plain.used_numpy:
                return self._as_foreign(takes_tensors=not plain.error, anyway=True)
        if first.lacks_derivative and self._is_guess and not plain.error:
            self._track_those_that_can()
            plain = self._try(self.tracked)
        return plain

    def _as_foreign(self, takes_tensors: bool, anyway: bool = False) -> _Outcome:
        self.calling.foreign = Foreign(self._given.function, takes_tensors)
        outcome = self._try(_NONE)
        if outcome.error and not anyway:
            self.calling.foreign = None
        elif self.backward:
            self.backward = False
            self.notes.append(
                Note.FORWARD_ONLY(f"{self._name} is written in NumPy, so no gradient was compared")
            )
        return outcome

    def _track_those_that_can(self) -> None:
        every = self.tracked
        self.tracked = frozenset(n for n in every if not self._try(frozenset([n])).lacks_derivative)
        left = {id(self._inputs.floats[number]) for number in every - self.tracked}
        slots = (leaf.slot for leaf in trees.leaves(self._inputs.values) if id(leaf.value) in left)
        self.notes.append(Note.LEFT_OUT(f"{self._name} has no derivative for input {some(slots)}"))

    def _try(self, tracked: frozenset[int]) -> _Outcome:
        self._inputs.track(tracked)
        args, module, spy = self._inputs.fresh(), self.calling.module(), _Spy()
        given = [leaf.value for leaf in trees.leaves(self.calling.arguments(args))]
        before = [_content(tensor) for tensor in given]
        ends = [tensor.grad_fn for tensor in trees.tensors(args)]
        try:
            with self._undone(module), torch.set_grad_enabled(self.backward):
                with spy.watching():
                    output = module(*args)
                if tracked and self._is_guess:
                    _try_backward(output)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            return _Outcome(error=error, used_numpy=spy.used_numpy or _is_numpys(error))
        written = tuple(n for n, tensor in enumerate(given) if _content(tensor) != before[n])
        places = {arrays.place(leaf.value) for leaf in trees.leaves(output) if leaf.replaceable}
        returned = tuple(n for n in written if arrays.place(given[n]) in places)
        used_numpy = spy.used_numpy or _holds_arrays(output)
        is_bare = isinstance(module, Wrapper)
        weights = closed.closed_over(self.calling.innermost, output, ends) if is_bare else {}
        return _Outcome(output, None, used_numpy, written, returned, tuple(spy.constants), weights)

    @contextmanager
    def _undone(self, module: nn.Module) -> Iterator[None]:
        """A trial call must leave no trace in what the function closes over."""
        memory = SavedState(
            Job(self._case(), self._name, module, torch.float32, function=self.calling)
        )
        state = memory.snapshot(Store().keep)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            memory.restore(state.arrays)

    def _shape_results(self, outcome: _Outcome, like: "Lowered | None") -> None:
        calling, output = self.calling, outcome.output
        if output is None:
            # The reference tells which input holds the result, even if its candidate leaves it be.
            calling.written = outcome.written or (like.calling.written if like else ())
        self.in_place = bool(outcome.returned or calling.written)
        calling.shows_inputs = bool(like and like.in_place)
        if self.in_place:
            self.notes.append(
                Note.RUN_CHANGED(
                    f"{self._name} works in place, and that change counts as its output"
                )
            )
        args = calling.arguments(self._inputs.values)
        every = len(trees.leaves(calling.results(args, output)))
        if not self._given.borrowed or (like and like.results and every > like.results):
            calling.outputs = self._given.outputs
        output = calling.results(args, output)
        calling.densify = any(is_sparse(leaf.value) for leaf in trees.leaves(output))
        self.results = len(trees.leaves(output))
        meant = {arrays.place(tensor) for tensor in outcome.constants if arrays.is_plain(tensor)}
        plain = (leaf for leaf in trees.leaves(output) if leaf.replaceable and outcome.has_gradient)
        self.constants = frozenset(
            slot for slot, tensor, _ in plain if arrays.place(tensor) in meant
        )
        if like is None and not trees.leaves(output, everything=True):
            raise NothingCompared(
                nothing_compared(
                    f"{self._name} returned {describe(output)}, and changed none of its inputs"
                )
            )
        if like and like.results is not None and self.results > like.results:
            raise NothingCompared(
                nothing_compared(
                    f"{self._name} gives {count(self.results, 'tensor')}, and "
                    f"the reference {like.results}\nChoose among them with outputs=."
                )
            )

    def _case(self) -> Case:
        is_module = isinstance(function := self._given.function, nn.Module)
        return Case(
            model=self.calling.module,
            batch=lambda step: (self._inputs.values, int(np.random.randint(1 << 31))),
            mode="train" if is_module and getattr(function, "training", True) else "eval",
        )

    def case(self) -> Case:
        function = self._given.function
        held = self.calling.weights.values()
        weights = function.parameters() if isinstance(function, nn.Module) else held
        self.backward &= bool(self.tracked) or any(weight.requires_grad for weight in weights)
        self._inputs.track(self.tracked if self.backward else _NONE)
        return replace(self._case(), loss=pulled if self.backward else None)


def _try_backward(output: Any) -> None:
    """Any other failure is the real run's to report."""
    try:
        pulled(output, 0).backward()
    except Exception as error:
        if _NO_DERIVATIVE.search(str(error)):
            raise


def _content(tensor: Tensor) -> object:
    with suppress(RuntimeError, TypeError):
        array = trees.read(trees.Leaf("", tensor, False))
        return None if array is None else (array.shape, array.tobytes())
    return None


def _holds_arrays(output: Any) -> bool:
    found: list[bool] = []
    mapped(output, lambda value: found.append(is_array(value) or isinstance(value, np.generic)))
    return any(found)


def _is_numpys(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__", "").startswith("numpy") for frame, _ in frames)
