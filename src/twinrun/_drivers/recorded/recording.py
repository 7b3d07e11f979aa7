"""The observer that writes a script's steps to a trace."""

import math
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from twinrun._drivers.recorded.lineup import weights_digest
from twinrun._drivers.tapped.taps import Listener, Recorder
from twinrun._errors import UsageError
from twinrun._report import bytes_text, count
from twinrun._script import Enough, Fingerprint, Script, Settings, Steering, Taken
from twinrun._side import Snapshot
from twinrun._trace.codec import Step
from twinrun._trace.folder import Header, Writer
from twinrun._trace.store import glance

# Left free for the script's own checkpoints and logs.
_RESERVE = 256 << 20


@dataclass(frozen=True)
class Wanted:
    folder: Path
    first: int
    end: int | None  # None is every step
    light: bool


@dataclass(frozen=True)
class Progress:
    seen: int = 0
    kept: int = 0
    size: int = 0
    trains: bool = False


class Recording:
    """Calls with no training around them are recorded until training begins, and then dropped."""

    def __init__(
        self, wanted: Wanted, say: Callable[[str], None], tell: Callable[[Progress], None]
    ) -> None:
        self._wanted, self._say, self._tell = wanted, say, tell
        self._progress = Progress()
        self._writer: Writer | None = None
        self._origin = ""
        self._room = math.inf  # the size that the next step is taken to have
        self._open: tuple[Recorder, Snapshot, Mapping[str, Settings]] | None = None

    def wants(self, trains: bool) -> bool:
        end, progress = self._wanted.end, self._progress
        return trains or not (progress.trains or (end is not None and progress.seen >= end))

    def begin(self, script: Script) -> Steering | None:
        if not self._progress.seen or script.trains != self._progress.trains:
            self._progress, self._writer = Progress(trains=script.trains), None
            self._origin = weights_digest(script.state(glance), script.layout)
        if self._progress.seen < self._wanted.first:
            return None
        first = self._writer is None
        writer = self._writer = self._writer or self._start(script)
        if self._wanted.light:
            return Steering(Listener(), glance, first=first)
        if script.layout.tensors.keys() != self._layout.tensors.keys():
            raise UsageError("the script went on to another model, and a trace holds one")
        self._require_room(self._room)
        tap = Recorder(writer.tensors)
        self._open = tap, script.state(writer.tensors.keep), script.helpers()
        return Steering(tap, writer.tensors.keep)

    def _start(self, script: Script) -> Writer:
        self._layout = script.layout
        if not self._wanted.light:
            state = script.state(glance).arrays.values()
            # The weights at the start, their gradients, and the weights afterwards.
            copies = 3 if script.trains else 1
            self._room = copies * sum(math.prod(s.shape) * s.dtype.itemsize for s in state)
            self._require_room(self._room)
        header = Header(
            self._wanted.light, script.trains, self._origin, script.environment(), script.layout
        )
        return Writer(self._wanted.folder, header)

    def _require_room(self, size: float) -> None:
        if size + _RESERVE > (free := shutil.disk_usage(self._wanted.folder).free):
            raise UsageError(
                f"step {self._progress.seen} needs about {bytes_text(size)}, and the disk has "
                f"{bytes_text(free)} free, of which {bytes_text(_RESERVE)} are left to the script. "
                "Name a folder on another disk, or use --light"
            )

    def end(self, script: Script, taken: Taken | None, prints: Mapping[str, Fingerprint]) -> None:
        before = self._progress
        self._progress = replace(before, seen=before.seen + 1)
        if self._writer and before.seen >= self._wanted.first:
            size = self._write(self._writer, before.seen, taken, prints)
            self._progress = replace(self._progress, kept=before.kept + 1, size=before.size + size)
            self._room = size
            if not before.kept and script.trains:
                self._estimate(size)
        self._tell(self._progress)
        if script.trains and self._progress.seen == self._wanted.end:
            raise Enough

    def _write(
        self, writer: Writer, number: int, taken: Taken | None, prints: Mapping[str, Fingerprint]
    ) -> int:
        if taken is None or self._open is None:
            return writer.add_prints(number, prints)
        (tap, state, helpers), self._open = self._open, None
        tap.trace.given.update(taken.given)
        tap.trace.tracked -= taken.muted
        step = Step(number, state, helpers, tap.trace, taken.run, taken.program, taken.device)
        return writer.add(step)

    def _estimate(self, size: int) -> None:
        wanted, free = self._wanted, shutil.disk_usage(self._wanted.folder).free
        if wanted.light or wanted.end is None or (steps := wanted.end - wanted.first) == 1:
            return
        text = f"{count(steps, 'step')} will take about {bytes_text(size * steps)}"
        if (fit := 1 + max(free - _RESERVE, 0) // size) < steps:
            text += f"; the disk has {bytes_text(free)} free, so only about {fit:,} will be kept"
        self._say(text)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
