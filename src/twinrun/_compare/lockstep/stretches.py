"""Stretches of a graph in which the two sides do not use the same functions (rule 6 for graphs).

A graph has no modules around its functions, to be blamed or judged whole.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from twinrun._compare.lockstep import operators
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.faults import Fault, Place, is_faint
from twinrun._compare.lockstep.judging import judge_trial
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._judge.ruling import GUILTY, Outcome
from twinrun._report import Phase, some
from twinrun._side import GRADIENT_OF, Call, Key, Role

# Each costs a run of the step. With more, the two are hardly the same network.
_MOST_TRIES = 32


def _is_operator(trial: Trial, path: str) -> bool:
    return path in trial.structure.modules and trial.structure.modules[path].operator


def _doubtful(judged: Sequence[Tensor]) -> list[Tensor]:
    return [t for t in judged if t.ruling.outcome in (*GUILTY, Outcome.UNDECIDED)]


def rewritten(result: Result, known: Collection[Place]) -> list[str]:
    """Paired functions whose differences are gone by the next pair, as after `a + b` to `b + a`."""
    trial, found = result.trial, list[str]()
    wrong = _doubtful(result.judged)
    groups = [] if result.failure else [*_groups(trial, wrong, known)]
    allowed = {tensor.key for tensor in wrong}
    for group in groups[:_MOST_TRIES]:
        outputs = [t for t in group if t.key.site.role is Role.OUTPUT]
        # The last input that differs may only be where the stretch ends.
        for part in dict.fromkeys(
            frozenset(t.key.site.path for t in ts) for ts in (outputs, group)
        ):
            pairing = operators.without(trial.stage.pairing, [*found, *part])
            again = Trial(replace(trial.stage, pairing=pairing), trial.scope, trial.recording)
            left = {tensor.key for tensor in _doubtful(judge_trial(again))}
            if part and not again.run.failure and left <= allowed - {t.key for t in group}:
                found += sorted(part - {*found})
                allowed = left
                break
    return found


def _groups(trial: Trial, wrong: list[Tensor], known: Collection[Place]) -> Iterator[list[Tensor]]:
    """The wrong tensors of neighbouring functions, and then of all. One alone is a fault."""
    at: dict[Call, list[Tensor]] = {}
    for tensor in wrong:
        if tensor.key.site.role in GRADIENT_OF:
            at.setdefault(tensor.key.site.call, []).append(tensor)
    groups: list[list[Tensor]] = [[]]
    for call in (call for call in trial.recording.trace.callers if call in trial.follower.shared):
        at_call = at.get(call, []) if _is_operator(trial, call.path) else []
        if (
            at_call
            and not _is_faintly_wrong(trial, call, at_call)
            and (Phase.FORWARD, call.path) not in known
        ):
            groups[-1] += at_call
        elif groups[-1]:
            groups.append([])
    groups = [group for group in groups if group]
    groups += [[tensor for group in groups for tensor in group]] if groups[1:] else []
    return (group for group in groups if group[1:])


def _is_faintly_wrong(trial: Trial, call: Call, wrong: list[Tensor]) -> bool:
    """Unless it is another function with other inputs, which was paired by chance."""
    twin = next(
        candidate
        for candidate, reference in trial.stage.pairing.modules.items()
        if reference == call.path
    )
    other = (
        trial.stage.candidate.side.structure.modules[twin].kind
        != trial.structure.modules[call.path].kind
    )
    by_chance = other and any(t.key.site.role is Role.INPUT and not is_faint(t) for t in wrong)
    return any(map(is_faint, wrong)) and not by_chance


def placed(fault: Fault) -> list[tuple[Fault, str | None]]:
    """A fault between paired functions, in parts, each with the function nearest to its cause."""
    trial = fault.trial
    if fault.owner != "" or not any(info.operator for info in trial.structure.modules.values()):
        return [(fault, fault.owner)]
    hooked = trial.follower.steered and trial.scope.depth is None and not trial.scope.opaque
    if fault.phase not in (Phase.FORWARD, Phase.BACKWARD) or not hooked:
        return [(fault, fault.owner)]
    parts: dict[object, tuple[Fault, str | None]] = {}
    for tensor in fault.tensors:
        where, reference = _nearest(trial, tensor), tensor.comparison.reference
        part = replace(fault, tensors=(tensor,), remarks=(*_lone(trial, tensor), *fault.remarks))
        parts.setdefault(reference.digest if reference else where, (part, where))
    return [*parts.values()]


def _nearest(trial: Trial, tensor: Tensor) -> str:
    """The unpaired function that made a tensor, or else the paired one at which it was seen."""
    trace, site, reference = trial.recording.trace, tensor.key.site, tensor.comparison.reference
    role = Role.OUTPUT if tensor.phase is Phase.FORWARD else Role.INPUT_GRADIENT
    maker = None
    for other, slots in trace.sites.items():
        if other == site:
            break
        if (
            other.role is role
            and reference
            and any(s and s.digest == reference.digest for s in slots.values())
        ):
            maker = other.call
    if maker and maker not in trial.follower.shared:
        return maker.path
    if site.role in (Role.GRADIENT, Role.APPLIED_GRADIENT):
        return site.path.rpartition(".")[0]
    return site.path or (maker.path if maker else "")


def _lone(trial: Trial, tensor: Tensor) -> list[str]:
    """The functions without a twin that each side ran just before."""
    follower, found = trial.follower, []
    twins = {call for call, twin in follower.calls.matched.items() if twin in follower.shared}
    sides = (
        ("reference", trial.recording.trace, follower.shared, tensor.key),
        ("candidate", follower.trace, twins, tensor.comparison.key),
    )
    for who, trace, shared, key in sides:
        calls = [*trace.callers][:: 1 if tensor.phase is Phase.FORWARD else -1]
        if names := [call.path for call in _just_before(calls, shared, key)]:
            found.append(f"just before, only the {who} runs {some(names)}")
    return found


def _just_before(calls: list[Call], shared: Collection[Call], key: Key) -> list[Call]:
    run: list[Call] = []
    for call in (call for call in calls if call.path):
        if call == key.site.call:
            break
        run = [] if call in shared else [*run, call]
    return run
