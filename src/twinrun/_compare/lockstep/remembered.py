"""The reference's runs, made once for all the candidates of a check."""

import shutil
import tempfile
from collections.abc import Callable, Hashable

from twinrun._compare.lockstep.hooks import Recorder
from twinrun._compare.lockstep.runner import Recording, Runner
from twinrun._side import Plan, Side, Snapshot
from twinrun._trace.store import Digests, Store

_MOST_BYTES = 8 << 30
_SHARE_OF_DISK = 0.25
_FORWARD = Plan(update=False, backward=False)


def _digests(snapshot: Snapshot) -> Hashable:
    return tuple((entry, stored.digest) for entry, stored in snapshot.arrays.items())


def _key(runner: Runner, way: Hashable) -> Hashable:
    return id(runner.state), _digests(runner.batch), runner.side.traits, way


class Outdated(Exception):
    """The reference no longer does what was remembered of it."""


class Remembered:
    """The runs of one reference, which must stay open. With no more room, they are made anew."""

    def __init__(self) -> None:
        self._store = Store()
        self._room = min(
            _MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free * _SHARE_OF_DISK
        )
        self._start: Snapshot | None = None
        self._states: dict[int, Snapshot] = {}  # those that the next candidate will meet too
        self._recordings: dict[Hashable, Recording] = {}
        self._passed: set[Hashable] = set()
        self._marks: dict[tuple[int, str], object] = {}
        self.candidates = 0  # that have begun

    def start(self, side: Side) -> Snapshot:
        self.candidates += 1
        self._start = self._start or side.start(self._store.keep)
        self._states[id(self._start)] = self._start
        return self._start

    def is_as_before(self, step: int, runner: Runner) -> bool:
        """A case may keep state out of sight: an iterator, or a counter that its loss reads."""
        # Such a batch builds on the step before it, which a remembered run leaves unmade.
        if runner.side.traits.batch_changes_state:
            return False
        marks: dict[str, object] = {"batch": _digests(runner.batch)}
        if not step:
            hook = Recorder(Digests())
            runner.side.run(step, runner.state, runner.batch, _FORWARD, hook)
            sites = hook.trace.sites.values()
            marks["forward"] = [
                stored and stored.digest for slots in sites for stored in slots.values()
            ]
        return all(
            self._marks.setdefault((step, what), mark) == mark for what, mark in marks.items()
        )

    def passes(self, runner: Runner, way: Hashable, test: Callable[[Runner], bool]) -> bool:
        """A test of the reference alone, which need not be passed twice."""
        passed = (key := _key(runner, way)) in self._passed or test(runner)
        if passed and id(runner.state) in self._states:
            self._passed.add(key)
        return passed

    def run(
        self, runner: Runner, way: Hashable, make: Callable[[Store], Recording]
    ) -> Recording | None:
        """Give a run, and make it only the first time.

        `way` is all that decides the run, besides its state. None if it is not one to keep.
        """
        if (key := _key(runner, way)) not in self._recordings:
            if id(runner.state) not in self._states or self._store.size > self._room:
                return None
            self._recordings[key] = made = make(self._store)
            if made.run.after:
                self._states[id(made.run.after)] = made.run.after
        return self._recordings[key]
