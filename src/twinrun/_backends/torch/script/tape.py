"""One step's operators, written down so that they can be run again. docs/traces.md has the format.

A buffer is a stretch of memory, and a view a tensor's place in one, so operators that only make
views need no entry. Where a hook looks, a new buffer begins, though the memory is the same: a later
run may replace the value there without touching what the caller holds.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.torch import arrays, private
from twinrun._backends.torch.operators import Arguments, Facts, Keywords
from twinrun._script import Drawn, Program
from twinrun._side import Array, Entry, Keep, Site, Stored

# These write their first argument without reading it.
OVERWRITES = ("copy_", "_foreach_copy_", "fill_", "zero_")
ENUMS = (torch.dtype, torch.layout, torch.memory_format)

View = int | None  # None is a tensor that cannot be written down, such as a sparse one


@dataclass(eq=False)
class _Buffer:
    number: int
    storage: Callable[[], object]
    dtype: torch.dtype
    start: int
    span: int
    live: bool  # a weight or the model has had a part in it

    def holds(self, real: Tensor) -> bool:
        start = int(real.storage_offset()) - self.start
        same = self.storage() is real.untyped_storage() and real.dtype == self.dtype
        return same and start >= 0 and start + _span(real) <= self.span


def _span(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _real(tensor: Tensor) -> Tensor:
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)


def _memory_around(tensor: Tensor) -> Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided([length], [1], 0)


def _is_part(tensor: Tensor) -> bool:
    return tensor.nbytes < tensor.untyped_storage().nbytes()


class Tape:
    """A step's operators. Its methods must be called where no dispatch mode sees them.

    Ranks keep many tensors in one bucket, and send it whole. With `buckets`, that is one buffer.
    """

    def __init__(self, keep: Keep, buckets: bool = False) -> None:
        self._keep, self._buckets = keep, buckets
        self._entries: list[list[Any]] = []
        self._buffers: list[list[Any]] = []
        self._views: dict[tuple[Any, ...], int] = {}
        self._constants: list[Stored] = []
        self._by_tensor: dict[int, tuple[weakref.ref[Tensor], _Buffer]] = {}
        self._by_storage: dict[int, _Buffer] = {}
        self._targets: list[int] = []
        self.draws: dict[int, Drawn] = {}
        self.for_the_loss = False  # a constant that is read now may be a target
        self.late = False  # backward has begun
        self._compiled = False

    def __len__(self) -> int:
        return len(self._entries)

    def program(self) -> Program:
        code = {"buffers": self._buffers, "views": [*self._views], "entries": self._entries}
        return Program(code, self._constants, tuple(self._targets), self.draws)

    def _find(self, tensor: Tensor) -> _Buffer | None:
        if not arrays.is_plain(tensor):
            return None
        real, (alive, buffer) = _real(tensor), self._by_tensor.get(id(tensor), (None, None))
        if alive and buffer and alive() is tensor and buffer.holds(real):
            return buffer
        buffer = self._by_storage.get(id(real.untyped_storage()))
        return buffer if buffer and buffer.holds(real) else None

    def _bind(self, tensor: Tensor, buffer: _Buffer) -> None:
        self._by_tensor[id(tensor)] = weakref.ref(tensor), buffer

    def _new(self, tensor: Tensor, source: list[Any] | None, live: bool) -> _Buffer:
        real = _real(tensor)
        storage, start = weakref.ref(real.untyped_storage()), int(real.storage_offset())
        buffer = _Buffer(len(self._buffers), storage, real.dtype, start, _span(real), live)
        self._bind(tensor, buffer)
        self._buffers.append([arrays.type_name(real.dtype), str(real.device), buffer.span, source])
        if source:
            source.append(self._view_in(buffer, tensor))
        return buffer

    def _claim(self, tensor: Tensor, buffer: _Buffer) -> None:
        """Tensors that turn up in this memory by no visible road are this buffer's."""
        self._by_storage[id(tensor.untyped_storage())] = buffer

    def _view_in(self, buffer: _Buffer, tensor: Tensor) -> int:
        real = _real(tensor)
        kind = "conjugate" if tensor.is_conj() else "complex" if tensor.is_complex() else ""
        start = int(real.storage_offset()) - buffer.start
        view = buffer.number, start, tuple(real.shape), real.stride(), kind
        return self._views.setdefault(view, len(self._views))

    def hold(self, entry: Entry, tensor: Tensor, learnt: bool) -> None:
        """Part of the state from which the step starts."""
        source = ["learnt" if learnt else "buffer", *entry]
        if self._buckets and _is_part(tensor):
            if not self.knows(tensor):
                self.made(_memory_around(tensor))
            self._entries.append(["load", self.view(tensor), *source])
        elif not self.knows(tensor):
            self._claim(tensor, self._new(tensor, source, live=True))

    def hold_gradient(self, gradient: Tensor | None) -> None:
        """One that is left from before the step may lie in a bucket."""
        if self._buckets and arrays.is_plain(gradient) and not self.knows(gradient):
            bucket = _memory_around(gradient)
            self._claim(bucket, self._new(bucket, ["constant", self.constant(bucket)], live=False))

    def overwritten(self, tensor: Tensor, anew: bool = False) -> None:
        """Drop a tensor's old values. `anew` ends its buffer, which a player can then free."""
        if not (self._buckets and arrays.is_plain(tensor)):
            return
        if anew and not _is_part(tensor) and (old := self._find(tensor)):
            old.storage = lambda: None
        if not self.knows(tensor) and (private.in_backward() or not _is_part(tensor)):
            with private.unobserved():
                self.made(_memory_around(tensor))

    def knows(self, tensor: Tensor) -> bool:
        return self._find(tensor) is not None

    def is_live(self, tensor: Tensor) -> bool:
        return (buffer := self._find(tensor)) is not None and buffer.live

    def view(self, tensor: Tensor) -> View:
        """A tensor that is met for the first time is a constant, and its values are kept."""
        if not arrays.is_plain(tensor) or tensor.is_neg():
            return None
        if (buffer := self._find(tensor)) is None:
            if (
                self._compiled
                and tensor.is_floating_point()
                and (self.late or private.in_backward())
            ):
                return self.made(tensor)
            self._targets += [len(self._constants)] if self.for_the_loss else []
            buffer = self._new(tensor, ["constant", self.constant(tensor)], live=False)
        return self._view_in(buffer, tensor)

    def shown(self, value: Tensor | Array | None) -> Any:
        """What a hook is shown: a view, a plain number as a constant, or None if it is absent."""
        if isinstance(value, Tensor):
            return self.made(torch.empty(())) if (view := self.view(value)) is None else view
        return None if value is None else {"constant": self.constant(value)}

    def constant(self, values: Tensor | Array) -> int:
        array = arrays.to_array(values) if isinstance(values, Tensor) else values
        self._constants.append(self._keep(array))
        return len(self._constants) - 1

    def made(self, tensor: Tensor) -> View:
        """A new buffer in memory of its own. Its value is unknown until an entry gives it one."""
        if not arrays.is_plain(tensor):
            return None
        self._claim(tensor, buffer := self._new(tensor, None, live=True))
        return self._view_in(buffer, tensor)

    def after_compiled(self, results: list[Tensor]) -> None:
        """Note that compiled code's results are unknown, as is a later gradient from nowhere."""
        self._compiled = True
        for tensor in results:
            if tensor.is_floating_point() and not self.knows(tensor):
                self.made(tensor)

    def follow(self, tensor: Tensor, sources: list[Tensor]) -> bool:
        """Whether an operator's result lies in the memory of one of its arguments."""
        for source in sources if arrays.is_plain(tensor) else ():
            if arrays.is_plain(source) and source.untyped_storage() is tensor.untyped_storage():
                if (buffer := self._find(source)) is None:
                    return True
                if buffer.holds(_real(tensor)):
                    self._bind(tensor, buffer)
                else:
                    self._new(tensor, None, buffer.live)  # its bits are read as another type
                return True
        return False

    def written(self, tensor: Tensor) -> View:
        if (buffer := self._find(tensor)) is None:
            return self.made(tensor)
        buffer.live = True
        # A saved result comes back in backward as another object, and must find the new value.
        other = self._by_storage.get(id(tensor.untyped_storage()))
        if other is None or other.span <= buffer.span:
            self._claim(tensor, buffer)
        return self._view_in(buffer, tensor)

    def arguments(self, known: Facts, args: Arguments, kwargs: Keywords) -> dict[str, Any]:
        return {name: self._encode(value) for name, value in known.named(args, kwargs).items()}

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"view": self.view(value)}
        if isinstance(value, list | tuple):
            return [self._encode(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if isinstance(value, complex):
            return {"complex": [self._encode(value.real), self._encode(value.imag)]}
        if isinstance(value, ENUMS):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, torch.Generator):
            return None
        return value if isinstance(value, bool | int | float | str | None) else {"view": None}

    def operator(
        self,
        operator: private.Operator | str,
        place: tuple[str | None, bool],
        arguments: Mapping[str, Any],
        results: list[View],
        written: list[View],
    ) -> None:
        """Add an operator. `place` is its module, and whether it is part of an update."""
        name = operator if isinstance(operator, str) else str(operator)
        self._entries.append(["run", name, *place, arguments, results, written])

    def join(
        self,
        kind: str,
        group: list[int],
        reduction: str,
        root: int | None,
        inputs: list[View],
        outputs: list[View],
    ) -> None:
        self._entries.append(["join", kind, group, reduction, root, inputs, outputs])

    def fill(self, view: View, constant: int | None) -> None:
        """Fill a view with a constant. With none, its value becomes unknown."""
        if view is not None:
            self._entries.append(["fill", view, constant])

    def passed(self, tensor: Tensor) -> View:
        """What a hook hands on: a new buffer, perhaps in the same memory."""
        buffer = self._new(tensor, None, live=True)
        owner = self._by_storage.get(id(tensor.untyped_storage()))
        if owner is None or owner.storage() is not tensor.untyped_storage():
            self._claim(tensor, buffer)
        return self._view_in(buffer, tensor)

    def mark(self, site: Site, slots: Mapping[str, list[Any]], facts: Mapping[str, Any]) -> None:
        """Add a boundary. Each slot has the view that the hook saw, and the one it handed on."""
        self._entries.append(["see", [site.role.name, *site[1:]], slots, facts])
