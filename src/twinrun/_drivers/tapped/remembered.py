"""The reference's runs, made once for all the candidates of a check."""

import shutil
import tempfile
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from twinrun._side import Side, Snapshot
from twinrun._trace.store import Store

if TYPE_CHECKING:
    from twinrun._drivers.tapped.stage import Recording, Runner

_MOST_BYTES = 8 << 30
_SHARE_OF_DISK = 0.25


class Remembered:
    """Of one side, which must stay open. Once there is no more room, runs are made as ever."""

    def __init__(self) -> None:
        self._store = Store()
        self._room = min(
            _MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free * _SHARE_OF_DISK
        )
        self._start: Snapshot | None = None
        self._states: dict[int, Snapshot] = {}  # those that the next candidate will meet too
        self._recordings: dict[Hashable, Recording] = {}

    def start(self, side: Side) -> Snapshot:
        self._start = self._start or side.start(self._store.keep)
        self._states[id(self._start)] = self._start
        return self._start

    def run(
        self, runner: "Runner", way: Hashable, make: Callable[[Store], "Recording"]
    ) -> "Recording | None":
        """`way` is all that decides the run, besides its state. None if it is not one to keep."""
        batch = tuple((entry, stored.digest) for entry, stored in runner.batch.arrays.items())
        key = id(runner.state), batch, runner.side.traits, way
        if key not in self._recordings:
            if id(runner.state) not in self._states or self._store.size > self._room:
                return None
            self._recordings[key] = made = make(self._store)
            if made.run.after:
                self._states[id(made.run.after)] = made.run.after
        return self._recordings[key]
