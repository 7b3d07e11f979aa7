"""Train a case twice over, as it is and in float64, and sketch what both runs show.

The old code is gone when a golden trace is checked, so there can be no lockstep. But a run in
float64 is the same on any machine and under any order of sums, for a few steps.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from twinrun._compare import paths
from twinrun._compare.lockstep.accuracy import Accuracy
from twinrun._compare.lockstep.faults import tensor_name
from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.hooks import Recorder
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.sides import Options, Stop, TwoSides
from twinrun._judge import limits
from twinrun._judge.sketch import sketch
from twinrun._judge.verdict import undecidable
from twinrun._messages import Reason
from twinrun._report import Finding, Phase
from twinrun._side import GRADIENT_OF, VALUE_OF, Entry, Plan, Role, Side, Site, Stored
from twinrun._trace.golden import Golden, Row
from twinrun._trace.store import Store, digest_of_bytes

_AT_THE_ENDS = (Role.LOSS, Role.APPLIED_GRADIENT, Role.FINAL)
_DIGITS = 12


class Sketching(TwoSides):
    """`golden` raises `Stop` with the reason if the case cannot be sketched."""

    def __init__(self, side: Side, options: Options) -> None:
        super().__init__(side, side, options)
        self._steps = 1 if side.traits.function else options.steps
        self._wide: Mapping[Entry, Stored] = {}
        self._rows: list[Row] = []
        self._givens: list[str] = []
        self._narrow: dict[str, str] = {}
        self._repeats: Counter[tuple[int, str]] = Counter()
        self.unsound: dict[str, Finding] = {}

    def golden(self, seed: int) -> Golden:
        for step in range(self._steps):
            self._step(step)
        return Golden(
            seed, tuple(self._givens), tuple(self.unsound), tuple(self._rows), self._narrow
        )

    def _step(self, step: int) -> None:
        stage, keep = self._stage(step), Store()
        recording = stage.record(Scope(), keep)
        self._require_sound(step, recording.run.failure, recording)
        trial, runner, hook = (
            Trial(stage, Scope(), recording, keep),
            stage.reference,
            Recorder(Store()),
        )
        carried = {e: s for e, s in self._wide.items() if e in runner.state.arrays}
        state = replace(runner.state, arrays={**runner.state.arrays, **carried})
        plan = Plan(upcast=trial.types_to_upcast, keep=keep.keep)
        wide = runner.side.run(step, state, runner.batch, plan, hook)
        if wide.failure or not wide.after:
            text = wide.failure.text if wide.failure else ""
            raise Stop(undecidable(Reason.FLOAT64_FAILS, f"the run in float64 fails\n{text}"))
        self._wide = wide.after.arrays
        constants = sorted(
            {repr(c).encode() for stats in wide.stats.values() for c in stats.constants}
        )
        given = self._add_given(stage)
        if any(stats.not_upcasted for stats in wide.stats.values()):
            given += [
                t.comparison.reference.digest for t in trial.tensors if t.comparison.reference
            ]
        self._givens.append(_short(digest_of_bytes(b"".join([*given, *constants]))))
        for tensor in trial.tensors:
            real, exact = tensor.comparison.reference, hook.trace.get(tensor.key)
            decides = self._decides(trial, tensor)
            site, where = tensor.key.site, tensor.owner
            if site.role is Role.APPLIED_GRADIENT:
                where = trial.owners.of_weight(site.path)
            if real and exact and decides is not None and (decides or not step):
                self._add_row(step, _name(trial, tensor), tensor.phase, where, decides, real, exact)
        for path, stats in recording.run.stats.items():
            if narrow := sorted(t for t in stats.types if limits.UNITS.get(t, 0) > limits.FLOAT32):
                self._narrow[path or ""] = narrow[0]
        accuracy = Accuracy(trial, trial.tensors)
        remark = "that is its distance from its own run in float64, which used to be small"
        for finding in accuracy.findings(accuracy.unsound(), remark):
            self.unsound.setdefault(f"{finding.phase} {finding.where}", finding)
        self._advance(trial)

    def _add_given(self, stage: Stage) -> list[bytes]:
        state, step = stage.reference.state.arrays, stage.step
        start = {} if step else {n: state[Entry(n)] for n in self._reference.structure.tensors}
        for name, stored in start.items():
            self._add_row(0, name, Phase.STATE, paths.parent(name), True, stored, stored)
        for entry, stored in stage.reference.batch.arrays.items():
            self._add_row(step, entry.name, Phase.DATA, None, True, stored, stored)
        return [
            stored.digest for stored in (*start.values(), *stage.reference.batch.arrays.values())
        ]

    def _decides(self, trial: Trial, tensor: Tensor) -> bool | None:
        """None for a tensor that another stands for."""
        site = tensor.key.site
        if site.role in (*GRADIENT_OF, *VALUE_OF):
            outermost = trial.recording.trace.callers[site.call] is None
            if tensor.phase is Phase.DATA:
                return None
            return outermost and site.role in (Role.OUTPUT, Role.INPUT_GRADIENT)
        return site.role in _AT_THE_ENDS or None

    def _add_row(
        self,
        step: int,
        name: str,
        phase: Phase,
        where: str | None,
        decides: bool,
        real: Stored,
        exact: Stored,
    ) -> None:
        self._repeats[step, f"{phase} {name}"] += 1
        if (number := self._repeats[step, f"{phase} {name}"]) > 1:
            name = f"{name} ({number})"
        row = Row(
            step,
            name,
            phase,
            where,
            decides,
            exact.shape,
            _short(real.digest),
            sketch(exact.load()),
        )
        self._rows.append(row)


def _name(trial: Trial, tensor: Tensor) -> str:
    """An input goes by its position, since a refactor may rename an argument."""
    site, slot = tensor.key
    if VALUE_OF.get(site.role, site.role) is not Role.INPUT:
        return tensor_name(tensor)
    position = [*trial.recording.trace.sites[Site(Role.INPUT, *site.call)]].index(slot)
    return paths.join(site.path, f"input.{position}") + ".grad" * (site.role is not Role.INPUT)


def _short(digest: bytes) -> str:
    return digest.hex()[:_DIGITS]
