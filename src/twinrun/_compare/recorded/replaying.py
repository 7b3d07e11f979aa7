"""The observer that holds a script to a trace, and stops it when the trace ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from twinrun._compare.ranks.following import Following
from twinrun._compare.ranks.view import View
from twinrun._compare.recorded import lineup
from twinrun._compare.recorded.lockstep import Replayed
from twinrun._compare.recorded.recording import Writing
from twinrun._compare.sides import Options, Stop
from twinrun._judge.verdict import inconclusive
from twinrun._messages import Message, Note, Reason
from twinrun._report import Report, with_detail
from twinrun._script import NEXT_STEP, WHOLE, Fingerprint, Script, Steering, Taken
from twinrun._side import BESIDE, Failure
from twinrun._trace.folder import Reader
from twinrun._trace.store import glance

# Not 0, so that `train && upload` goes no further. It is EX_TEMPFAIL.
STOPPED = 75


@dataclass(frozen=True)
class Standing:
    """The answer if the script were to end now."""

    report: Report | None  # None until a step has been compared
    step: int  # the next one
    over: bool  # nothing more will be compared


def changed_environment(
    reference: Mapping[str, str], candidate: Mapping[str, str]
) -> list[Message]:
    changes = [
        f"{name} {reference.get(name, 'none')} -> {candidate.get(name, 'none')}"
        for name in {**reference, **candidate}
        if reference.get(name, "none").lower() != candidate.get(name, "none").lower()
    ]
    return [Note.ENVIRONMENT(f"the environment differs: {', '.join(changes)}")] if changes else []


def hooks_beside(trace: Reader) -> bool:
    """Whether the trace has calls of a module that no optimizer holds."""
    part = trace.parts[0]
    if not any(path.startswith(BESIDE) for path in part.header.structure.modules):
        return False
    calls = (call for number in part.numbers for call in part.step(number).trace.callers)
    return any(call.path.startswith(BESIDE) for call in calls)


class Replaying:
    def __init__(
        self,
        trace: Reader,
        name: str,
        options: Options,
        first: int | None,
        tell: Callable[[Standing], None],
    ) -> None:
        """`first` is the step with which the script begins, if the user has said so."""
        self._trace, self._name, self._options, self._tell = trace, name, options, tell
        self._first, self._next = first, first or 0
        self._driver: Replayed | None = None
        self._view: View | None = None
        self._environment: dict[str, str] = {}
        self.own_steps: Path | None = None  # where a rank writes its steps, to be judged later
        self._began = self.is_over = self._runs_on = False
        self._latest: Script | None = None  # until the state after the last step has been compared

    def wants(self, trains: bool) -> bool:
        return trains == self._trace.header.trains

    def begin(self, script: Script) -> Steering | None:
        if not self._began:
            self._began = True
            self._line_up(script)
        if not self.is_over and self._next < self._trace.numbers[0]:
            return None
        if not self.is_over:
            self._driver, self._latest = self._driver or self._start(script), None
            try:
                return self._driver.begin(script, self._next)
            except Stop as stop:
                self._driver.stop(stop)
                self._publish(over=True)
        if self._driver and self._latest and lineup.ending_of(self._trace).get(WHOLE):
            if not self._runs_on:
                self._driver.calls_again(script)
            self._runs_on = True
            return None
        self.finish(NEXT_STEP, script)
        raise SystemExit(STOPPED)

    def finish(self, moment: str, script: Script | None = None) -> None:
        """The script takes no more steps."""
        latest, self._latest = self._latest, None
        if self._driver and latest:
            self._driver.finish(script or latest, moment)
            self._publish(self.is_over)

    def _line_up(self, script: Script) -> None:
        last = self._trace.numbers[-1]
        mapping = self._options.mapping
        self._view = View(self._trace, script, mapping) if self.own_steps else None
        if self._first is None:
            trace, first = self._view or self._trace, 0
            if not (script.team.rank and script.team.has_group):
                first = lineup.first_step(trace, script.state(glance), script.structure, mapping)
            self._first = self._next = int(script.team.of_rank_zero("first step", str(first)))
        self._tell(Standing(None, self._next, over=False))
        if self._next > last:
            reason = Reason.NOTHING_COMPARED(
                f"the script begins after step {last}, where the trace ends\n"
                "Record more steps with --steps, or resume from an earlier checkpoint."
            )
            report = inconclusive(reason, self._name)
            self.is_over = True
            self._tell(Standing(report, self._next, over=True))

    def _start(self, script: Script) -> Replayed:
        first = self._first or 0
        driver: Replayed | None = None
        if self._view and self.own_steps:
            writing = Writing(self.own_steps, script)
            driver = Following(self._view, script, first, self._options, writing)
        driver = driver or Replayed(self._trace, script, first, self._options)
        if self._first:
            driver.note(Note.START_STEP(f"the script begins at step {self._first} of the trace"))
        self._environment = dict(script.environment())
        for note in changed_environment(self._trace.header.environment, self._environment):
            driver.note(note)
        return driver

    def end(self, script: Script, taken: Taken | None, prints: Mapping[str, Fingerprint]) -> None:
        self._next += 1
        if self._driver and self._runs_on:
            self._latest = None
            self._driver.trains_on()
            self._publish(over=True)
            return
        if self._driver is None or taken is None:
            self._tell(Standing(None, self._next, over=False))
            return
        try:
            self._driver.end(script, taken)
            self._latest = script
        except Stop as stop:
            self._driver.stop(stop)
            self.is_over = True
        self._publish(over=self.is_over or self._next > self._trace.numbers[-1])

    def unfinished(self, backward: bool) -> None:
        if self._driver and not self.is_over and (backward or not self._view):
            self._driver.unfinished(self._next, backward)
            self._publish(over=True)

    def crashed(self, failure: Failure) -> None:
        """Only all the ranks together can tell whose failure came first."""
        if self._driver and not (self.is_over or self._view):
            self._driver.crashed(self._next, failure)
            self._publish(over=True)

    def abandon(self) -> NoReturn:
        """A script that has been steered must not go on as if it were training."""
        raise SystemExit(STOPPED)

    def _publish(self, over: bool) -> None:
        assert self._driver
        self.is_over = over
        awaits = isinstance(self._driver, Following) and self._latest is not None
        report = with_detail(self._driver.conclusion(self._name), replayed_with=self._environment)
        self._tell(Standing(report, self._next, over and not awaits))
