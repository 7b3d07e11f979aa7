"""Jobs that take their steps in turn, because a machine's speed drifts by more than is measured."""

import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

TWINRUN = [sys.executable, "-m", "twinrun"]


@dataclass(frozen=True)
class Job:
    model: str
    steps: int
    way: str
    turn: int  # steps at a time
    light: bool = False
    numba: bool = False

    def command(self):
        words = [sys.executable, Path(__file__).with_name("job.py"), self.model, str(self.steps)]
        words += [self.way, f"--turns-of={self.turn}", *["--numba"] * self.numba]
        return [*TWINRUN, "record", "-o", "trace", "--light", "--", *words] if self.light else words


@dataclass(frozen=True)
class Measured:
    steps: list[float]
    peak: int

    @property
    def later(self):
        return statistics.median(self.steps[1:])


def _until_it_rests(process):
    """None if it waits for another turn."""
    said = []
    for line in process.stdout:
        if line.startswith("WAITING"):
            return None
        if line.startswith("RESULT"):
            process.communicate()
            return Measured(**json.loads(line.removeprefix("RESULT")))
        said.append(line)
    sys.exit(f"{process.args} failed:\n{''.join(said)[-4000:]}")


def in_turns(*jobs):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with ExitStack() as stack:
        found = {}
        for job in jobs:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            process = subprocess.Popen(job.command(), text=True, cwd=folder, **pipes)
            found[process] = _until_it_rests(stack.enter_context(process))
        while waiting := [process for process in found if not found[process]]:
            for process in waiting:
                print(file=process.stdin, flush=True)
                found[process] = _until_it_rests(process)
    return [*found.values()]
