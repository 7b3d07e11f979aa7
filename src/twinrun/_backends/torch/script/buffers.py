"""The memory of tapes that are played together. What has not been used of late goes to disk.

So the process that judges holds about as much as one rank does, and never a sharded model whole.
"""

import torch
from torch import Tensor

from twinrun._backends.torch import arrays
from twinrun._side import Stored
from twinrun._trace import heap
from twinrun._trace.store import Store

_WORTH_MOVING = 1 << 20
_ONE_STORE = 1 << 30  # a store frees its disk only as a whole


class Room:
    """The memory that several tapes share.

    Args:
        size: The bytes that stay in it from one operator to the next. None keeps all.
    """

    def __init__(self, size: int | None = None) -> None:
        self._size, self._store = size, Store(memory=0)
        self._movable: dict[tuple[Buffers, int], int] = {}  # sizes, the least recently used first
        self._taken = 0

    def enter(self, owner: "Buffers", number: int, size: int) -> None:
        if self._size and size >= _WORTH_MOVING:
            self._movable[owner, number] = size
            self._taken += size

    def leave(self, owner: "Buffers", number: int) -> int:
        """Give the size that a buffer had here, or 0."""
        self._taken -= (size := self._movable.pop((owner, number), 0))
        return size

    def clear(self) -> None:
        """Move what does not fit to disk. No view of a buffer may be written to afterwards."""
        if not self._size or self._taken <= self._size:
            return
        while self._taken > self._size:
            self._store = self._store if self._store.size < _ONE_STORE else Store(memory=0)
            owner, number = next(iter(self._movable))
            owner.move(number, self._store)
        heap.trim()


class Buffers:
    """One tape's flat tensors, by number. None is one whose values are unknown."""

    def __init__(self, room: Room) -> None:
        self.room = room
        self._held: dict[int, Tensor | None] = {}
        self._moved: dict[int, tuple[Stored, torch.device]] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._held or number in self._moved

    def get(self, number: int) -> Tensor | None:
        if number in self._moved:
            stored, device = self._moved[number]
            self[number] = arrays.as_tensor(stored.load()).to(device)
        else:
            self.room.enter(self, number, self.room.leave(self, number))
        return self._held.get(number)

    def __setitem__(self, number: int, tensor: Tensor | None) -> None:
        self.drop(number)
        self._held[number] = tensor
        self.room.enter(self, number, 0 if tensor is None else tensor.nbytes)

    def pin(self, number: int) -> None:
        """Keep a tensor where it is, since something knows it by its address."""
        self.room.leave(self, number)

    def drop(self, number: int) -> Tensor | None:
        self.room.leave(self, number)
        self._moved.pop(number, None)
        return self._held.pop(number, None)

    def move(self, number: int, store: Store) -> None:
        tensor = self.drop(number)
        assert tensor is not None
        self._moved[number] = store.keep(arrays.to_array(tensor.cpu())), tensor.device
