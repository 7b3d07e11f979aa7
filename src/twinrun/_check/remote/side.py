"""A side that runs in another process. Its hook and its arrays stay in this one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from twinrun._backends.registry import Backend
from twinrun._case import Case
from twinrun._check.remote.process import Process, started
from twinrun._check.remote.wire import Far, Gone, Lent, Request
from twinrun._errors import UsageError
from twinrun._messages import Message
from twinrun._opening import Checkpoint, Convention, Opening
from twinrun._report import Phase
from twinrun._side import Failed, Failure, Hook, Keep, ModelStructure, Plan, Run, Snapshot, Traits


@dataclass(frozen=True)
class _Variant:
    text: str
    far: Far

    def evidence(self, observed: frozenset[str], other: frozenset[str], bits_differ: bool) -> str:
        return str(self.far.evidence(observed, other, bits_differ))


def ask_to_open(process: Process, framework: Backend, opening: Opening) -> None:
    """Ask a process to open a side. `FarSide` takes the answer, so several can build at once."""
    process.peer.send(Request(None, "open", (framework, opening)))


class FarSide:
    engine = None

    def __init__(self, process: Process) -> None:
        self.process, self._known = process, dict[str, Any]()
        with self._alive(Phase.STATE):
            self.far: Far = process.peer.wait()
            found = process.peer.call(None, "variants")
        self.variants = tuple(_Variant(*pair) for pair in found)
        self.structure: ModelStructure = self._read("structure")

    @contextmanager
    def _alive(self, phase: Phase) -> Iterator[None]:
        try:
            yield
        except Gone:
            raise Failed(Failure(phase, None, self.process.last_words())) from None

    def _read(self, name: str) -> Any:
        """Read an attribute, or once the process has died, give what was last known of it."""
        try:
            self._known[name] = self.process.peer.call(None, "read", name)
        except Gone:
            if name not in self._known:
                raise Failed(Failure(Phase.STATE, None, self.process.last_words())) from None
        return self._known[name]

    @property
    def traits(self) -> Traits:
        traits: Traits = self._known.get("traits") or self._read("traits")
        return replace(traits, runs_passively=False)

    @property
    def notes(self) -> tuple[Message, ...]:
        return tuple(self._read("notes"))

    @property
    def conventions(self) -> Mapping[str, Convention]:
        return dict(self._read("conventions"))

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        for name in ("notes", "traits"):
            self._read(name)
        with self._alive(Phase.STATE):
            state: Snapshot = self.far.start(Lent(keep), anew)
        return state

    def batch(self, step: int, keep: Keep, anew: bool = False) -> Snapshot:
        with self._alive(Phase.DATA):
            batch: Snapshot = self.far.batch(step, Lent(keep), anew)
        return batch

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run:
        try:
            with self._alive(Phase.FORWARD):
                run: Run = self.far.run(step, state, batch, plan, Lent(hook))
        except Failed as error:
            return Run("float32", {}, frozenset(), error.failure)
        self._read("traits")
        return run

    def save(self, state: Snapshot, checkpoint: Checkpoint) -> str:
        with self._alive(Phase.STATE):
            return str(self.far.save(state, checkpoint))

    def helpers(self, state: Snapshot) -> Mapping[str, Mapping[str, object]]:
        with self._alive(Phase.STATE):
            return dict(self.far.helpers(state))


@contextmanager
def open_far(framework: Backend, opening: Opening, python: Path | None) -> Iterator[FarSide]:
    """Open a side in another Python, or without `python` in a fresh process of this one."""
    if python and isinstance(opening.source, Case):
        raise UsageError("Another Python can run only a case file. Write the case as one.")
    with started(python) as process:
        ask_to_open(process, framework, opening)
        yield FarSide(process)
