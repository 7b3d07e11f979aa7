"""Put a step's tensors in the table that the report's page is drawn from."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

from twinrun._compare import paths
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.explain import clearest
from twinrun._compare.lockstep.faults import tensor_name
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.results_table import Entry, Name, ResultsTable
from twinrun._compare.state import Given, distance_between
from twinrun._compare.tokens.token_map import token_map
from twinrun._detail import FAULT, IGNORED, UNDECIDED, CloseUp
from twinrun._judge import limits
from twinrun._judge.closeup import close_up
from twinrun._judge.ruling import CLEARED, GUILTY, Outcome, Ruling
from twinrun._report import Phase
from twinrun._side import Role, Stored
from twinrun._trace.trace import loaded


def write_given(
    table: ResultsTable, step: int, phase: Phase, given: Sequence[Given], modules: Container[str]
) -> None:
    equal, entries = [], list[Entry]()
    for tensor in given:
        owners = (path for path in paths.outwards(tensor.name)[1:] if path in modules)
        name = Name(phase, None if phase is Phase.DATA else next(owners, None), tensor.name)
        reference, candidate = tensor.reference, tensor.candidate
        if tensor.identical:
            equal.append(name)
        elif reference and candidate and tensor.fits:
            wrong = not tensor.agrees()
            ruling = Ruling(
                Outcome.PLAIN if wrong else Outcome.ROUNDING, _error(reference, candidate)
            )
            first = wrong and not any(entry.named for entry in entries)
            look = partial(_look, reference, candidate)
            entries.append(Entry(name, ruling, None, math.prod(candidate.shape), look, first))
        else:
            entries.append(Entry(name, Ruling(Outcome.PLAIN), lacks=_lacks(reference, candidate)))
    table.add(step, equal, entries)


def write_result(
    table: ResultsTable,
    result: Result,
    ignored: Sequence[Tensor],
    phases: Container[Phase],
    has_own_batch: bool,
) -> None:
    """Outside `phases`, only what differs is written."""
    trial = result.trial
    # A fault's tensors may have been given to another module, or have come from another trial.
    owners = {(t.phase, t.key): t.owner for t in trial.tensors}
    marks = {id(t.comparison): IGNORED for t in ignored}
    marks |= {id(t.comparison): IGNORED for t in result.judged if t.owner in result.by_design}
    marks |= {id(t.comparison): UNDECIDED for t, _ in result.undecided}
    marks |= {id(t.comparison): UNDECIDED for f in result.unsteady for t in f.tensors}
    faulty = [t for fault in result.faults for t in fault.tensors]
    marks |= {id(t.comparison): FAULT for t in faulty}
    named = {id(clearest(fault).comparison) for fault in result.faults}
    tensors = {id(t.comparison): t for t in (*trial.tensors, *result.judged, *faulty)}
    whole = {(t.phase, t.key): t for t in result.rejudged if t.ruling.outcome in CLEARED}
    equal, entries = [], []
    for identity, tensor in tensors.items():
        is_excused = tensor.ruling.outcome in GUILTY and identity not in marks
        if is_excused and tensor.key.site.path in result.cleared:
            # Replacing what lies inside that module has made this error. It has none as a whole.
            if not (again := whole.get((tensor.phase, tensor.key))):
                continue
            tensor = again
        reference, candidate = tensor.comparison.reference, tensor.comparison.candidate
        owner = owners.get((tensor.phase, tensor.key), tensor.owner)
        name = Name(tensor.phase, owner, tensor_name(tensor))
        # Other settings convict all of an update's tensors, those that they leave alone too.
        is_bystander = (
            tensor.phase is Phase.UPDATE
            and identity not in named
            and not tensor.ruling.formula_error
        )
        if tensor.comparison.identical and (tensor.ruling.outcome not in GUILTY or is_bystander):
            equal += [name] if reference and tensor.phase in phases else []
            continue
        size, look = math.prod(candidate.shape) if candidate else 0, partial(_look_at, tensor)
        ruling = tensor.ruling
        ruling = (
            replace(ruling, error=_error(reference, candidate)) if ruling.error is None else ruling
        )
        facts = marks.get(identity), size, look, identity in named, _lacks(reference, candidate)
        entries.append(Entry(name, ruling, *facts))
    if trial.stage.tokens and (table.tokens is None or (result.faults and not table.has_faults)):
        table.tokens = token_map(trial)
    # A gradient that differs is replaced before the optimizer gets it, and is equal only by that.
    differing = {(entry.name.phase, entry.name.tensor) for entry in entries}
    equal = [name for name in equal if (name.phase, name.tensor) not in differing]
    table.add(trial.stage.step, equal, entries)
    _write_loss(table, result, entries, has_own_batch)


def _write_loss(
    table: ResultsTable, result: Result, entries: Sequence[Entry], has_own_batch: bool
) -> None:
    trial, free = result.trial, result.untouched and _losses(result.untouched)
    if losses := free or _losses(trial):
        # In lockstep its loss is made of the reference's outputs, which hides what they differ by.
        early = (entry for entry in entries if entry.name.phase in (Phase.DATA, Phase.FORWARD))
        is_own = free or all(e.ruling.outcome in CLEARED for e in early)
        table.add_loss(trial.stage.step, losses[0], losses[1] if is_own and has_own_batch else None)


def _lacks(reference: Stored | None, candidate: Stored | None) -> str | None:
    return None if bool(reference) == bool(candidate) else "candidate" if reference else "reference"


def _error(reference: Stored | None, candidate: Stored | None) -> float | None:
    found = distance_between(reference, candidate)
    return None if found is None or found.misplaced else found.relative


def _losses(trial: Trial) -> tuple[float, float] | None:
    for role in (Role.TOTAL_LOSS, Role.LOSS):
        for found in (c for c in trial.follower.comparisons if c.key.site.role is role):
            reference, candidate = found.reference, found.candidate
            if (
                reference
                and candidate
                and math.prod(reference.shape) == math.prod(candidate.shape) == 1
            ):
                return float(reference.load().item()), float(candidate.load().item())
    return None


def _look(
    reference: Stored | None, candidate: Stored | None, exact: Stored | None = None
) -> CloseUp | None:
    return (
        close_up(candidate.load(), reference.load(), loaded(exact))
        if reference and candidate
        else None
    )


def _look_at(tensor: Tensor) -> CloseUp | None:
    """Another formula that drowns in the real run's rounding is shown in float64."""
    ruling, comparison = tensor.ruling, tensor.comparison
    drowned = ruling.outcome is Outcome.FORMULA and (ruling.floors or 0) < limits.KERNEL_FLOORS
    if drowned and (found := _look(*tensor.wide)):
        return replace(found, wide=True)
    return _look(comparison.reference, comparison.candidate, tensor.wide[0])
