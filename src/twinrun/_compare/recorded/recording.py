"""The observer that writes a script's steps to a trace."""

import inspect
import math
import shutil
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType

from twinrun._compare.lockstep.hooks import Listener, Recorder
from twinrun._compare.recorded.lineup import weights_digest
from twinrun._compare.recorded.spike import Spike
from twinrun._errors import UsageError
from twinrun._report import bytes_text, count
from twinrun._script import (
    EXIT,
    NEXT_STEP,
    TAKEN,
    WHOLE,
    Enough,
    Fingerprint,
    Script,
    Settings,
    Steering,
    Taken,
)
from twinrun._side import Keep, Snapshot
from twinrun._trace.codec import only_state, taken_step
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
    spike: Path | None = None  # for the full step at which a light recording's loss spikes
    command: str = ""  # of twinrun's, for a report to show


@dataclass(frozen=True)
class Progress:
    seen: int = 0
    kept: int = 0
    size: int = 0
    trains: bool = False
    ranks: int = 1
    spike: int | None = None  # the step that was kept in full


class Writing:
    """Writes one process's steps to its part of a trace."""

    def __init__(
        self, folder: Path, script: Script, light: bool = False, origin: str = "", command: str = ""
    ) -> None:
        self._folder, self._structure, team = folder, script.structure, script.team
        self._room = 0  # the size that the next step is taken to have
        self._open: tuple[Recorder, Snapshot, Mapping[str, Settings]] | None = None
        if not light:
            state = script.state(glance).arrays.values()
            # The weights at the start, their gradients, and the weights afterwards.
            copies = 3 if script.trains else 1
            self._room = copies * sum(math.prod(s.shape) * s.dtype.itemsize for s in state)
        header = Header(
            light, script.trains, origin, script.environment(), script.structure, command=command
        )
        if team.size > 1:
            run = team.first_offer("recording", uuid.uuid4().hex) if team.has_group else ""
            header = replace(header, ranks=team.size, rank=team.rank, run=run)
        self.writer = Writer(folder, header)
        self.store = self.writer.tensors
        self._keep: Keep = glance if light else self.store.keep

    def begin(self, script: Script, number: int) -> Steering:
        if script.structure.tensors.keys() != self._structure.tensors.keys():
            raise UsageError("the script went on to another model, and a trace holds one")
        if self._room + _RESERVE > (free := shutil.disk_usage(self._folder).free):
            raise UsageError(
                f"step {number} needs about {bytes_text(self._room)}, and the disk has "
                f"{bytes_text(free)} free, of which {bytes_text(_RESERVE)} are left to the script. "
                "Name a folder on another disk, or use --light"
            )
        hook = Recorder(self.store)
        self._open = hook, script.state(self.store.keep), script.helpers()
        return Steering(hook, self.store.keep)

    def end(self, number: int, taken: Taken) -> int:
        """End a step, and give the bytes that it took."""
        assert self._open
        (hook, state, helpers), self._open = self._open, None
        self._room = self.writer.add(taken_step(number, state, helpers, hook.trace, taken))
        return self._room

    def finish(self, script: Script, number: int, moment: str, whole: bool) -> int:
        """Keep what the script has made of its state since its last step. Gives the bytes."""
        if self._open and moment != EXIT:  # at the exit, an open step was only an evaluation
            (_, state, helpers), moment = self._open, NEXT_STEP
        else:
            state, helpers = script.state(self._keep), script.helpers()
        step = only_state(number, state, {**helpers, TAKEN: {TAKEN: moment, WHOLE: whole}})
        return self.writer.add(step, final=True)


class Recording:
    """Calls with no training around them are recorded until training begins, and then dropped."""

    def __init__(
        self, wanted: Wanted, say: Callable[[str], None], tell: Callable[[Progress], None]
    ) -> None:
        self._wanted, self._say, self._tell = wanted, say, tell
        self._progress = Progress()
        self._writing: Writing | None = None
        self._origin = ""
        self._spike: Spike | None = None
        self._callers: FrameType | None = None
        self._latest: Script | None = None  # until the state after its step has been kept

    def wants(self, trains: bool) -> bool:
        end, progress = self._wanted.end, self._progress
        return trains or not (progress.trains or (end is not None and progress.seen >= end))

    def begin(self, script: Script) -> Steering | None:
        if self._progress.trains and self._progress.seen == self._wanted.end:
            self.finish(NEXT_STEP, script)
            raise Enough
        if not self._progress.seen or script.trains != self._progress.trains:
            self._progress, self._writing = (
                Progress(trains=script.trains, ranks=script.team.size),
                None,
            )
            self._origin = weights_digest(script.state(glance), script.structure)
        if self._progress.seen < self._wanted.first:
            return None
        first, wanted = self._writing is None, self._wanted
        self._writing = self._writing or Writing(
            wanted.folder, script, wanted.light, self._origin, wanted.command
        )
        # A frame keeps its callers' variables, so an average in a function is there at the exit.
        self._callers = inspect.currentframe() if wanted.light and script.trains else None
        if wanted.spike and script.trains and self._progress.spike is None:
            self._spike = self._spike or Spike(wanted.spike, self._origin)
            return self._spike.begin(script, first)
        if wanted.light:
            return Steering(Listener(), glance, first=first)
        return self._writing.begin(script, self._progress.seen)

    def end(self, script: Script, taken: Taken | None, prints: Mapping[str, Fingerprint]) -> None:
        before, writing = self._progress, self._writing
        self._progress = replace(before, seen=before.seen + 1)
        if writing and before.seen >= self._wanted.first:
            number = before.seen
            if taken and not self._wanted.light:
                size = writing.end(number, taken)
            else:
                size = writing.writer.add_prints(number, prints)
            if self._spike:
                self._spike.end(script, number, taken, prints)
                self._progress = replace(self._progress, spike=self._spike.step)
            self._progress = replace(self._progress, kept=before.kept + 1, size=before.size + size)
            if not before.kept and script.trains and not script.team.rank:
                self._estimate(size * script.team.size)
            self._latest = script if script.trains else None
        self._tell(self._progress)

    def finish(self, moment: str, script: Script | None = None) -> None:
        """Finish the trace. No more steps are recorded."""
        latest, self._latest, progress = self._latest, None, self._progress
        whole = moment == EXIT and progress.seen != self._wanted.end
        if latest and self._writing:
            size = self._writing.finish(script or latest, progress.seen, moment, whole)
            self._tell(replace(progress, size=progress.size + size))

    def _estimate(self, size: int) -> None:
        wanted, free = self._wanted, shutil.disk_usage(self._wanted.folder).free
        if wanted.light or wanted.end is None or (steps := wanted.end - wanted.first) == 1:
            return
        text = f"{count(steps, 'step')} will take about {bytes_text(size * steps)}"
        if (fit := 1 + max(free - _RESERVE, 0) // size) < steps:
            text += f"; the disk has {bytes_text(free)} free, so only about {fit:,} will be kept"
        self._say(text)

    def close(self) -> None:
        if self._writing:
            self._writing.writer.close()
