"""Note which operators made each tensor of a run, and from what. No tensor is kept alive.

A tensor is known by its place in memory. Where code out of the dispatcher's sight may have written
to that memory, its origin is unknown.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import arrays, attention, private
from twinrun._backends.torch.operators import (
    Arguments,
    Facts,
    Keywords,
    facts,
    map_arguments,
    tensors_in,
)
from twinrun._side import GRADIENT_OF, Call, Entry, Key, Role, Stored

_LARGEST_CONSTANT = 1 << 24  # elements; a larger one is not worth a copy in every run
_ALIAS = torch.ops.aten.alias.default
_WAYS_OUT = ("numpy", "data_ptr", "__dlpack__")  # to NumPy, Triton and native kernels
# These change one tensor object, and each hook hands on another.
_OF_THE_OBJECT = ("register_hook", "retain_grad", "detach_", "requires_grad_")
_BLANKS = re.compile(r"(new_)?empty.*|resize_.*|set_")
# These do not read the values of their first argument.
_FILLS = re.compile(r"copy_|fill_|zero_|new_.*|.*_like")


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


@dataclass(eq=False, slots=True)
class Given:
    """A weight, a buffer or a constant. With no values, it is memory that will be filled."""

    layout: Layout
    stored: Stored | None = None
    entry: Entry | None = None


@dataclass(eq=False, slots=True)
class Boundary:
    """A tensor that a hook was shown, and may have replaced."""

    order: int
    key: Key
    layout: Layout
    before: "Origin | None"


@dataclass(eq=False, slots=True)
class Operation:
    """One call of an operator. Its tensors are replaced by their origins."""

    order: int
    operator: private.Operator
    args: Arguments
    kwargs: Keywords
    inputs: list["Origin"]


@dataclass(eq=False, slots=True)
class Result:
    """An operation's results are numbered, and then the arguments that it writes to."""

    operation: Operation
    number: int


Origin = Given | Boundary | Result


@dataclass(eq=False, slots=True)
class _Memory:
    """One storage, and the copies of it that hooks have handed on in its place."""

    writes: list[Origin | None] = field(default_factory=list)
    # Each view's origin, and the number of writes that it takes into account.
    views: dict[object, tuple[Origin | None, int]] = field(default_factory=dict)
    is_cut: bool = False  # its views would not share memory if a segment were run again
    is_shown: bool = False  # at a module's boundary
    is_copied: bool = False
    is_exposed: bool = False
    entered: set[Call] = field(default_factory=set)  # the calls that were given it


class _Kind(NamedTuple):
    """What an operator does to memory."""

    written: tuple[str, ...]
    unread: tuple[str, ...]  # arguments of which it takes only the layout
    moves_values: bool  # a write of its does more than change a view
    is_in_sight: bool  # its name and arguments say what it gives


@cache
def _kind(operator: private.Operator) -> _Kind:
    known = facts(operator)
    # Batch norm does not declare that it writes them, and a fused RMS norm's eps follows the type.
    statistics = () if "backward" in known.name else ("running_mean", "running_var")
    is_standard = operator.namespace == "aten" and "rms_norm" not in known.name
    return _Kind(
        tuple(name for name in known.names if name in known.written or name in statistics),
        ("out", "self") if _FILLS.fullmatch(known.name) else ("out",),
        torch.Tag.inplace_view not in operator.tags,
        is_standard and not _BLANKS.fullmatch(known.name),
    )


def written(operator: private.Operator, args: Arguments, kwargs: Keywords) -> list[Tensor]:
    """The tensors that a call writes to."""
    if not (names := _kind(operator).written):
        return []
    named = facts(operator).named(args, kwargs)
    return [*tensors_in([named.get(name) for name in names])]


class Dataflow:
    """The origins of one run's tensors.

    Attributes:
        shown: The tensors that the hook was shown.
        operators: Those of the forward and backward passes, in order.
        loses_a_write: A change in place may not have reached a tensor that a hook has handed on.
        gave_back: The calls that returned their own input, which hooks turn into another object.
    """

    def __init__(self) -> None:
        self._order = count()
        self._memories: WeakKeyDictionary[object, _Memory] = WeakKeyDictionary()
        self.shown: dict[Key, Boundary] = {}
        self.operators: list[private.Operator] = []
        self.loses_a_write = False
        self.gave_back: set[Call] = set()

    def _find(self, tensor: Tensor) -> tuple[_Memory, object]:
        if not arrays.is_plain(tensor) or tensor.is_complex():
            return _Memory(is_exposed=True), None
        if (memory := self._memories.get(storage := tensor.untyped_storage())) is None:
            memory = self._memories[storage] = _Memory()
        place = id(storage), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        return memory, place

    def bind(self, tensor: Tensor, origin: Origin | None) -> None:
        memory, place = self._find(tensor)
        memory.views[place] = origin, len(memory.writes)

    def hold(self, tensor: Tensor, stored: Stored, entry: Entry | None = None) -> None:
        """Note a part of the batch, or of the state from which the step starts."""
        memory = self._find(tensor)[0]
        memory.is_cut = bool(memory.views)
        self.bind(tensor, Given(Layout.of(tensor), stored, entry))

    def origin(self, tensor: Tensor) -> Origin | None:
        """Say where a tensor's values come from. One that is new here is kept as a constant."""
        memory, place = self._find(tensor)
        origin, writes = memory.views.get(place, (None, -1))
        if writes == len(memory.writes) and not memory.is_exposed:
            return origin
        self.loses_a_write |= memory.is_copied
        if memory.is_exposed or memory.is_cut:
            return None
        if not memory.views:
            origin = self._constant(tensor)
        elif origin and all(since := memory.writes[writes:]):
            # It has been written to through another view.
            inputs = [origin, *filter(None, since)]
            origin = Result(Operation(next(self._order), _ALIAS, (origin,), {}, inputs), 0)
        else:
            return None
        self.bind(tensor, origin)
        return origin

    def _to_be_filled(self, tensor: Tensor, is_written: bool) -> Origin | None:
        """Give the origin of a tensor that is not read. Other views must see its new values."""
        memory, place = self._find(tensor)
        is_shared = is_written and len(memory.views) > 1 and not memory.is_cut
        return self.origin(tensor) if is_shared or not place else Given(Layout.of(tensor))

    def _constant(self, tensor: Tensor) -> Given | None:
        is_small = tensor.numel() <= _LARGEST_CONSTANT and arrays.is_plain(tensor)
        return Given(Layout.of(tensor), self._keep(tensor)) if is_small else None

    def mark(self, key: Key, tensor: Tensor, before: Origin | None, again: bool = False) -> None:
        """Note that the hook is shown a tensor. `again` is in a recomputation."""
        if arrays.is_plain(tensor):
            memory = self._find(tensor)[0]
            memory.is_cut = True
            memory.is_shown |= key.site.role in GRADIENT_OF
            if key.site.role is Role.INPUT:
                memory.entered.add(key.site.call)
            elif key.site.role is Role.OUTPUT and key.site.call in memory.entered:
                self.gave_back.add(key.site.call)
            self.bind(
                tensor, boundary := Boundary(next(self._order), key, Layout.of(tensor), before)
            )
            if not again:
                self.shown[key] = boundary

    def hand_on(self, tensor: Tensor, successor: Tensor) -> None:
        """Note that the run goes on with `successor`, where it would have had `tensor` itself."""
        memory, place = self._find(tensor)
        if place and successor.untyped_storage() is not tensor.untyped_storage():
            memory.is_copied = True
            self._memories[successor.untyped_storage()] = memory
            self.bind(successor, self.origin(tensor))

    def run(
        self,
        run: Callable[..., Any],
        operator: private.Operator,
        known: Facts,
        args: Arguments,
        kwargs: Keywords,
    ) -> Any:
        """Make one call of an operator by `run`, and note the origins of what it gives."""
        if known.name == "detach":
            return run(*args, **kwargs)
        inputs: list[Origin | None] = []
        kind = _kind(operator)

        def note(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            is_written = name in known.written
            inputs.append(
                self._to_be_filled(value, is_written) if name in kind.unread else self.origin(value)
            )
            return inputs[-1]

        noted = map_arguments(known, args, kwargs, note)
        result = run(*args, **kwargs)
        changed = written(operator, args, kwargs)
        made = [*tensors_in(result), *changed]
        if known.seeded and (
            "attention" not in known.name or attention.drops(known, known.named(args, kwargs))
        ):
            # Plain noise is a constant. What a kernel has made of its noise is not known.
            is_noise = len(inputs) <= 1 and len({*map(id, made)}) == 1
            origins: list[Origin | None] = [self._constant(made[0]) if is_noise else None] * len(
                made
            )
        elif None in inputs or not kind.is_in_sight:
            origins = [None] * len(made)
        else:
            operation = Operation(next(self._order), operator, *noted, [*filter(None, inputs)])
            origins = [Result(operation, number) for number in range(len(made))]
        for tensor in changed if kind.moves_values else ():
            is_aliased = isinstance(origins[0], Result)
            self._find(tensor)[0].writes.append(origins[0] if is_aliased else None)
        for tensor, origin in {id(t): (t, o) for t, o in zip(made, origins, strict=True)}.values():
            self.bind(tensor, origin)
        return result

    @contextmanager
    def watching(
        self, keep: Callable[[Tensor], Stored], is_the_users: Callable[[], bool]
    ) -> Iterator["Dataflow"]:
        """While the run lasts, `keep` its constants, and notice code that gets at its memory."""

        def exposed(memory: _Memory) -> None:
            memory.is_exposed = True

        def changed(memory: _Memory) -> None:
            self.loses_a_write |= memory.is_shown

        def noticing(method: Callable[..., Any], note: Callable[[_Memory], None]) -> Any:
            def call(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
                if is_the_users():
                    note(self._find(tensor)[0])
                return method(tensor, *args, **kwargs)

            return call

        self._keep, data = keep, inspect.getattr_static(Tensor, "data")
        patches = {name: noticing(getattr(Tensor, name), exposed) for name in _WAYS_OUT}
        patches |= {name: noticing(getattr(Tensor, name), changed) for name in _OF_THE_OBJECT}
        patches["data"] = property(data.__get__, noticing(data.__set__, changed))
        with ExitStack() as stack:
            stack.callback(delattr, self, "_keep")
            stack.callback(self._memories.clear)
            for name, patch in patches.items():
                stack.enter_context(patched(Tensor, name, patch))
            yield self
