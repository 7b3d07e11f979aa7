"""The tensors of one step, and views of them in another side's shape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from twinrun._side import (
    GRADIENT_OF,
    VALUE_OF,
    Array,
    Call,
    Draw,
    Key,
    Optimizer,
    Role,
    Shape,
    Site,
    Stored,
)
from twinrun._trace.shards import OnDisk
from twinrun._trace.store import digest

Arrange = Callable[[Sequence[Array]], Array]


@dataclass
class Trace:
    """What a run showed, in the order in which it happened. None is a gradient that is absent."""

    sites: dict[Site, dict[str, Stored | None]] = field(default_factory=dict)
    callers: dict[Call, Call | None] = field(default_factory=dict)
    twins: dict[Site, Mapping[str, str]] = field(default_factory=dict)
    tracked: set[Key] = field(default_factory=set)
    fixed: set[Key] = field(default_factory=set)
    without_gradients: set[Call] = field(default_factory=set)
    optimizers: dict[Site, Optimizer] = field(default_factory=dict)
    given: set[Key] = field(default_factory=set)  # a script's inputs that no weight has touched
    draws: list[tuple[Call | None, Draw]] = field(default_factory=list)
    recomputes: bool = False
    not_finite: bool = False  # known only if it was screened as it was recorded

    def get(self, key: Key) -> Stored | None:
        slots = self.sites.get(key.site)
        return slots.get(key.slot) if slots else None

    def put(self, key: Key, stored: Stored | None) -> None:
        self.sites.setdefault(key.site, {})[key.slot] = stored

    def inputs(self, call: Call) -> dict[str, Stored]:
        slots = self.sites.get(Site(Role.INPUT, *call), {})
        return {slot: stored for slot, stored in slots.items() if stored}

    def is_inner(self, site: Site) -> bool:
        """Whether it is at the boundary of a module that another has called."""
        is_boundary = site.role in GRADIENT_OF or site.role in VALUE_OF
        return is_boundary and self.callers.get(site.call) is not None

    def lineage(self, call: Call | None) -> list[Call]:
        """The call, its caller, and so on outwards."""
        calls = []
        while call is not None:
            calls.append(call)
            call = self.callers.get(call)
        return calls


def loaded(stored: Stored | None) -> Array | None:
    return stored.load() if stored else None


def peek(stored: Stored) -> Array:
    """Give a stored array to one who needs only some of the elements, and copies those."""
    return stored.peek() if isinstance(stored, OnDisk) else stored.load()


@dataclass(frozen=True)
class Selection:
    """Some rows of arrays that lie end to end along an axis. The others are not read."""

    axis: int
    index: Array

    def __call__(self, parts: Sequence[Array]) -> Array:
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts, self.axis)
        return whole.take(self.index, self.axis)


class Arranged:
    """Stored arrays that are cut, joined or turned when they are read."""

    def __init__(self, parts: Sequence[Stored], arrange: Arrange) -> None:
        self._parts, self._arrange = parts, arrange

    def load(self) -> Array:
        selects = isinstance(self._arrange, Selection)
        parts = [peek(part) if selects else part.load() for part in self._parts]
        return np.asarray(self._arrange(parts), order="C")

    @cached_property
    def _facts(self) -> tuple[bytes, Shape]:
        array = self.load()
        return digest(array), array.shape

    @property
    def digest(self) -> bytes:
        return self._facts[0]

    @property
    def shape(self) -> Shape:
        return self._facts[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._parts[0].dtype


def arranged(parts: Sequence[Stored | None], arrange: Arrange | None) -> Stored | None:
    present = [part for part in parts if part is not None]
    if len(present) < len(parts):
        return None
    # A count of steps has no axis to cut or join.
    return present[0] if arrange is None or not present[0].shape else Arranged(present, arrange)


@dataclass(frozen=True)
class Source:
    """Where one of the candidate's tensors is found among the reference's."""

    keys: tuple[Key, ...]
    arrange: Arrange | None = None

    @property
    def key(self) -> Key:
        return self.keys[0]

    def read(self, trace: Trace) -> Stored | None:
        if self.arrange is None and len(self.keys) == 1:
            return trace.get(self.keys[0])
        return arranged([trace.get(key) for key in self.keys], self.arrange)
