"""Keep in full the first step of a light recording whose loss spikes, or is not finite."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from twinrun._compare.lockstep.hooks import Recorder
from twinrun._errors import UsageError
from twinrun._judge import limits
from twinrun._report import Phase
from twinrun._script import Fingerprint, Script, Settings, Steering, Taken
from twinrun._side import Snapshot, Stored
from twinrun._trace.codec import Step, taken_step
from twinrun._trace.folder import Header, Writer, create
from twinrun._trace.store import Store

_NOT_HERE = "--keep-spike is for a PyTorch script in one process. Leave it out"


class Spike:
    """Holds each step until its loss is known. A spike cannot be foreseen, nor always repeated."""

    def __init__(self, folder: Path, origin: str) -> None:
        """`origin` is the digest of the weights with which the script began."""
        self._folder, self._origin = folder, origin
        self._losses: deque[float] = deque(maxlen=limits.SPIKE_STEPS.stop)
        self._open: tuple[Recorder, Snapshot, Mapping[str, Settings]] | None = None
        self.step: int | None = None  # the one that was kept

    def begin(self, script: Script, first: bool) -> Steering:
        if script.team.size > 1:
            raise UsageError(_NOT_HERE)
        store = Store()
        self._open = (hook := Recorder(store)), script.state(store.keep), script.helpers()
        return Steering(hook, store.keep, first=first, also_full=True)

    def end(
        self, script: Script, number: int, taken: Taken | None, prints: Mapping[str, Fingerprint]
    ) -> None:
        opened, self._open = self._open, None
        if opened is None:
            return
        if taken is None:
            raise UsageError(_NOT_HERE)
        loss = sum(p.norm for name, p in prints.items() if name.startswith(f"{Phase.LOSS}|"))
        if self._is_spike(loss):
            hook, state, helpers = opened
            self._write(script, taken_step(number, state, helpers, hook.trace, taken))
            self.step = number
        self._losses.append(loss)

    def _is_spike(self, loss: float) -> bool:
        if not math.isfinite(loss) or len(self._losses) < limits.SPIKE_STEPS.start:
            return not math.isfinite(loss)
        mean, spread = statistics.fmean(self._losses), statistics.pstdev(self._losses)
        return loss - mean > max(limits.SPIKE_DEVIATIONS * spread, limits.SPIKE_SHARE * mean)

    def _write(self, script: Script, step: Step) -> None:
        header = Header(False, script.trains, self._origin, script.environment(), script.structure)
        create(self._folder)
        writer = Writer(self._folder, header)

        def keep(stored: Stored) -> Stored:
            return writer.tensors.keep(stored.load(), stored.digest)

        for slots in step.trace.sites.values():
            slots.update({slot: keep(stored) for slot, stored in slots.items() if stored})
        program = replace(
            step.program,
            constants=[*map(keep, step.program.constants)],
            draws={
                seed: replace(drawn, values=drawn.values and keep(drawn.values))
                for seed, drawn in step.program.draws.items()
            },
        )
        state = Snapshot({entry: keep(stored) for entry, stored in step.state.arrays.items()})
        writer.add(replace(step, state=state, program=program))
        writer.close()
