"""A step's forward operators and its hooks, written down. docs/traces.md has the entries.

Backward runs in C++, out of sight. So the tape holds only where it starts, and Paddle derives it
again when the tape is played.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from twinrun._backends.paddle import arrays
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.paddle.script import values
from twinrun._script import Drawn, Program
from twinrun._side import Array, Entry, Keep, Site, Stored

FRAMEWORK = "paddle"

Entries = list[list[Any]]


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tuple(tensor.shape), tuple(tensor.strides), tensor.dtype


def site_out(site: Site) -> list[Any]:
    return [site.role.name, site.path, site.number]


class Tape:
    def __init__(self, keep: Keep, state: Mapping[Entry, Tensor], precision: str) -> None:
        self._keep, self._precision = keep, precision
        self._entries: Entries = []
        self._into = self._entries
        self._numbers: dict[int, int] = {}
        self._tensors: list[Tensor] = []  # which also keeps their identities and memory apart
        self._stopped: list[bool] = []
        self._places: dict[object, int] = {}
        self._constant: set[int] = set()
        self._constants: list[Stored] = []
        self._targets: list[int] = []
        self.for_the_loss = False
        self.draws: dict[int, Drawn] = {}
        self.lacks: str | None = None
        self.length = 0
        self._leaves = [tensor for tensor in state.values() if not tensor.stop_gradient]
        for entry, tensor in state.items():
            self.add("state", self.made(tensor), *entry, _type(tensor), tensor.stop_gradient)
        for weight in (leaf for leaf in self._leaves if arrays.is_plain(leaf.grad)):
            self.add("left over", self.number(weight), self.constant(arrays.to_array(weight.grad)))

    def add(self, *entry: Any) -> None:
        self._into.append([*entry])
        self.length += 1

    @contextmanager
    def into(self, entries: Entries) -> Iterator[None]:
        before, self._into = self._into, entries
        try:
            yield
        finally:
            self._into = before

    def constant(self, array: Array) -> int:
        self._constants.append(self._keep(array))
        return len(self._constants) - 1

    def made(self, tensor: Tensor) -> int:
        """An operator that works in place gives a tensor that has its number already."""
        if (number := self._numbers.setdefault(id(tensor), len(self._tensors))) == len(
            self._tensors
        ):
            self._tensors.append(tensor)
            self._stopped.append(tensor.stop_gradient)
        self._stopped[number] = tensor.stop_gradient
        self._constant.discard(number)
        if arrays.is_plain(tensor):
            self._places.setdefault(_place(tensor), number)
        return number

    def _owner(self, gradient: Tensor) -> Tensor | None:
        """Each read of `.grad` gives another object."""
        place = _place(gradient)
        known = (w for w in self._leaves if w.shape == gradient.shape and arrays.is_plain(w.grad))
        return next((weight for weight in known if _place(weight.grad) == place), None)

    def is_live(self, tensor: Tensor) -> bool:
        """Whether a weight or a layer has had a part in it."""
        number = self._numbers.get(id(tensor), self._places.get(_place(tensor)))
        if number is None:
            return not tensor.is_leaf or self._owner(tensor) is not None
        return number not in self._constant

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._numbers

    def number(self, tensor: Tensor) -> int:
        if (known := self._numbers.get(id(tensor))) is not None:
            if self._stopped[known] != tensor.stop_gradient:
                if not (tensor.stop_gradient or tensor.is_leaf):
                    raise values.Untaped("a backward pass that was attached out of sight")
                self._leaves += [] if tensor.stop_gradient else [tensor]
                self._stopped[known] = tensor.stop_gradient
                self.add("stop", known, tensor.stop_gradient)
            return known
        if not arrays.is_plain(tensor):
            if tensor.is_dense():
                self.add("blank", number := self.made(tensor))
                return number
            raise values.Untaped("a sparse tensor")
        twin, owner = self._places.get(_place(tensor)), self._owner(tensor)
        number = self.made(tensor)
        self._leaves += [tensor] if tensor.is_leaf and not tensor.stop_gradient else []
        if owner is not None:
            self.add("gradient", number, self.number(owner))
        elif twin is not None and arrays.size(tensor):
            self.add("alias", number, twin, tensor.stop_gradient, tensor.is_leaf)
            self._constant.update([number] if twin in self._constant else [])
        elif tensor.is_leaf:
            index = self.constant(arrays.to_array(tensor))
            self._targets += [index] if self.for_the_loss else []
            self.add("constant", number, index, _type(tensor), tensor.stop_gradient)
            self._constant.add(number)
        else:
            raise values.Untaped("an operator that Python does not call, such as a program's")
        return number

    def argument(self, value: Any) -> Any:
        def tensor(value: Any) -> Any:
            is_array = isinstance(value, np.ndarray)
            return {"array": self.constant(value)} if is_array else {"tensor": self.number(value)}

        try:
            return values.written(value, tensor)
        except values.Untaped as error:
            self.lacks = self.lacks or str(error)
            return None

    def program(self) -> Program:
        entries = [] if self.lacks else self._entries
        code = {"framework": FRAMEWORK, "type": self._precision, "lacks": self.lacks}
        return Program(code | {"entries": entries}, self._constants, (*self._targets,), self.draws)


def _type(tensor: Tensor) -> str:
    return arrays.type_name(tensor.dtype)
