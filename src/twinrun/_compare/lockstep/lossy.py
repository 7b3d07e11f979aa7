"""Precision bugs: a side loses far more to a narrow type than a sound implementation must.

A noise floor comes from the reference's code, and so excuses whatever that code loses.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from twinrun._compare.lockstep.faults import Fault, gather
from twinrun._compare.lockstep.float64_runs import as_if_rounded, run_in_float64
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.state import distance_between
from twinrun._judge import limits
from twinrun._judge.distance import is_float, unit
from twinrun._judge.precision import Updates, times_the_least_loss
from twinrun._judge.ruling import GUILTY, Outcome, Ruling, Sample, judge
from twinrun._messages import Message, Note
from twinrun._report import Finding, Phase
from twinrun._side import Array, OperatorStats, Role

_Found = Iterator[tuple[Tensor, str]]


def precision_faults(trial: Trial, judged: Sequence[Tensor]) -> list[Fault]:
    """Among the tensors that their noise floors have excused."""
    if trial.uses_tf32:
        return []  # the step is examined again without it
    guilty = {tensor.owner for tensor in judged if tensor.ruling.outcome in GUILTY}
    excused = [
        tensor
        for tensor in judged
        if tensor.phase in (Phase.FORWARD, Phase.LOSS, Phase.BACKWARD)
        if tensor.ruling.error and all(tensor.wide)
        if tensor.owner not in guilty and not trial.drew_unshared(tensor)
    ]
    forward = (tensor for tensor in excused if tensor.phase is not Phase.BACKWARD)
    narrow = [t for t in forward if trial.precision_at(t.owner)[0] > limits.FLOAT32]
    wide = [t for t in excused if trial.precision_at(t.owner)[0] <= limits.FLOAT32]
    remarks = dict((*_in_narrow_runs(trial, narrow), *_in_the_reference(trial, wide)))
    by_key = {tensor.key: text for tensor, text in remarks.items()}
    faults = gather(trial, remarks) if remarks else []
    early = {fault.owner for fault in faults if fault.phase is not Phase.BACKWARD}
    faults = [f for f in faults if f.phase is not Phase.BACKWARD or f.owner not in early]
    return [f.remark(by_key[key]) for f in faults if (key := f.tensors[0].key) in by_key]


def _sample(tensor: Tensor) -> Sample:
    stored = tensor.comparison.reference, tensor.comparison.candidate, *tensor.wide
    reference, candidate, exact, twin = (each.load() for each in stored if each)
    return Sample(reference, candidate, exact, twin)


def _convicted(tensor: Tensor, floors: float | None, allowed: float | None) -> Tensor:
    ruling = Ruling(Outcome.PLAIN, tensor.ruling.error, floors, allowed=allowed)
    return replace(tensor, ruling=ruling)


def _narrowest(stats: OperatorStats) -> str:
    known = (name for name in stats.types if name in limits.UNITS)
    return max(known, key=limits.UNITS.__getitem__, default="float64")


def _in_the_reference(trial: Trial, tensors: Sequence[Tensor]) -> _Found:
    """Find where only the reference passes through a narrow type, by the candidate's floor."""
    for tensor in tensors:
        reference, candidate = (_narrowest(side[tensor.owner]) for side in trial.stats)
        if limits.UNITS[reference] > max(limits.UNITS[candidate], limits.FLOAT32):
            s = _sample(tensor)
            swapped = Sample(s.candidate, s.reference, s.wide_candidate, s.wide_reference)
            context = trial.plain_context(tensor, limits.KERNEL_FLOORS)
            if (
                found := judge(swapped, replace(context, rounded_constants=True))
            ).outcome in GUILTY:
                text = (
                    f"it is the reference that loses precision: it passes through {reference} here"
                )
                yield _convicted(tensor, found.floors, found.allowed), text


def _allowed(trial: Trial, tensor: Tensor) -> float:
    if max(side[tensor.owner].running_sum for side in trial.stats) >= limits.RUNNING_SUM:
        return limits.RUNNING_SUM_FLOORS
    # PyTorch's own kernels reduce a loss in the narrow type.
    is_number = tensor.comparison.reference and not tensor.comparison.reference.shape
    return math.inf if is_number else limits.NARROW_FLOORS


def _in_narrow_runs(trial: Trial, tensors: Sequence[Tensor]) -> _Found:
    moved: dict[Tensor, list[Array]] = {tensor: [] for tensor in tensors}
    times = _beyond(trial, moved)
    # Each run can only raise the floor, so it is made only for what is still beyond it.
    for attempt in range(limits.SHAKES):
        if not times:
            break
        keys = {key for tensor in times for key in tensor.comparison.source.keys}
        move = partial(as_if_rounded, limits.MEAN_ROUNDING * trial.precision, attempt)
        trace = run_in_float64(trial, keys, move).trace
        found = ((t, t.comparison.source.read(trace), t.comparison.reference) for t in times)
        moved = {t: [*moved[t], a.load()] for t, a, b in found if a and b and a.shape == b.shape}
        times = _beyond(trial, moved)
    for tensor, floors in times.items():
        yield _convicted(tensor, floors, _allowed(trial, tensor)), _blame(trial, tensor)


def _beyond(trial: Trial, moved: Mapping[Tensor, Sequence[Array]]) -> dict[Tensor, float]:
    """Find the tensors that lose too much, each with how many times the least."""
    found: dict[Tensor, float] = {}
    for tensor, others in moved.items():
        allowed, exact = _allowed(trial, tensor), tensor.wide[0]
        least = limits.MEAN_ROUNDING * trial.precision
        if exact and allowed < math.inf:
            sample = _sample(tensor)
            sides = sample.candidate, sample.reference
            times = times_the_least_loss(sides, exact.load(), others, least, allowed)
            found |= {tensor: times} if times > allowed else {}
    return found


def _blame(trial: Trial, tensor: Tensor) -> str:
    exact, comparison = tensor.wide[0], tensor.comparison
    losses = [
        distance_between(exact, stored) for stored in (comparison.reference, comparison.candidate)
    ]
    reference, candidate = (found.error.rms if found else 0 for found in losses)
    runs = trial.recording.run, trial.run
    name = max((run.precision for run in runs), key=limits.UNITS.__getitem__)
    return (
        f"the {'reference' if reference > candidate else 'candidate'} loses far more than rounding "
        f"the inputs, weights and outputs to {name} does: keep running sums, positions, angles and "
        "tables of frequencies in float32"
    )


def _is_plain(trial: Trial, tensor: Tensor, is_own: bool) -> bool:
    """Whether the narrow side's optimizer is the framework's own, which keeps no remainder."""
    reference = trial.recording.trace.optimizers.get(tensor.key.site)
    candidate = trial.follower.trace.optimizers.get(tensor.comparison.key.site)
    narrow = candidate if is_own else reference
    return bool(narrow and narrow.is_standard)


class LostUpdates:
    """Adds up, over the whole model and every step, what narrow weights lose of their updates."""

    def __init__(self) -> None:
        self._updates, self._first = Updates(), 0
        self._what = ""
        self._is_plain = True  # no optimizer may keep the rest, as Kahan summation does

    def add(self, trial: Trial, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            comparison, (site, slot) = tensor.comparison, tensor.key
            reference, candidate = comparison.reference, comparison.candidate
            if slot or site.role is not Role.AFTER_UPDATE or not (reference and candidate):
                continue
            if (
                not is_float(candidate.dtype)
                or candidate.dtype == reference.dtype
                or candidate.shape != reference.shape
            ):
                continue
            wide, narrow = sorted((reference, candidate), key=lambda stored: unit(stored.dtype))
            before = trial.before_update(comparison)
            if before is None or unit(wide.dtype) > limits.FLOAT32 or narrow.dtype.itemsize > 2:
                continue
            self._first = self._first if self._what else trial.stage.step
            who = "candidate" if narrow is candidate else "reference"
            self._what = f"the {who}'s {narrow.dtype.name} weights"
            self._is_plain &= _is_plain(trial, tensor, is_own=narrow is candidate)
            self._updates.add(before, wide.load(), narrow.load())

    def _text(self) -> str:
        return f"{self._updates.lost:.0%} of the update is lost in the rounding of {self._what}"

    def finding(self) -> Finding | None:
        if not self._is_plain or self._updates.lost <= limits.LOST_UPDATE:
            return None
        advice = "keep float32 weights, as autocast does, or round them stochastically"
        details, lost = (self._text(), advice), self._updates.lost
        return Finding(
            step=self._first, phase=Phase.UPDATE, where=None, error=lost, details=details
        )

    def notes(self) -> list[Message]:
        is_notable = self._updates.lost > limits.NOTABLE_LOSS and not self.finding()
        return [Note.UPDATE_PARTLY_LOST(self._text())] if is_notable else []
